"""Generate a large index from small real ones. It measures speed and candidate selection, not accuracy.

A tile is half of a real photo's boxes, with noise on each box's features. A generated photo is two tiles
side by side or one above the other, each mirrored or not and of a random size. Its whole-photo vector is a
noisy mean of theirs, and one random vector is added to the features of all its boxes, so no two are alike.

Computing a million photos' summaries would take half an hour, so they are updated from those of the tiles.
That is exact, except that a box keeps the four best names of its tile.
"""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.search_accuracy import load_index
from sg_retrieval.features.regions import Regions
from sg_retrieval.models.linear import sigmoid
from sg_retrieval.search.codec import load_codec, pack_nibbles
from sg_retrieval.search.manifest import lock_index, read_manifest, write_manifest
from sg_retrieval.search.model import Model
from sg_retrieval.search.photo_table import PhotoTable, parse_hashes
from sg_retrieval.search.segment_writer import MERGE_THRESHOLDS, SegmentWriter
from sg_retrieval.search.segments import summarize_records

TILES_PER_PHOTO = 2
BOX_NOISE, PHOTO_NOISE, WHOLE_PHOTO_NOISE = 0.15, 0.1, 0.3
"""As fractions of each coordinate's standard deviation."""
CLEAR_BOX_COUNT = 24
"""A tile has this many of its photo's first boxes, which hold most objects, and a sample of the others."""
CODE_STEP, CODE_LOW = 0.75, -5.625
"""The tiles of one row must share their ranges."""
ALBUM_SIZE = 500


