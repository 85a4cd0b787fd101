"""The stages that index the directory in the `photos` setting. They read no dataset.

Planning only lists the directory, since reading a million photos takes hours. The batch jobs compute the
content hashes, and their receipts map each file's key to its hash.
"""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

from sg_retrieval.core.errors import InputError
from sg_retrieval.core.hashing import compute_digest, compute_file_digest
from sg_retrieval.core.photo_files import compute_content_hash, compute_file_keys
from sg_retrieval.features.hub import get_model_path
from sg_retrieval.pipeline import batches, jobs, stages
from sg_retrieval.pipeline.packs import resolve_pack_path
from sg_retrieval.pipeline.plan import Plan, Stage
from sg_retrieval.pipeline.results import (
    RESULTS_DIRECTORY,
    Result,
    ResultDirectory,
    record_result,
    write_trigger,
)
from sg_retrieval.search.assembly import assemble_index, extract_index_row
from sg_retrieval.search.builder import check_index_location, list_photo_files
from sg_retrieval.search.codec import load_codec
from sg_retrieval.search.manifest import DAMAGE_MARKER_FILE
from sg_retrieval.search.model import Model

INDEX_DIRECTORY = RESULTS_DIRECTORY / "index"

logger = logging.getLogger(__name__)


def get_pack_path(plan: Plan) -> Path:
    return resolve_pack_path(plan.settings.pack)


def get_photo_directory(plan: Plan) -> Path:
    if plan.settings.photos is None:
        raise InputError("results/index needs photos. Name their directory with --config photos=DIRECTORY.")
    return Path(plan.settings.photos).resolve()


@cache
def get_index_plan(plan: Plan) -> Plan:
    """Return the plan that extracts features as the pack requires, whatever the preset is."""
    get_photo_directory(plan)
    model = Model(get_pack_path(plan), plan.settings.features.device)
    features = model.features.model_dump() | {"precision": plan.settings.features.precision}
    return plan.derive({"potentials": "open", "features": features}, revisions=model.revisions)


class Collection(NamedTuple):
    file_keys: dict[str, str]
    """By photo id, a digest that changes whenever the file does."""
    raw_files: dict[str, str]
    """The id of the photo that represents each RAW file."""


@cache
def scan_collection(plan: Plan) -> Collection:
    directory = get_photo_directory(plan)
    scan = list_photo_files(directory)
    check_index_location(directory, RESULTS_DIRECTORY)
    return Collection(
        dict(zip(scan.ids, compute_file_keys(directory, scan.ids), strict=True)), scan.raw_files
    )


def _get_dataset_path(plan: Plan, content_hash: str) -> str:
    return plan[stages.features].get_path(network=stages.SHARED_NETWORK, photo=content_hash)


def _get_own_path(plan: Plan, content_hash: str) -> str:
    return plan[index_features].get_path(prefix=content_hash[:2], photo=content_hash)


def find_region_path(plan: Plan, content_hash: str) -> str:
    """Return the path of a photo's row, or of the features already extracted from it for a dataset."""
    path = _get_dataset_path(plan, content_hash)
    return path if Path(path).exists() else _get_own_path(plan, content_hash)


def _list_extracted_hashes(plan: Plan) -> set[str]:
    directories = plan[index_features].directory, Path(_get_dataset_path(plan, "0")).parent
    file_names = (name for directory in directories for _, _, names in os.walk(directory) for name in names)
    return {name.removesuffix(".h5") for name in file_names}


def read_content_hashes(plan: Plan) -> dict[str, str]:
    """Map the id of each photo that a finished batch has read, in its present state, to its content hash."""
    hashes_by_key = dict(batches.read_receipts(plan[index_features].directory))
    file_keys = scan_collection(plan).file_keys
    return {photo_id: hashes_by_key[key] for photo_id, key in file_keys.items() if key in hashes_by_key}


def _describe_row_format(plan: Plan) -> list[str]:
    """Packs that agree in this share their rows."""
    model = Model(get_pack_path(plan))
    return [model.selection_digest.decode(), load_codec(model.pack.potentials.detector).digest.decode()]


index_features = Stage(
    "index_features",
    extract_index_row,
    # 256 subdirectories, since some file systems slow down with a million entries in one.
    {"output": "{prefix}/{photo}.h5"},
    upstream=[stages.models, stages.features],
    settings={"settings": "features"},
    get_key_values=_describe_row_format,
)
index = Stage(
    "index",
    assemble_index,
    # The index is updated in place under results/. This path only identifies its content in the record.
    {"output": "index"},
    upstream=[index_features],
    get_key_values=lambda plan: [
        compute_file_digest(get_pack_path(plan)),
        compute_digest([str(get_photo_directory(plan)), scan_collection(plan)]),
    ],
    data_settings=["photos", "pack", "features.precision"],
)
RESULT = Result("index", [INDEX_DIRECTORY.name], lambda plan: [get_index_plan(plan)[index].get_path()])


