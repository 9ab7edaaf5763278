"""Rockstar's text and binary files are read as plain Python reads them, or else refused."""

import gzip
import multiprocessing
import re
import shutil
import struct
from types import SimpleNamespace

import numpy as np
import pytest

import camels_lake as cl
from camels_lake.errors import IngestError, MissingDataError, SourceError
from camels_lake.ingestion.conversion.packed_tables import table_memory_needed
from camels_lake.sources.files import FileSet
from camels_lake.sources.formats import large_text
from camels_lake.sources.products.rockstar_binary import read_chunk
from camels_lake.sources.products.rockstar_text import read_rockstar_text
from camels_lake.store.tables import packed_tables
from tests.helpers.handmade_halos import product_folder, write_catalog
from tests.helpers.handmade_snapshots import SNAPSHOT, A, H

BIG = 2**62 + 1  # No float64 can represent this ID.
OUT = f"""#ID DescID Mvir Rvir X Y Z VX T/|U| A[x](500c)
#a = {A:f}
#Om = 0.300000; Ol = 0.700000; h = {H:f}
#Box size: 25.000000 Mpc/h
#Units: Masses in Msun / h
#Units: Positions in Mpc / h (comoving)
#Units: Velocities in km / s (physical, peculiar)
#Units: Halo Distances, Lengths, and Radii in kpc / h (comoving)
"""
ROWS = f"{BIG} -1 1.5e+12 200 10 11 12 -30.5 0.55 40\n7 3 2e+10 50.25 1 2 3 8 1.25 -4\n"
HLIST = f"""#scale(0) id(1) pid(2) mvir(3) Snap_num(4) Odd_Thing(5) Odd_ID(6)
#Omega_M = 0.300000; Omega_L = 0.700000; h0 = {H:f}
#Full box size = 25.000000 Mpc/h
#Mvir: Halo mass (Msun/h).
"""
HLIST_ROWS = f"0.50000       12       -1 1.5e+12  3 0.25 {BIG}\n"
HLIST_NAME = "hlists/hlist_0.50000.list"
HALVES = (0, 0, 0, 12.5, 25, 25), (12.5, 0, 0, 25, 25, 25)
REAL = "arepo/Rockstar/{}/L10n24/CV/CV_0"


def write_file(root, name, content):
    """Write text or bytes into the Rockstar folder of CV_0, and return the path."""
    path = product_folder(root, "Rockstar") / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def binary_chunk(ids, bounds, *, galaxies=False, a=A, with_particles=True):
    """Return a binary file's bytes. Halo n has 2 particles, and its i-th float is 100 n + i."""
    header = struct.pack(
        "<Qqq10fqqffqi12s",
        *(0xFADEDACEC0C0D0D0, 4, 0, a, 0.3, 0.7, H, *bounds, len(ids), 2 * len(ids)),
        *(25, 1e9, 1, 2, b"0.99.9"),
    )
    records = b""
    for row, n in enumerate(ids):
        records += struct.pack("<q48f", n, *(100 * n + index for index in range(48)))
        records += struct.pack("<6q3f", 2, 5, 2 * row, 0, 0, 1, 0.1, 0.2, 0.3)
        records += struct.pack("<i5f4x", 1, 3e9, 4e9, 5e6, 0, 0) if galaxies else bytes(4)
    particles = [BIG + 2 * n + k for n in ids for k in (0, 1)] if with_particles else []
    return header.ljust(256, b"\0") + records + np.array(particles, "<i8").tobytes()


def plain_parse(path):
    """Return the tokens of each column of a text file, using plain Python."""
    first, *lines = path.read_text().splitlines()
    rows = [line.split() for line in lines if line[0] != "#" and len(line.split()) > 1]
    return [[row[index] for row in rows] for index in range(len(first.split()))]


def assert_columns_match(columns, tokens):
    """Assert that each column has exactly the values that Python reads from its tokens."""
    for values, column in zip(columns, tokens, strict=True):
        convert = int if values.dtype == np.int64 else float
        np.testing.assert_array_equal(values, np.array(list(map(convert, column)), values.dtype))


@pytest.fixture
def ingested(release_root, lake_root):
    """Return a function that ingests the source and opens the lake."""

    def ingest():
        cl.ingest(release_root, lake_root, progress=False)
        return cl.open_lake(lake_root, volume="L25n256", cache=False)

    return ingest


