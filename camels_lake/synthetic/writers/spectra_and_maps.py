"""Write the products `pk`, `cmd` and `cmd_grids`, which are computed from synthetic snapshots."""

from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from camels_lake.errors import UsageError
from camels_lake.export.cmd import export_cmd
from camels_lake.export.spectra import save_spectra
from camels_lake.ingestion.ingest import ingest
from camels_lake.query.lake import open_lake
from camels_lake.schema.outputs import SCALE_FACTORS
from camels_lake.synthetic.layout import PRODUCT_FOLDERS, SUITE, TWIN_SUITE
from camels_lake.synthetic.parameters import set_of_run

_LAST_SNAPSHOT = len(SCALE_FACTORS) - 1
_SPECIES = {SUITE: ["matter", "dm", "gas", "stars", "bh"], TWIN_SUITE: ["matter"]}
_GRID_FIELDS = {SUITE: ["Mgas", "Mcdm", "Mtot"], TWIN_SUITE: ["Mtot"]}
_GRID_SNAPSHOTS = (44, 52, 61, 73, 90)  # z = 2, 1.5, 1, 0.5 and 0
_MAP_FOLDERS = {SUITE: SUITE, TWIN_SUITE: "Nbody"}


def mappable_sets(runs: Collection[str], snapshots: Collection[int]) -> list[str]:
    """Return the sets that can get CMD maps, or raise `UsageError` if there are none.

    A map array does not name its runs, so a set's runs must count up from 0 without a gap. Other
    sets are left out silently. No set qualifies unless `snapshots` includes the last one, 90.
    """
    runs_by_set: dict[str, set[str]] = defaultdict(set)
    for run in runs:
        runs_by_set[set_of_run(run)].add(run)
    gapless = [
        name
        for name, members in runs_by_set.items()
        if members == {f"{name}_{index}" for index in range(len(members))}
    ]
    if not gapless or _LAST_SNAPSHOT not in snapshots:
        raise UsageError(
            f"CMD's maps and grids need snapshot {_LAST_SNAPSHOT}, and a set whose runs count up "
            "from 0 without a gap, such as CV_0 and CV_1."
        )
    return gapless


def write_spectra_and_maps(
    root: Path,
    source: Path,
    lake_path: Path,
    *,
    products: Collection[str],
    grid_side: int,
    map_sets: list[str],
    twins: bool,
) -> None:
    """Write the spectra, and the maps and grids of `map_sets`, that `products` asks for in `root`.

    All are computed from the snapshots in `source`, which are first ingested into `lake_path`.
    With `twins`, the N-body twins get them too. Existing files are replaced.
    """
    ingest(source, lake_path, products="snapshot", progress=False)
    suites = [SUITE, TWIN_SUITE] if twins else [SUITE]
    for suite in suites:
        lake = open_lake(lake_path, suite=suite, cache=False)
        paths = []
        if "pk" in products:
            save_spectra(lake.power_spectrum(_SPECIES[suite]), root, overwrite=True)
        if "cmd" in products:
            folder = root / PRODUCT_FOLDERS["cmd"] / "data" / _MAP_FOLDERS[suite]
            boxes = lake.sel(set=map_sets, snapshot=_LAST_SNAPSHOT)
            paths += export_cmd(boxes, folder, overwrite=True)
        if "cmd_grids" in products:
            folder = root / PRODUCT_FOLDERS["cmd_grids"] / "data" / _MAP_FOLDERS[suite]
            numbers = [n for n in _GRID_SNAPSHOTS if n in lake.index.snapshot]
            boxes = lake.sel(set=map_sets, snapshot=numbers)
            fields = _GRID_FIELDS[suite]
            paths += export_cmd(boxes, folder, fields, grids=True, overwrite=True, pixels=grid_side)
        for path in paths:
            if path.suffix == ".json":  # The release has no such sidecar.
                path.unlink()
