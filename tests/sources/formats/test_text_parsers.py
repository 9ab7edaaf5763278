"""Generated text files read back exactly, and damaged ones raise only this package's errors."""

import csv
import gzip
import io
import json
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import camels_lake as cl
from camels_lake.jobs.job_file import read_job
from camels_lake.kernels.spectra.modes import mode_bins
from camels_lake.sources.files import FileSet
from camels_lake.sources.formats.small_text import read_numbers
from camels_lake.sources.parameter_tables import read_parameter_table
from camels_lake.sources.products import consistent_trees
from camels_lake.sources.products.rockstar_text import read_rockstar_text
from camels_lake.sources.products.sfr import read_log
from camels_lake.sources.products.spectra import read_spectra

quick = settings(max_examples=60, derandomize=True, database=None, deadline=None)
finite = st.floats(allow_nan=False, allow_infinity=False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("parsers")


def save(draw, path, lines):
    """Write lines with drawn line ends, blank lines, comments, BOM and gzip. Return the path."""
    ending, filler = draw(st.sampled_from(["\n", "\r\n"])), st.sampled_from(["", " ", "# 2 or 3"])
    padded = [each for line in lines for each in (line, *draw(st.lists(filler, max_size=1)))]
    data = (ending.join(padded) + ending).encode(draw(st.sampled_from(["utf-8", "utf-8-sig"])))
    if draw(st.booleans()):
        path, data = path.with_name(f"{path.name}.gz"), gzip.compress(data)
    path.write_bytes(data)
    return path


@quick
@given(st.data(), st.lists(st.tuples(finite, finite, finite, finite), min_size=1, max_size=4))
def test_a_table_reads_back_in_any_order_case_and_dialect(folder, data, values):
    draw, names = data.draw, ["Omega0", "sigma8", "A_SN1", "seed"]
    rows = {f"1P_p{n}_n1": dict(zip(names, row, strict=True)) for n, row in enumerate(values)}
    separator, case = (
        draw(st.sampled_from(" \t,;")),
        draw(st.sampled_from([str, str.upper, str.lower])),
    )
    remark = "none" if separator == " " else draw(st.sampled_from(["", "two words", 'a, "b"; c']))
    columns = draw(st.permutations(["Name", "remark", *names]))
    cells = [[case(column) for column in columns]] + [
        [(rows[run] | {"Name": case(run), "remark": remark})[column] for column in columns]
        for run in draw(st.permutations(list(rows)))
    ]
    quoting = draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    csv.writer(text := io.StringIO(), delimiter=separator, quoting=quoting).writerows(cells)
    titles = ["CAMELS 1P, 2026", "# Each run has its Omega0, and the seed of the run", "Run Omega0"]
    lines = draw(st.lists(st.sampled_from(titles), max_size=2)) + text.getvalue().splitlines()
    assert read_parameter_table(save(draw, folder / "table.txt", lines), "Astrid") == rows


@quick
@given(st.data(), st.lists(st.tuples(st.floats(), finite, finite), min_size=1, max_size=5))
def test_numbers_read_back_bit_for_bit(folder, data, rows):
    separator = data.draw(st.sampled_from([" ", "\t", "   ", ",", ", ", ";"]))
    lines = data.draw(st.lists(st.sampled_from(["A title", "k,P(k)"]), max_size=2))
    lines += [separator.join(map(repr, row)) for row in rows]
    values, cut = read_numbers(save(data.draw, folder / "numbers.txt", lines), titled=True)
    np.testing.assert_array_equal(values, rows)
    assert not cut


@pytest.mark.parametrize(
    "text",
    [
        '"0.125","7.25"\n"0.25","3"',
        "0.125,7.25,,\r\n,,,\r\n0.25,3,,\r\n,,,",
        "0.125 7.25\n0.25 3",
        "0.12500 7.25000\n0.25 3",
        ",0,1\n0,0.125,7.25\n1,0.25,3\n",
        "0,1\n0.125,7.25\n0.25,3\n",
        '"1";0.125;7.25\n"2";0.25;3\n',
    ],
)
def test_numbers_read_the_same_as_editors_and_spreadsheets_save_them(folder, text):
    (path := folder / "numbers.csv").write_bytes(text.encode())
    values, cut = read_numbers(path)
    assert (values.tolist(), cut) == ([[0.125, 7.25], [0.25, 3]], "")


@pytest.mark.parametrize("last", ["0.25000", "0.25000 3.1", "0.25000 3"])
def test_a_last_row_is_cut_if_it_breaks_off_the_format_above(folder, last):
    (path := folder / "numbers.txt").write_text(f"0.12500 7.25000\n{last}")
    values, cut = read_numbers(path)
    assert (values.tolist(), cut) == ([[0.125, 7.25]], last)


def test_quoted_decimal_commas_are_not_taken_for_separators(folder):
    (path := folder / "numbers.csv").write_text('"0,3","0,8"\n"0,2","0,9"\n')
    with pytest.raises(cl.SourceError, match="line 1: expected numbers with decimal points"):
        read_numbers(path)


@quick
@given(st.data(), st.lists(st.tuples(st.integers(-(2**63), 2**63 - 1), st.floats()), max_size=5))
def test_a_halo_list_reads_back_in_any_order_and_case(folder, data, rows):
    step, case = data.draw(st.sampled_from([1, -1])), data.draw(st.sampled_from([str, str.lower]))
    lines = ["#" + case(" ".join(["ID(0)", "Mvir(1)"][::step])), "#a = 0.5"]
    lines += ["\t ".join(map(repr, row[::step])) for row in rows]
    header, columns, _ = read_rockstar_text(save(data.draw, folder / "out_1.list", lines))
    assert header.a == 0.5 and columns["id"].tolist() == [row[0] for row in rows]
    np.testing.assert_array_equal(columns["Mvir"], [row[1] for row in rows])


@quick
@given(st.data(), st.text("ab é#%?*[]'\"\\", min_size=1), st.lists(st.integers(0, 90), min_size=1))
def test_a_job_reads_back(folder, data, name, numbers):
    lines = [f"source\t= {json.dumps(name)}", "lake='x'  # here", f"snapshot = {numbers}"]
    path = folder / "job.toml"
    path.write_text("\r\n".join(data.draw(st.permutations(lines))), "utf-8-sig")
    job = read_job(path, {})
    assert (job.source, job.snapshot) == (str(folder / name), numbers)


def flatten_tables(tables):
    return {
        (table, name): list(values) for table in tables for name, values in tables[table].items()
    }


def read_tree_columns(path):
    forest = consistent_trees.read_trees(FileSet((path,)))
    return {name: np.asarray(values).tolist() for name, values in forest.fields.items()}


def read_table_columns(path):
    rows = list(read_parameter_table(path, "IllustrisTNG").values())
    return {name: [row.get(name) for row in rows] for name in rows[0]}


# For each file name: a function that reads the file as columns of values, and a valid text.
SAMPLES = {
    "CosmoAstroSeed_IllustrisTNG_L25n256_CV.txt": (
        read_table_columns,
        "#Name Omega_m A_SN1 seed\n CV_0 0.30 1.25 26\n CV_1 0.31 1.50 27\n CV_2 0.32 1.75 28\n",
    ),
    "sfr.txt": (
        lambda path: flatten_tables(read_log(FileSet((path,))).tables),
        "".join(f" {a:14e} {1:14e} {a / 7:14e}\n" for a in (0.1, 0.2, 0.3)),
    ),
    "Pk_m_z=0.00.txt": (
        lambda path: flatten_tables(read_spectra(FileSet((path,), named_a=1.0)).tables),
        "".join(f"{0.25 * n:.18e}\t{100 / n:.18e}\n" for n in mode_bins(6).mean_n),
    ),
    "out_1.list": (
        lambda path: {
            name: values.tolist() for name, values in read_rockstar_text(path)[1].items()
        },
        "#ID Mvir X\n#a = 0.5\n#Om = 0.3; h = 0.7\n#Box size: 25.0 Mpc/h\n"
        "1 1e12 2.5\n22 3e10 4.25\n",
    ),
    "tree_0_0_0.dat": (
        read_tree_columns,
        "#scale(0) id(1) desc_id(2) num_prog(3) phantom(4) mmp?(5) Mvir(6)\n#Full box size = 25 "
        "Mpc/h\n1\n#tree 9\n 1.0 9 -1 2 0 1 3e12\n 0.5 4 9 0 0 1 2e12\n 0.5 5 9 0 0 0 1e11\n",
    ),
    "job.toml": (
        lambda path: read_job(path, {}),
        'source = "a"\nlake = "b"\nz = "0:2"\nretries = 3\n[[statistics]]\n'
        'name = "power_spectrum"\nmesh = 64\nspecies = ["gas"]\nof = "nbody"\n'
        "[cluster]\nworkers = 2\n",
    ),
}
DEBRIS = [*"\0\r\n\t ,;#\"'-.0e9_([=\\é²\x0c", "nan", "inf", "1e999", "9" * 5000, "true", "{}"]


@pytest.mark.parametrize("name", [name for name in SAMPLES if name != "job.toml"])
def test_text_that_stops_anywhere_gives_its_first_rows_or_is_refused(folder, name):
    read, text = SAMPLES[name]
    (path := folder / name).write_text(text)
    complete = read(path)
    # Nothing shows that a table of one row was cut within its last number.
    unseen = text.index("26\n") + 1 if name.startswith("Cosmo") else None
    for length in set(range(len(text))) - {unseen}:
        path.write_text(text[:length])
        with suppress(cl.SourceError):
            for column, values in read(path).items():
                assert values == complete[column][: len(values)], text[:length]


@pytest.mark.parametrize("name", SAMPLES)
@quick
@given(st.data())
def test_damage_raises_nothing_but_our_own_errors(folder, name, data):
    read, text = SAMPLES[name]
    damaged = text.encode()
    debris = st.sampled_from(DEBRIS).map(str.encode) | st.binary(max_size=2)
    for position, deleted, inserted in data.draw(
        st.lists(st.tuples(st.integers(0, len(text)), st.integers(0, 6), debris), max_size=3)
    ):
        damaged = damaged[:position] + inserted + damaged[position + deleted :]
    (path := folder / name).write_bytes(damaged)
    try:
        read(path)
    except cl.LakeError as error:
        assert damaged != text.encode() and str(folder) in str(error)
