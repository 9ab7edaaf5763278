"""What a cluster's scheduler records of a sweep that fetches its boxes."""

import shutil

import pytest

import camels_lake as cl
from tests.helpers.web_server import serve_folder

pytestmark = [pytest.mark.server, pytest.mark.slow]

RUNS = ["CV_0", "CV_1", "CV_2", "CV_3"]


@pytest.fixture
def client(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("CAMELS_LAKE_REQUESTS_PER_SECOND", "1000")
    with cl.cluster(workers=1, threads=1, device="cpu") as client:
        yield client


@pytest.fixture
def server(release_root):
    cl.synthetic.write_archive(
        release_root, runs=RUNS, particles=16, products="snapshot", pieces=2, twins=False
    )
    with serve_folder(release_root) as running:
        yield running


def test_an_absent_box_is_a_failure_only_if_it_may_not_be_missing(client, server, tmp_path):
    def gas_mass(box):
        return float(box.particles("gas", "Masses").Masses.sum())

    def recorded(dask_scheduler):
        activity = dask_scheduler.plugins["camels-lake-activity"]
        outputs = [*activity.suites.values()][-1].outputs.values()
        expected = {run for by_run in outputs for run, bits in by_run.items() if bits}
        return len(activity.failures.current), len(activity.progress.ended[0].failed), expected

    def sweep(name, absent, **options):
        folder = next(server.root.glob(f"Sims/*/*/CV/{absent}/snapdir_090"))
        moved = shutil.move(folder, tmp_path / name / "moved")
        try:
            today = cl.open_lake(tmp_path / name / "lake", source=server.url).sel(run=RUNS, z=0)
            today.apply(gas_mass, template=0.0, **options).compute()
        finally:
            shutil.move(moved, folder)

    for absent in ("CV_0", "CV_2"):  # The first is also the box that the plan tries.
        sweep(absent, absent, missing="nan")
        *failures, expected = client.run_on_scheduler(recorded)
        assert (failures, absent in expected, "CV_3" in expected) == ([0, 0], False, True)
    with pytest.raises(cl.MissingDataError):
        sweep("strict", "CV_2")
    assert client.run_on_scheduler(recorded)[:2] == (1, 1)


def test_a_sweep_knows_its_total_bytes_before_its_last_box(client, server, lake_root):
    def measure(dask_scheduler):
        plugin = dask_scheduler.plugins["camels-lake-progress"]
        return [work.tally.measure() for work in [*plugin.running.values(), *plugin.ended]]

    seen = []
    today = cl.open_lake(lake_root, source=server.url).sel(run=RUNS, z=0)
    lazy = today.power_spectrum(mesh=8)
    server.meddle = lambda handler, request: seen.extend(client.run_on_scheduler(measure))
    lazy.compute()
    final = client.run_on_scheduler(measure)[0]
    totals = [each.total_bytes for each in seen if each.done == 1]
    assert totals[0] == pytest.approx(final.bytes, rel=0.4)
    assert final.total_bytes is None
