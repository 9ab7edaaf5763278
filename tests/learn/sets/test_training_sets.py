"""What all four kinds of set share (split, labels, saving), and sets of spectra and profiles."""

import dataclasses
import subprocess
import sys
from collections import defaultdict
from functools import partial

import numpy as np
import pytest

import camels_lake as cl
from camels_lake.schema.parameters import PARAMETERS
from camels_lake.schema.suites import released_seed
from camels_lake.sources.parameter_tables import read_parameter_table
from camels_lake.synthetic.parameters import run_parameters
from tests.helpers.emissivity_files import write_yt_table
from tests.helpers.handmade_halos import product_folder, write_catalog
from tests.helpers.handmade_snapshots import write_parameter_table

learn = cl.learn
SOBOL = [f"SB35_{n}" for n in range(8)]
# In the synthetic archive as in the release, CV_17 has the seed of 1P.
SAME_PHASES = ["1P_p1_0", "1P_p2_0", "1P_p1_1", "CV_17"]
MAKERS = {
    "spectra": learn.spectra_set,
    "maps": partial(learn.maps_set, quadrants=True, slabs=2, kernel="cic"),
    "graphs": partial(learn.graphs_set, linking_length=9, where="SubhaloLen > 0"),
    "profiles": partial(learn.profiles_set, quantities="density", bins=[0, 0.5, 1, 1.5]),
}
SPLIT = learn.Split(fractions=(0.5, 0.25, 0.25))


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    root = tmp_path_factory.mktemp("sets")
    write = partial(cl.synthetic.write_archive, root / "archive", particles=8, pieces=1)
    contents = {"products": ["snapshot", "subfind", "pk"], "tracers": False}
    contents["fields"] = ["Masses", "Density", "InternalEnergy", "ElectronAbundance"]
    contents["fields"] += ["StarFormationRate", "GFM_Metals", "GFM_Metallicity", "ParticleIDs"]
    write(runs=SOBOL[:2], snapshots=[80, 90], **contents)
    write(runs=SOBOL[2:] + SAME_PHASES, twins=False, **contents)
    cl.ingest(root / "archive", root / "lake", progress=False)
    return cl.open_lake(root / "lake")


@pytest.fixture(scope="module")
def sets(lake):
    """Return a set of each kind, by kind, made from the same runs."""
    return {kind: make(lake.sel(z=0), split=SPLIT) for kind, make in MAKERS.items()}


def model_inputs(data):
    """Return all the inputs of a set of any kind as one array."""
    if data.kind == "graphs":
        graphs = map(data.graph, range(len(data)))
        return np.concatenate([part.ravel() for graph in graphs for part in graph])
    return data.read() if data.kind == "maps" else data.x


def random_spectra_set(runs, **options):
    """Return a set of random spectra for these runs, made from arrays."""
    rng = np.random.default_rng(0)
    parameters = {"Omega_m": np.full(len(runs), 0.3), "sigma8": np.full(len(runs), 0.8)}
    power = rng.uniform(1, 9, (len(runs), 3))
    return learn.spectra_set_of_arrays([1, 2, 60], power, parameters, runs=runs, **options)


def test_no_run_is_on_two_sides_in_any_of_the_four_sets(lake, sets):
    two = lake.sel(run=SOBOL[:2])
    others = [learn.spectra_set(lake.sel(z=0), published=True, split=SPLIT)]
    others += [sets[kind].for_lake(two.sel(snapshot=[80, 90])) for kind in ("spectra", "maps")]
    others += [sets[kind].for_lake(two.sel(z=0).nbody) for kind in ("spectra", "maps", "graphs")]
    others += [data.for_lake(lake.sel(z=0, run=SOBOL[::-3])) for data in sets.values()]
    sides = defaultdict(set)
    for data in [*sets.values(), *others]:
        parts = {side: data[side] for side in ("train", "validation", "test")}
        assert sum(map(len, parts.values())) == len(data)
        for side, part in parts.items():
            for run in part.run:
                sides[run].add(side)
    assert all(set(data.run) == {*SOBOL, *SAME_PHASES} for data in sets.values())
    assert all(len(of_run) == 1 for of_run in sides.values())
    assert len(set.union(*sides.values())) == 3
    assert len(set.union(*(sides[run] for run in SAME_PHASES))) == 1


