"""Hand-made catalogs in many small chunks, and a way to see which of their rows are read."""

from collections import Counter
from unittest import mock

import numpy as np
import pytest

import camels_lake as cl
from camels_lake.box.catalogs.columns import ScaledColumnReader
from camels_lake.store.tables import packed_tables
from tests.helpers.handmade_halos import product_folder, random_halos, write_catalog

# One run has no halos, and one stores a field in another type than the rest.
SIZES = {"CV_0": 40, "CV_1": 0, "CV_2": 23, "CV_10": 64, "LH_3": 31}
TIMES = {61: 0.5, 90: 1.0}


@pytest.fixture(scope="package")
def root(tmp_path_factory):
    """The folder of a release and its lake. Each run has its own h and Omega0."""
    root = tmp_path_factory.mktemp("sql")
    for number, (run, size) in enumerate(SIZES.items()):
        data = random_halos(size, seed=number)
        data["Group"]["Group_R_Crit200"][2::7] = np.nan
        data["Subhalo"]["SubhaloIDMostbound"][::2] += np.uint64(2**63)
        if run == "CV_2":
            data["Group"]["GroupVel"] = data["Group"]["GroupVel"].astype("f8") / 3
        header = {"HubbleParam": 0.5 + 0.04 * number, "Omega0": 0.2 + 0.02 * number}
        for snapshot, a in TIMES.items():
            folder = product_folder(root / "release", "FOF_Subfind", run)
            write_catalog(folder, data, number=snapshot, a=a, header=header)
    with mock.patch.object(packed_tables, "CHUNK_ROWS", 8):
        cl.ingest(root / "release", root / "lake", progress=False)
    return root


@pytest.fixture(scope="package")
def lake(root):
    return cl.open_lake(root / "lake", cache=False)


@pytest.fixture
def reads(monkeypatch):
    """A Counter whose "values" is how many were read, and "most" the most in one read."""
    counts, read = Counter(), ScaledColumnReader.__call__

    def counting_read(reader, rows):
        values = read(reader, rows)
        sizes.append(values.size)  # which is safe on several threads
        counts["values"], counts["most"] = sum(sizes), max(sizes)
        return values

    sizes = []
    monkeypatch.setattr(ScaledColumnReader, "__call__", counting_read)
    return counts
