"""Building an index in the workflow: the job that describes one photo, and the job that collects them."""

import logging
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path

from sg_retrieval.config.schema import Features
from sg_retrieval.core import store
from sg_retrieval.core.errors import InputError
from sg_retrieval.core.photo_files import (
    compute_content_hash,
)
from sg_retrieval.core.photos import open_photo
from sg_retrieval.features.extraction import get_shared_backbone
from sg_retrieval.features.hub import get_model_path
from sg_retrieval.features.regions import Regions
from sg_retrieval.search.builder import (
    build_manifest,
    build_row,
    check_pack_replacement,
    encode_photo,
    find_new_photos,
)
from sg_retrieval.search.codec import Records, concatenate_records
from sg_retrieval.search.manifest import (
    Manifest,
    check_same_collection,
    lock_index,
    read_previous_manifest,
    write_manifest,
)
from sg_retrieval.search.model import Model
from sg_retrieval.search.photo_table import format_hash, parse_hashes
from sg_retrieval.search.segment_writer import MERGE_THRESHOLDS, SegmentWriter, update_segments
from sg_retrieval.search.segments import IncompatiblePackError, list_segment_files

UNREADABLE_KIND, ROW_KIND = "unreadable photo", "index row"
STAGING_DIRECTORY = ".staging"

logger = logging.getLogger(__name__)


@lru_cache(maxsize=1)
def _load_model(pack_file: Path) -> Model:
    return Model(pack_file)


def extract_index_row(
    models: list[str], photo: Path, pack_file: Path, settings: Features, output: str
) -> None:
    """Write one photo's row. For a damaged photo, record the cause, so that the other jobs continue.

    The row suits every pack with the same `Model.selection_digest` as `pack_file`.
    """

    def record_cause(error: InputError) -> None:
        compute_content_hash(photo)  # An I/O error may be transient, so it fails the job and is not cached.
        store.write_hdf5(output, UNREADABLE_KIND, cause=str(error).removeprefix(f"{photo}: "))

    try:
        pixels = open_photo(photo, settings.photo_size)
    except InputError as error:
        return record_cause(error)
    regions = get_shared_backbone(tuple(map(get_model_path, models)), settings).describe(pixels, None)
    model = _load_model(Path(pack_file))
    try:
        record = encode_photo(model, "", photo, regions)
    except InputError as error:
        return record_cause(error)
    store.write_hdf5(output, ROW_KIND, record=record, selection_digest=model.selection_digest.decode())


def _load_row(model: Model, content_hash: str, path: Path, job_output: str) -> Records | None:
    try:
        stored = store.read_hdf5(job_output, ROW_KIND)
    except store.DamagedFileError:
        with suppress(InputError):
            logger.warning("%s: %s", path, store.read_hdf5(job_output, UNREADABLE_KIND)["cause"])
            return None
        return build_row(model, content_hash, path, store.load_record(job_output, Regions))
    if stored["selection_digest"] != model.selection_digest.decode():
        raise InputError(
            f"{job_output}: was written for other boxes than those of {model.pack_file}. Delete it."
        )
    stored["record"]["content_hashes"] = content_hash
    return stored["record"]


def _add_region_files(
    writer: SegmentWriter, model: Model, manifest: Manifest, region_files: Mapping[str, str]
) -> None:
    def load_position(position: int) -> Records | None:
        content_hash = format_hash(manifest.photos.hash_values[position])
        path = Path(manifest.photo_directory, manifest.photos.ids.get_text(position))
        try:
            return _load_row(model, content_hash, path, region_files[content_hash])
        except store.DamagedFileError as error:
            # Another type, since this damage is no reason to verify the index.
            raise InputError(f"{error} Delete it, and run the workflow again.") from error

    positions = find_new_photos(manifest.photos, writer.hash_values)
    rows = (row for row in map(load_position, positions) if row is not None)
    # The jobs' files outlast an interruption, so segments are written at full size and never merged.
    while chunk := list(islice(rows, MERGE_THRESHOLDS[-1])):
        chunk[:] = [concatenate_records(chunk)]
        writer.add_records(chunk.pop())
    writer.compact_segments()


def assemble_index(
    index_directory: Path,
    photo_directory: Path,
    content_hashes: Mapping[str, str],
    region_files: Mapping[str, str],
    pack_file: Path,
    networks: Sequence[Path],
    raw_files: Mapping[str, str] | None = None,
    file_keys: Mapping[str, str] | None = None,
) -> None:
    """Update an index in place from the files of `extract_index_row` or of `Regions`, by content hash.

    `file_keys`, by photo id, spare a later `update_index` from hashing the photos again.
    If `pack_file` selects other boxes, the segments are replaced, but only once the new ones are complete.
    """
    model = Model(pack_file, networks=networks)
    with lock_index(index_directory):
        previous = read_previous_manifest(index_directory)
        ids, hash_values = list(content_hashes), parse_hashes(content_hashes.values())
        keys = parse_hashes(map(file_keys.__getitem__, ids)) if file_keys else None
        manifest = build_manifest(
            photo_directory, ids, hash_values, keys, raw_files or {}, [], model, previous
        )
        check_same_collection(index_directory, previous, manifest, prune=False)

        def update(writer: SegmentWriter) -> None:
            write_manifest(index_directory, manifest, pack_file)
            _add_region_files(writer, model, manifest, region_files)

        try:
            check_pack_replacement(index_directory, previous, model)
            update_segments(index_directory, model, update)
        except IncompatiblePackError:
            staging_directory = index_directory / STAGING_DIRECTORY
            shutil.rmtree(staging_directory, ignore_errors=True)
            _add_region_files(SegmentWriter(staging_directory, model), model, manifest, region_files)
            outdated_files = list_segment_files(index_directory)
            for path in staging_directory.glob("*/*.h5"):
                (index_directory / path.parent.name).mkdir(exist_ok=True)
                path.move_into(index_directory / path.parent.name)
            write_manifest(index_directory, manifest, pack_file)
            for path in outdated_files:
                path.unlink()
            shutil.rmtree(staging_directory, ignore_errors=True)
            SegmentWriter(index_directory, model).compact_segments()
