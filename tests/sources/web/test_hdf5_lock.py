"""No request is made under h5py's lock, for which the threads that it waits for may wait too."""

import threading

import h5py
import pytest

import camels_lake as cl
from camels_lake.sources.web import hdf5_survey

pytestmark = pytest.mark.server


@pytest.mark.parametrize("surveys", [True, False], ids=["surveyed", "read as it comes"])
@pytest.mark.slow
def test_other_threads_can_use_h5py_during_every_request(surveys, server, tmp_path, monkeypatch):
    products = ["snapshot", "subfind", "sublink"]
    cl.synthetic.write_archive(server.root, particles=16, pieces=2, products=products, twins=False)
    cl.ingest(server.root, tmp_path / "whole", progress=False)
    blocked = []

    def use_h5py(handler, seen):
        if not blocked:
            (thread := threading.Thread(target=h5py.h5t.STD_I32LE.copy)).start()
            thread.join(10)
            blocked.extend([seen] if thread.is_alive() else [])

    server.meddle = use_h5py
    if not surveys:
        monkeypatch.setattr(hdf5_survey.Survey, "run", lambda *args, **options: None)
        monkeypatch.setattr(hdf5_survey.Survey, "values", [])
    lake = cl.open_lake(tmp_path / "lake", source=server.url, volume="L50n512")
    found = lake.sel(run="CV_0", z=0).box().particles("gas", "Density", halo=0)
    cl.ingest(server.url, tmp_path / "lake", progress=False)
    assert not blocked
    whole = cl.open_lake(tmp_path / "whole").sel(run="CV_0", z=0).box()
    assert found.identical(whole.particles("gas", "Density", halo=0))
