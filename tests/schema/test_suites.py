"""Each suite's parameters, ranges, seeds, sizes and outputs, against the release's own tables."""

import numpy as np
import pandas as pd
import pytest

from camels_lake.schema.outputs import listed_outputs
from camels_lake.schema.parameters import SUITE_PARAMETERS, canonical_name
from camels_lake.schema.suites import (
    RELEASE,
    base_run,
    fixed_parameters,
    is_fiducial,
    known_parameters,
    released_run_count,
    released_seed,
)
from camels_lake.sources.parameter_tables import find_parameter_row, read_parameter_table

SPELLINGS = {"SwiftEAGLE": "Swift-EAGLE", "EAGLE": "Swift-EAGLE"}


def released_tables(shared_data):
    """Yield the path, suite, volume, set and parsed rows of each of the release's tables."""
    for path in sorted(shared_data.glob("*parameters/CosmoAstroSeed_*.txt")):
        _, suite, volume, set_name = path.stem.split("_")
        suite = SPELLINGS.get(suite, suite)
        yield path, suite, volume, set_name, read_parameter_table(path, suite)


def test_the_other_suites_tables_agree_with_numpy(shared_data):
    tables = [each for each in released_tables(shared_data) if "more" in each[0].parent.name]
    assert len(tables) == 13
    for path, *_, table in tables:
        tokens = np.genfromtxt(path, str)
        names = [canonical_name(name) for name in path.read_text().splitlines()[0].split()[1:]]
        assert list(table) == tokens[:, 0].tolist()
        values = [[row[name] for name in names] for row in table.values()]
        np.testing.assert_array_equal(values, tokens[:, 1:].astype(float), err_msg=path.name)


def test_sizes_seeds_and_fixed_values_agree_with_the_tables(shared_data):
    for path, suite, volume, set_name, table in released_tables(shared_data):
        runs = {"fiducial" if is_fiducial(run) else run for run in table}
        expected = 1024 if set_name == "SB35" else len(runs)  # half of that table was released
        assert released_run_count(suite, volume, set_name) == expected, path.name
        fixed = fixed_parameters(suite, volume, set_name)
        for run, row in table.items():
            seed = released_seed(suite, volume, run)
            assert np.isnan(seed) or seed == row["seed"], (path.name, run)
            assert all(row.get(name, value) == value for name, value in fixed.items())
    assert fixed_parameters("Astrid_DM", "L25n256", "SB7") == {"HubbleParam": 0.6711, "n_s": 0.9624}
    assert fixed_parameters("Mine", "L25n256", "LH") == {}


def test_the_runs_of_each_varied_set_span_their_suites_ranges(shared_data):
    for path, suite, _, set_name, table in released_tables(shared_data):
        if set_name in ("CV", "EX", "BE"):
            continue
        for name, values in pd.DataFrame(table).T.drop(columns="seed").items():
            low, high = known_parameters(suite)[name].range
            ends = [values.min(), values.max()]
            assert ends == pytest.approx([low, high], abs=(high - low) / 100), (path.name, name)


def test_the_catalog_agrees_with_each_suites_description(shared_data):
    paths = [
        *shared_data.glob("more-parameters/Info_*"),
        shared_data / "gz28/GZ28_param_minmax.csv",
    ]
    assert len(paths) == 8
    for path in paths:
        suite = "IllustrisTNG" if "GZ28" in path.name else path.name.split("_")[1]
        suite, rows = SPELLINGS.get(suite, suite), pd.read_csv(path)
        names = rows.ParamName.str.replace(r"^A(SN|AGN)", r"A_\1", regex=True)
        names = [canonical_name(name) for name in names.replace("OmegaB", "OmegaBaryon")]
        if len(names) > 6:
            assert names == [p.name for p in SUITE_PARAMETERS[suite]][: len(names)]
        for name, row in zip(names, rows.itertuples(), strict=True):
            parameter = known_parameters(suite)[name]
            assert parameter.log == row.LogFlag
            if "Fid" in rows:  # The tables' own spans check these ranges.
                assert parameter.fiducial == row.Fid
            elif (suite, name) != ("Swift-EAGLE", "A_AGN2"):  # Its runs span half of this one.
                assert parameter.range == pytest.approx((row.MinVal, row.MaxVal))


def test_the_zooms_table_agrees_with_pandas_and_with_the_rule_of_pairs(shared_data):
    path = shared_data / "gz28/GZ28_params.csv"
    table = read_parameter_table(path, "IllustrisTNG")
    expected = pd.read_csv(path, index_col=0, dtype=str)
    assert len(table) == released_run_count("IllustrisTNG", "zoom", "GZ28")
    for number, values in expected.iterrows():
        run = f"GZ28_{number}"
        row = find_parameter_row(table, run)
        assert row == {name: float(cell) for name, cell in values.dropna().items()}
        base = f"GZ28_{row.get('Surrogate', int(number)):.0f}"
        assert base_run(run, row) == base_run(run, {}) == base
        assert released_seed("IllustrisTNG_DM", "zoom", run) == row["seed"]


def test_the_listed_outputs_are_at_the_released_times(shared_data):
    for set_name, file in {"LH": "times.txt", "SB28": "times_extended.txt"}.items():
        listed = listed_outputs("IllustrisTNG_DM", "L25n256", [set_name])
        times = np.loadtxt(shared_data / "parameters" / file)
        assert tuple(map(listed.number_at, times)) == listed.numbers
        np.testing.assert_allclose(np.take(listed.scale_factors, listed.numbers), times, rtol=3e-3)


def test_only_the_small_boxes_but_sb28_lack_an_output_at_redshift_one():
    for suite, description in RELEASE.suites.items():
        for volume, sets in description.volumes.items():
            for name in sets:
                listed = listed_outputs(suite, volume, [name])
                z = 1 / listed.scale_factors[listed.nearest(0.5)] - 1
                assert round(z, 2) == (1.05 if volume == "L25n256" and name != "SB28" else 1)
