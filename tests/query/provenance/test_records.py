"""What the attribute `provenance` says, and what it must not say."""

import json
import re
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest

import camels_lake as cl
from camels_lake.box.reader import TWIN
from camels_lake.box.tracing import products_found, trace
from camels_lake.results.provenance.options import public_text
from camels_lake.results.provenance.record import packed_names, unpacked_names
from camels_lake.store.log import CommitLog
from camels_lake.store.storage import open_storage
from tests.helpers.built_in_statistics import BUILT_IN, OPTIONS
from tests.helpers.handmade_snapshots import random_particles
from tests.helpers.index_only_lakes import write_index
from tests.helpers.small_lakes import single_box_lake


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    return single_box_lake(tmp_path_factory.mktemp("records"), random_particles(gas=9, dm=9))


def test_a_sweep_names_the_package_the_lake_and_the_statistic(lake):
    text = lake.power_spectrum("gas", mesh=4).provenance
    record, log = json.loads(text), CommitLog.open(open_storage(lake._selection.log.storage.root))
    assert (record["version"], record["statistic"]) == (version("camels-lake"), "power_spectrum")
    assert record["options"].items() >= {"species": "gas", "mesh": 4, "window": "cic"}.items()
    expected = {"lake": "lake", "lake_id": log.lake_id, "commit": log.entries - 1}
    assert record["inputs"][0].items() >= expected.items()
    assert text == lake.power_spectrum("gas", mesh=4).provenance
    assert text != lake.power_spectrum("gas", mesh=6).provenance


def test_stored_abundances_are_recorded(lake):
    stored = cl.open_lake(lake._selection.log.storage.root, abundances="stored")
    usual, other = (json.loads(each.power_spectrum(mesh=4).provenance) for each in (lake, stored))
    assert other["inputs"][0]["stored_abundances"]
    assert "stored_abundances" not in usual["inputs"][0]


def test_names_may_come_from_a_numpy_array(lake):
    maps = lake.maps(np.array(["Mgas"]), pixels=4, kernel="cic")
    assert maps.equals(lake.maps(["Mgas"], pixels=4, kernel="cic"))
    assert json.loads(maps.provenance)["options"]["fields"] == ["Mgas"]


def test_code_and_abbreviated_options_have_hashes(lake):
    def record(function, edges):
        return json.loads(lake.apply(function, 0.0, edges=edges).provenance)

    first, other_code = (record(f, np.ones(99)) for f in (lambda b, edges: 1, lambda b, edges: 2))
    other_edges = record(lambda b, edges: 1, np.zeros(99))
    assert first["options"] == other_edges["options"] == {"edges": "<ndarray>"}
    assert first["options_hash"] != other_edges["options_hash"]
    assert first["code_hash"] == other_edges["code_hash"] != other_code["code_hash"]


def test_no_credentials_or_home_folders(lake, monkeypatch):
    monkeypatch.setenv("HOME", "/mnt/people/ada lovelace")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2-aws")

    class Client:
        def __repr__(self):
            return "Client(hunter2)"

    def function(box, **options):
        return 1.0

    options = {
        "table": "/mnt/people/ada lovelace/tables/x.txt",
        "folder": Path("/home/ada"),
        "note": "from /mnt/people/ada lovelace and file:///Users/ada/x.txt, with hunter2-aws",
        "urls": ["https://ada:hunter2@127.0.0.1/x?signature=hunter2", {"password": "hunter2"}],
        "api_key": "hunter2",
        "client": Client(),
    }
    declared = cl.statistic(partial(function, bound="/home/ada/x"), id="in /home/ada/x")
    text = lake.apply(declared, 0.0, "/home/ada/v1", **options).provenance
    assert not re.search(r"\bada\b", text)
    assert not any(word in text for word in ("hunter2", "lovelace", "/home", "pytest-of"))
    assert json.loads(text)["options"]["table"] == ".../x.txt"


@pytest.mark.parametrize("text", ["a/b/c > 1", "`T/|U|` < 0.6", "(a + b)/c/d", "a / b / c"])
def test_a_quotient_is_no_path(text):
    assert public_text(text) == text


def test_names_of_runs_are_packed_without_loss():
    names = ["CV_2", "CV_3", "CV_3", "CV_", "CV_", "1P_p1_n2", "a007", "b{1}", "b{1-3}2", "7"]
    assert unpacked_names(packed_names(names)) == names


def test_the_attribute_stays_small(tmp_path):
    runs = {f"LH_{n}": {number: {} for number in range(3)} for n in range(1000)}
    write_index(tmp_path, "Mine", "L25n20", runs)
    result = cl.open_lake(tmp_path).apply(lambda box: 1.0, 0.0)
    assert len(result.provenance) < 1500
    assert json.loads(result.provenance)["inputs"][0]["runs"] == ["LH_{0-999}"]
    assert cl.is_current(result, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [(name, OPTIONS.get(name, {})) for name in BUILT_IN if name != "suppression"]
    + [("maps", {"fields": "GroupID", "species": "gas", "weight": "Masses", "pixels": 4})],
)
def test_a_built_in_records_every_product_that_it_reads(every_product, name, options):
    statistic = getattr(cl.stats, name)
    (inputs,) = json.loads(every_product.apply(statistic, **options).provenance)["inputs"]
    _, read = trace(every_product.box(), partial(statistic, **options))
    of_twin = [(key.removeprefix(TWIN), value) for key, value in read.items() if TWIN in key]
    assert set(products_found(read.items())) <= {"members", *inputs["products"]}
    assert set(products_found(of_twin)) <= {"members", *inputs.get("twin_products", ())}


@pytest.fixture(scope="module")
def every_product(tmp_path_factory):
    root = tmp_path_factory.mktemp("products")
    products = ["snapshot", "subfind", "sublink", "rockstar", "pk", "cmd", "cmd_grids", "sfr"]
    box = {"particles": 8, "box_size": 25, "volume": "L25n256", "pieces": 1, "tracers": False}
    cl.synthetic.write_archive(root / "in", snapshots=[60, 90], products=products, **box)
    cl.ingest(root / "in", root / "lake", volume="L25n256", progress=False)
    return cl.open_lake(root / "lake").sel(run="CV_0", snapshot=90)
