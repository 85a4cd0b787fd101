"""Numba decorators, with an on-disk cache keyed by the source of a function's module and its imports.

`jit` functions are called from Python. Kernels are called only from compiled code. A kernel cannot allocate,
so Numba emits no reference counting in it, and it has no Python wrapper or cache entry, which shortens
compilation. A kernel must never return an array to a `jit` function, which would release a reference that was
never acquired.
"""

import hashlib
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, cast

import numba
import platformdirs
from numba.extending import register_jitable

CACHE_DIRECTORY = platformdirs.user_cache_path("sg-retrieval") / "compiled"
SOURCE_ROOT = Path(__file__).parents[2]
# All fastmath flags except `ninf` and `nnan`, because forbidden states score -inf.
FAST_MATH_FLAGS = {"reassoc", "contract", "arcp", "nsz", "afn"}
# Kernels disable fastmath so that every solver computes bit-identical scores for a pair of boxes.
KERNEL_OPTIONS = {"_nrt": False, "error_model": "numpy", "fastmath": False, "no_cfunc_wrapper": True}
# Compiled code can use only module-level imports. Parsing every file with `ast` would slow down startup.
IMPORT_PATTERN = re.compile(r"^(?:from|import) (sg_retrieval[\w.]*)(?: import (\([^)]*\)|.*))?", re.MULTILINE)


@cache
def _scan_source_file(path: Path) -> tuple[bytes, frozenset[Path]]:
    """Return the SHA-256 digest of `path`, and the files of this package that it imports at module level."""
    source = path.read_text(encoding="utf-8")
    imported_paths = []
    for module, names in IMPORT_PATTERN.findall(source):
        stem = SOURCE_ROOT.joinpath(*module.split("."))
        imported_paths += [stem.with_suffix(".py"), stem / "__init__.py"]
        if stem.is_dir():
            imported_paths += [stem / f"{name}.py" for name in re.findall(r"\w+", names)]
    return hashlib.sha256(source.encode()).digest(), frozenset(filter(Path.is_file, imported_paths))


@cache
def _compute_cache_key(path: Path) -> str:
    """Hash `path` and its transitive imports. Numba's own key misses edits to callees in other files."""
    visited, pending = {path}, [path]
    while pending:
        imported_paths = _scan_source_file(pending.pop())[1] - visited
        visited |= imported_paths
        pending += imported_paths
    digests = sorted(_scan_source_file(source_path)[0] for source_path in visited)
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16]


def _create_dispatcher[F: Callable[..., Any]](function: F, **options: Any) -> F:
    config: Any = numba.config
    previous_directory = config.CACHE_DIR
    config.CACHE_DIR = str(CACHE_DIRECTORY / _compute_cache_key(Path(function.__code__.co_filename)))
    try:
        decorate = numba.njit(
            cache=True, nogil=True, error_model="numpy", fastmath=FAST_MATH_FLAGS, **options
        )
        return cast(F, decorate(function))
    finally:
        config.CACHE_DIR = previous_directory


def jit[F: Callable[..., Any]](function: F) -> F:
    """Compile `function` on its first call and cache it on disk. It releases the GIL."""
    return _create_dispatcher(function)


def jit_inline[F: Callable[..., Any]](function: F) -> F:
    """Like `jit`, and force LLVM to inline `function` into compiled callers."""
    return _create_dispatcher(function, forceinline=True)


def kernel[F: Callable[..., Any]](function: F) -> F:
    """Make `function` callable from compiled code, without allocation or reference counting."""
    return cast(F, register_jitable(forceinline=False, **KERNEL_OPTIONS)(function))


def inline_kernel[F: Callable[..., Any]](function: F) -> F:
    """Like `kernel`, and force inlining. Required for functions that take or return SIMD vectors."""
    return cast(F, register_jitable(forceinline=True, **KERNEL_OPTIONS)(function))


def inline_source[F: Callable[..., Any]](function: F) -> F:
    """Inline `function` in Numba's IR, so that it can return arrays to a kernel or a `jit` function."""
    return cast(F, register_jitable(inline="always")(function))
