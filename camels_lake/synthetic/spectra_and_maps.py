"""Write the products `pk`, `cmd` and `cmd_grids`, which are computed from synthetic snapshots."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import xarray as xr

from camels_lake.export.spectra import save_spectra
from camels_lake.ingestion.ingest import ingest
from camels_lake.query.lake import Lake, open_lake
from camels_lake.synthetic.codes.arepo import AREPO
from camels_lake.synthetic.parameters import run_number, table_row
from camels_lake.synthetic.run_files import SetOptions, write_set
from camels_lake.synthetic.run_sets import SIX_COLUMNS, TNG

_SPECIES = ["matter", "dm", "gas", "stars", "bh"]
# IllustrisTNG adds B.
_MAP_FIELDS = ["Mgas", "Vgas", "T", "Z", "HI", "ne", "P", "MgFe", "Mcdm", "Vcdm", "Mstar", "Mtot"]
_GRID_FIELDS = ["Mgas", "Mcdm", "Mtot"]
# The snapshot that each redshift in the grids' names stands for, in sets of 91 and of 34 outputs.
_GRID_OUTPUTS = {
    91: {0.0: 90, 0.5: 73, 1.0: 61, 1.5: 52, 2.0: 44},
    34: {0.0: 90, 0.5: 74, 1.0: 60, 1.5: 52, 2.0: 44},
}
_MAPPED_PARTICLE_FIELDS = (
    *("Velocities", "Density", "InternalEnergy", "ElectronAbundance", "MagneticField"),
    *("NeutralHydrogenAbundance", "StarFormationRate", "GFM_Metallicity", "GFM_Metals"),
)


def write_spectra_and_maps(options: SetOptions) -> None:
    """Write the spectra, maps and grids that `options` asks for, replacing any earlier files.

    They are computed from temporary snapshots. Those are in Arepo's format whatever the suite, so
    that the results do not depend on how the suite's own snapshots are read.
    """
    layout, products = options.layout, options.products
    fields = {*AREPO.required_fields, "Masses"}
    if "cmd" in products:
        fields |= set(_MAPPED_PARTICLE_FIELDS)
    with TemporaryDirectory() as scratch:
        source, lake_path = Path(scratch, "source"), Path(scratch, "lake")
        write_set(
            replace(
                options,
                layout=replace(layout, root=source),
                code=AREPO,
                products=frozenset(["snapshot"]),
                snapshots=options.snapshots[-1:] if products == {"cmd"} else options.snapshots,
                pieces=1,
                tracers=False,
                fields=frozenset(fields),
            )
        )
        ingest(source, lake_path, products="snapshot", progress=False)
        for each in [layout, layout.of_twins] if options.twins else [layout]:
            _write_suite(replace(options, layout=each), lake_path)


def _write_suite(options: SetOptions, lake_path: Path) -> None:
    """Write the spectra, maps and grids of either the hydro runs or their twins, from a lake."""
    layout, products, set_name = options.layout, options.products, options.layout.run_set.name
    lake = open_lake(lake_path, suite=layout.suite, cache=False)
    if "pk" in products:
        spectra = lake.power_spectrum(["matter"] if layout.twins else _SPECIES)
        save_spectra(spectra, layout.root, overwrite=True)
    if "cmd" in products:
        magnetic = ["B"] if layout.suite == TNG else []
        fields = ["Mtot"] if layout.twins else _MAP_FIELDS + magnetic
        maps = _boxes(lake, options.snapshots[-1]).maps(fields)
        _write_arrays(options, "cmd", maps, f"Maps_{{}}_{{}}_{set_name}_z=0.00.npy", 2)
    if "cmd_grids" in products:
        fields, side = ["Mtot"] if layout.twins else _GRID_FIELDS, options.particles
        for redshift, number in _GRID_OUTPUTS[len(layout.run_set.outputs)].items():
            if number in options.snapshots:
                grids = _boxes(lake, number).grids(fields, side)
                name = f"Grids_{{}}_{{}}_{set_name}_{side}_z={redshift}.npy"
                _write_arrays(options, "cmd_grids", grids, name, 3)


def _boxes(lake: Lake, snapshot: int) -> Lake:
    """Return the runs of a lake at one output, in the order of their numbers."""
    runs = sorted(np.atleast_1d(lake.index.run).tolist(), key=run_number)
    return lake.sel(run=runs, snapshot=snapshot)


def _write_arrays(
    options: SetOptions, product: str, result: xr.Dataset, template: str, dimensions: int
) -> None:
    """Save each field of `result` as one stack of maps or grids, and write the set's labels.

    `template` is the file name, with places for the field and the suite. A map has 2 `dimensions`,
    and a grid 3.
    """
    layout = options.layout
    folder, suite = layout.cmd_folder_and_label(product)
    folder.mkdir(parents=True, exist_ok=True)
    for field, array in result.compute().items():
        stack = array.values.reshape(-1, *array.shape[-dimensions:])
        np.save(folder / template.format(field, suite), stack)
    labels = [_labels(options, run) for run in sorted(options.runs, key=run_number)]
    number_format = "%.5f" if len(labels[0]) == len(SIX_COLUMNS) else "%.6g"
    np.savetxt(folder / f"params_{layout.run_set.name}_{suite}.txt", labels, number_format)


def _labels(options: SetOptions, run: str) -> list[float]:
    """Return a run's row of CMD's labels: its table's row without the seed, or six values in CV."""
    run_set = options.layout.run_set
    if run_set.name == "CV":
        return [column.fiducial for column in SIX_COLUMNS]
    row = table_row(run_set, run, options.seed)
    return [row[column.name] for column in run_set.columns]
