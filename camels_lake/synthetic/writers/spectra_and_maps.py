"""The release's own spectra and maps, computed from snapshots by this package."""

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
from camels_lake.synthetic.run_files import ArchiveOptions

_TODAY = len(SCALE_FACTORS) - 1
_SPECIES = {SUITE: ["matter", "dm", "gas", "stars", "bh"], TWIN_SUITE: ["matter"]}
_MAP_FOLDERS = {SUITE: SUITE, TWIN_SUITE: "Nbody"}


def mappable_sets(runs: Collection[str], snapshots: Collection[int]) -> list[str]:
    """An array of maps names no runs, so it can hold only a set's first ones, without a gap."""
    sets: dict[str, set[str]] = defaultdict(set)
    for run in runs:
        sets[set_of_run(run)].add(run)
    whole = [name for name, has in sets.items() if has == {f"{name}_{n}" for n in range(len(has))}]
    if not whole or _TODAY not in snapshots:
        raise UsageError(
            f"The product 'cmd' needs snapshot {_TODAY}, and a set whose runs count up from 0 "
            "without a gap, such as CV_0 and CV_1."
        )
    return whole


def write_spectra_and_maps(
    request: ArchiveOptions, source: Path, lake_path: Path, sets: list[str]
) -> None:
    """Ingest the snapshots in `source`, and export their spectra and the maps of `sets`."""
    ingest(source, lake_path, products="snapshot", progress=False)
    root = request.layout.root
    for suite in (SUITE, TWIN_SUITE) if request.twins else (SUITE,):
        lake = open_lake(lake_path, suite=suite, cache=False)
        if "pk" in request.products:
            save_spectra(lake.power_spectrum(_SPECIES[suite]), root, overwrite=True)
        if sets:
            folder = root / PRODUCT_FOLDERS["cmd"] / "data" / _MAP_FOLDERS[suite]
            for path in export_cmd(lake.sel(set=sets, snapshot=_TODAY), folder, overwrite=True):
                if path.suffix == ".json":  # which the release does not have
                    path.unlink()
