import os
import shutil
import subprocess
import sys

SOLVE_SCRIPT = """
import sys
from sg_retrieval.inference import options, problem
print("numba" in sys.modules)

from sg_retrieval.inference.solve import solve
from sg_retrieval.inference.solvers import beam
from tests.inference.problems import generate_small_problem

for seed in range(5):
    solve(*generate_small_problem(seed), options.Inference())
print(len(beam.search_photos.stats.cache_misses), len(beam.search_photos.signatures))
print("sg_retrieval.inference.solvers.exact" in sys.modules)
"""
CALLER_MODULE = """
from sg_retrieval.core.jit import jit
from sg_retrieval.core import (
    intermediate,
)

@jit
def get_value():
    return intermediate.VALUE

print(get_value(), len(get_value.stats.cache_misses))
"""


def test_second_process_loads_one_cached_signature_and_no_other_solver(pytestconfig):
    for _ in range(2):
        output = subprocess.check_output(
            [sys.executable, "-c", SOLVE_SCRIPT], cwd=pytestconfig.rootpath, text=True
        )
    assert output.split() == ["False", "0", "1", "False"]


def test_jit_recompiles_only_when_a_transitive_import_changes(pytestconfig, tmp_path):
    directory = tmp_path / "sg_retrieval" / "core"
    directory.mkdir(parents=True)
    (directory.parent / "__init__.py").touch()
    shutil.copy(pytestconfig.rootpath / "sg_retrieval" / "core" / "jit.py", directory)
    (directory / "caller.py").write_text(CALLER_MODULE)
    (directory / "intermediate.py").write_text("from sg_retrieval.core.constants import VALUE")
    environment = os.environ | {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path / "cache")}

    def edit_and_run(file_name, source):
        (directory / file_name).write_text(source)
        command = [sys.executable, "-B", "-m", "sg_retrieval.core.caller"]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).split()

    assert edit_and_run("constants.py", "VALUE = 1") == ["1", "1"]
    assert edit_and_run("unrelated.py", "VALUE = 2") == ["1", "0"]
    assert edit_and_run("constants.py", "VALUE = 3") == ["3", "1"]
