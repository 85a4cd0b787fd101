"""A pack's record of its training photos, which keeps a later evaluation from scoring them."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import h5py
import numpy as np

from sg_retrieval.core import store
from sg_retrieval.datasets.fingerprints import FINGERPRINT_BYTES
from sg_retrieval.models.open_vocabulary.pack import Pack

FINGERPRINTS_DATASET = "training_photo_fingerprints"


def export_pack(pack: store.PathLike, fingerprints: Sequence[str], output: store.PathLike) -> None:
    """Copy `pack` to `output`, and add the `fingerprints` of its training photos."""
    rows = np.frombuffer(bytes.fromhex("".join(fingerprints)), np.uint8).reshape(-1, FINGERPRINT_BYTES)
    with store.write_atomically(output) as temporary_path:
        shutil.copyfile(pack, temporary_path)
        with temporary_path.open("r+b") as stream, h5py.File(stream, "r+") as file:
            file.create_dataset(FINGERPRINTS_DATASET, data=rows)


def read_training_fingerprints(pack: Path) -> tuple[str, ...]:
    """Return nothing for a pack that an earlier release exported."""
    with store.open_hdf5(pack, Pack.LAYOUT.kind, Pack.LAYOUT.version) as file:
        return tuple(row.tobytes().hex() for row in np.asarray(file.get(FINGERPRINTS_DATASET, ())))


def import_pack(path: Path, output: str) -> None:
    with store.write_atomically(output) as temporary_path:
        shutil.copyfile(path, temporary_path)
