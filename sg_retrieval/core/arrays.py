"""Reading named arrays from the files that users write with NumPy or HDF5."""

import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import h5py
import numpy as np

from sg_retrieval.core.errors import InputError


def _read_npz_array(archive: np.lib.npyio.NpzFile, name: str, path: Path) -> np.ndarray:
    try:
        return archive[name]
    except ValueError as error:
        raise InputError(
            f"{path}: {name} cannot be read ({error}). Save an array of numbers or of dtype str, "
            "since Python objects are not loaded."
        ) from error


def read_arrays(path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> dict[str, np.ndarray]:
    """Return the arrays `required`, and those of `optional` that the .npz or HDF5 file `path` has."""
    names = (*required, *optional)
    try:
        if h5py.is_hdf5(path):
            with h5py.File(path, "r", locking=False) as file:
                stored_names = list(file)
                arrays = {name: np.asarray(file[name][()]) for name in names if name in file}
        else:
            with path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as archive:
                stored_names = list(archive)
                arrays = {name: _read_npz_array(archive, name, path) for name in names if name in archive}
    except (OSError, EOFError, TypeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{path}: cannot be read as .npz or HDF5 ({error}). Write it with numpy.savez."
        ) from error
    if missing_names := [name for name in required if name not in arrays]:
        raise InputError(
            f"{path}: has no array named {missing_names[0]}. It has {', '.join(stored_names) or 'none'}, "
            f"and needs {', '.join(required)}."
        )
    return arrays


def check_matrix(values: np.ndarray, shape: tuple[int | None, int | None], location: str, axes: str) -> None:
    """Raise `InputError` unless `values` are numbers of `shape`, in which None is any length."""
    if values.dtype.kind not in "biuf":
        raise InputError(f"{location} has dtype {values.dtype}. Save real numbers.")
    if values.ndim != 2 or any(
        size not in (None, actual) for size, actual in zip(shape, values.shape, strict=True)
    ):
        expected = ", ".join("any" if size is None else str(size) for size in shape)
        raise InputError(f"{location} has shape {values.shape}, but must have shape ({expected}): {axes}.")
