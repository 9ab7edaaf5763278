"""A synthetic lake of three suites, which differ in their runs, parameters, fields and volumes."""

import pytest

import camels_lake as cl

TNG, SIMBA, ASTRID = "IllustrisTNG", "SIMBA", "Astrid"
SMALL, LARGE = "L25n256", "L50n512"
RUNS = {
    (TNG, SMALL): ["LH_1", "LH_2", "LH_10"],
    (SIMBA, SMALL): ["LH_1", "LH_2", "LH_10"],
    (ASTRID, SMALL): ["LH_2", "LH_3"],
    (TNG, LARGE): ["SB35_0"],
}


@pytest.fixture(scope="package")
def site(tmp_path_factory):
    """A folder with the `source` and its `lake`. Astrid has no trees, and no particles at z = 1."""
    root = tmp_path_factory.mktemp("suites")
    for (suite, volume), runs in RUNS.items():
        options = {"suite": suite, "volume": volume, "runs": runs, "particles": 12, "pieces": 1}
        options["twins"] = suite != ASTRID
        snapshots = [61 if volume == LARGE else 60, 90]
        products = ["snapshot", "subfind", "sublink"]
        if suite == ASTRID:
            cl.synthetic.write_archive(
                root / "source", snapshots=60, products=["subfind"], **options
            )
            snapshots, products = [90], products[:2]
        cl.synthetic.write_archive(
            root / "source", snapshots=snapshots, products=products, **options
        )
    cl.ingest(root / "source", root / "lake", fields=["mass"], progress=False)
    return root


@pytest.fixture
def opened(site):
    """A function that opens some suites and volumes of the lake, without a cache."""

    def open_lake(suite, volume=SMALL):
        return cl.open_lake(site / "lake", suite=suite, volume=volume, cache=False)

    return open_lake


def assert_part_equals(joined, alone):
    """Assert that a joined result has the values and labels of one suite and volume's own."""
    dims = [dim for dim in ("suite", "volume", "run", "snapshot") if dim in joined.dims]
    part = joined.sel({dim: alone[dim].values for dim in dims})
    part = part.drop_vars(set(part.coords) - set(alone.coords))
    assert part.compute().equals(alone.compute()), (part, alone)
