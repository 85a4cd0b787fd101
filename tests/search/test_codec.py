from pathlib import Path

import numpy as np
import pytest

from sg_retrieval.core import store
from sg_retrieval.features.regions import Regions
from sg_retrieval.search.codec import BASIS_FILE, Codec, FeatureBasis, load_codec
from sg_retrieval.search.gallery import GalleryBatch
from sg_retrieval.search.model import DEFAULT_PACK, Model
from sg_retrieval.search.segments import summarize_records


@pytest.fixture(scope="module")
def model():
    return Model(DEFAULT_PACK)


def encode_photos(codec, features):
    photos = (Regions(np.ones((len(values), 4)), values, np.ones(768)) for values in features)
    return np.concatenate(list(map(codec.encode_regions, photos)))


def build_batch(codec, features):
    records = encode_photos(codec, features)
    return GalleryBatch(Path(), [""] * len(records), codec, records, np.zeros(len(records)))


@pytest.mark.parametrize("term_count", [1, 7])
def test_codec_without_basis_keeps_eight_bits_of_each_feature_at_any_scale(term_count):
    rng, scales = np.random.default_rng(term_count), np.geomspace(1e-3, 1e2, 37)
    features = [np.float32((rng.uniform(-1, 1, (count, 37)) + 20) * scales) for count in (5, 12, 1)]
    batch = build_batch(Codec(12), features)
    weights = np.float32(rng.choice([-1, 1], (term_count, 37)) / scales)
    # Each feature has an error of at most 1/255, and the errors mostly cancel.
    assert batch.photos.project(weights) == pytest.approx(weights @ np.concatenate(features).T, abs=0.05)
    for photo, expected in enumerate(features):
        assert batch.get_regions(photo).features / scales == pytest.approx(expected / scales, abs=1 / 250)


def test_codec_with_basis_keeps_four_bits_of_each_coordinate(model):
    rng, basis = np.random.default_rng(0), store.load_record(BASIS_FILE, FeatureBasis)
    decoder = basis.decoder.astype(float)
    coordinates = [rng.uniform(-1, 1, (count, len(decoder))) for count in (96, 1, 40, 96, 96, 7)]
    batch = build_batch(
        load_codec(model.pack.potentials.detector), [x @ decoder + basis.mean for x in coordinates]
    )
    decoded = np.concatenate([batch.get_regions(photo).features for photo in range(len(coordinates))])
    actual = np.linalg.lstsq(decoder.T, (decoded - basis.mean).T)[0].T
    assert actual == pytest.approx(np.concatenate(coordinates), abs=1 / 15 + 0.01)
    weights = model.pack.potentials.vocabulary_weights[:5, :-1]
    assert batch.photos.project(weights) == pytest.approx(weights @ decoded.T, abs=1e-3)


def test_basis_of_stored_rows_is_unchanged(model):
    """Segments record this digest, so another basis needs a migration."""
    assert load_codec(model.pack.potentials.detector).digest == b"eb3fb1391439c16b"


def test_thousand_photos_take_at_most_32_megabytes_with_their_pack(model):
    records = encode_photos(load_codec(model.pack.potentials.detector), [np.zeros((96, 771))])
    row_size = records.itemsize + summarize_records(model, records).itemsize
    assert 1000 * row_size + DEFAULT_PACK.stat().st_size < 31.5e6
