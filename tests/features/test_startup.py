import shutil
import subprocess
import sys
from pathlib import Path

BUILT_IN_INDEX = Path(__file__).parents[1] / "version1" / "data" / "built_in" / "index"


def test_short_search_imports_no_slow_library(tmp_path):
    """Each of these libraries takes longer to import than the search takes."""
    index_directory = shutil.copytree(BUILT_IN_INDEX, tmp_path / "index")
    code = (
        "import sys; from sg_retrieval import Index; "
        "assert Index(sys.argv[1]).search('a man on a white boat'); print(*sys.modules)"
    )
    # The first run may have to export the text encoders.
    for _ in range(2):
        modules = subprocess.check_output([sys.executable, "-c", code, index_directory], text=True).split()
    assert not {"numba", "scipy", "torch", "transformers"}.intersection(modules)


def test_exporter_does_not_import_scipy():
    """A search can export a network in one thread while Numba imports SciPy in another, which deadlocks."""
    code = "import sys, sg_retrieval.features.export.networks; print(*sys.modules)"
    assert "scipy" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()