@pytest.fixture(scope="module")
def real_lake(shared_data, tmp_path_factory):
    """Return the root of a lake with the catalogs of the small real Arepo run."""
    root = tmp_path_factory.mktemp("real")
    cl.ingest(shared_data / "arepo", root, products=["subfind", "rockstar"], progress=False)
    return root


def open_real_lake(root, suite="IllustrisTNG"):
    return cl.open_lake(root, suite=suite, volume="L10n24", cache=False)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("out_4.list", OUT),
        (HLIST_NAME, HLIST),
        ("halos_4.0.bin", binary_chunk([], (0, 0, 0, 25, 25, 25))),
    ],
    ids=["out", "hlist", "binary"],
)
def test_a_header_without_rows_is_an_empty_table(release_root, ingested, name, content):
    write_file(release_root, name, content)
    lake = ingested()
    halos = lake.sel(snapshot=SNAPSHOT).catalog("rockstar").compute()
    assert (halos.sizes["row"], halos.id.dtype, halos.Mvir.units) == (0, np.int64, "Msun/h")
    with pytest.raises(MissingDataError):
        lake.sel(snapshot=90).catalog("rockstar")


def test_radii_and_positions_come_in_the_same_unit(release_root, ingested):
    write_file(release_root, "out_4.list", OUT + ROWS)
    lake, fields = ingested(), ["Position", "Rvir", "Mvir", "vx"]
    expected = {
        "code": [10, 200, 1.5e12, -30.5],
        "comoving": [10, 0.2, 1.5e12, -30.5],
        "physical": [10 * A / H, 0.2 * A / H, 1.5e12 / H, -30.5],
    }
    for units, values in expected.items():
        halo = lake.catalog("rockstar", fields, units=units).isel(row=0).compute()
        assert [halo[name].values.flat[0] for name in fields] == pytest.approx(values, rel=1e-14)
        assert (halo.Rvir.units == halo.Position.units) == (units != "code")
        assert halo.id.item() == BIG


def test_a_list_longer_than_a_text_block_and_a_chunk_reads_back(
    release_root, ingested, monkeypatch
):
    rows = [f"{n + 1} -1 {n + 1}e10 1 2 3 4 5 6 {n + 1}.5\n" for n in range(10)]
    monkeypatch.setattr(large_text, "BLOCK_BYTES", 3 * len(rows[0]) + 1)
    monkeypatch.setattr(packed_tables, "CHUNK_ROWS", 4)
    path = write_file(release_root, "out_4.list", OUT + "".join(rows))
    halos = ingested().catalog("rockstar", units="code").compute()
    assert_columns_match([halos[name].values for name in ["id", *halos]], plain_parse(path))


@pytest.mark.parametrize("present", [0, 1])
def test_a_missing_chunk_is_refused(release_root, ingested, present):
    write_file(release_root, f"halos_4.{present}.bin", binary_chunk([1, 2], HALVES[present]))
    with pytest.raises(IngestError, match=r"incomplete.*50\.00% of the box"):
        ingested()


@pytest.mark.parametrize("galaxies", [False, True])
def test_chunks_join_under_the_names_and_units_of_the_text(release_root, ingested, galaxies):
    boxes = [(0, 0, 0, 5, 25, 25), (5, 0, 0, 9, 25, 25), (9, 0, 0, 25, 25, 25)]
    for number, ids, bounds in zip([0, 2, 10], [[], [1, 2], [3]], boxes, strict=True):
        write_file(
            release_root, f"halos_4.{number}.bin", binary_chunk(ids, bounds, galaxies=galaxies)
        )
    lake = ingested()
    halos = lake.catalog("rockstar").compute()
    indices = {"x": 0, "vz": 5, "Mvir_all": 12, "Mvir": 16, "vmax": 17, "M200c": 28}
    indices["T_over_|U|"] = 44
    for name, index in indices.items():
        assert halos[name].values.tolist() == [100 + index, 200 + index, 300 + index]
    assert halos.Rvir.values == pytest.approx([0.113, 0.213, 0.313])
    own = {"SM": 3e9, "BH_Mass": 5e6, "Type": 1} if galaxies else {"Halfmass_Radius": 0.147}
    assert {name: halos[name].values[0] for name in own} == pytest.approx(own)
    members = lake.catalog("rockstar_particles", where="halo_id == 3")
    assert members.ParticleIDs.values.tolist() == [BIG + 6, BIG + 7]


