"""The decorators that compile kernels with Numba, and the cache of compiled kernels on disk.

Numba's own cache (`cache=True`) is not enough. It misses a change to a helper in another file,
processes that write its index at the same time corrupt it, and a full disk makes it raise. Its
supported settings, `NUMBA_CACHE_DIR` and `NUMBA_CACHE_LOCATOR_CLASSES`, would also redirect the
user's own functions, and its compile events neither enclose the writing of the cache nor can catch
its errors. So each kernel gets a subclass of Numba's cache, and nothing of Numba's is changed. Ours
has no index, and so needs no locks, which the file systems of some clusters lack.

This is the only module that uses Numba's private interfaces: the classes of `numba.core.caching`,
a dispatcher's `_cache`, and the option `_nrt`. tests/runtime/test_compiling.py fails if one of them
changes.
"""

import hashlib
import pickle
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import caching

from camels_lake.runtime.environment import cache_folder

F = TypeVar("F", bound=Callable[..., Any])

_KERNEL_SOURCES = Path(__file__).parents[1] / "kernels"
# Sums may be reordered and fused, but NaN and infinity keep their meaning.
_RELAXED_ARITHMETIC = {"reassoc", "contract", "nsz"}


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
    if kernel_cache_folder() is not None:
        dispatcher._cache = _KernelCache(function)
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


class _SignatureFiles(caching.IndexDataCacheFile):
    """One kernel's compiled code, in a file for each signature that is named after its cache key.

    Numba writes a file under a temporary name and then renames it, so processes that save at the
    same time need no lock: whichever comes last leaves a whole file, with the same code.
    """

    def _file_name(self, key: Any) -> str:
        """Return the name of the file for a key: the signature, the CPU and the function's code."""
        return self._data_name(int(hashlib.sha256(repr(key).encode()).hexdigest()[:15], 16))

    def load(self, key: Any) -> Any:
        """Return what was saved for a key, or None if it is absent, damaged or out of date."""
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            source_stamp, saved_key, data = self._load_data(self._file_name(key))
            if (source_stamp, saved_key) == (self._source_stamp, key):
                return data
        return None

    def save(self, key: Any, data: Any) -> None:
        """Write the compiled code for a key, with the version of its source file."""
        self._save_data(self._file_name(key), (self._source_stamp, key, data))


class _KernelCache(caching.FunctionCache):
    """One kernel's cache, which processes share, and whose failure only costs compiling."""

    _impl_class = _KernelCacheImpl

    def __init__(self, function: Any) -> None:
        """Make Numba's cache of a function, with `_SignatureFiles` in place of its index."""
        super().__init__(function)
        source_stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _SignatureFiles(self.cache_path, self._impl.filename_base, source_stamp)

    def save_overload(self, sig: Any, data: Any) -> None:
        """Write the compiled kernel for a signature to the cache, unless the disk refuses it."""
        with suppress(OSError):
            super().save_overload(sig, data)
