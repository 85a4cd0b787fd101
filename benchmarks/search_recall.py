"""Measure how much of the exhaustive top 10 a search of a large index keeps, for each kind of query.

The reference is saved beside the index, since 72 queries take 15 CPU minutes on a million photos.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.search_queries import DEVELOPMENT_QUERIES, HELD_OUT_QUERIES
from sg_retrieval import Index, parse
from sg_retrieval.models.open_vocabulary.embeddings import TextEmbeddings
from sg_retrieval.models.open_vocabulary.scorer import OpenVocabularyScorer
from sg_retrieval.search.index import INFERENCE, SHORTLIST
from sg_retrieval.search.snapshot import Snapshot, SnapshotReader

TOP = 10
BATCH_SIZE = 500

type Reference = dict[str, dict[str, float]]
"""For each query, the scores of the best photos by id."""


def get_reference_path(index_directory: Path) -> Path:
    return index_directory.with_name(f"{index_directory.name}.reference.json")


def compute_reference(snapshot: Snapshot, texts: Sequence[str]) -> Reference:
    """Score every photo in full. All of `texts` share one pass, and each name's instances."""
    graphs, indices = [parse(text).graph for text in texts], snapshot.gallery.distinct_indices
    encoded, parts = list(map(snapshot.model.encode_graph, graphs)), []
    embeddings = TextEmbeddings(
        tuple(phrase for part in encoded for phrase in part.phrases),
        np.vstack([part.phrase_vectors for part in encoded]),
        tuple(caption for part in encoded for caption in part.captions),
        np.vstack([part.caption_vectors for part in encoded]),
    )
    for start in range(0, len(indices), BATCH_SIZE):
        photos = snapshot.gallery.load_batch(indices[start : start + BATCH_SIZE]).photos
        scorer = OpenVocabularyScorer(snapshot.model.pack, photos, embeddings)
        parts.append(np.array(scorer.score_photos(graphs, INFERENCE), np.float32))
    return {
        text: {
            snapshot.gallery.get_id(indices[best]): float(scores[best]) for best in np.argsort(-scores)[:TOP]
        }
        for text, scores in zip(texts, np.hstack(parts), strict=True)
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.search_recall", description=__doc__)
    parser.add_argument("index", type=Path)
    parser.add_argument("--development", action="store_true", help="instead of the held-out queries")
    parser.add_argument("--shortlist", type=int, default=SHORTLIST)
    arguments = parser.parse_args()
    queries = DEVELOPMENT_QUERIES if arguments.development else HELD_OUT_QUERIES
    path = get_reference_path(arguments.index)
    reference = json.loads(path.read_bytes()) if path.exists() else {}
    if missing := [text for texts in queries.values() for text in texts if text not in reference]:
        reader = SnapshotReader(arguments.index)
        reference |= reader.read_snapshot(lambda snapshot: compute_reference(snapshot, missing))
        path.write_text(json.dumps(reference))
    index = Index(arguments.index, shortlist=arguments.shortlist)
    for kind, texts in queries.items():
        counts, losses = [], []
        for text in texts:
            matches = index.search(text, TOP)
            counts.append(sum(match.photo in reference[text] for match in matches))
            losses.append(np.mean([*reference[text].values()]) - np.mean([match.score for match in matches]))
        print(
            f"{kind:14}{np.mean(counts) / TOP:7.1%}",
            counts,
            f"mean score lost {np.mean(losses):.3f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
