"""How parameter tables are parsed and found, and which one wins when several list a run."""

import csv

import numpy as np
import pytest

import camels_lake as cl
from camels_lake.schema.parameters import PARAMETERS, canonical_name
from camels_lake.schema.suites import natural_key
from camels_lake.schema.twins import twin_candidates
from camels_lake.sources.parameter_tables import find_parameter_row, read_parameter_table
from tests.helpers.handmade_snapshots import (
    COSMOLOGY,
    H,
    random_particles,
    run_folder,
    write_parameter_table,
    write_snapshot,
)

DM = random_particles(dm=8)
ROWS = {
    "CV_0": {"Omega0": 0.3, "sigma8": 0.8, "seed": 1},
    "CV_1": {"Omega0": 0.25, "sigma8": 0.9, "seed": 2},
}
PLAIN = "#Name Omega0 sigma8 seed\nCV_0 0.3 0.8 1\nCV_1 0.25 0.9 2\n"
COMMAS = PLAIN.replace(" ", ",")


@pytest.fixture
def read(tmp_path):
    """Return a function that parses text or bytes as a parameter table."""

    def read(text, suite="IllustrisTNG"):
        path = tmp_path / "table.txt"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_parameter_table(path, suite)

    return read


@pytest.fixture
def released(shared_data):
    """Return a function that reads one of the release's real tables by name."""

    def released(name):
        path = shared_data / "parameters" / f"CosmoAstroSeed_{name}.txt"
        return read_parameter_table(path, name.partition("_")[0])

    return released


def labels(lake, run="CV_0", **options):
    """Return the scalar coordinates of one run in a lake's index."""
    index = cl.open_lake(lake, **options).sel(run=run).index
    return {name: index[name].item() for name in index.coords if not index[name].ndim}


def test_every_released_table_agrees_with_numpy(shared_data):
    paths = sorted(shared_data.glob("parameters/CosmoAstroSeed_*.txt"))
    assert len(paths) == 10
    for path in paths:
        tokens = np.genfromtxt(path, str)
        expected = tokens[:, 1:].astype(float)
        if path.stem.endswith("_BE"):
            expected[:, 14] = 0
        table = read_parameter_table(path, path.name.split("_")[1])
        assert list(table) == tokens[:, 0].tolist()
        values = [list(row.values())[: expected.shape[1]] for row in table.values()]
        np.testing.assert_array_equal(values, expected, err_msg=path.name)


def test_the_sobol_table_has_all_parameters_and_its_seeds(released):
    table = released("IllustrisTNG_L50n512_SB35")
    assert list(table["SB35_0"]) == [*PARAMETERS, "seed"]
    assert [row["seed"] for row in table.values()] == list(range(25_000, 27_048))


def test_tables_without_a_heading_hold_the_first_28_parameters(released):
    row = released("IllustrisTNG_L25n256_SB28")["SB28_0"]
    assert list(row) == [*list(PARAMETERS)[:28], "seed"]
    assert (row["HubbleParam"], row["VariableWindSpecMomentum"]) == (0.498145, 2010.5)


def test_simba_keeps_its_own_parameters(released):
    row = released("SIMBA_L25n256_1P")["1P_p1_n2"]
    assert (row["Omega0"], row["n_s"], row["BH_QUENCH_JET"]) == (0.1, 0.9624, 7000)
    assert "WindEnergyIn1e51erg" not in row


def test_one_parameter_runs_vary_the_parameter_in_their_name(released):
    table = released("IllustrisTNG_L50n512_1P")
    fiducial = find_parameter_row(table, "1P_p7_0")
    assert fiducial == {name: p.fiducial for name, p in PARAMETERS.items()} | {"seed": 18}
    for run, row in table.items():
        varied = [n for n, name in enumerate(PARAMETERS, 1) if row[name] != fiducial[name]]
        assert varied == ([] if run == "1P_p1_0" else [int(run.split("_")[1][1:])])
    assert len(table) == 141
    assert len({twin_candidates(run, "1P", ["1P_p1_0"])[0] for run in table}) == 21


def test_the_catalog_agrees_with_the_released_description(shared_data):
    with (shared_data / "parameters/Info_IllustrisTNG_L50n512_35params.csv").open() as file:
        rows = list(csv.DictReader(file))
    for row, parameter in zip(rows, PARAMETERS.values(), strict=True):
        assert canonical_name(row["ParamName"]) == parameter.name
        numbers = [float(row[column]) for column in ("FiducialVal", "MinVal", "MaxVal", "LogFlag")]
        assert [parameter.fiducial, *parameter.range, parameter.log] == pytest.approx(numbers)