@pytest.mark.parametrize("kind", MAKERS)
def test_the_training_side_and_its_normalisation_do_not_depend_on_other_runs(lake, sets, kind):
    train = sets[kind]["train"]
    alone = MAKERS[kind](lake.sel(z=0, run=list(dict.fromkeys(train.run))), split=SPLIT)
    assert set(alone.side) == {"train"}
    np.testing.assert_array_equal(model_inputs(alone), model_inputs(train))


@pytest.mark.parametrize("kind", MAKERS)
def test_every_sample_has_the_labels_of_its_run(sets, kind):
    data = sets[kind]
    truth = np.array([[run_parameters(run)[n] for n in ("Omega0", "sigma8")] for run in data.run])
    np.testing.assert_allclose(data.theta, truth)
    np.testing.assert_allclose(data.y, (truth - [0.1, 0.6]) / 0.4, atol=1e-7)


@pytest.mark.parametrize("kind", MAKERS)
def test_a_saved_set_is_the_same_set(sets, kind, tmp_path):
    data = sets[kind]
    data.save(tmp_path / "set")
    back = learn.open_set(tmp_path / "set")
    assert (back.split, back.labels, back.recipe) == (SPLIT, data.labels, data.recipe)
    assert (back.run.tolist(), back.side.tolist()) == (data.run.tolist(), data.side.tolist())
    np.testing.assert_array_equal(back.y, data.y)
    np.testing.assert_array_equal(model_inputs(back["test"]), model_inputs(data["test"]))


def test_saving_replaces_only_a_set_and_only_when_asked(sets, tmp_path):
    sets["spectra"].save(tmp_path / "set")
    with pytest.raises(cl.UsageError, match="overwrite=True"):
        sets["graphs"].save(tmp_path / "set")
    with pytest.raises(cl.UsageError, match="other files"):
        sets["graphs"].save(tmp_path, overwrite=True)
    sets["graphs"].save(tmp_path / "set", overwrite=True)
    assert learn.open_set(tmp_path / "set").kind == "graphs"
    arrays = tmp_path / "set" / "arrays.npz"
    arrays.write_bytes(arrays.read_bytes()[:999])
    with pytest.raises(cl.SourceError, match="not a whole training set"):
        learn.open_set(tmp_path / "set")
    np.savez(arrays, **{"columns.run": np.array([{}])})
    with pytest.raises(cl.SourceError, match="allow_pickle=False"):
        learn.open_set(tmp_path / "set")


@pytest.mark.slow
def test_sets_need_no_torch():
    code = "import sys, camels_lake as cl; cl.learn.open_set; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_split_has_its_fractions_follows_its_seed_and_never_changes():
    runs, seeds = np.array(["LH_0"] * 20_000), np.arange(20_000.0)
    sides = learn.Split().sides(runs, seeds)
    shares = [np.mean(sides == side) for side in ("train", "validation", "test")]
    np.testing.assert_allclose(shares, [0.7, 0.15, 0.15], atol=0.01)
    assert np.mean(sides == learn.Split(1).sides(runs, seeds)) == pytest.approx(0.535, abs=0.02)
    # Published results depend on these sides, so every version must give the same.
    assert "".join(side[1] for side in sides[:24]) == "rraraarrrrrrrrrarrreaerr"
    for wrong in ({"fractions": (0.75, 0.15, 0.15)}, {"seed": -1}, {"by": "map"}):
        with pytest.raises(cl.UsageError):
            learn.Split(**wrong)


def test_the_rule_for_seeds_agrees_with_the_released_tables(shared_data):
    checked = set()
    for path in (shared_data / "parameters").glob("CosmoAstroSeed_IllustrisTNG_*"):
        *_, volume, set_name = path.stem.split("_")
        for run, row in read_parameter_table(path, "IllustrisTNG").items():
            seed = released_seed("IllustrisTNG_DM", volume, run)
            assert np.isnan(seed) if set_name == "CV" else seed == row["seed"]
            checked.add((volume, set_name))
    assert len(checked) == 9


