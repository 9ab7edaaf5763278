"""The encoding with which xarray saves our text, such as the names of runs, without cutting it.

Text in memory has a fixed width, which xarray needs in order to plot it. Files need more care:

- xarray loads netCDF's strings with the width of the longest, and remembers that width even after
  `concat` has added longer ones. It forgets the width of an array of characters, which is what the
  encoding `dtype="S1"` asks for.
- In Zarr that same encoding gives a fixed width, so there the type must be `object`.
- xarray appends text of fixed width to a Zarr store only if it reads the stored text as objects,
  which it does if that has a `missing_value`.

xarray has no public way to give each format its own encoding, so `_TextType` looks at which of its
back ends is asking. `tests/export/test_saving_results.py` fails if that stops working.
"""

import inspect
from typing import Any, TypeVar

import numpy as np

R = TypeVar("R")

# With this metadata, xarray saves Python strings as text even if they are lazy or there are none.
TEXT = np.dtype(object, metadata={"element_type": str})

_FIXED_WIDTH = np.dtype(str)
_MOST_LAZY_VALUES = 1 << 22  # xarray loads a whole variable to turn it into characters
_CHARACTERS = "S1"
_ZARR_BACKEND = "xarray.backends.zarr"


class _TextType:
    """The `dtype` of the encoding: "S1" for netCDF, and `object` while xarray writes Zarr."""

    dtype = np.dtype(object)  # which is what `np.dtype` makes of this object

    def __repr__(self) -> str:
        return "<characters in netCDF, strings in Zarr>"

    def __hash__(self) -> int:
        return hash(_CHARACTERS)

    def __eq__(self, other: object) -> bool:
        """Return whether `other` is of this class, or is "S1" and Zarr is not being written."""
        if isinstance(other, str):
            return other == _CHARACTERS and not _is_writing_zarr()
        return isinstance(other, _TextType)


def _is_writing_zarr() -> bool:
    """Return whether xarray's Zarr back end is among the callers."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") != _ZARR_BACKEND:
        frame = frame.f_back
    return frame is not None


def text_encoding(dtype: np.dtype = _FIXED_WIDTH) -> dict[str, Any]:
    """Return the xarray encoding of a variable of text, which is of this type in memory."""
    return {"dtype": _TextType()} | ({"missing_value": "<missing>"} if dtype.kind == "U" else {})


def encode_text(result: R) -> R:
    """Give `text_encoding` to the text in a DataArray or Dataset, in place, and return that."""
    xarray: Any = result
    is_dataset = hasattr(xarray, "data_vars")
    variables = (
        xarray.variables if is_dataset else {None: xarray.variable, **xarray.coords.variables}
    )
    for variable in variables.values():
        if variable.dtype.kind == "O" and not variable.size and variable.dims[0] not in variables:
            variable.data = variable.data.astype(TEXT)  # or xarray would save it as numbers
        if variable.dtype.kind == "U" or (variable.dtype.kind == "O" and _is_text(variable)):
            variable.encoding = text_encoding(variable.dtype)
    return result


def _is_text(variable: Any) -> bool:
    """Return whether a variable of objects has text, of which there is little enough to load."""
    if variable.chunks is None:
        return all(isinstance(item, str) for item in variable.values.flat[:1])
    return variable.dtype.metadata == TEXT.metadata and variable.size <= _MOST_LAZY_VALUES
