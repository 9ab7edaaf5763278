"""A source's files that are replaced after the lake has stored some of their columns."""

import os

import pytest

import camels_lake as cl

READS = {
    "particles": lambda box: float(box.particles("gas", "Density").Density.sum()),
    "count": lambda box: box.row_counts()[0] + float(box.particles("gas", "Density").Density.sum()),
    "catalog": lambda box: float(box.catalog("halos", "Group_R_Mean200").Group_R_Mean200.sum()),
}


def write_source(root, particles):
    options = {"products": ["snapshot", "subfind"], "pieces": 2, "twins": False}
    cl.synthetic.write_archive(root, particles=particles, **options)


def result(read, lake, **options):
    return read(cl.open_lake(lake, **options).sel(run="CV_0", z=0).box())


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [("particles", 16, 8), ("particles", 8, None), *((name, 8, 16) for name in READS)],
)
def test_old_headers_are_not_used_with_new_columns(name, before, after, tmp_path):
    read, source, lake = READS[name], tmp_path / "source", tmp_path / "lake"
    write_source(source, before)
    cl.ingest(source, lake, fields=["mass", "Group_M_Crit200"], progress=False)
    if after:
        write_source(source, after)
    for path in source.rglob("*.hdf5"):
        os.utime(path, (1e9, 1e9))
    cl.ingest(source, tmp_path / "whole", progress=False)
    if after:  # Files that only have other dates are no reason to stop.
        with pytest.raises(cl.OutdatedError, match="changed while it was in use"):
            result(read, lake, source=source)
    assert result(read, lake, source=source) == result(read, tmp_path / "whole")
