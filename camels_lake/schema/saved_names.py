"""Names for columns such as Rockstar's `T/|U|`, which netCDF and Zarr would take for paths."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import xarray as xr

SOURCE_NAME = "source_name"  # the attribute that has a renamed column's own name


def saved_name(name: str) -> str:
    """Return a name with "_over_" for each slash, and without backslashes, as Zarr splits there."""
    return name.replace("/", "_over_").replace("\\", "")


def with_saved_names(dataset: "xr.Dataset") -> "xr.Dataset":
    """Return a Dataset whose variables have their `saved_name`, and `source_name` if that differs.

    A name that is taken gets underscores added.
    """
    for name in [n for n in dataset.variables if isinstance(n, str) and saved_name(n) != n]:
        new_name = saved_name(name)
        while not new_name or new_name in dataset.variables:
            new_name += "_"
        dataset = dataset.rename({name: new_name})  # which copies each variable's attributes
        dataset.variables[new_name].attrs[SOURCE_NAME] = name
    return dataset


def original_name(name: object, variable: "xr.Variable") -> str:
    """Return a variable's name before `with_saved_names`, unless it has been renamed since."""
    source_name = str(variable.attrs.get(SOURCE_NAME, name))
    return source_name if saved_name(source_name) == name else str(name)
