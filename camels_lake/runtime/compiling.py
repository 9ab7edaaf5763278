"""The decorators that compile kernels with Numba, and the cache of compiled kernels on disk.

Numba's own cache (`cache=True`) is not enough. It misses a change to a helper in another file,
processes that write its index at the same time corrupt it, and a full disk makes it raise. Its
supported settings, `NUMBA_CACHE_DIR` and `NUMBA_CACHE_LOCATOR_CLASSES`, would also redirect the
user's own functions, and its compile events neither enclose the writing of the cache nor can catch
its errors. So each kernel gets a subclass of Numba's cache, and nothing of Numba's is changed.

This is the only module that uses Numba's private interfaces: the classes of `numba.core.caching`,
a dispatcher's `_cache`, and the option `_nrt`. tests/runtime/test_compiling.py fails if one of them
changes.
"""

import hashlib
import os
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from filelock import FileLock
from numba.core import caching

from camels_lake.runtime.environment import cache_folder

F = TypeVar("F", bound=Callable[..., Any])

_KERNEL_SOURCES = Path(__file__).parents[1] / "kernels"
# Sums may be reordered and fused, but NaN and infinity keep their meaning.
_RELAXED_ARITHMETIC = {"reassoc", "contract", "nsz"}
_LOCK_TIMEOUT = 300  # seconds; the process that has the lock may be suspended

_unusable_folders: set[Path] = set()  # cache folders in which this process has met an OSError


def kernel(function: F) -> F:
    """Decorate a function for Numba to compile: cached, without the GIL, in strict arithmetic."""
    return _compile_with_cache(function, fastmath=False)


def vector_kernel(function: F) -> F:
    """Decorate a function as `kernel` does, but let Numba reorder its sums to use SIMD."""
    return _compile_with_cache(function, fastmath=_RELAXED_ARITHMETIC)


def inline(function: F) -> F:
    """Compile a helper into the kernels that call it. It may not allocate or return arrays.

    That avoids counting references to its arguments, which can take longer than its arithmetic.
    """
    options: dict[str, Any] = {"forceinline": True, "_nrt": False, "no_cpython_wrapper": True}
    return cast(F, numba.njit(error_model="numpy", fastmath=False, **options)(function))


def _compile_with_cache(function: F, fastmath: set[str] | bool) -> F:
    """Return a Numba dispatcher for a function, which uses the kernel cache if there is one."""
    dispatcher: Any = numba.njit(nogil=True, error_model="numpy", fastmath=fastmath)(function)
    if (folder := kernel_cache_folder()) is not None:
        dispatcher._cache = _KernelCache(function, folder)
    return cast(F, dispatcher)


@cache
def kernel_cache_folder() -> Path | None:
    """Create and return the folder for compiled kernels, or None if it is not writable.

    The folder is named after a hash of all kernel sources, so that any change starts a new cache.
    """
    digest = hashlib.sha256(numba.__version__.encode())
    for path in [Path(__file__), *sorted(_KERNEL_SOURCES.rglob("*.py"))]:
        digest.update(path.read_bytes())
    folder = cache_folder() / "kernels" / digest.hexdigest()[:16]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return None
    return folder


@cache
def _folder_lock(folder: Path, process_id: int) -> FileLock:
    """Return one process's lock on a cache folder. A forked process may not use its parent's."""
    return FileLock(folder / "lock", timeout=_LOCK_TIMEOUT)


class _KernelLocator(caching.UserProvidedCacheLocator):
    """A Numba cache locator that puts a function's files in the kernel cache folder."""

    @classmethod
    def from_function(cls, py_func: Any, py_file: str) -> "_KernelLocator":
        """Return the locator for a function, whatever the user's `NUMBA_CACHE_DIR` is."""
        return cls(py_func, py_file)

    def __init__(self, py_func: Any, py_file: str) -> None:
        """Choose the function's subfolder of the kernel cache, from its source file's path."""
        super().__init__(py_func, py_file)
        self._path = f"{kernel_cache_folder()}/{self.get_suitable_cache_subpath(py_file)}"

    def get_cache_path(self) -> str:
        """Return the folder for the function's files."""
        return self._path


class _KernelCacheImpl(caching.CompileResultCacheImpl):
    """Numba's serialiser of compiled functions, with `_KernelLocator` as its only locator."""

    _locator_classes = [_KernelLocator]  # noqa: RUF012 (a list in Numba)

    def __init__(self, py_func: Any) -> None:
        """Make the function's `_KernelLocator` first, since Numba's constructor uses it."""
        self._kernel_locator = _KernelLocator(py_func, py_func.__code__.co_filename)
        super().__init__(py_func)

    @property
    def locator(self) -> _KernelLocator:
        """The kernel's locator, even if the user has set `NUMBA_CACHE_LOCATOR_CLASSES`."""
        return self._kernel_locator


class _KernelCache(caching.FunctionCache):
    """One kernel's cache, which processes use in turn, and whose failure only costs compiling."""

    _impl_class = _KernelCacheImpl

    def __init__(self, function: Any, folder: Path) -> None:
        super().__init__(function)
        self._folder = folder

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Return the compiled kernel for a signature, or None if it has to be compiled."""
        return self._with_lock(super().load_overload, sig, target_context)

    def save_overload(self, sig: Any, data: Any) -> None:
        """Write the compiled kernel for a signature to the cache, if possible."""
        self._with_lock(super().save_overload, sig, data)

    def _with_lock(self, access: Callable[..., Any], *arguments: Any) -> Any:
        """Return `access(*arguments)` under the folder's lock, or None if the folder is unusable.

        After a full quota, or on a file system without locks, this process stops using the folder.
        """
        if self._folder in _unusable_folders:
            return None
        try:
            with _folder_lock(self._folder, os.getpid()):
                return access(*arguments)
        except OSError:
            _unusable_folders.add(self._folder)
            return None
