"""Compare the scan of whole-photo sketches with Faiss, on an index that has a reference of search_recall.py.

A vector index returns only the most similar photos, so this counts the exhaustive results among those.
"""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path

import faiss
import numpy as np

from benchmarks.search_recall import get_reference_path
from sg_retrieval import parse
from sg_retrieval.search.candidate_selection import THIRD_STAGE_FACTOR
from sg_retrieval.search.index import SHORTLIST
from sg_retrieval.search.ranking import preload_sketches
from sg_retrieval.search.sketch_scan import WholePhotoMatrix
from sg_retrieval.search.snapshot import SnapshotReader

FACTORIES = ("SQ4", "PQ192x4fs", "IVF256,SQ4")
TRAINING_SIZE, PROBE_COUNT = 10_000, 26
COUNT = THIRD_STAGE_FACTOR * SHORTLIST


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.search_vector_index", description=__doc__)
    parser.add_argument("index", type=Path)
    directory = parser.parse_args().index
    snapshot = SnapshotReader(directory).read_snapshot(lambda snapshot: snapshot)
    gallery, reference = snapshot.gallery, json.loads(get_reference_path(directory).read_bytes())
    groups = gallery.group_rows(gallery.distinct_indices)
    preload_sketches(gallery, 1)
    vectors = {}
    for text in reference:
        graph = parse(text).graph
        vectors[text] = snapshot.model.encode_graph(graph).get_caption_vector(graph.caption)

    def print_method(label: str, search: Callable[[np.ndarray], np.ndarray]) -> None:
        search(next(iter(vectors.values())))
        start = time.process_time()
        results = {text: search(vector) for text, vector in vectors.items()}
        duration = (time.process_time() - start) / len(vectors)
        kept = [
            np.isin([gallery.find_id(photo) for photo in reference[text]], results[text]) for text in results
        ]
        print(f"{label:12} CPU {1000 * duration:5.1f} ms; top 10 in its best {COUNT:,}: {np.mean(kept):.0%}")

    print_method("Scan", lambda vector: np.argpartition(-(WholePhotoMatrix(groups) @ vector), COUNT)[:COUNT])
    photos = np.concatenate(
        [segment.read_records(rows)["whole_photos"].astype(np.float32) for segment, rows in groups]
    )
    faiss.omp_set_num_threads(1)
    for factory in FACTORIES:
        index = faiss.index_factory(photos.shape[1], factory, faiss.METRIC_INNER_PRODUCT)
        index.train(photos[:TRAINING_SIZE])
        index.add(photos)
        if factory.startswith("IVF"):
            index.nprobe = PROBE_COUNT
        print_method(factory, lambda vector, index=index: index.search(vector[None], COUNT)[1][0])


if __name__ == "__main__":
    main()
