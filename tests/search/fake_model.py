"""A pack and networks that detect colors, for tests that run the real `Index`.

A photo is divided into a 4 by 4 grid. Each cell is a box, and its color determines its object.
"""

import json
import re

import numpy as np
from PIL import ExifTags, Image

from sg_retrieval.core import store
from sg_retrieval.features.regions import Regions
from sg_retrieval.inference.factors.network import PAIR_FEATURE_COUNT, compute_pair_features
from sg_retrieval.models.open_vocabulary.embeddings import TextEmbeddings, list_box_phrases, list_captions
from sg_retrieval.models.open_vocabulary.likelihood_ratio import TERMS
from sg_retrieval.models.open_vocabulary.pack import (
    Classifiers,
    Detector,
    EmbeddingBasis,
    InstanceCalibrator,
    OpenPotentials,
    Pack,
    PairNetwork,
    ScoreWeights,
)
from sg_retrieval.parsing.inflection import singularize
from sg_retrieval.search.model import Model

GRID_SIZE, CELL_SIZE = 4, (20, 10)
COLORS = {"dog": (255, 0, 0), "sofa": (0, 255, 0), "cat": (0, 0, 255)}
NAMES, PREDICATES = tuple(COLORS), ("on", "under", "has")
AXES = [*NAMES, *PREDICATES]
SYNONYMS = {"puppy": "dog"}
BOX_CAPACITY = 20
"""More boxes than a photo has, so that rows are padded."""


def embed_text(text):
    words = {SYNONYMS.get(word, word) for word in map(singularize, re.findall(r"\w+", text))}
    return np.float32([singularize(axis) in words for axis in AXES])


def draw_photo(path, shade=0, taken=None, **cells_by_name):
    """Cells are (column, row). `shade` only makes the file distinct, and `taken` is its EXIF capture time."""
    cells = np.zeros((GRID_SIZE, GRID_SIZE, 3), np.uint8) + np.uint8(shade)
    for name, positions in cells_by_name.items():
        for column, row in positions:
            cells[row, column] = COLORS[name]
    exif = Image.Exif()
    if taken:
        exif[ExifTags.IFD.Exif] = {ExifTags.Base.DateTimeOriginal: taken}
    path.parent.mkdir(parents=True, exist_ok=True)
    size = GRID_SIZE * CELL_SIZE[0], GRID_SIZE * CELL_SIZE[1]
    Image.fromarray(cells).resize(size, Image.Resampling.NEAREST).save(path, "PNG", exif=exif)
    return path


def draw_album(directory):
    draw_photo(directory / "dog on sofa.png", dog=[(1, 1)], sofa=[(1, 2)])
    draw_photo(directory / "trip" / "sofa on dog.png", sofa=[(2, 0)], dog=[(2, 1)])
    draw_photo(directory / "two cats.png", cat=[(0, 0), (3, 3)])
    return directory


def extract_regions(photo):
    colors = np.array(photo.resize((GRID_SIZE, GRID_SIZE), Image.Resampling.NEAREST)).reshape(-1, 3) / 255
    rows, columns = np.divmod(np.arange(GRID_SIZE * GRID_SIZE), GRID_SIZE)
    boxes = np.float32([columns, rows, np.ones_like(rows), np.ones_like(rows)]).T / GRID_SIZE
    features = np.column_stack([10 * colors, np.zeros((len(boxes), 4)), np.full(len(boxes), -7)])
    return Regions(boxes.copy(), features.astype(np.float16), np.float16(colors.max(axis=0) / 100))


def encode_graph(graph):
    phrases, captions = list_box_phrases([graph]), list_captions([graph])
    vectors = np.float32(list(map(embed_text, phrases))).reshape(-1, len(AXES))
    caption_vectors = np.float32([embed_text(key)[: len(NAMES)] for key in captions]).reshape(-1, len(NAMES))
    return TextEmbeddings(tuple(phrases), vectors, tuple(captions), caption_vectors)


def encode_phrases(phrases):
    vectors = np.float32(list(map(embed_text, phrases))).reshape(-1, len(AXES))
    return TextEmbeddings(tuple(phrases), vectors, (), np.zeros((0, len(NAMES)), np.float32))


def install_fake_model(set_attribute=setattr):
    """Replace the networks. Return the list to which each described photo is appended."""
    described_photos = []

    def record_and_extract(_, photo):
        described_photos.append(photo)
        return extract_regions(photo)

    set_attribute(Model, "extract_regions", record_and_extract)
    set_attribute(Model, "encode_graph", lambda _, graph: encode_graph(graph))
    set_attribute(Model, "encode_phrases", lambda _, phrases: encode_phrases(phrases))
    return described_photos


def _build_basis(words):
    return EmbeddingBasis(words, np.zeros(len(AXES), np.float32), np.zeros((len(AXES), 0), np.float32))


def _build_pair_network():
    """Unit 0 is positive when the subject is above the object, and unit 1 when it is below."""
    upper, lower = np.float32([[0, 0, 0.25, 0.25]]), np.float32([[0, 0.25, 0.25, 0.25]])
    upward = (compute_pair_features(upper, lower) - compute_pair_features(lower, upper))[0]
    input_weights = np.zeros((32, PAIR_FEATURE_COUNT), np.float32)
    input_weights[:2] = np.outer([1, -1], upward / (upward @ upward))
    conditioning = np.zeros((len(PREDICATES) + 1, 65), np.float32)
    conditioning[:2, 32:34] = [[2, -2], [-2, 2]]
    vectors = np.array(list(map(embed_text, PREDICATES)))
    no_appearance = np.zeros((0, len(AXES) + 4), np.float32), np.zeros((len(conditioning), 0), np.float32)
    return PairNetwork(_build_basis(PREDICATES), vectors, input_weights, conditioning, *no_appearance)


def write_pack(directory, allow_missing=True, box_capacity=BOX_CAPACITY, name_gain=1):
    """`box_capacity` changes the box selection, and `name_gain` changes only the derived arrays."""
    networks = directory / "networks"
    networks.mkdir(parents=True, exist_ok=True)
    width = len(AXES) + 3
    detector = Detector(
        np.eye(len(AXES), len(AXES) + 1, dtype=np.float16),
        np.array(list(map(embed_text, NAMES))),
        np.zeros(width, np.float32),
        box_capacity,
    )
    names, attributes = (
        Classifiers(_build_basis(words), np.zeros((len(words) + 1, width + 1), np.float32), np.float32(gains))
        for words, gains in ((NAMES, [name_gain]), ((), [1, 0]))
    )
    potentials = OpenPotentials(
        detector,
        names,
        attributes,
        _build_pair_network(),
        np.eye(3, dtype=np.float32),
        NAMES,
        detector.name_vectors,
        np.zeros((0, 0), np.float16),
        names.weights[:0],
        InstanceCalibrator.build_prior(),
    )
    weights = dict.fromkeys(TERMS, 1.0) | {"missing_object": 5.0}
    score_weights = ScoreWeights(np.float32([list(weights.values())] * 2), np.zeros(4), allow_missing, 0.35)
    features = {"backbone": "owlvit", "photo_size": 64, "precision": "auto"}
    provenance = {
        "features": features | {"model": str(networks), "whole_photo_model": str(networks)},
        "revisions": ["0" * 40] * 2,
    }
    store.save_record(directory / "pack.h5", Pack(potentials, score_weights, json.dumps(provenance)))
    return directory / "pack.h5"
