"""From graphs to the vectors of their texts."""

import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from sg_retrieval.config.schema import Features
from sg_retrieval.core.graph import SceneGraph
from sg_retrieval.features.hub import get_model_path
from sg_retrieval.models.open_vocabulary.embeddings import TextEmbeddings, list_box_phrases, list_captions

MAX_CACHED_TEXTS = 20_000
# Chunks are split by phrase count, so the longest can exceed the mean.
CHUNK_FILL = 0.9

type Embed = Callable[[Sequence[str]], np.ndarray]


class _CachedEncoder:
    def __init__(self, embed: Embed) -> None:
        self._embed = embed
        self._vectors: dict[str, np.ndarray] = {}

    def embed_texts(self, texts: Sequence[str]) -> dict[str, np.ndarray]:
        if len(self._vectors) > MAX_CACHED_TEXTS:
            self._vectors.clear()
        if missing := sorted(set(texts) - self._vectors.keys()):
            self._vectors.update(zip(missing, self._embed(missing), strict=True))
        return {text: self._vectors[text] for text in texts}


def _normalize_vector(vector: np.ndarray) -> np.ndarray:
    return vector / np.linalg.norm(vector)


class GraphEncoder:
    """Encodes each text once. It is not thread-safe."""

    def __init__(
        self, detector: Path, whole_photo: Path, precision: str, thread_count: int | None = None
    ) -> None:
        """`detector` and `whole_photo` are the directories of OWL-ViT and SigLIP."""
        from sg_retrieval.features.text_encoders import CaptionEncoder, PhraseEncoder

        # A session loads without the GIL, so it overlaps with the other encoder's session and tokenizer.
        with ThreadPoolExecutor(1) as pool:
            caption_encoder = pool.submit(CaptionEncoder, whole_photo, precision, thread_count)
            self.phrase_encoder = PhraseEncoder(detector, precision, thread_count)
        self.caption_encoder = caption_encoder.result()
        self._phrases = _CachedEncoder(self.phrase_encoder.embed)
        self._captions = _CachedEncoder(self.caption_encoder.embed)

    def _split_chunks(self, phrases: list[str]) -> list[str]:
        """Join `phrases` into as few texts as fit the encoder."""
        capacity = CHUNK_FILL * self.caption_encoder.max_token_count
        count = math.ceil(self.caption_encoder.count_tokens(", ".join(phrases)) / capacity)
        return [
            ", ".join(chunk) for chunk in np.array_split(np.array(phrases, str), min(count, len(phrases)))
        ]

    def encode_graphs(
        self, graphs: Sequence[SceneGraph], extra_phrases: Iterable[str] = ()
    ) -> TextEmbeddings:
        phrases = self._phrases.embed_texts(sorted({*list_box_phrases(graphs), *extra_phrases}))
        captions = {
            key: list(map(self._split_chunks, wordings)) for key, wordings in list_captions(graphs).items()
        }
        chunks = self._captions.embed_texts(
            [chunk for wordings in captions.values() for wording in wordings for chunk in wording]
        )
        caption_vectors = [
            np.mean(
                [
                    _normalize_vector(np.sum([chunks[chunk] for chunk in wording], axis=0))
                    for wording in wordings
                ],
                axis=0,
            )
            for wordings in captions.values()
        ]
        return TextEmbeddings(
            tuple(phrases),
            np.array(list(phrases.values()), np.float32).reshape(-1, self.phrase_encoder.width),
            tuple(captions),
            np.array(caption_vectors, np.float32).reshape(-1, self.caption_encoder.width),
        )


def load_graph_encoder(models: list[str], settings: Features) -> GraphEncoder:
    """Return the encoder of a one-core workflow job. `models` are the records of fetched models."""
    detector, whole_photo = map(get_model_path, models)
    return GraphEncoder(detector, whole_photo, settings.precision, thread_count=1)
