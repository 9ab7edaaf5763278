"""Saving power spectra as netCDF, as Zarr, or as text files like those of the release."""

from pathlib import Path

import dask
import numpy as np
import xarray as xr

from camels_lake.errors import MissingDataError, UsageError
from camels_lake.export.files import XARRAY_SUFFIXES, atomic_output, check_output_path, save_xarray
from camels_lake.query.provenance.files import TEXT_HEADER
from camels_lake.query.selections.selection_list import LIST_DIMS
from camels_lake.query.suite_parts import split_suites, suite_and_volume
from camels_lake.results.provenance_attributes import provenance_text
from camels_lake.schema.products import SPECTRUM_LETTERS

# A path with one of these endings asks for a format that is not written, rather than for a folder.
_UNSUPPORTED_SUFFIXES = ".csv", ".dat", ".h5", ".hdf5", ".json", ".nc4", ".npy", ".npz", ".parquet"
# The attributes of a spectrum that was measured as the release's were.
_RELEASE_ESTIMATOR = {
    "weight": "Masses",
    "cross": None,
    "space": "real",
    "window": "cic",
    "interlaced": 0,
    "shot_noise_removed": 0,
    "wind": "counted as stars",
}
_TEXT_DIMS = "run", "snapshot", "species"  # there is a text file for each combination


def save_spectra(power: xr.DataArray, path: Path, *, overwrite: bool = False) -> None:
    """Compute spectra, and save them as netCDF, Zarr or text, according to the suffix of `path`.

    `.nc` and `.zarr` take any spectra, and `.txt` a single one, as columns of k and P(k). The
    suffixes of other data formats, such as `.csv`, `.h5` and `.npy`, raise a UsageError. Any other
    path is a folder, which gets a text file for each suite, volume, run, snapshot and species, laid
    out as in the release. An existing output raises a UsageError unless `overwrite`.
    """
    if path.suffix in XARRAY_SUFFIXES:
        check_output_path(path, overwrite)
        save_xarray(power.compute(), path, overwrite)
    elif path.suffix in _UNSUPPORTED_SUFFIXES:
        raise UsageError(f"Spectra are saved as .nc, .zarr, .txt or a folder, not {path.suffix}.")
    else:
        _save_text(power, path, overwrite)


def _save_text(power: xr.DataArray, path: Path, overwrite: bool) -> None:
    """Compute spectra, and write each to its own text file, as tab-separated k and P(k).

    A `path` that ends in .txt takes a single spectrum. Any other is a folder, which gets a file for
    each run, snapshot and species under the release's names. Boxes that are gaps and spectra that
    are all NaN get no file, and a MissingDataError is raised if none is left.

    Raises a UsageError, before computing, for further dimensions such as multipoles, for several
    spectra with .txt, for a folder if they were not measured as the release's were, and for an
    existing file without `overwrite`.
    """
    if extra := set(power.dims) - {*LIST_DIMS, *_TEXT_DIMS, "k"}:
        raise UsageError(f"Two-column text has no room for {extra.pop()}. Save as .nc or .zarr.")
    estimator = {name: power.attrs.get(name) for name in _RELEASE_ESTIMATOR}
    if path.suffix != ".txt" and estimator != _RELEASE_ESTIMATOR:
        raise UsageError(
            "Under the release's file names, these would pass for real-space spectra of one "
            "species' mass, measured as the release's were. Save as .nc or .zarr, or one as .txt."
        )
    provenance = provenance_text(power)
    header = provenance and TEXT_HEADER + provenance
    if "species" not in power.coords:
        power = power.assign_coords(species=power.attrs["species"])
    parts = [_over_text_dims(part) for part in split_suites(power)]
    paths = {
        (number, index): target
        for number, part in enumerate(parts)
        for index, target in _text_paths(part, path).items()
    }
    if path.suffix == ".txt" and len(paths) > 1:
        raise UsageError(f"{len(paths)} spectra do not fit in {path}. Name a folder instead.")
    for target in paths.values():
        check_output_path(target, overwrite)
    values = dask.compute(*(part.data for part in parts))
    spectra = {target: values[number][index] for (number, index), target in paths.items()}
    # As in the release, a species that is absent gets no file.
    spectra = {target: row for target, row in spectra.items() if np.isfinite(row).any()}
    if not spectra:
        raise MissingDataError("The selection has no such particles, so there is no text to save.")
    for target, row in spectra.items():
        with atomic_output(target, overwrite) as draft:
            columns = np.column_stack([power.k, row])
            np.savetxt(draft, columns, delimiter="\t", header=header, encoding="utf-8")


def _over_text_dims(power: xr.DataArray) -> xr.DataArray:
    """Return the spectra of one suite and volume over (run, snapshot, species, k)."""
    power = power.expand_dims([dim for dim in _TEXT_DIMS if dim not in power.dims])
    return power.transpose(*_TEXT_DIMS, "k")


def _text_paths(power: xr.DataArray, path: Path) -> dict[tuple[int, ...], Path]:
    """Return the file for each (run, snapshot, species) index of one suite and volume."""
    if path.suffix == ".txt":
        return dict.fromkeys(_spectrum_redshifts(power), path)
    return _release_paths(power, path)


def _spectrum_redshifts(power: xr.DataArray) -> dict[tuple[int, ...], float]:
    """Return the redshift for each (run, snapshot, species) index of `power` that is not a gap."""
    sizes = {dim: power.sizes[dim] for dim in ("run", "snapshot")}
    redshifts = power["redshift"].variable.set_dims(sizes).values
    indices = np.ndindex(power.shape[:3])
    return {index: redshifts[index[:2]] for index in indices if np.isfinite(redshifts[index[:2]])}


def _release_paths(power: xr.DataArray, root: Path) -> dict[tuple[int, ...], Path]:
    """Return the release's path under `root` for each (run, snapshot, species) index of `power`.

    A path is like `Pk/suite/volume/set/run/Pk_m_z=0.00.txt`. Boxes that are gaps, which have no
    redshift, are left out. Raises a UsageError if two spectra would share a path.
    """
    folder = root.joinpath("Pk", *suite_and_volume(power))
    sets = power["set"].variable.set_dims({"run": power.sizes["run"]}).values
    paths: dict[tuple[int, ...], Path] = {}
    for (run, snapshot, species), z in _spectrum_redshifts(power).items():
        name = power.species.item(species)
        if name not in SPECTRUM_LETTERS:
            raise UsageError(f"The release has no file name for spectra of {name}. Save as .nc.")
        file_name = f"Pk_{SPECTRUM_LETTERS[name]}_z={abs(z):.2f}.txt"
        paths[run, snapshot, species] = folder / sets[run] / power.run.item(run) / file_name
    if len(set(paths.values())) < len(paths):
        raise UsageError("Two snapshots share a redshift to two decimals. Save as .nc or .zarr.")
    return paths