def test_amplitudes_scale_the_fiducial_values_of_illustris_alone(read):
    text = "#Name Omega_m sigma_8 A_SN1 A_AGN1 A_SN2 A_AGN2 seed\n  LH_0 0.2 0.9 2 3 0.5 1.5 7\n"
    row = read(text)["LH_0"]
    assert [row[name] for name in list(PARAMETERS)[:6]] == [0.2, 0.9, 7.2, 3, 3.7, 30]
    assert (row["A_SN1"], row["seed"]) == (2, 7)
    assert "WindEnergyIn1e51erg" not in read(text, "SIMBA")["LH_0"]


def test_the_erratum_corrects_fiducial_sets_alone(read):
    table = read("#Name VariableWindSpecMomentum\nCV_0 2000\nBE_0 2000\nCV_1 5\n1P_p15_2 2000\n")
    assert [row["VariableWindSpecMomentum"] for row in table.values()] == [0, 0, 5, 2000]


def test_runs_sort_naturally():
    names = ["1P_p1_n2", "1P_p1_n1", "1P_p1_0", "1P_p2_1", "1P_p10_1", "SB35_2", "SB35_10"]
    assert sorted(names[1::2] + names[::2], key=natural_key) == names


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        PLAIN.replace(" ", "\t").rstrip(),
        PLAIN.replace(" ", ";").replace("#Name", "run"),
        PLAIN.replace("#Name Omega0 sigma8", "# sim_name OMEGA_M sigma_8"),
        "Runs of 2026, set CV\n\n" + PLAIN + "\n# CV_2 0.1 0.1 3, withdrawn\nThe end\n",
        COMMAS.replace("\n", ",,\n") + ",,,,,\n",
        COMMAS.replace("CV_0", '"CV_0"'),
        PLAIN + PLAIN,
        PLAIN.replace("\n", "\r"),
        PLAIN.replace("0.8 1", "0.8 1  # run again") + "# run 2 has Omega0 of its own\n",
        PLAIN.replace("Name ", "Name\t\t").replace(" ", "\t"),
        PLAIN.replace(" ", "\t", 3),
        "\tSimulation\tOmega0\tsigma8\tseed\n0\tCV_0\t0.3\t0.8\t1\n1\tCV_1\t0.25\t0.9\t2\n",
        PLAIN.partition("CV_1")[0] + "#Name seed sigma8 Omega0\nCV_1 2 0.9 0.25\n",
        "seed,sigma8,Name,Omega0\n1,0.8,CV_0,0.3\n2,0.9,CV_1,0.25\n",
        "Name,remark,Omega0,sigma8,seed\nCV_0,like_CV_1; ok,0.3,0.8,1\nCV_1,,0.25,0.9,2\n",
        ",Name,Omega0,sigma8,seed\n0,CV_0,0.3,0.8,1\n1,CV_1,0.25,0.9,2\n",
        "Unnamed: 0,Name,Omega0,sigma8,seed\n0,CV_0,0.3,0.8,1\n1,CV_1,0.25,0.9,2",
        "row,Name,Omega0,sigma8,seed\n1,CV_0,0.3,0.8,1\n2,CV_1,0.25,0.9,2",
        '"Name" "Omega0" "sigma8" "seed"\n"1" "CV_0" 0.3 0.8 1\n"2" "CV_1" 0.25 0.9 2\n',
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(read, text):
    assert read(text) == ROWS


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not a parameter table"),
        (PLAIN.encode("utf-16"), "not UTF-8"),
        (PLAIN.replace("0.25 ", ""), "line 3: 3 columns, but the table has 4"),
        (PLAIN + "CV_2", "line 4: 1 columns"),
        (PLAIN.replace("0.8", "0.8 5"), "line 2: 5 columns"),
        (PLAIN.replace("0.9", "nan"), "line 3: sigma8 is 'nan'"),
        (PLAIN.replace("0.9", "0_9"), "line 3: sigma8 is '0_9'"),
        (PLAIN.replace(".", ","), "line 2: Omega0 is '0,3'"),
        (COMMAS.replace("CV_0", "CV_0 &amp; co"), "line 2: 'CV_0 &amp; co' is not a run name"),
        (PLAIN + "CV_0 0.3 0.7 1", "line 4: CV_0 is listed twice"),
        (PLAIN.replace("sigma8", "Omega_m"), "appear twice: Omega0"),
        ("#Name Omega0 kick\nCV_0 0.3 5\nCV_1 0.3 n/a\n", "line 3: kick is 'n/a'"),
        ("<!DOCTYPE html>\n<h1>404 Not Found</h1>\n", "It begins '<!DOCTYPE html>'"),
        (PLAIN + "\0" * 9, "zero bytes"),
        (PLAIN.replace("seed", "redshift"), "'redshift' cannot name a parameter"),
        (PLAIN.replace("seed", "M/L"), "'M/L' cannot name a parameter"),
        (
            f"Box {' '.join([*PARAMETERS][::-1])} seed\nCV_0{' 1' * 36}\n",
            "no column is called Name",
        ),
        ("LH_0 0.3 0.8 1 1 1 1 5\n", "8 columns and no heading"),
        (",Omega0,sigma8\n1,0.3,0.8\n2,0.2,0.9\n", "numbers its rows from 1"),
        (",Omega0,sigma8\n0,0.3\n1,0.2,0.9\n", "line 2: 2 columns"),
        ("#Name Omega0 sigma8\nCV_0 0.30000 0.80000\nCV_1 0.25000 0.9", "may be incomplete"),
        ("#Name h seed\nCV_0 1 381\nCV_1 1 382\nCV_2 1 383\nCV_3 1 38", "may be incomplete"),
    ],
)
def test_a_doubtful_table_is_refused_with_its_line(read, text, cause):
    with pytest.raises(cl.SourceError, match=rf"table\.txt.*{cause}"):
        read(text)


