"""A score matrix that was computed elsewhere, brought into the order of our queries and gallery."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sg_retrieval.core import store
from sg_retrieval.core.arrays import check_matrix, read_arrays
from sg_retrieval.core.errors import InputError
from sg_retrieval.datasets.annotation_reader import load_gallery
from sg_retrieval.datasets.directory import PhotoNames
from sg_retrieval.evaluation.queries import list_gallery_ids, load_queries


def _read_ids(values: np.ndarray, location: str) -> list[str]:
    if values.ndim != 1 or values.dtype.kind not in "USOiu":
        raise InputError(
            f"{location} has shape {values.shape} and dtype {values.dtype}. Save a list of strings."
        )
    ids = [
        value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)
        for value in values.tolist()
    ]
    if duplicates := [name for name, count in Counter(ids).items() if count > 1]:
        raise InputError(f'{location} has "{duplicates[0]}" more than once. Keep one.')
    return ids


def _find_indices(expected_ids: Sequence[str], given_ids: list[str], location: str, remedy: str) -> list[int]:
    """Return the index in `given_ids` of each of `expected_ids`. Other entries are ignored."""
    indices = {name: index for index, name in enumerate(given_ids)}
    # An id that is matched exactly must not stand in for a similar one too.
    unclaimed_names = PhotoNames(indices.keys() - set(expected_ids))
    names = [name if name in indices else unclaimed_names.find_name(name, location) for name in expected_ids]
    claim_counts = Counter(names)
    missing_ids = [
        expected
        for expected, name in zip(expected_ids, names, strict=True)
        if not name or claim_counts[name] > 1
    ]
    if missing_ids:
        raise InputError(
            f'{location} lacks {len(missing_ids):,} of {len(names):,} ids, such as "{missing_ids[0]}". '
            + remedy
        )
    return [indices[str(name)] for name in names]


def import_scores(annotations: str, queries: str, path: Path, output: str) -> None:
    """Write the rows and columns of the matrix in `path` as the only shard of the gallery."""
    arrays = read_arrays(path, ("scores", "query_ids", "photo_ids"))
    query_ids, photo_ids = (_read_ids(arrays[name], f"{path}: {name}") for name in ("query_ids", "photo_ids"))
    check_matrix(
        arrays["scores"], (len(query_ids), len(photo_ids)), f"{path}: scores", "query_ids by photo_ids"
    )
    rows = _find_indices(
        [query.id for query in load_queries(queries)],
        query_ids,
        f"{path}: query_ids",
        "Table 1 needs a row for each line of results/queries.jsonl, and query_set.csv for query_set's.",
    )
    columns = _find_indices(
        list_gallery_ids(load_gallery(annotations)),
        photo_ids,
        f"{path}: photo_ids",
        "Add a column for each test photo of results/photos.jsonl.",
    )
    # A narrower type could turn distinct scores into ties.
    scores = arrays["scores"][np.ix_(rows, columns)].astype(np.result_type(arrays["scores"], np.float32))
    if len(nan_indices := np.argwhere(np.isnan(scores))):
        row, column = nan_indices[0]
        raise InputError(
            f'{path}: the score of query "{query_ids[rows[row]]}" and photo "{photo_ids[columns[column]]}" '
            "is NaN. Use -inf for a photo that was not scored."
        )
    store.write_hdf5(output, "shard scores", scores=scores)