# Rockstar widens the extent to its first halo, even if that is too small to be written.
@pytest.mark.parametrize("extent", [(100, 101, 102, 200, 201, 202), (3, 101, 102, 200, 201, 250)])
def test_a_serial_run_without_particle_ids_is_complete(release_root, ingested, extent):
    write_file(release_root, "halos_4.0.bin", binary_chunk([1, 2], extent, with_particles=False))
    assert ingested().catalog("rockstar", "Np").Np.values.tolist() == [2, 2]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (binary_chunk([3], HALVES[1])[:-8], "fits neither"),
        (binary_chunk([3], HALVES[1])[:-16] + bytes(16), "unfinished download"),
        (binary_chunk([3], HALVES[0]), "same part of the box"),
        (binary_chunk([3], HALVES[1], a=0.6), "not of the same catalog"),
        (binary_chunk([3], HALVES[1], galaxies=True), "not of the same Rockstar run"),
        (b"<html>Not found</html>", "does not begin as a binary file"),
    ],
    ids=["cut", "zeros", "repeated", "later", "variant", "html"],
)
def test_a_wrong_chunk_is_refused(release_root, ingested, second, message):
    write_file(release_root, "halos_4.0.bin", binary_chunk([1, 2], HALVES[0]))
    write_file(release_root, "halos_4.1.bin", second)
    with pytest.raises(IngestError, match=message):
        ingested()


def test_the_files_of_an_output_are_one_stored_product(release_root, lake_root, ingested):
    out = write_file(release_root, "out_4.list.gz", gzip.compress((OUT + ROWS).encode()))
    write_file(release_root, "halos_4.0.bin", binary_chunk([5], (0, 0, 0, 25, 25, 25)))
    assert ingested().catalog("rockstar").id.values.tolist() == [BIG, 7]
    write_file(release_root, HLIST_NAME, HLIST + HLIST_ROWS)
    expected = {"rockstar": [12], "rockstar_out": [BIG, 7], "rockstar_binary": [5]}
    lake = ingested()
    assert {kind: lake.catalog(kind).id.values.tolist() for kind in expected} == expected
    out.unlink()
    lake = ingested()
    assert {kind: lake.catalog(kind).id.values.tolist() for kind in expected} == expected
    assert lake.catalog("rockstar_out").Mvir.values.tolist() == [1.5e12, 2e10]
    assert len(cl.verify(lake_root, release_root).done) == 1


def test_named_chunks_join_only_if_they_are_of_one_time(release_root, lake_root):
    chunks = {"z.0": ([1], HALVES[0], A), "z.1": ([2], HALVES[1], A), "z.5": ([3], HALVES[0], 1)}
    for name, (ids, bounds, a) in chunks.items():
        path = write_file(release_root, f"{name}.bin", binary_chunk(ids, bounds, a=a))
    cl.ingest(path.with_name("z.0.bin"), lake_root)
    assert cl.open_lake(lake_root).catalog("rockstar").id.values.tolist() == [1, 2]


def test_a_list_that_some_boxes_lack_is_a_gap(release_root, ingested):
    write_file(release_root, "out_1.list", (OUT + ROWS).replace(f"{A:f}", "0.250000"))
    write_file(release_root, HLIST_NAME, HLIST + HLIST_ROWS)
    lake = ingested().sel(z=slice(0, 5))
    with pytest.raises(cl.UsageError, match="kinds rockstar_hlist, rockstar_out"):
        lake.catalog("rockstar")
    assert lake.catalog("rockstar_hlist", [], "is_central").id.values.tolist() == [12]
    both = lake.sel(snapshot=[32, SNAPSHOT])
    with pytest.raises(MissingDataError, match=f"no rockstar_out: CV_0 snapshot {SNAPSHOT}"):
        both.catalog("rockstar_out")
    early = both.catalog("rockstar_out", "Mvir", "Mvir > 1e11", missing="drop")
    assert (early.id.item(), early.redshift.item(), early.Mvir.values[0]) == (BIG, 3, 1.5e12)


def test_physical_units_need_h(release_root, ingested):
    write_file(release_root, "out_4.list", re.sub("#Om.*\n", "", OUT) + ROWS)
    suite = release_root / "Rockstar/IllustrisTNG"
    suite.rename(suite.with_name("Mine"))  # The release's own CV set fixes h.
    lake = ingested()
    assert lake.catalog("rockstar", "VX", units="physical").VX.values.tolist() == [-30.5, 8]
    with pytest.raises(MissingDataError, match="Mvir in physical units needs h"):
        lake.catalog("rockstar", "Mvir", units="physical")


