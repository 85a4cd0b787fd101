"""Fuzz the readers and the parser. A case passes if it returns a valid result or raises InputError.

python -m tests.datasets.fuzz SECONDS [FIRST_SEED [TARGET ...]]
"""

import copy
import itertools
import json
import logging
import random
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

import imagecodecs
import numpy as np
from PIL import ExifTags, Image

from sg_retrieval.core.boxes import to_corners
from sg_retrieval.core.errors import InputError
from sg_retrieval.core.graph_json import read_graph
from sg_retrieval.core.photos import open_photo
from sg_retrieval.datasets.query_set import read_query_set
from sg_retrieval.datasets.summary import format_summary
from tests.core.photo_writers import encode_dng, encode_image
from tests.datasets.writers import GRAPH, WRITERS, build_record, load_source, write_json, write_records
from tests.parsing.test_any_text import (
    ATTRIBUTES,
    NAMES,
    STRUCTURE,
    VERBS,
    check_graph_is_valid,
    check_nothing_is_invented_or_lost,
)

MEMORY_LIMIT_BYTES = 2 * 1024**3
CASE_TIMEOUT_SECONDS = 10
EDGE_VALUES = [
    *(None, True, 0, -1, 1, 2, 0.5, 80, 120, 1e-50, 1e-30, 9e8, 1e308, 10**400, float("nan"), float("-inf")),
    *("", " ", "_", "1", "1.jpg", "train", "of x", " 2", "is ", "../x", "\0", "\ud800", "a\nb", "x" * 600),
    *([], {}, [[]], [None], [0, 0], [1, 2, 3, 4], ["a", "b"], {"name": "x"}),
]


class CaseTimeout(BaseException):
    """Not an Exception, so that no reader can turn it into a message."""


def corrupt_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        start, length = rng.randrange(len(data) + 1), rng.choice([1, 1, 1, 2, 4, 30, 10**6])
        data[start : start + length] = rng.choice(
            [rng.randbytes(min(length, 30)), b"", b"\xff" * min(length, 4), data[start : start + length] * 2]
        )
    return data


def corrupt_value(value, rng):
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.1:
        return copy.deepcopy(rng.choice(EDGE_VALUES))
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if (draw := rng.random()) < 0.08:
        del value[key]
    elif draw < 0.16 and isinstance(value, list):
        value.append(copy.deepcopy(value[key]))
    else:
        value[key] = corrupt_value(value[key], rng)
    return value


def corrupt_file(path, rng):
    if path.suffix == ".csv" or rng.random() < 0.2:
        path.write_bytes(corrupt_bytes(path.read_bytes(), rng))
        return
    texts = path.read_text().splitlines() if path.suffix == ".jsonl" else [path.read_text()]
    values = [json.loads(text) for text in texts]
    for index in rng.choices(range(len(values)), k=rng.randint(1, 3)):
        values[index] = corrupt_value(values[index], rng)
    path.write_text("\n".join(map(json.dumps, values)))


def load_and_inspect(source):
    dataset = load_source(source)
    format_summary(dataset, None).encode()
    for photo in dataset.photos:
        assert photo.boxes.dtype == np.float32 and len(photo.boxes) == len(photo.graph.objects) > 0
        assert (photo.boxes[:, 2:] > 0).all() and (photo.boxes[:, :2] > -0.02).all()
        assert (to_corners(photo.boxes)[:, 2:] < (photo.width + 0.02, photo.height + 0.02)).all()
        assert all(all(photo.graph.get_triplet(relationship)) for relationship in photo.graph.relationships)


def fuzz_annotations(directory, rng):
    rng.choice(WRITERS)(
        directory, [build_record("1.jpg", split="train"), build_record("2.jpg", split="test")]
    )
    corrupt_file(rng.choice(sorted([*directory.rglob("*.json*"), *directory.rglob("*.csv")])), rng)
    load_and_inspect(directory)


def fuzz_archive(directory, rng):
    rng.choice(WRITERS)(directory, [build_record()])
    path = Path(shutil.make_archive(directory, "zip", directory))
    path.write_bytes(corrupt_bytes(path.read_bytes(), rng))
    load_and_inspect(path)


def fuzz_query(directory, rng):
    write_json(path := directory / "query.json", GRAPH.to_dict())
    corrupt_file(path, rng)
    repr(read_graph(path))


def fuzz_query_set(directory, rng):
    path = directory.with_suffix(".jsonl")
    path.write_text(json.dumps({"id": 1, "graph": GRAPH.to_dict(), "relevant": ["1.jpg"]}))
    corrupt_file(path, rng)
    for case in read_query_set(path, ["1.jpg"]):
        case.id.encode()


def fuzz_photo(directory, rng):
    exif, pixels = Image.Exif(), np.frombuffer(rng.randbytes(32 * 24 * 3), np.uint8).reshape(24, 32, 3)
    exif[ExifTags.Base.Orientation] = rng.randrange(10)
    image_format = rng.choice(["JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "HEIF", "JXL", "DNG"])
    if image_format == "JXL":
        data = imagecodecs.jpegxl_encode(pixels, effort=1, usecontainer=True)
    elif image_format == "DNG":
        data = encode_dng(pixels, pixels)
    else:
        data = encode_image(pixels, image_format, exif=exif.tobytes())
    name = "1.dng" if image_format == "DNG" else "1.jpg"
    write_records(directory, [{"photo": name, "objects": [{"name": "dot", "box": [0, 0, 2, 2]}]}])
    (directory / name).write_bytes(corrupt_bytes(data, rng))
    [loaded] = load_source(directory).photos
    image = open_photo(loaded.path)
    assert (image.mode, image.size) == ("RGB", (loaded.width, loaded.height))


def fuzz_sentence(_, rng):
    words = rng.choices(NAMES + ATTRIBUTES + VERBS + STRUCTURE, k=rng.randint(1, 30))
    check_nothing_is_invented_or_lost(words)
    check_graph_is_valid(corrupt_bytes(" ".join(words).encode(), rng).decode(errors="surrogateescape"))


def raise_timeout(*_):
    raise CaseTimeout


FUZZERS = (fuzz_annotations, fuzz_archive, fuzz_query, fuzz_query_set, fuzz_photo, fuzz_sentence)
TARGETS = {fuzzer.__name__.removeprefix("fuzz_"): fuzzer for fuzzer in FUZZERS}


def main(seconds, first_seed=0, *names):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    signal.signal(signal.SIGPROF, raise_timeout)
    logging.disable()
    warnings.filterwarnings("ignore", module="PIL")
    outcomes, deadline = Counter(), time.monotonic() + int(seconds)
    for seed in itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.count(int(first_seed))):
        rng = random.Random(seed)
        target_name = rng.choice(names or ["annotations", "annotations", *TARGETS])
        signal.setitimer(signal.ITIMER_PROF, CASE_TIMEOUT_SECONDS)
        with tempfile.TemporaryDirectory() as temporary_directory:
            try:
                TARGETS[target_name](Path(temporary_directory) / "data", rng)
                outcomes[target_name, "read"] += 1
            except InputError:
                outcomes[target_name, "rejected"] += 1
            except Exception, CaseTimeout:
                outcomes[target_name, "failed"] += 1
                print(f"Seed {seed}:", traceback.format_exc(limit=-2), flush=True)
    for (target, outcome), count in sorted(outcomes.items()):
        print(f"{target} {outcome}: {count:,}")
    return any(outcome == "failed" for _, outcome in outcomes)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