def test_a_split_by_name_keeps_1p_whole_and_refuses_phases_that_straddle():
    one = [f"1P_p{n}_1" for n in range(1, 29)]
    data = random_spectra_set([f"LH_{n}" for n in range(40)] + one)
    assert data.split.by == "name"
    assert (len(set(data.side[:40])), len(set(data.side[40:]))) == (3, 1)
    pair = [data["train"].run[0], data["test"].run[0]]
    with pytest.raises(cl.UsageError, match=f"{pair[0]} .* and {pair[1]} .* two sides"):
        random_spectra_set(pair, seeds=[5, 5], split=data.split)


def test_a_selection_without_a_training_side_or_a_chosen_snapshot_is_refused(lake):
    with pytest.raises(cl.MissingDataError, match="training side"):
        learn.spectra_set(lake.sel(set="1P", z=0), split=learn.Split(fractions=(0, 0, 1)))
    with pytest.raises(cl.UsageError, match="snapshots 80, 90"):
        learn.spectra_set(lake.sel(run=SOBOL[:2]))


def test_labels_are_scaled_by_the_prior(lake):
    names = ["S8", "WindEnergyIn1e51erg", "A_SN1", "h"]
    data = learn.spectra_set(lake.sel(set="SB35", z=0), labels=names)
    rows = [run_parameters(run) for run in SOBOL]
    s8 = np.array([row["sigma8"] * (row["Omega0"] / 0.3) ** 0.5 for row in rows])
    wind, h = np.array([[row["WindEnergyIn1e51erg"], row["HubbleParam"]] for row in rows]).T
    low, high, share = 0.6 / 3**0.5, (5 / 3) ** 0.5, np.log(wind / 0.9) / np.log(16)
    expected = [(s8 - low) / (high - low), share, share, (h - 0.4711) / 0.4]
    np.testing.assert_allclose(data.y.T, expected, atol=1e-6)
    np.testing.assert_allclose(data.labels.unscale(data.y).T, [s8, wind, wind / 3.6, h], 1e-6)
    omega, sigma = np.random.default_rng(0).uniform((0.1, 0.6), (0.5, 1), (200_000, 2)).T
    mean = (np.mean(sigma * np.sqrt(omega / 0.3)) - low) / (high - low)
    np.testing.assert_allclose(data.labels.prior_mean, [mean, 0.5, 0.5, 0.5], atol=2e-3)
    every = learn.spectra_set(lake.sel(set="SB35", z=0), labels="all")
    assert every.labels.names == list(PARAMETERS)


def test_labels_that_are_not_known_are_refused_by_name(tmp_path):
    write_parameter_table(
        tmp_path / "release", {"LH_0": {"Omega0": 0.31, "sigma8": 0.8, "seed": 0}}
    )
    write_catalog(product_folder(tmp_path / "release", "FOF_Subfind", "LH_1"))
    cl.ingest(tmp_path / "release", tmp_path / "lake", progress=False)
    # The catalog's header has an Omega0, but such headers have been wrong.
    with pytest.raises(cl.MissingDataError, match="Omega0 is not known for LH_1"):
        learn.graphs_set(cl.open_lake(tmp_path / "lake"), labels="Omega0")
    with pytest.raises(cl.UsageError, match="label of SIMBA"):
        random_spectra_set(["LH_0"], suite="SIMBA", labels="WindEnergyIn1e51erg")


def test_shuffled_labels_stay_on_their_side_and_with_one_run(sets):
    data = sets["maps"]
    null = data.with_shuffled_labels(1)
    assert not np.array_equal(null.theta, data.theta)
    assert len(set(zip(null.run, *null.theta.T, strict=True))) == len(set(data.run))
    for side in ("train", "test"):
        np.testing.assert_array_equal(*(np.sort(s[side].theta, axis=0) for s in (null, data)))