@pytest.mark.parametrize(
    "table_folder", ["Sims/IllustrisTNG/L25n256/CV", "Parameters/IllustrisTNG"]
)
@pytest.mark.parametrize("suite", ["IllustrisTNG", "IllustrisTNG_DM"])
def test_the_table_is_found_from_a_run_and_from_its_twin(
    release_root, lake_root, table_folder, suite
):
    (path,) = write_snapshot(run_folder(release_root, suite=suite), DM)
    table = write_parameter_table(release_root, ROWS)
    (release_root / table_folder).mkdir(parents=True, exist_ok=True)
    table.rename(release_root / table_folder / table.name)
    cl.ingest(path, lake_root)
    assert labels(lake_root).items() >= (ROWS["CV_0"] | {"HubbleParam": H}).items()


def test_a_run_without_a_row_uses_its_header_until_a_table_is_found(release_root, lake_root):
    write_snapshot(run_folder(release_root), DM)
    assert "No parameter table has CV_0" in repr(cl.ingest(release_root, lake_root))
    assert labels(lake_root)["OmegaBaryon"] == COSMOLOGY["OmegaBaryon"]
    assert np.isnan(labels(lake_root)["sigma8"])
    table = write_parameter_table(release_root, ROWS)
    report = cl.ingest(release_root, lake_root)
    assert not report.done
    assert f"takes new parameters from {table}" in repr(report)
    table.unlink()
    write_snapshot(run_folder(release_root), DM, number=90, a=1.0)
    assert not cl.ingest(release_root, lake_root).notes
    assert labels(lake_root)["sigma8"] == 0.8


def test_a_named_table_wins_over_that_in_the_source(release_root, lake_root, tmp_path):
    write_snapshot(run_folder(release_root), DM)
    write_parameter_table(release_root, ROWS)
    mine = tmp_path / "mine.txt"
    mine.write_text(PLAIN.replace("0.8", "0.85"))
    cl.ingest(release_root, lake_root, parameters=mine)
    assert labels(lake_root)["sigma8"] == 0.85
    with pytest.raises(cl.SourceError, match=r"typo\.txt: No such file"):
        cl.ingest(release_root, lake_root, parameters=[mine, tmp_path / "typo.txt"])


def test_a_released_table_labels_only_its_own_suite_and_volume(release_root, lake_root, tmp_path):
    suites_and_volumes = [
        ("SIMBA", "L25n256"),
        ("IllustrisTNG", "L25n256"),
        ("IllustrisTNG", "L50n512"),
    ]
    for suite, volume in suites_and_volumes:
        write_snapshot(run_folder(release_root, suite=suite, volume=volume), DM)
    cl.ingest(
        release_root, lake_root, parameters=write_parameter_table(tmp_path / "elsewhere", ROWS)
    )
    sigma8 = [
        labels(lake_root, suite=suite, volume=volume)["sigma8"]
        for suite, volume in suites_and_volumes
    ]
    np.testing.assert_array_equal(sigma8, [np.nan, 0.8, np.nan])


def test_a_table_that_contradicts_the_header_fails_only_that_run(release_root, lake_root):
    for run in ROWS:
        write_snapshot(run_folder(release_root, run), DM)
    write_parameter_table(release_root, ROWS)
    with pytest.raises(cl.IngestError, match=r"gives CV_1 Omega0 = 0\.25, but the header .* 0\.3,"):
        cl.ingest(release_root, lake_root)
    assert cl.open_lake(lake_root).index.run.values.tolist() == ["CV_0"]