def test_only_halos_have_a_spectrum(release_root, ingested):
    write_file(release_root, "halos_4.0.bin", binary_chunk([0], (0, 0, 0, 25, 25, 25)))
    lake = ingested()
    power = lake.power_spectrum("rockstar_binary", 8, redshift_space=True)
    assert power.shot_noise.values.item() == 25**3
    with pytest.raises(cl.UsageError, match="Unknown species 'rockstar_particles'"):
        lake.power_spectrum("rockstar_particles")


def test_gzipped_text_can_be_the_source_and_gets_memory_for_its_full_size(release_root, lake_root):
    content = (
        OUT
        + "".join(
            f"{n} -1" + "".join(f" {n * k / 7:.5f}" for k in range(8)) + "\n" for n in range(999)
        )
    ).encode()
    plain = write_file(release_root, "out_4.list", content)
    gzipped = write_file(release_root, "out_4.list.gz", gzip.compress(content))
    assert len(cl.ingest(gzipped, lake_root).done) == 1
    columns = sum(column.nbytes for column in read_rockstar_text(plain)[1].values())
    conversion = SimpleNamespace(product="rockstar", files=FileSet((gzipped,)), previous=None)
    assert table_memory_needed(conversion) > columns


def test_bad_files_do_not_stop_the_other_outputs(release_root, lake_root, ingested):
    write_file(release_root, HLIST_NAME, HLIST + HLIST_ROWS)
    write_file(release_root, "out_9.list", "<html>Not found</html>\n")
    write_file(release_root, "hlists/hlist_1.00000.list", HLIST + HLIST_ROWS)
    with pytest.raises(IngestError, match="not at that of its name") as caught:
        ingested()
    assert len(caught.value.report.failed) == 2
    lake = cl.open_lake(lake_root, volume="L25n256", cache=False)
    assert lake.catalog("rockstar").id.values.tolist() == [12]


def test_a_mismatch_in_time_is_refused(release_root, ingested):
    write_catalog(product_folder(release_root, "FOF_Subfind"), a=A * 1.002)
    write_file(release_root, "out_4.list", OUT + ROWS)
    with pytest.raises(IngestError, match=r"out_4.list is at a = 0\.50000, but .* a = 0\.50100"):
        ingested()


def test_a_list_and_chunks_of_different_times_are_refused(release_root, ingested):
    write_file(release_root, "out_4.list", OUT + ROWS)
    write_file(release_root, "halos_4.0.bin", binary_chunk([5], (0, 0, 0, 25, 25, 25), a=0.6))
    with pytest.raises(IngestError, match=r"has a = 0\.6, but out_4.list has 0\.5"):
        ingested()


def test_column_names_with_symbols_work_in_backticks(release_root, ingested):
    write_file(release_root, "out_4.list", OUT + ROWS)
    lake = ingested()
    assert lake.catalog("rockstar", "T/|U|", "`T/|U|` > 1")["T_over_|U|"].values.tolist() == [1.25]
    assert lake.catalog("rockstar", [], "`A[x](500c)` > 0.039").id.values.tolist() == [BIG]


def test_verify_compares_with_the_source(release_root, lake_root, ingested):
    write_file(release_root, "out_4.list", OUT + ROWS)
    write_file(release_root, "halos_4.0.bin", binary_chunk([5], (0, 0, 0, 25, 25, 25)))
    ingested()
    [outcome] = cl.verify(lake_root, release_root, progress=False).outcomes
    assert outcome.action == "verified"
    write_file(release_root, "out_4.list", OUT + ROWS.replace("50.25", "50.26"))
    with pytest.raises(IngestError, match="out/Rvir differs"):
        cl.verify(lake_root, release_root, progress=False)


def test_a_curved_universe_has_its_omega_lambda(release_root):
    text = HLIST.replace("Omega_L = 0.7", "Omega_L = 0.0") + HLIST_ROWS
    header, _, _ = read_rockstar_text(write_file(release_root, HLIST_NAME, text))
    assert header.cosmology["OmegaLambda"] == 0


