import os
import subprocess
import sys

import h5py
import numpy as np
import pytest

from sg_retrieval.core import store
from sg_retrieval.core.errors import InputError
from sg_retrieval.core.table import Table, write_table


def test_failed_write_keeps_old_file(tmp_path):
    path = tmp_path / "file.h5"
    store.write_hdf5(path, "example", names=("é", "b"), none=())
    with pytest.raises(TypeError):
        store.write_hdf5(path, "example", names=("c",), unstorable=object())
    assert store.read_hdf5(path, "example") == {"names": ("é", "b"), "none": ()}
    assert list(tmp_path.iterdir()) == [path]


def test_full_disk_raises_os_error(tmp_path):
    script = f"""
import resource, signal, numpy, pytest
from sg_retrieval.core import store
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
for max_bytes in (100, 4096, 8192, 20000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, -1))
    with pytest.raises(OSError):
        store.write_hdf5({str(tmp_path / "a.h5")!r}, "numbers", few=numpy.ones(1000), many=numpy.ones(2000))
"""
    subprocess.run([sys.executable, "-B", "-c", script], check=True)
    assert not list(tmp_path.iterdir())


def test_read_hdf5_refuses_newer_format_or_other_kind(tmp_path):
    path = tmp_path / "file.h5"
    store.write_hdf5(path, "example", value=1)
    with pytest.raises(InputError, match="holds example, not other"):
        store.read_hdf5(path, "other")
    with h5py.File(path, "r+") as file:
        file.attrs["format_version"] += 1
    with pytest.raises(InputError, match="Upgrade"):
        store.read_hdf5(path, "example")


def test_package_import_loads_no_heavy_library():
    code = "import sys, sg_retrieval; print({'torch', 'numba', 'snakemake'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_write_atomically_syncs_before_replacing_existing_file(tmp_path, monkeypatch):
    path, contents_at_sync = tmp_path / "file.txt", []
    monkeypatch.setattr(
        os, "fsync", lambda file: contents_at_sync.append((os.read(file, 9), path.read_bytes()))
    )
    store.write_text(path, "old")
    store.write_text(path, "new")
    assert contents_at_sync == [(b"new", b"old")]


def test_table_reads_any_rows_and_detects_damage(tmp_path):
    path, values = tmp_path / "table.h5", np.arange(60, dtype=np.float32).reshape(10, 2, 3)
    write_table(path, "example", 1, {"values": values})
    table, rows = Table(path, "example", 1), np.array([0, 1, 1, 2, 9, 4, 5])
    with h5py.File(path, "r+") as file:
        file["values"][9, 1, 2] = values[9, 1, 2] = -1
    actual, is_valid = table.read_column("values", rows)
    assert (actual.tolist(), is_valid) == (values[rows].tolist(), (rows != 9).tolist())
    assert table.map_row("values", 4).tolist() == values[4].tolist()
    with pytest.raises(store.DamagedFileError, match="row 9"):
        table.map_row("values", 9)
    os.truncate(path, table.columns["values"].offset + 100)
    with pytest.raises(store.DamagedFileError):
        table.map_row("values", 4)
    with pytest.raises(store.DamagedFileError, match="truncated"):
        table.read_column("values", rows)
