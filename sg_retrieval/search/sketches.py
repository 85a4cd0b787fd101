"""Sketches: the 3 KB of each photo from which a large index selects its candidates."""

from functools import cache, lru_cache

import numpy as np
from jaxtyping import Bool, Float32, Int16, UInt8

from sg_retrieval.models.linear import sigmoid
from sg_retrieval.models.open_vocabulary.instances import MIN_LOGIT, build_name_context
from sg_retrieval.models.open_vocabulary.likelihood_ratio import count_expected_names
from sg_retrieval.models.open_vocabulary.pack import EVEN_ODDS_LOGIT, OpenPotentials
from sg_retrieval.search.codec import Records, load_codec, pack_nibbles, quantize_columns, stack_fields

SKETCH_VERSION = 2
"""Increment this when `build_sketches` changes its result."""
MAX_UNSKETCHED_PHOTOS = 1500
"""A default search scores every photo of an index up to this size."""
DETECTION_BLOCKS = "names", "logits", "boxes", "appearance"
WHOLE_PHOTO_BLOCKS = "whole_photos", "lows", "steps"
DETECTION_COUNT, NAMES_PER_DETECTION = 48, 4
APPEARANCE_AXES, APPEARANCE_ZERO, CODES_PER_DEVIATION = 4, 128, 24
CODES_PER_NAT, CODES_PER_INSTANCE, MAX_BYTE = 10, 16, 255
LOGITS = (MIN_LOGIT + np.arange(MAX_BYTE + 1) / CODES_PER_NAT).astype(np.float32)
"""The logit that each byte stands for."""


def _convert_to_bytes(values: np.ndarray) -> np.ndarray:
    return np.rint(values).clip(0, MAX_BYTE).astype(np.uint8)


def encode_logits(logits: np.ndarray) -> np.ndarray:
    return _convert_to_bytes((logits - MIN_LOGIT) * CODES_PER_NAT)


@cache
def _build_probability_table() -> UInt8[np.ndarray, " bit_patterns"]:
    """Return the encoded logit of each float16 from 0 to 1, indexed by its bits."""
    probabilities = np.arange(np.float16(1).view(np.uint16) + 1, dtype=np.uint16).view(np.float16)
    with np.errstate(divide="ignore"):
        return encode_logits(np.log(probabilities, dtype=float) - np.log1p(-probabilities, dtype=float))


def _encode_probabilities(probabilities: np.ndarray) -> np.ndarray:
    return _build_probability_table()[probabilities.astype(np.float16).view(np.uint16)]


@lru_cache(maxsize=1)
def _list_covers(vocabulary: tuple[str, ...]) -> list[Bool[np.ndarray, " vocabulary"]]:
    return [build_name_context(name, vocabulary, np.zeros(0), True).covers for name in vocabulary]


@lru_cache(maxsize=1)
def find_appearance_axes(potentials: OpenPotentials) -> Float32[np.ndarray, "axes width"]:
    """Return the weights of the principal components of all relationships' appearance terms.

    They are orthonormal on the coordinates of a codec, or zero if the terms span fewer dimensions.
    """
    network = potentials.pairs
    parameters = network.predicates.encode_words(network.predicates.words, network.predicate_vectors)
    ends = np.vstack(np.hsplit(parameters @ network.appearance_conditioning, 2))
    weights = np.pad(ends @ network.appearance_basis[:, :-1], ((0, APPEARANCE_AXES), (0, 0)))
    left, values, _ = np.linalg.svd(
        load_codec(potentials.detector).encode_weights(weights)[0], full_matrices=False
    )
    axes = ((left / np.where(values > 1e-3, values, np.inf)).T @ weights)[:APPEARANCE_AXES]
    # The sign of a singular vector differs between machines, and stored sketches must not.
    return axes * np.sign(np.take_along_axis(axes, np.abs(axes).argmax(axis=1)[:, None], 1))


def _encode_appearance(
    potentials: OpenPotentials, records: Records
) -> UInt8[np.ndarray, "photos boxes axes"]:
    codec, axes = load_codec(potentials.detector), find_appearance_axes(potentials)
    deviations = codec.project_records(records, axes) - codec.encode_weights(axes)[1]
    return _convert_to_bytes(APPEARANCE_ZERO + CODES_PER_DEVIATION * deviations)


