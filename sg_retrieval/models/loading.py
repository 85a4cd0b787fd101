"""One fold's trained model, as a typed record of its files. Every model family implements `Model`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np
from jaxtyping import Float32

from sg_retrieval.core import store
from sg_retrieval.core.errors import InputError
from sg_retrieval.core.graph import SceneGraph
from sg_retrieval.datasets.annotation_reader import AnnotationReader
from sg_retrieval.datasets.records import Vocabulary
from sg_retrieval.features.regions import Regions
from sg_retrieval.inference.options import Inference
from sg_retrieval.models.closed_vocabulary.potentials import AppearanceModel, GeometryModel
from sg_retrieval.models.closed_vocabulary.scorer import ClosedVocabularyScorer
from sg_retrieval.models.open_vocabulary.embeddings import TextEmbeddings
from sg_retrieval.models.open_vocabulary.pack import Pack
from sg_retrieval.models.open_vocabulary.photo_batch import PhotoBatch
from sg_retrieval.models.open_vocabulary.scorer import OpenVocabularyScorer
from sg_retrieval.models.scorer import Scorer, score_graphs


class Model(Protocol):
    """Implementations are frozen dataclasses whose fields are all file paths."""

    SCORES_ARE_LOG_ODDS: ClassVar[bool] = False
    """Whether a score's sigmoid is the probability that the query is true of the photo."""

    def create_scorer(self, photos: Iterable[Regions], device: str) -> Scorer:
        """Return a scorer that builds grounding problems over `photos`."""

    def load_vocabulary(self) -> Vocabulary | None:
        """Return the only labels that the model scores, or None if it accepts any text."""
        return None

    def load_scorer(self, region_paths: Sequence[str], device: str) -> Scorer:
        return self.create_scorer((store.load_record(path, Regions) for path in region_paths), device)

    def score_graphs(
        self,
        graphs: Sequence[SceneGraph],
        region_paths: Sequence[str],
        inference: Inference,
        device: str,
        threads: int = 1,
    ) -> Float32[np.ndarray, "graphs photos"]:
        scores = score_graphs(self.load_scorer(region_paths, device), graphs, inference, threads)
        return scores.reshape(-1, len(region_paths))


@dataclass(frozen=True, slots=True)
class ClosedVocabularyModel(Model):
    annotations: str
    appearance: str
    geometry: str

    def load_vocabulary(self) -> Vocabulary:
        return AnnotationReader(self.annotations).vocabulary

    def create_scorer(self, photos: Iterable[Regions], device: str) -> Scorer:
        return ClosedVocabularyScorer(
            store.load_record(self.appearance, AppearanceModel),
            store.load_record(self.geometry, GeometryModel),
            self.load_vocabulary(),
            photos,
            device,
            is_cross_fitted=AnnotationReader(self.annotations).splits.folds > 1,
        )


@dataclass(frozen=True, slots=True)
class OpenVocabularyModel(Model):
    SCORES_ARE_LOG_ODDS: ClassVar[bool] = True

    query_embeddings: str
    pack: str

    def create_scorer(self, photos: Iterable[Regions], device: str) -> Scorer:
        pack = store.load_record(self.pack, Pack)
        embeddings = store.load_record(self.query_embeddings, TextEmbeddings)
        return OpenVocabularyScorer(
            pack, PhotoBatch.from_regions(pack.potentials, photos, device), embeddings
        )


@dataclass(frozen=True, slots=True)
class GivenScoresModel(Model):
    """Stands for the unknown method behind a score matrix that was computed elsewhere."""

    def create_scorer(self, photos: Iterable[Regions], device: str) -> Scorer:
        raise InputError("This result needs boxes, and a score matrix has none. Remove the setting scores.")


@dataclass(frozen=True, slots=True)
class WholePhotoModel(Model):
    """The baseline: the similarity of a photo's embedding to a graph's caption embedding."""

    query_embeddings: str

    def create_scorer(self, photos: Iterable[Regions], device: str) -> Scorer:
        raise InputError(
            "This result needs boxes, and potentials=whole_photo assigns none. Set potentials=open."
        )

    def score_graphs(
        self,
        graphs: Sequence[SceneGraph],
        region_paths: Sequence[str],
        inference: Inference,
        device: str,
        threads: int = 1,
    ) -> Float32[np.ndarray, "graphs photos"]:
        embeddings = store.load_record(self.query_embeddings, TextEmbeddings)
        photos = np.array(
            [store.load_field(path, Regions, "whole_photo") for path in region_paths], np.float32
        )
        return np.array([embeddings.compute_similarities(graph, photos) for graph in graphs]).reshape(
            -1, len(photos)
        )
