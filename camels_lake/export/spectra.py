"""Spectra as netCDF, Zarr, or the release's text files."""

from pathlib import Path

import numpy as np
import xarray as xr

from camels_lake.errors import MissingDataError, UsageError
from camels_lake.export.files import XARRAY_SUFFIXES, atomic_output, check_output_path, save_xarray
from camels_lake.schema.products import SPECTRUM_LETTERS

# Endings that ask for a file in a format we do not write, rather than for a folder.
_OTHER_FORMATS = (".csv", ".dat", ".h5", ".hdf5", ".json", ".nc4", ".npy", ".npz", ".parquet")
_RELEASE_RECIPE = {
    "weight": "Masses",
    "cross": None,
    "space": "real",
    "window": "cic",
    "interlaced": 0,
    "shot_noise_removed": 0,
    "wind": "counted as stars",
}


def save_spectra(power: xr.DataArray, path: Path, *, overwrite: bool = False) -> None:
    """Save by the ending of `path`: `.nc`, `.zarr`, `.txt` for one spectrum, or else a folder."""
    if path.suffix in XARRAY_SUFFIXES:
        check_output_path(path, overwrite)
        save_xarray(power.compute(), path, overwrite)
        return
    if path.suffix in _OTHER_FORMATS:
        raise UsageError(f"Spectra are saved as .nc, .zarr, .txt or a folder, not {path.suffix}.")
    if extra := set(power.dims) - {"run", "snapshot", "species", "k"}:
        raise UsageError(f"Two-column text has no room for {extra.pop()}. Save as .nc or .zarr.")
    recipe = {word: power.attrs.get(word) for word in _RELEASE_RECIPE}
    if path.suffix != ".txt" and recipe != _RELEASE_RECIPE:
        raise UsageError(
            "Under the release's file names, these would pass for real-space spectra of one "
            "species' mass by its estimator. Save as .nc or .zarr, or one as .txt."
        )
    if "species" not in power.coords:
        power = power.assign_coords(species=power.attrs["species"])
    power = power.expand_dims(
        [dim for dim in ("run", "snapshot", "species") if dim not in power.dims]
    )
    power = power.transpose("run", "snapshot", "species", "k")
    paths = _release_paths(power, path)
    if path.suffix == ".txt":
        if len(paths) > 1:
            raise UsageError(f"{len(paths)} spectra do not fit in {path}. Name a folder instead.")
        paths = dict.fromkeys(paths, path)
    for target in paths.values():
        check_output_path(target, overwrite)
    values = power.values
    # The release has no file for an absent species.
    paths = {place: target for place, target in paths.items() if np.isfinite(values[place]).any()}
    if not paths:
        raise MissingDataError("The selection has no such particles, so there is no text to save.")
    for place, target in paths.items():
        with atomic_output(target, overwrite) as draft:
            np.savetxt(draft, np.column_stack([power.k, values[place]]), delimiter="\t")


def _release_paths(power: xr.DataArray, root: Path) -> dict[tuple[int, ...], Path]:
    folder = root / "Pk" / power.attrs["suite"] / power.attrs["volume"]
    sizes = {dim: power.sizes[dim] for dim in ("run", "snapshot")}
    sets, redshifts = (power[name].variable.set_dims(sizes).values for name in ("set", "redshift"))
    paths: dict[tuple[int, ...], Path] = {}
    for run, snapshot, species in np.ndindex(power.shape[:3]):
        if np.isfinite(z := redshifts[run, snapshot]):
            name = f"Pk_{SPECTRUM_LETTERS[power.species.item(species)]}_z={abs(z):.2f}.txt"
            paths[run, snapshot, species] = (
                folder / sets[run, snapshot] / power.run.item(run) / name
            )
    if len(set(paths.values())) < len(paths):
        raise UsageError("Two snapshots share a redshift to two decimals. Save as .nc or .zarr.")
    return paths
