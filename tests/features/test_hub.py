"""Model downloads, against a mock of the Hub client."""

import shutil
from pathlib import Path

import httpx2
import huggingface_hub
import pytest
from huggingface_hub.hf_api import RepoFile

from sg_retrieval.core.errors import InputError
from sg_retrieval.features import hub

NAME = "google/owlvit-base-patch32"
OTHER_COMMIT = "0123456789" * 4
FILE_NAMES = ["config.json", "model.safetensors", "vocab.json"]


@pytest.fixture(autouse=True)
def isolate_hub_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))


@pytest.fixture
def requested_revisions(tmp_path, monkeypatch):
    revisions = []

    def download_snapshot(name, revision, allow_patterns):
        revisions.append(revision)
        directory = tmp_path / "cache" / revision
        directory.mkdir(parents=True, exist_ok=True)
        for file_name in FILE_NAMES:
            (directory / file_name).write_text(revision)
        return str(directory)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)
    return revisions


def test_download_model_requests_pinned_or_given_revision(requested_revisions):
    hub.download_model(NAME)
    hub.download_model(NAME, OTHER_COMMIT)
    assert requested_revisions == [hub.PINNED_REVISIONS[NAME], OTHER_COMMIT]


@pytest.mark.parametrize(
    "remove_files", [shutil.rmtree, lambda directory: (directory / "vocab.json").unlink()]
)
def test_get_model_path_downloads_cleared_cache_again(tmp_path, requested_revisions, remove_files):
    record = str(tmp_path / "model.json")
    hub.fetch_model(NAME, OTHER_COMMIT, record)
    remove_files(hub.get_model_path(record))
    assert len(requested_revisions) == 1
    assert sorted(file.name for file in hub.get_model_path(record).iterdir()) == FILE_NAMES
    assert requested_revisions == [OTHER_COMMIT] * 2


@pytest.mark.parametrize("name", [NAME, "someone/unpinned"])
@pytest.mark.parametrize(
    "error", [httpx2.ProxyError("407"), httpx2.ReadTimeout("timed out"), OSError("disk full")]
)
def test_download_model_reports_hub_errors(monkeypatch, name, error):
    def raise_error(*_, **__):
        raise error

    monkeypatch.setattr(huggingface_hub, "snapshot_download", raise_error)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_error)
    with pytest.raises(InputError, match=f"{type(error).__name__}: {error}.*hf download {name}"):
        hub.download_model(name)


def test_download_model_shows_progress_only_if_files_are_missing(monkeypatch, capsys):
    huggingface_hub.utils.enable_progress_bars()  # Loading OWL-ViT in an earlier test disables them.
    snapshot = Path(huggingface_hub.constants.HF_HUB_CACHE, "models--some--model/snapshots", OTHER_COMMIT)
    snapshot.mkdir(parents=True)
    tree = [RepoFile(path=file_name, size=0, oid=OTHER_COMMIT) for file_name in FILE_NAMES]
    monkeypatch.setattr(huggingface_hub.HfApi, "list_repo_tree", lambda *_, **__: tree)
    monkeypatch.setattr(
        "huggingface_hub._snapshot_download.hf_hub_download",
        lambda _, filename, **__: (snapshot / filename).touch(),
    )

    def capture_download():
        assert hub.download_model("some/model", OTHER_COMMIT) == snapshot
        assert sorted(file.name for file in snapshot.iterdir()) == FILE_NAMES
        return "".join(capsys.readouterr())

    # A partial snapshot, without a cached tree that would reveal the missing files.
    (snapshot / "model.safetensors").touch()
    assert "Fetching 3 files" in capture_download()
    assert capture_download() == ""
    (snapshot / "vocab.json").unlink()
    assert "Fetching 3 files" in capture_download()


def test_download_model_rejects_snapshot_without_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: str(tmp_path))
    with pytest.raises(InputError, match=r"no \.safetensors file"):
        hub.download_model(NAME)


def test_download_model_reports_deleted_directory(tmp_path):
    with pytest.raises(InputError, match="deleted does not exist"):
        hub.download_model(str(tmp_path / "deleted"), "0123456789abcdef")


def test_check_model_directory_compares_commits(tmp_path):
    expected = hub.PINNED_REVISIONS[NAME]
    hub.check_model_directory(tmp_path, expected)
    metadata = tmp_path / ".cache/huggingface/download/model.safetensors.metadata"
    metadata.parent.mkdir(parents=True)
    metadata.write_text(f"{OTHER_COMMIT}\netag\n1700000000.0\n")
    hub.check_model_directory(tmp_path, OTHER_COMMIT)
    with pytest.raises(InputError, match=f"holds revision {OTHER_COMMIT}.*--revision {expected}"):
        hub.check_model_directory(tmp_path, expected)
    with pytest.raises(InputError, match="does not exist"):
        hub.check_model_directory(tmp_path / "deleted", expected)


def test_check_model_directory_compares_digests(tmp_path):
    for name in ("trained", "copy", "other"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.safetensors").write_text(str(name == "other"))
    revision = hub.get_revision(str(tmp_path / "trained"))
    hub.check_model_directory(tmp_path / "copy", revision)
    with pytest.raises(InputError, match=f"the pack was trained on {revision}"):
        hub.check_model_directory(tmp_path / "other", revision)