def _build_detections(
    potentials: OpenPotentials, records: Records, summaries: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the columns of the boxes that best fit any name, in descending order of that logit."""
    best_logits = summaries["top_name_logits"][..., 0].astype(np.float32)
    is_padding = np.arange(best_logits.shape[1]) >= records["box_counts"][:, None]
    best_logits[is_padding] = -np.inf
    selected = np.arange(len(records))[:, None], np.argsort(-best_logits, axis=1)[:, :DETECTION_COUNT]
    logits = summaries["top_name_logits"][selected][..., :NAMES_PER_DETECTION].astype(np.float32)
    logits[is_padding[selected]] = MIN_LOGIT
    columns = {
        "names": summaries["top_name_indices"][selected][..., :NAMES_PER_DETECTION],
        "logits": encode_logits(logits),
        "boxes": _convert_to_bytes(MAX_BYTE * records["boxes"][selected]),
        "appearance": _encode_appearance(potentials, records)[selected],
    }
    if "color_log_probabilities" in (summaries.dtype.names or ()):
        probabilities = np.exp(summaries["color_log_probabilities"][selected], dtype=np.float32)
        columns["colors"] = np.moveaxis(_encode_probabilities(probabilities), 2, 0)
    return columns


def _compute_name_logits(
    vocabulary: tuple[str, ...], records: Records, summaries: np.ndarray
) -> UInt8[np.ndarray, "vocabulary photos"]:
    """As in `find_instances`, a synonym or a subtype counts only where it is among a box's top names."""
    names, photo_count = summaries["top_name_indices"], len(records)
    codes = encode_logits(summaries["top_name_logits"].astype(np.float32))
    codes[np.arange(names.shape[1]) >= records["box_counts"][:, None]] = 0
    listed = np.zeros((len(vocabulary), photo_count), np.uint8)
    np.maximum.at(listed.ravel(), _compute_cells(names).ravel(), codes.ravel())
    covered = [listed[covers].max(axis=0) for covers in _list_covers(vocabulary)]
    return np.maximum(covered, _encode_probabilities(summaries["presence"]).T)


def _compute_cells(names: Int16[np.ndarray, "photos boxes top"]) -> np.ndarray:
    """Return the flat index of each name in an array with a row per name and a column per photo."""
    return names.astype(np.int64) * len(names) + np.arange(len(names))[:, None, None]


def _count_names(
    vocabulary: tuple[str, ...], names: np.ndarray, logits: np.ndarray
) -> UInt8[np.ndarray, "vocabulary photos"]:
    """Return the expected number of detections whose best name each name covers."""
    existence = CODES_PER_INSTANCE * sigmoid(LOGITS - EVEN_ODDS_LOGIT)[logits[..., 0]]
    counts = np.bincount(
        _compute_cells(names[..., :1]).ravel(), existence.ravel(), len(vocabulary) * len(names)
    ).reshape(len(vocabulary), -1)
    return np.array([_convert_to_bytes(counts[covers].sum(axis=0)) for covers in _list_covers(vocabulary)])


def build_sketches(
    potentials: OpenPotentials, records: Records, summaries: np.ndarray
) -> dict[str, np.ndarray]:
    """Return a segment's columns.

    `blocks` is one row with all that most queries need, so that it takes one read and one checksum.
    `name_statistics` has two rows per name: its best logit, then its count. `colors` has a row per color.
    """
    whole_photos = records["whole_photos"].astype(np.float32)
    whole_photos = np.pad(whole_photos, ((0, 0), (0, whole_photos.shape[1] % 2)))
    lows, steps, codes = quantize_columns(whole_photos, 15, np.float32)
    detections = _build_detections(potentials, records, summaries)
    name_logits = _compute_name_logits(potentials.vocabulary, records, summaries)
    name_counts = _count_names(potentials.vocabulary, detections["names"], detections["logits"])
    colors = {"colors": detections.pop("colors")} if "colors" in detections else {}
    clutter = np.log(count_expected_names(potentials, summaries["presence"]))
    # Wider types come first, which aligns every field.
    blocks = {
        "clutter": clutter,
        "lows": lows,
        "steps": steps,
        **detections,
        "whole_photos": pack_nibbles(codes),
    }
    return colors | {
        "blocks": stack_fields({name: block[None] for name, block in blocks.items()}),
        "name_statistics": np.stack([name_logits, name_counts], axis=1).reshape(-1, len(records)),
    }