def test_spectra_are_cut_logged_and_standardised(lake):
    sobol = lake.sel(run=SOBOL[::-1], z=0)
    data, power = learn.spectra_set(sobol, k_max=0.6), sobol.power_spectrum()
    logs = np.log10(power.sel(run=data.run, k=slice(0.6)).values)
    train = logs[data.side == "train"]
    np.testing.assert_allclose(data.x, (logs - train.mean(0)) / train.std(0), atol=1e-5)
    with pytest.raises(cl.UsageError, match="species='matter'"):
        learn.spectra_set(sobol, "gas", like=data)


def test_a_set_of_one_volume_serves_to_test_on_another(lake, tmp_path):
    shape = {"box_size": 25, "volume": "L25n256", "particles": 4, "twins": False}
    cl.synthetic.write_archive(tmp_path / "a", runs=SOBOL[:3], products="snapshot", **shape)
    cl.ingest(tmp_path / "a", tmp_path / "lake", progress=False)
    small, large = cl.open_lake(tmp_path / "lake"), lake.sel(set="SB35", z=0)
    trained = learn.spectra_set(small, k_max=0.9, split=learn.Split(fractions=(1, 0, 0)))
    tested, power = trained.for_lake(large), large.power_spectrum().compute()
    pairs = [power.isel(k=slice(at, at + 2)) for at in range(1, 2 * len(trained.k), 2)]
    logs = np.log10([pair.weighted(pair.modes).mean("k") for pair in pairs]).T
    mean, std = trained.log_power.mean(0), trained.log_power.std(0)
    np.testing.assert_allclose(tested.x, (logs - mean) / std, atol=1e-4)
    with pytest.raises(cl.UsageError, match="box_bins"):
        learn.spectra_set(large).for_lake(small)
    coarse = learn.spectra_set(large, bins=learn.box_bins(25), k_max=0.9)
    np.testing.assert_allclose(coarse.for_lake(small).log_power, trained.log_power)
    with pytest.raises(cl.UsageError, match="Leave out labels= and split="):
        trained.for_lake(large, split=1)
    assert [len(learn.box_bins(size)) - 1 for size in (25, 50)] == [198, 397]


def test_real_spectra_as_arrays(shared_data):
    folder = shared_data / "lh-spectra"
    k, power = (np.load(folder / f"combined_data_{name}.npy") for name in ("k", "pk"))
    theta = np.load(folder / "pk_params_omega_m_sigma_8.npy")
    make = partial(learn.spectra_set_of_arrays, runs=[f"LH_{n}" for n in range(1000)])
    parameters = {"Omega_m": theta[:, 0], "sigma_8": theta[:, 1]}
    data = make(k, power, parameters, seeds=range(1000))
    train, test = data["train"], data["test"]
    slopes = np.linalg.lstsq(train.x, train.y - train.y.mean(0))[0]
    guess = data.labels.unscale(test.x @ slopes + train.y.mean(0))
    np.testing.assert_allclose(np.std(guess - test.theta, axis=0), [0.085, 0.092], atol=0.012)
    power[17, 3] = 0
    with pytest.raises(cl.MissingDataError, match="LH_17 "):
        make(k, power, parameters)
    with pytest.raises(cl.UsageError, match="runs has shape"):
        make(k, power[1:], parameters)


def test_profiles_are_those_of_the_statistic_whole_inner_and_outer(lake):
    some, names = lake.sel(run=SOBOL[3::-1], z=0), ["temperature", "density"]
    make = partial(learn.profiles_set, some, names, min_mass=1e14)
    whole, inner, outer = (make(part=part) for part in ("whole", "inner", "outer"))
    table = some.apply(cl.stats.profiles, fields=names, where="Group_M_Crit200 > 1e14").compute()
    values = np.hstack([table[name] for name in names])
    assert 0 < whole.valid.mean() < 1
    np.testing.assert_array_equal(whole.valid, values > 0)
    np.testing.assert_allclose(10 ** whole.log_values[whole.valid], values[values > 0])
    np.testing.assert_allclose(10**whole.log_mass, table.M200c)
    assert whole.run.tolist() == table.run.values.tolist()
    assert np.isfinite(whole.x).all()
    assert not whole.x[~whole.valid].any()
    far = np.tile(np.arange(40) >= 32, 2)
    np.testing.assert_array_equal(inner.log_values, whole.log_values[:, ~far])
    np.testing.assert_array_equal(outer.log_values, whole.log_values[:, far])