class PhotoGenerator:
    def __init__(self, model: Model, photos: Sequence[Regions], rng: np.random.Generator) -> None:
        potentials, self._rng = model.pack.potentials, rng
        self._codec = load_codec(potentials.detector)
        self._tile_size = self._codec.box_capacity // 2
        full_photos = [photo for photo in photos if len(photo.boxes) == self._codec.box_capacity]
        self._tiles = np.concatenate([self._cut_tile(photo) for photo in full_photos * TILES_PER_PHOTO])
        self._summaries = summarize_records(model, self._tiles)
        presence = self._summaries["presence"].astype(np.float32).clip(1e-7, 0.9997)
        self._presence_logits = np.log(presence / (1 - presence))
        self._whole_photos = self._tiles["whole_photos"].astype(np.float32)
        self._name_weights, _ = self._codec.encode_weights(potentials.vocabulary_weights[:, :-1])
        self._color_axes = np.linalg.qr(self._codec.encode_weights(potentials.color_weights[:, :-1])[0].T).Q

    def _sample_noise(self, *shape: int) -> np.ndarray:
        """Return uniform values with a standard deviation of 1, which are cheaper than normal ones."""
        return (self._rng.random(shape, np.float32) - 0.5) * 12**0.5

    def _cut_tile(self, photo: Regions) -> np.ndarray:
        others = self._rng.permutation(np.arange(CLEAR_BOX_COUNT, len(photo.boxes)))
        kept = np.r_[:CLEAR_BOX_COUNT, others][: self._tile_size]
        tile = self._codec.encode_regions(Regions(photo.boxes[kept], photo.features[kept], photo.whole_photo))
        coordinates = self._codec.encode_features(photo.features[kept])
        coordinates += BOX_NOISE * self._sample_noise(*coordinates.shape)
        codes = np.rint((coordinates - CODE_LOW) / CODE_STEP).clip(0, 15).astype(np.uint8)
        tile["codes"][0, : len(kept)], tile["lows"], tile["steps"] = pack_nibbles(codes), CODE_LOW, CODE_STEP
        return tile

    def _arrange_boxes(self, boxes: np.ndarray) -> np.ndarray:
        """`boxes` has the axes photos, tiles, boxes and coordinates."""
        is_mirrored = self._rng.random((len(boxes), 2, 1)) < 0.5
        boxes[..., 0] = np.where(is_mirrored, 1 - boxes[..., 0] - boxes[..., 2], boxes[..., 0])
        photos, axes = np.arange(len(boxes)), self._rng.integers(0, 2, len(boxes))
        splits = self._rng.uniform(0.25, 0.75, len(boxes))
        scales, offsets = (
            np.ones((len(boxes), 2, 1, 4), np.float32),
            np.zeros((len(boxes), 2, 1, 4), np.float32),
        )
        scales[photos, :, 0, axes] = scales[photos, :, 0, axes + 2] = np.column_stack([splits, 1 - splits])
        offsets[photos, 1, 0, axes] = splits
        return (boxes * scales + offsets).reshape(len(boxes), -1, 4)

    def generate_photos(self, content_hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the records and the summaries of new photos."""
        count, size = len(content_hashes), self._tile_size
        pairs = self._rng.integers(0, len(self._tiles), (count, 2))
        records, summaries = np.empty(count, self._tiles.dtype), np.empty(count, self._summaries.dtype)

        def gather_tiles(values: np.ndarray) -> np.ndarray:
            return values[:, :size][pairs].reshape(count, 2 * size, -1)

        shifts = PHOTO_NOISE * self._sample_noise(count, len(self._color_axes))
        shifts -= shifts @ self._color_axes @ self._color_axes.T
        records["content_hashes"], records["sizes"], records["box_counts"] = (
            content_hashes,
            (1600, 1200),
            2 * size,
        )
        records["codes"], records["lows"] = gather_tiles(self._tiles["codes"]), CODE_LOW + shifts
        records["steps"] = np.float16(CODE_STEP)
        records["boxes"] = self._arrange_boxes(self._tiles["boxes"][:, :size][pairs])
        whole_photos = self._whole_photos[pairs].mean(axis=1)
        whole_photos += (
            WHOLE_PHOTO_NOISE * self._whole_photos[:500].std(axis=0) * self._sample_noise(*whole_photos.shape)
        )
        records["whole_photos"] = whole_photos / np.linalg.norm(whole_photos, axis=1, keepdims=True)

        logit_shifts = shifts @ self._name_weights.T
        for name in ("top_name_indices", "top_name_logits", "color_log_probabilities"):
            summaries[name] = gather_tiles(self._summaries[name])
        names = summaries["top_name_indices"]
        summaries["top_name_logits"] += np.take_along_axis(logit_shifts, names.reshape(count, -1), 1).reshape(
            names.shape
        )
        summaries["presence"] = sigmoid(self._presence_logits[pairs].max(axis=1) + logit_shifts)
        return records, summaries


def generate_index(
    source_directories: Sequence[Path], output_directories: dict[Path, int], seed: int = 0
) -> None:
    """`output_directories` gives the number of photos for each new index."""
    sources, rng = list(map(load_index, source_directories)), np.random.default_rng(seed)
    model = sources[0][0]
    photos = [batch.get_regions(photo) for _, batch in sources for photo in np.argsort(batch.ids)]
    generator = PhotoGenerator(model, photos, rng)
    del photos, sources
    for directory, photo_count in output_directories.items():
        joined_hashes = rng.bytes(8 * photo_count).hex()
        content_hashes = np.frombuffer(joined_hashes.encode(), "S16")
        with lock_index(directory):
            writer = SegmentWriter(directory, model)
            for start in range(0, photo_count, MERGE_THRESHOLDS[-1]):
                writer.add_records(
                    *generator.generate_photos(content_hashes[start : start + MERGE_THRESHOLDS[-1]])
                )
            seconds = rng.integers(0, 25 * 365 * 86_400, photo_count).astype("timedelta64[s]")
            ids = [
                f"drive {number % 25}/album {number // 25 // ALBUM_SIZE}/IMG_{number:07}.jpg"
                for number in rng.permutation(photo_count).tolist()
            ]
            manifest = replace(
                read_manifest(source_directories[0]),
                photo_directory="/generated",
                pack_digest=model.pack_digest,
                photos=PhotoTable.build(
                    ids, parse_hashes([joined_hashes]), np.datetime64("2001-01-01") + seconds
                ),
            )
            write_manifest(directory, manifest, model.pack_file)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.search_generated", description=__doc__)
    parser.add_argument("sources", type=Path, nargs="+", help="indexes with the built-in pack")
    parser.add_argument(
        "--output", type=Path, required=True, help="gets an index for each size, 28 KB a photo"
    )
    parser.add_argument("--sizes", type=int, nargs="+", default=[100_000, 1_000_000])
    arguments = parser.parse_args()
    generate_index(arguments.sources, {arguments.output / str(size): size for size in arguments.sizes})


if __name__ == "__main__":
    main()