def _list_model_paths(plan: Plan) -> list[str]:
    return [plan[stages.models].get_path(model=model) for model in range(len(plan.model_revisions))]


@cache
def request_batches(plan: Plan, get_batch_size: Callable[[int], int], is_forced: bool) -> list[str]:
    """Return the receipts of the batches that cover each photo without a known hash or without features."""
    content_hashes = {} if is_forced else read_content_hashes(plan)
    extracted_hashes = _list_extracted_hashes(plan)
    pending = [
        (photo_id, key)
        for photo_id, key in scan_collection(plan).file_keys.items()
        if content_hashes.get(photo_id) not in extracted_hashes
    ]
    return [
        batches.write_request(plan[index_features].directory, batch, is_forced)
        for batch in batches.split_evenly(pending, get_batch_size(len(pending)))
    ]


def describe_batch(plan: Plan, models: list[str], receipt: str, log_path: Path, threads: int) -> None:
    keyed, directory = plan[index_features], get_photo_directory(plan)
    arguments = {"models": models, "pack_file": get_pack_path(plan), **keyed.arguments}

    def describe_photo(item: list[str], is_forced: bool) -> tuple[str, str] | None:
        photo_id, file_key = item
        try:
            content_hash = compute_content_hash(photo := directory / photo_id)
        except InputError as error:
            logger.warning("%s", error)  # It has no entry in the receipt, so the next run tries again.
            return None
        if is_forced or not Path(find_region_path(plan, content_hash)).exists():
            with jobs.report_failure(keyed.stage.name, photo, log_path):
                output = _get_own_path(plan, content_hash)
                keyed.stage.function(photo=photo, output=output, **arguments)
        return file_key, content_hash

    batches.run_batch(keyed.stage.name, describe_photo, receipt, log_path, threads)


def list_index_inputs(base_plan: Plan) -> list[str]:
    """Return the outputs of fetch_model, and a trigger if one is needed."""
    paths, (source,) = _list_model_paths(get_index_plan(base_plan)), RESULT.get_sources(base_plan)
    entry = ResultDirectory().entries.get(INDEX_DIRECTORY.name, {})
    is_current = entry.get("source") == source and entry["current"]
    is_damaged = (INDEX_DIRECTORY / DAMAGE_MARKER_FILE).exists()
    return (
        paths
        if is_current and not is_damaged
        else [*paths, write_trigger(base_plan, {INDEX_DIRECTORY.name: source})]
    )


class _RegionPaths(Mapping[str, str]):
    """`find_region_path` by content hash, called only for the photos that the index lacks."""

    def __init__(self, plan: Plan, content_hashes: Mapping[str, str]) -> None:
        self._plan, self._content_hashes = plan, content_hashes

    def __getitem__(self, content_hash: str) -> str:
        return find_region_path(self._plan, content_hash)

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(self._content_hashes.values()))

    def __len__(self) -> int:
        return len(set(self._content_hashes.values()))


def build_index(base_plan: Plan, log_path: Path) -> None:
    plan = get_index_plan(base_plan)
    collection, content_hashes = scan_collection(plan), read_content_hashes(plan)
    if not content_hashes:
        raise InputError(
            f"{get_photo_directory(plan)}: none of its photos can be read, so nothing was changed."
        )
    if omitted_ids := [photo_id for photo_id in collection.file_keys if photo_id not in content_hashes]:
        logger.warning(
            "%d photos, such as %s, were unreadable or changed during the run. The next run retries them.",
            len(omitted_ids),
            omitted_ids[0],
        )
    arguments = {
        "index_directory": INDEX_DIRECTORY,
        "photo_directory": get_photo_directory(plan),
        "content_hashes": content_hashes,
        "region_files": _RegionPaths(plan, content_hashes),
        "raw_files": collection.raw_files,
        "file_keys": collection.file_keys,
        "pack_file": get_pack_path(plan),
        "networks": list(map(get_model_path, _list_model_paths(plan))),
    }
    jobs.run_job(jobs.StageCall(index.name, index.function, arguments), {}, {}, {}, log_path)
    record_result(base_plan, INDEX_DIRECTORY.name, plan[index].get_path())
