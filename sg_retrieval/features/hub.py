"""Pretrained models, from the Hugging Face Hub at a fixed revision or from a local directory."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from sg_retrieval.core import store
from sg_retrieval.core.errors import InputError
from sg_retrieval.core.hashing import compute_digest, compute_file_digest

MODEL_FILE_PATTERNS = ["*.json", "*.safetensors", "*.txt", "*.model"]
PINNED_REVISIONS = {
    "google/owlvit-base-patch32": "cbc355fb364588351c5d51c7f74465e8e7ec6f72",
    "google/siglip-base-patch16-224": "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
    "timm/convnext_tiny.fb_in22k": "342f2588bb2ea79d793d0712c9be16ec6ae0149a",
}
"""The presets' models, so that a new commit on the Hub changes no result."""
DOWNLOAD_METADATA_FILE = ".cache/huggingface/download/model.safetensors.metadata"
"""Written by `hf download --local-dir`. Its first line is the commit."""


def _is_commit(revision: str) -> bool:
    return re.fullmatch(r"[0-9a-f]{40}", revision) is not None


def _list_model_files(directory: Path) -> list[Path]:
    return sorted(file for pattern in MODEL_FILE_PATTERNS for file in directory.glob(pattern))


@contextmanager
def _translate_hub_errors(name: str, revision: str | None = None) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The Hub client, its HTTP library and Xet share no base class for errors.
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        option = f" --revision {revision}" if revision else ""
        raise InputError(
            f"Model {name} is not a directory and could not be downloaded from Hugging Face ({cause}). "
            f"Check the name, the network and any proxy. To work offline, run `hf download {name}{option} "
            "--local-dir DIRECTORY` elsewhere, then name DIRECTORY in the `features` settings, or after "
            "`--networks` for an index."
        ) from error


@cache
def get_revision(name: str) -> str:
    """Return the commit of the Hub model `name`, or a digest of its files if `name` is a path.

    A model that is not in `PINNED_REVISIONS` stays at the commit that was first downloaded.
    """
    path = Path(name)
    if path.exists():
        files = [path] if path.is_file() else _list_model_files(path)
        return compute_digest([compute_file_digest(file) for file in files])
    if name in PINNED_REVISIONS:
        return PINNED_REVISIONS[name]

    import huggingface_hub

    with _translate_hub_errors(name):
        cached = huggingface_hub.try_to_load_from_cache(name, "config.json")
        config = cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(name, "config.json")
    return Path(config).parent.name


def _download_snapshot(name: str, revision: str) -> str:
    import huggingface_hub
    from huggingface_hub.errors import CachedRepoTreeNotFoundError, LocalEntryNotFoundError

    # Only `local_files_only` prints no progress bars. It detects missing files only if the tree is cached.
    with suppress(CachedRepoTreeNotFoundError, LocalEntryNotFoundError):
        huggingface_hub.get_cached_repo_tree(name, revision=revision)
        return huggingface_hub.snapshot_download(
            name, revision=revision, allow_patterns=MODEL_FILE_PATTERNS, local_files_only=True
        )
    return huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=MODEL_FILE_PATTERNS)


def download_model(name: str, revision: str | None = None) -> Path:
    """Return the directory of the model `name`, after downloading the files that the Hub's cache lacks.

    `revision` defaults to `get_revision(name)`, and is ignored if `name` is a path.
    """
    if Path(name).exists():
        return Path(name).resolve()
    revision = "" if Path(name).is_absolute() else revision or get_revision(name)
    if not _is_commit(revision):
        raise InputError(
            f"Model directory {name} does not exist. Restore it, or name a copy of it in the `features` "
            "settings, or after `--networks` for an index."
        )

    with _translate_hub_errors(name, revision):
        directory = Path(_download_snapshot(name, revision))
        # Offline, the client can return a snapshot that holds only config.json.
        if not any(file.exists() for file in directory.glob("*.safetensors")):
            raise FileNotFoundError(f"{directory} has no .safetensors file")
    return directory


def _read_commit(directory: Path) -> str | None:
    if (metadata := directory / DOWNLOAD_METADATA_FILE).is_file():
        return metadata.read_text().partition("\n")[0]
    name = directory.resolve().name
    return name if _is_commit(name) else None


def check_model_directory(directory: Path, revision: str) -> None:
    """Raise `InputError` if `directory` is missing, or holds another revision than `revision`.

    A directory that records no commit passes any check against a commit.
    """
    if not directory.is_dir():
        raise InputError(
            f"Model directory {directory} does not exist. Restore it, or pass another to --networks."
        )
    actual = _read_commit(directory) if _is_commit(revision) else get_revision(str(directory))
    if actual not in {None, revision}:
        raise InputError(
            f"Model directory {directory} holds revision {actual}, but the pack was trained on {revision}. "
            + (
                f"Run `hf download` with `--revision {revision}`."
                if _is_commit(revision)
                else "Use the same files."
            )
        )


def fetch_model(name: str, revision: str, output: str) -> None:
    """Download the model `name`, and write a JSON record of it to `output` for `get_model_path`."""
    directory = download_model(name, revision)
    record = {
        "format_version": store.FORMAT_VERSION,
        "name": name,
        "revision": revision,
        "directory": str(directory),
        "files": [file.name for file in _list_model_files(directory)],
    }
    store.write_text(output, json.dumps(record))


def get_model_path(path: str) -> Path:
    """Return the directory that the record at `path` refers to, downloading it again if files are missing.

    A file that is not JSON holds weights itself, and is returned as it is.
    """
    if not path.endswith(".json"):
        return Path(path)
    record = json.loads(Path(path).read_bytes())
    directory = Path(record["directory"])
    if directory.exists() and all((directory / name).exists() for name in record["files"]):
        return directory
    return download_model(record["name"], record["revision"])
