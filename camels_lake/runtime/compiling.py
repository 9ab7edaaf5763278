"""How kernels are compiled: free of the GIL, and cached safely between processes."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from filelock import FileLock
from numba.core.compiler_lock import global_compiler_lock

from camels_lake.runtime.environment import cache_folder

F = TypeVar("F", bound=Callable[..., Any])

# Sums may be reordered and fused, but NaN and infinity keep their meaning.
_RELAXED = {"reassoc", "contract", "nsz"}
_LONGEST_WAIT = 300  # seconds; the holder of the lock may be suspended

_unusable: set[Path] = set()  # folders that have failed this process


@cache
def kernel_cache_folder() -> Path | None:
    """Where compiled kernels are kept, or None where nothing is writable.

    Numba misses a change to a helper in another file, so the folder is named for all the sources.
    """
    files = [Path(__file__), *sorted((Path(__file__).parents[1] / "kernels").rglob("*.py"))]
    sources = b"".join(path.read_bytes() for path in files)
    version = hashlib.sha256(sources + numba.__version__.encode()).hexdigest()[:16]
    folder = cache_folder() / "kernels" / version
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return None
    return folder


@cache
def _lock(folder: Path, process: int) -> FileLock:
    """A forked process may not use its parent's."""
    return FileLock(folder / "lock", timeout=_LONGEST_WAIT)


def _compile(function: F, fastmath: set[str] | bool) -> F:
    dispatcher: Any = numba.njit(nogil=True, error_model="numpy", fastmath=fastmath)(function)
    if (folder := kernel_cache_folder()) is None:
        return cast(F, dispatcher)
    config: Any = numba.config
    users_folder, config.CACHE_DIR = config.CACHE_DIR, str(folder)
    try:
        dispatcher.enable_caching()
    finally:
        config.CACHE_DIR = users_folder
    unlocked = dispatcher.compile

    # Processes that write Numba's cache index at the same time corrupt it.
    def compile_alone(signature: object) -> object:
        with global_compiler_lock:
            if folder not in _unusable:
                # A full quota, or a file system without locks, only costs the cache.
                with suppress(OSError), _lock(folder, os.getpid()):
                    return unlocked(signature)
                _unusable.add(folder)
            dispatcher._cache.disable()
            return unlocked(signature)

    dispatcher.compile = compile_alone
    return cast(F, dispatcher)


def kernel(function: F) -> F:
    """Compile a loop with strict floating-point arithmetic."""
    return _compile(function, fastmath=False)


def vector_kernel(function: F) -> F:
    """Compile a loop whose sums may be reordered, which lets it use SIMD."""
    return _compile(function, fastmath=_RELAXED)


def inline(function: F) -> F:
    """Compile a helper into the kernels that call it. It may not allocate or return arrays.

    That spares counting references to its arguments, which can take longer than its arithmetic.
    """
    options: dict[str, Any] = {"forceinline": True, "_nrt": False, "no_cpython_wrapper": True}
    return cast(F, numba.njit(error_model="numpy", fastmath=False, **options)(function))