def test_names_are_canonical_and_the_header_is_kept(release_root):
    header, columns, attributes = read_rockstar_text(
        write_file(release_root, HLIST_NAME, HLIST + HLIST_ROWS)
    )
    assert list(columns) == ["scale", "id", "pid", "Mvir", "Snap_idx", "Odd_Thing", "Odd_ID"]
    assert [values.item() for values in columns.values()] == [0.5, 12, -1, 1.5e12, 3, 0.25, BIG]
    assert (header.a, header.size, header.cosmology) == (A, 25, {"Omega0": 0.3, "HubbleParam": H})
    kept = "\n".join(attributes[name].json for name in ("columns", "comments"))
    assert kept == HLIST.replace("#", "").strip()


@pytest.mark.parametrize("seed", range(20))
def test_any_spacing_and_spelling_parses_as_python_does(tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(large_text, "BLOCK_BYTES", int(rng.integers(20, 2000)))

    def whitespace(min_length):
        return "".join(rng.choice([" ", " ", "\t"], rng.integers(min_length, 4)))

    def number():
        form = rng.choice(["%.5e", "%f", "%g", "%.17g", "%.0f", "%.3E"])
        usual = form % (rng.normal() * 10.0 ** rng.integers(-30, 30))
        return usual if rng.random() < 0.9 else rng.choice(["nan", "-nan", "inf", "-inf", "-0"])

    ids = rng.integers(-(2**63), 2**63 - 1, rng.integers(0, 60))
    tokens = [list(map(str, ids)), *([number() for _ in ids] for _ in range(3))]
    lines = ["#ID Mvir X Y", "#a = 0.5"]
    for row in zip(*tokens, strict=True):
        lines.append(whitespace(0) + whitespace(1).join(row) + whitespace(0))
        filler = rng.choice(["", "  ", "#note 1 2"])
        if rng.random() < 0.2:
            lines.append(filler)
    ending = "\r\n" if seed % 2 else "\n"
    content = (ending.join(lines) + ending * rng.integers(1, 4)).encode(
        rng.choice(["utf-8", "utf-8-sig"])
    )
    (tmp_path / "list").write_bytes(gzip.compress(content) if seed % 3 == 0 else content)
    _, columns, _ = read_rockstar_text(tmp_path / "list")
    assert [values.dtype.name for values in columns.values()] == ["int64", *["float64"] * 3]
    assert_columns_match(columns.values(), tokens)


LONG = OUT + 50 * ROWS  # 108 lines
TREES = HLIST + "2       \n#tree 12\n " + HLIST_ROWS
FAULTS = {
    "cut row": (LONG + ROWS[:30], "line 109, has no line end"),
    "cut number": (LONG + ROWS[:-2], "line 110, has no line end"),
    "cut header": (OUT[:-9], "line 8, has no line end"),
    "short row": (LONG + "1 2 3\n" + ROWS, "line 109, has 3 values, but the header names 10"),
    "long row": (LONG + "1 " + ROWS, "line 109, has 11 values"),
    "word": (LONG + ROWS.replace("50.25", "NA"), "line 110, has 'NA' for Rvir, not a number"),
    "float ID": (LONG + ROWS.replace("\n7", "\n7e3"), "line 110, has '7e3' for id, not a 64-bit"),
    "huge ID": (LONG + "9" + ROWS, "line 109, has '94611686018427387905' for id"),
    "zeros": (LONG + "\0" * 200_000, "line 109, has zero bytes"),
    "zeros in a comment": (LONG + "#\0\0\0 1\n" + ROWS, "line 109, has zero bytes"),
    "endless line": (LONG + "1 " * 50_000 + "\n", "line 109, runs on"),
    "html": ("<!DOCTYPE html>\n<html>\n", "line 1, should name .* begins '<!DOCTYPE html>'"),
    "empty": ("", "line 1, should name .* is empty"),
    "cut gzip": (gzip.compress(LONG.encode())[:-20], "Cannot decompress"),
    "lost tree": (TREES, "line 5 lists 2 trees, but it holds 1"),
    "two times": (HLIST + HLIST_ROWS + HLIST_ROWS.replace("0.5", "0.6"), "other scale factors"),
    "kpc": (OUT.replace("Positions in Mpc", "Positions in kpc"), "usual unit, Mpc/h comoving"),
    "physical": (OUT.replace("kpc / h (comoving", "kpc / h (physical"), "kpc/h comoving"),
    "1e10": (HLIST.replace("(Msun", "(1e10 Msun"), "usual unit, Msun/h"),
    "box": (OUT.replace("25.000000 Mpc", "25000 kpc"), "usual unit, Mpc/h"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_damaged_text_is_refused_by_file_and_line(release_root, monkeypatch, fault):
    monkeypatch.setattr(large_text, "BLOCK_BYTES", 200)
    content, message = FAULTS[fault]
    path = write_file(release_root, "out_4.list", content)
    with pytest.raises(SourceError, match=message) as caught:
        read_rockstar_text(path)
    assert str(path) in str(caught.value)


@pytest.mark.parametrize("suite", ["IllustrisTNG", "IllustrisTNG_DM"])
@pytest.mark.parametrize("alone", [False, True])
def test_real_lists_join_their_outputs(shared_data, real_lake, lake_root, suite, alone):
    folder = shared_data / REAL.format(suite)
    if alone:
        cl.ingest(folder, lake_root, progress=False)
    lake = open_real_lake(lake_root if alone else real_lake, suite)
    outs = {int(re.sub(r"\D", "", path.name)): path for path in folder.glob("out_*")}
    hlists = dict(enumerate(sorted(folder.glob("hlists/*")), start=2))
    assert (len(outs), len(hlists)) == (4, 10)
    for kind, paths in {"rockstar": hlists, "rockstar_out": outs}.items():
        for number, path in paths.items():
            halos = lake.sel(snapshot=number).box().catalog(kind, units="code")
            names = list(halos)
            names.insert(kind == "rockstar", "id")
            assert_columns_match([halos[name].values for name in names], plain_parse(path))
            assert "unknown" not in {column.units for column in halos.values()}


@pytest.mark.parametrize("name", [f"{REAL}/trees/tree_0_0_0.dat", "rockstar/out_163.list"])
def test_real_tree_files_and_out_lists_parse_as_python_does(shared_data, name):
    path = shared_data / name.format("IllustrisTNG")
    assert_columns_match(read_rockstar_text(path)[1].values(), plain_parse(path))


def test_a_real_chunk_reads_right_and_is_refused_without_the_others(
    shared_data, release_root, ingested
):
    path = write_file(release_root, "halos_14.0.bin", b"")
    shutil.copyfile(shared_data / "rockstar" / path.name, path)
    data, (header, halos, ids) = path.read_bytes(), read_chunk(path)
    expected = [struct.unpack_from("<q48fq", data, 256 + 264 * row) for row in range(508)]
    assert [record[:50] for record in halos.tolist()] == expected
    assert ids.tolist() == list(struct.unpack_from("<30509q", data, 256 + 264 * 508))
    # The names sit on the right members: vmax is a little above the circular speed at Rvir.
    circular = np.sqrt(4.301e-6 * halos["Mvir"] / (halos["Rvir"] * header["scale"]))
    assert 1 < np.median(halos["vmax"] / circular) < 1.2
    with pytest.raises(IngestError, match=r"cover 15\.08% of the box"):
        ingested()


@pytest.mark.parametrize("units", ["comoving", "physical"])
def test_rockstar_and_subfind_agree_in_units_at_z_2(real_lake, units):
    box = open_real_lake(real_lake, "IllustrisTNG_DM").sel(snapshot=4).box()
    pairs = {"Mvir": "Group_M_TopHat200", "Rvir": "Group_R_TopHat200", "Position": "GroupPos"}
    pairs |= {"vmax": "SubhaloVmax", "Velocity": "SubhaloVel"}
    ours = box.catalog("rockstar", list(pairs), units=units)
    theirs = box.catalog("halos", list(pairs.values()), top=15, by=pairs["Mvir"], units=units)
    gaps = np.linalg.norm(theirs.GroupPos.values[:, None] - ours.Position.values, axis=2)
    ours = ours.isel(row=gaps.argmin(axis=1))
    for name, other in pairs.items():
        assert ours[name].units == theirs[other].units
        assert np.median(ours[name].values / theirs[other].values) == pytest.approx(1, abs=0.1)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_ingests_text_after_its_parent_has(release_root, tmp_path, monkeypatch):
    monkeypatch.setattr(large_text, "BLOCK_BYTES", 200)  # So that several threads parse it.
    write_file(release_root, "out_4.list", LONG)
    cl.ingest(release_root, tmp_path / "parent", progress=False)
    context = multiprocessing.get_context("fork")
    child = context.Process(target=cl.ingest, args=(release_root, tmp_path / "child"))
    child.start()
    child.join(120)
    exit_code = child.exitcode  # None if it hangs.
    child.kill()
    assert exit_code == 0
    assert cl.verify(tmp_path / "child", release_root, progress=False).done