@pytest.mark.parametrize("baryons", [0.0, 0.02])
def test_the_baryons_in_a_twins_header_contradict_nothing(release_root, lake_root, baryons):
    folder = run_folder(release_root, suite="IllustrisTNG_DM")
    write_snapshot(folder, DM, header={"OmegaBaryon": baryons})
    write_parameter_table(release_root, {"CV_0": {"Omega0": 0.3, "OmegaBaryon": 0.06}})
    cl.ingest(release_root, lake_root)
    assert labels(lake_root)["OmegaBaryon"] == 0.06


@pytest.mark.parametrize(
    ("name", "suite"),
    [
        ("SwiftEAGLE_L25n256_CV", "Swift-EAGLE"),
        ("Swift-EAGLE_L25n256_CV", "Swift-EAGLE"),
        ("SwiftEAGLE_CV", "Swift-EAGLE"),
        ("EAGLE", "Swift-EAGLE"),
        ("SIMBA_L25n256_CV", "SIMBA"),
    ],
)
def test_a_named_table_labels_its_suite_under_any_spelling(
    release_root, lake_root, tmp_path, name, suite
):
    for each in ("Swift-EAGLE", "SIMBA"):
        write_snapshot(run_folder(release_root, suite=each), DM)
    (table := tmp_path / f"CosmoAstroSeed_{name}.txt").write_text(PLAIN)
    cl.ingest(release_root, lake_root, parameters=table)
    for each in ("Swift-EAGLE", "SIMBA"):
        assert (labels(lake_root, suite=each)["sigma8"] == 0.8) == (each == suite)


@pytest.mark.parametrize(
    "text",
    [
        ",Omega0,sigma8,seed\n1,0.25,0.9,2\n0,0.3,0.8,1",
        "Unnamed: 0,Omega0,sigma8,seed,\n0,0.3,0.8,1,\n1,0.25,0.9,2,\n",
        "seed,sigma8,Omega0,\n1,0.8,0.3,0\n2,0.9,0.25,1\n",
        "run;Omega0;sigma8;seed\n0;0.3;0.8;1\n1;0.25;0.9;2\n",
        "   Omega0  sigma8  seed\n0    0.30     0.8     1\n1    0.25     0.9     2",
    ],
)
def test_row_numbers_stand_for_the_runs_of_a_table_without_names(read, text):
    assert {run: find_parameter_row(read(text), run) for run in ROWS} == ROWS


def test_a_numbered_table_must_show_which_set_it_is_of(release_root, lake_root, tmp_path):
    for run in ("CV_0", "LH_0"):
        write_snapshot(run_folder(release_root, run), DM)
    (table := tmp_path / "mine.csv").write_text(",Omega0,sigma8\n0,0.3,0.71\n")
    with pytest.raises(cl.SourceError, match="whether they are of CV, LH"):
        cl.ingest(release_root, lake_root, parameters=table)
    cl.ingest(release_root, lake_root, parameters=table.rename(tmp_path / "mine_LH.csv"))
    np.testing.assert_array_equal(cl.open_lake(lake_root).index.sigma8, [np.nan, 0.71])


@pytest.mark.parametrize("rows", ["CV_0 0.3 7", "CV_0 0.3 3999666\nCV_1 0.3 4"])
def test_an_edited_table_of_the_releases_name_needs_no_last_line_end(tmp_path, rows):
    (path := tmp_path / "CosmoAstroSeed_SIMBA_L25n256_CV.txt").write_text(f"#Name h seed\n{rows}")
    assert list(read_parameter_table(path, "SIMBA").values())[-1]["seed"] == int(rows[-1])


@pytest.mark.parametrize(
    "values", [["0.80", "0.8"], ["0.75", "0.85", "0.9"], [*["0.81234"] * 20, "0.9298"]]
)
def test_a_last_number_that_is_merely_shorter_is_complete(read, values):
    rows = (f"CV_{n},0.35,{value}" for n, value in enumerate(values))
    table = read("\n".join(["Name,Omega0,sigma8", *rows]))
    assert [row["sigma8"] for row in table.values()] == list(map(float, values))


def test_many_rows_padded_with_zeros_show_a_cut(read):
    rows = "".join(f"CV_{n},0.35,0.{80 + n}\n" for n in range(12))
    with pytest.raises(cl.SourceError, match="may be incomplete"):
        read(f"Name,Omega0,sigma8\n{rows}"[:-2])


@pytest.mark.parametrize("separator", ",;\t ")
def test_numbered_rows_need_no_heading(read, separator):
    rows = [[f"SB28_{n}", *map(str, range(n, n + 29))] for n in range(3)]
    plain = read("".join(" ".join(row) + "\n" for row in rows))
    numbered = "".join(separator.join([str(n), *row]) + "\n" for n, row in enumerate(rows, 1))
    assert read(numbered) == plain and plain["SB28_2"]["sigma8"] == 3
