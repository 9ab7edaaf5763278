"""Names for columns such as Rockstar's `T/|U|`, which netCDF and Zarr would take for paths."""

from collections.abc import Container
from typing import TYPE_CHECKING, Any, TypeVar, cast

if TYPE_CHECKING:
    import xarray as xr

R = TypeVar("R", "xr.DataArray", "xr.Dataset")

SOURCE_NAME = "source_name"  # the attribute that has a renamed column's own name


def saved_name(name: str) -> str:
    """Return a name with "_over_" for each slash, and without backslashes, as Zarr splits there."""
    return name.replace("/", "_over_").replace("\\", "")


def with_saved_names(result: R, *, coords: bool = True) -> R:
    """Return a result whose variables have their `saved_name`, and `source_name` if that differs.

    A name that is taken gets underscores added. Without `coords`, coordinates keep their names.
    """
    renamed: Any = result
    is_dataset: bool = hasattr(renamed, "data_vars")
    names = [*(renamed.data_vars if is_dataset else ()), *(renamed.coords if coords else ())]
    for name in filter(_is_unsafe, names):
        new_name = _free_name(name, renamed.variables if is_dataset else renamed.coords)
        renamed = renamed.rename({name: new_name}).copy(deep=False)  # with attributes of its own
        renamed[new_name].attrs[SOURCE_NAME] = name
    if not is_dataset and _is_unsafe(name := renamed.name):
        renamed = renamed.rename(_free_name(name, renamed.coords)).assign_attrs({SOURCE_NAME: name})
    return cast(R, renamed)


def _is_unsafe(name: object) -> bool:
    """Return whether netCDF or Zarr would take a variable's name for a path."""
    return isinstance(name, str) and saved_name(name) != name


def _free_name(name: str, taken: Container[object]) -> str:
    """Return `saved_name`, with underscores added until it is neither empty nor taken."""
    new_name = saved_name(name)
    while not new_name or new_name in taken:
        new_name += "_"
    return new_name


def original_name(name: object, variable: "xr.Variable") -> str:
    """Return a variable's name before `with_saved_names`, unless it has been renamed since."""
    source_name = str(variable.attrs.get(SOURCE_NAME, name))
    return source_name if saved_name(source_name) == name else str(name)