def test_default_profiles_have_xray_only_with_a_table_which_must_not_change(lake, tmp_path):
    some, file = lake.sel(run=SOBOL[:4], z=0), write_yt_table(tmp_path, "apec")
    make = partial(learn.profiles_set, some, min_mass=1e14, bins=[0, 1, 2])
    assert make().quantity[-3:].tolist() == ["y", "bremsstrahlung", "bremsstrahlung"]
    make(emissivity=file).save(tmp_path / "set")
    saved = learn.open_set(tmp_path / "set")
    assert saved.quantity[-1] == "xray"
    np.testing.assert_array_equal(saved.for_lake(some).x, saved.x)
    write_yt_table(tmp_path, "apec", brightness=2)
    with pytest.raises(cl.UsageError, match="other emissivities"):
        saved.for_lake(some)


def test_a_set_of_the_first_release_is_repeated_with_its_own_definitions(lake):
    some = lake.sel(run=SOBOL[:4], z=0)
    make = partial(learn.profiles_set, some, ["y", "bremsstrahlung"], min_mass=1e14, bins=[0, 1, 2])
    spheres = make(depth="sphere")
    recipe = {name: value for name, value in spheres.recipe.items() if name != "depth"}
    old = dataclasses.replace(spheres, recipe=recipe | {"quantities": ["y", "xray"]})
    again = old.for_lake(some)
    np.testing.assert_array_equal(again.log_values, old.log_values)
    np.testing.assert_array_equal(again.for_lake(some).log_values, old.log_values)
    assert np.nanmax(make().log_values - old.log_values) > 0.01


def test_a_normalisation_is_not_reused_for_another_projection_or_band(lake):
    some = lake.sel(run=SOBOL[:4], z=0)
    make = partial(learn.profiles_set, some, "bremsstrahlung", min_mass=1e14, bins=[0, 1, 2])
    spheres = make(depth="sphere")
    with pytest.raises(cl.UsageError, match="has depth='sphere'"):
        make(like=spheres)
    with pytest.raises(cl.UsageError, match="has band=None"):
        spheres.for_lake(some, band=(2, 10))
    assert make(depth=5).for_lake(some, depth=10).recipe["depth"] == 10


def test_y_with_mass_is_thinned_towards_uniform_in_log_mass(lake):
    now = lake.sel(z=0)
    full = learn.profiles_set(now, "Y")
    table = now.apply(cl.stats.compton_y, where="Group_M_Crit200 > 1e13").compute()
    np.testing.assert_allclose(np.nan_to_num(10 ** full.log_values[:, 0]), table.Y)
    # A steep mass function of many halos, which tiny boxes do not have.
    many = full.take(np.arange(40_000) % len(full))
    many.columns["id"] = np.arange(len(many))
    many.columns["log_mass"] = 13 + np.random.default_rng(0).exponential(0.5, len(many))
    many.recipe["thin_below"] = 1e14
    thinned = many._thin_by_mass(None)
    counts = np.histogram(thinned["train"].log_mass, 10, (13, 14))[0]
    np.testing.assert_allclose(
        counts, np.histogram(many["train"].log_mass, 1, (13.9, 14))[0][0], 0.1
    )
    assert np.sum(thinned.log_mass > 14) == np.sum(many.log_mass > 14)
    few = learn.profiles_set(now, "Y", thin_below=1e14)
    assert np.sum(full.log_mass > 14) == np.sum(few.log_mass > 14) < len(few) < len(full)
    np.testing.assert_allclose(few["train"].x_with_mass[:, 1].mean(), 0, atol=1e-5)
