"""Generates a dataset with the files, keys and density of Visual Genome 1.4.

Labels follow power laws over the built-in pack's words and compounds of them. Every photo is the same smooth
JPEG with different trailing bytes, so it decodes faster than a real one.
"""

import io
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from sg_retrieval.core import store
from sg_retrieval.models.open_vocabulary.pack import Pack
from sg_retrieval.search.model import DEFAULT_PACK

MEAN_OBJECT_COUNT, MEAN_ATTRIBUTE_COUNT, MEAN_RELATIONSHIP_COUNT = 35, 26, 21
WIDTH, HEIGHT = 500, 375
MAX_LABEL_COUNT = 100_000
DUPLICATE_FRACTION = 0.1
"""Of the objects repeat the name and nearly the box of another, as when two annotators drew them."""

type Record = dict[str, Any]


class LabelSampler:
    """Draws the label of rank r with a probability proportional to (r + `offset`) ** -`exponent`."""

    def __init__(self, words: Sequence[str], modifiers: Sequence[str], offset: int, exponent: float) -> None:
        compounds = (f"{modifier} {word}" for modifier in modifiers for word in words)
        self._labels = np.array([*words, *compounds][:MAX_LABEL_COUNT], object)
        weights = (np.arange(len(self._labels)) + offset) ** -exponent
        self._cumulative = np.cumsum(weights) / weights.sum()

    def sample_labels(self, count: int, rng: np.random.Generator) -> list[str]:
        return self._labels[np.searchsorted(self._cumulative[:-1], rng.random(count))].tolist()


class RecordGenerator:
    def __init__(self) -> None:
        potentials = store.load_record(DEFAULT_PACK, Pack).potentials
        names, attributes = potentials.names.basis.words, potentials.attributes.basis.words
        self._names = LabelSampler(names, [*attributes, *names], 20, 1.35)
        self._attributes = LabelSampler(attributes, [*attributes, *names], 4, 1.35)
        self._predicates = LabelSampler(potentials.pairs.predicates.words, [*attributes, *names], 1, 1.45)
        self._rng = np.random.default_rng(0)

    def generate_objects(self, first_id: int) -> list[Record]:
        rng = self._rng
        count = 2 + round(rng.gamma(3, (MEAN_OBJECT_COUNT - 2) / 3))
        sizes = (rng.uniform(0.2, 0.95, (count, 2)) ** 2 * [WIDTH, HEIGHT]).astype(int)
        boxes = np.hstack([(rng.random((count, 2)) * ([WIDTH, HEIGHT] - sizes)).astype(int), sizes])
        sources = np.where(rng.random(count) < DUPLICATE_FRACTION, rng.permutation(count), np.arange(count))
        boxes = boxes[sources] + rng.integers(4, size=(count, 4))
        names = self._names.sample_labels(count, rng)
        objects: list[Record] = [
            {"synsets": [f"{names[source]}.n.01"], "object_id": object_id, "names": [names[source]]}
            | dict(zip("xywh", box, strict=True))
            for object_id, (source, box) in enumerate(zip(sources, boxes.tolist(), strict=True), first_id)
        ]
        owners = rng.integers(count, size=rng.poisson(count * MEAN_ATTRIBUTE_COUNT / MEAN_OBJECT_COUNT))
        for owner, label in zip(owners, self._attributes.sample_labels(len(owners), rng), strict=True):
            objects[owner].setdefault("attributes", []).append(label)
        return objects

    def generate_relationships(self, objects: list[Record]) -> list[Record]:
        rng, first_id = self._rng, objects[0]["object_id"]
        count = rng.poisson(len(objects) * MEAN_RELATIONSHIP_COUNT / MEAN_OBJECT_COUNT)
        endpoints = (first_id + rng.integers(len(objects), size=(count, 2))).tolist()
        return [
            {
                "synsets": [f"{predicate}.r.01"],
                "predicate": predicate,
                "relationship_id": 2 * first_id + index,
                "object_id": endpoints[index][1],
                "subject_id": endpoints[index][0],
            }
            for index, predicate in enumerate(self._predicates.sample_labels(count, rng))
        ]


@contextmanager
def open_json_list(path: Path) -> Iterator[Callable[[Record], object]]:
    """Yield a function that appends one item to the JSON list in `path`."""
    with path.open("w") as file:
        yield lambda record: file.write((", " if file.tell() else "[") + json.dumps(record))
        file.write("]")


def write_visual_genome(directory: Path, photo_count: int) -> None:
    (directory / "VG_100K").mkdir(parents=True)
    Image.radial_gradient("L").resize((WIDTH, HEIGHT)).save(jpeg := io.BytesIO(), "JPEG", quality=20)
    generator, next_object_id = RecordGenerator(), 1
    with ExitStack() as stack:
        append_graph, append_attributes, append_size = (
            stack.enter_context(open_json_list(directory / f"{name}.json"))
            for name in ("scene_graphs", "attributes", "image_data")
        )
        for image_id in range(1, photo_count + 1):
            (directory / f"VG_100K/{image_id}.jpg").write_bytes(jpeg.getvalue() + b"%d" % image_id)
            objects = generator.generate_objects(next_object_id)
            next_object_id += len(objects)
            relationships = generator.generate_relationships(objects)
            append_graph({"relationships": relationships, "image_id": image_id, "objects": objects})
            append_attributes({"image_id": image_id, "attributes": objects})
            append_size({"width": WIDTH, "height": HEIGHT, "image_id": image_id, "coco_id": None})
