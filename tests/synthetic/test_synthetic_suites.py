"""Each suite's synthetic files have its code's conventions, judged by h5py and by real files."""

import h5py
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from camels_lake.errors import UsageError
from camels_lake.synthetic import run_parameters, write_archive, write_release
from camels_lake.synthetic.layout import ArchiveLayout
from camels_lake.synthetic.parameters import table_row
from camels_lake.synthetic.run_sets import RUN_SETS, find_run_set
from camels_lake.synthetic.writers.parameter_tables import write_parameters

SIDE = 14
SUITES = ["SIMBA", "Astrid", "Swift-EAGLE"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("suites")
    products = ["snapshot", "subfind", "sublink", "photometry"]
    for suite in SUITES:
        write_archive(
            folder, suite=suite, snapshots=[60, 90], particles=SIDE, products=products, twins=False
        )
    write_archive(folder, runs="GZ28_0", particles=SIDE, pieces=1, tracers="removed")
    return folder


def opened(root, suite, name="Sims/{}/snapshot_060.hdf5"):
    """Open a file of a suite's run CV_0."""
    return h5py.File(root / name.format(f"{suite}/L25n256/CV/CV_0"))


def test_swift_files_have_the_names_and_attributes_of_real_ones(root, shared_data):
    def check(name, ours):
        theirs = real[name]
        for key, value in ours.attrs.items():
            if key != "Synthetic":
                expected = theirs.attrs[key]
                assert (value.shape, value.dtype.kind) == (expected.shape, expected.dtype.kind), key
                if key.endswith("exponent") or key.startswith(("Unit ", "Value", "BoxSize")):
                    assert_allclose(value, expected, 1e-7, err_msg=f"{name} {key}")
        if isinstance(ours, h5py.Dataset):
            assert (ours.dtype, ours.shape[1:]) == (theirs.dtype, theirs.shape[1:]), name
            assert ours.attrs.keys() == theirs.attrs.keys(), name
            assert ours.fletcher32 == theirs.fletcher32, name
        checked.append(name)

    checked = []
    with opened(root, "Swift-EAGLE") as file, opened(shared_data / "swift", "Swift-EAGLE") as real:
        file.visititems(lambda name, item: None if name.startswith("Cells/") else check(name, item))
        assert file.get("DMParticles", getlink=True).path == "/PartType1"
        assert_allclose(file["Header"].attrs["Time"], real["Header"].attrs["Time"], 5e-3)
    assert len(checked) > 40


def test_swift_values_follow_from_their_own_attributes(root):
    def cgs(name):
        factor = "Conversion factor to physical CGS (including cosmological corrections)"
        return file[name][:].astype(float) * file[name].attrs[factor]

    with opened(root, "Swift-EAGLE") as file:
        a, side = file["Header"].attrs["Scale-factor"][0], file["Header"].attrs["BoxSize"][0]
        names = ["PartType0/Masses", "PartType1/Masses", "PartType4/Masses"]
        mass = sum(cgs(name).sum() for name in [*names, "PartType5/DynamicalMasses"])
        volume = (a * side * 3.0857e24) ** 3
        assert mass / volume == pytest.approx(0.3 * 1.8783e-29 * 0.6711**2 / a**3, rel=2e-3, abs=0)
        assert (cgs(names[0]) / cgs("PartType0/Densities")).sum() == pytest.approx(volume, rel=0.1)
        weight = (
            1.5 * 1.3807e-16 * cgs("PartType0/Temperatures") / cgs("PartType0/InternalEnergies")
        )
        assert np.median(weight) / 1.6726e-24 == pytest.approx(0.59, rel=0.02)
        rates = file["PartType0/StarFormationRates"][:]
        assert -a <= rates.min() < 0 < rates.max()
        cell = np.floor(file["PartType1/Coordinates"][:] / side * 3) @ [9, 3, 1]
        assert_array_equal(cell, np.arange(27).repeat(file["Cells/Counts/PartType1"]))


def test_simba_has_two_conventions_that_its_dust_tells_apart(root):
    with opened(root, "SIMBA") as file:
        gas = {name: column[:] for name, column in file["PartType0"].items()}
        assert "OmegaBaryon" not in file["Header"].attrs
    dusty = gas["Dust_Masses"] > 0
    assert 0.1 < dusty.mean() < 0.4
    helium_electrons = (gas["GrackleHeII"] + 2 * gas["GrackleHeIII"]) / np.where(dusty, 1, 4)
    assert_allclose(gas["ElectronAbundance"], gas["GrackleHII"] + helium_electrons, 2e-3)
    assert gas["ElectronAbundance"][dusty].max() == pytest.approx(1.158, abs=1e-3)
    assert gas["ElectronAbundance"][~dusty].max() == pytest.approx(0.88, abs=1e-3)
    assert_array_equal(gas["NeutralHydrogenAbundance"], gas["GrackleHI"])
    assert gas["Metallicity"].shape[1] == 11
    assert_allclose(gas["Metallicity"][:, 10], 0.1 * gas["Metallicity"][:, 0], 1e-6)


@pytest.mark.parametrize("suite", SUITES)
def test_catalogs_list_their_members_ids(root, suite):
    with opened(root, suite) as file:
        ids = np.concatenate([file[f"PartType{kind}/ParticleIDs"] for kind in (0, 1, 4, 5)])
    with opened(root, suite, "FOF_Subfind/{}/groups_060.hdf5") as file:
        assert file["Header"].attrs["BoxSize"] == 25000
        assert len(file["IDs/ID"]) == file["Group/GroupLen"][:].sum()
        assert np.isin(file["IDs/ID"], ids).all()
        assert file["Group/GroupGasMetalFractions"].shape[1] == (11 if suite == "SIMBA" else 9)
    assert (len(np.unique(ids)) < len(ids)) == (suite == "SIMBA")
    assert (ids.max() > 2**53) == (suite == "Astrid")


def test_the_trees_of_34_outputs_count_from_0(root):
    with h5py.File(root / "SubLink/SIMBA/CV/CV_0/tree.hdf5") as file:
        assert set(file["Tree"]["SnapNum"]) == {18, 33}


def test_photometry_is_that_of_the_subhalos_with_over_ten_stars(root):
    with opened(root, "SIMBA", "FOF_Subfind/{}/groups_090.hdf5") as file:
        rows = np.flatnonzero(file["Subhalo/SubhaloLenType"][:, 4] > 10)
        magnitudes = file["Subhalo/SubhaloStellarPhotometrics"][rows, 4]
    with h5py.File(root / "Photometry/SIMBA/L25n256/CV/Simba_CV_0_photometry.hdf5") as file:
        assert file["snap_090/SubhaloIndex"][:].tolist() == rows.tolist() != []
        bands = file["snap_090/BC03/photometry/luminosity/intrinsic"]
        assert_allclose(51.595 - 2.5 * np.log10(bands["SLOAN/SDSS.g"]), magnitudes, atol=0.01)
        assert "GALEX FUV" in bands


def test_a_zoom_has_a_clean_target_at_the_centre_after_a_contaminated_group(root):
    run = "IllustrisTNG/zoom/GZ28/GZ28_0"
    with (
        h5py.File(root / "Sims" / run / "snap_090.hdf5") as file,
        h5py.File(root / "FOF_Subfind" / run / "fof_subhalo_tab_090.hdf5") as catalog,
    ):
        header, groups = file["Header"].attrs, catalog["Group"]
        masses, lengths = groups["GroupMassType"][:], groups["GroupLenType"][:]
        target = np.argmax(masses[:, 2] / masses[:, 1] < 0.05)
        assert target > 0
        assert_allclose(groups["GroupPos"][target], 1e5, atol=1000)
        for kind in (0, 1, 2, 4):
            centres = groups["GroupPos"][:].repeat(lengths[:, kind], axis=0)
            assert np.abs(file[f"PartType{kind}/Coordinates"][: len(centres)] - centres).max() < 4e3
        total = sum(file[f"PartType{kind}/Masses"][:].sum(dtype=float) for kind in (0, 2, 4, 5))
        total += header["MassTable"][1] * SIDE**3
        assert total == pytest.approx(header["Omega0"] * 2.775e-8 * 2e5**3, rel=1e-3)
        assert header["NumPart_Total"][3] > lengths[:, 3].sum() > 0
        assert "PartType3" not in file


def test_zooms_pair_as_in_the_release(tmp_path, shared_data):
    real = pd.read_csv(shared_data / "gz28/GZ28_params.csv", index_col=0)
    layout = ArchiveLayout(tmp_path, find_run_set("IllustrisTNG", "GZ28_0"), "zoom")
    write_parameters(layout, {f"GZ28_{n}": run_parameters(f"GZ28_{n}") for n in real.index})
    ours = pd.read_csv(layout.parameter_table_path(), index_col=0)
    assert list(ours) == list(real)
    assert_array_equal(ours[["Surrogate", "seed"]], real[["Surrogate", "seed"]])


@pytest.mark.parametrize(
    "run_set",
    [each for each in RUN_SETS if each.volume in ("L25n256", "L50n512")],
    ids=lambda each: f"{each.suite}-{each.volume}-{each.name}",
)
def test_tables_have_the_columns_and_values_of_the_release(tmp_path, shared_data, run_set):
    layout = ArchiveLayout(tmp_path, run_set, run_set.volume)
    name = layout.parameter_table_path().name.replace("-", "")
    real = [line.split() for line in next(shared_data.glob(f"*/{name}")).read_text().splitlines()]
    headings = [row for row in real if row[0].startswith("#")]
    rows = {row[0]: np.array(row[1:], float) for row in real[len(headings) :]}
    is_sampled = run_set.name in ("LH", "SB7", "SB28", "SB35")
    runs = list(rows)[: 2 if is_sampled or run_set.name == "CV" else 30]
    write_parameters(layout, {run: table_row(run_set, run, 0) for run in runs})

    ours = [line.split() for line in layout.parameter_table_path().read_text().splitlines()]
    assert ours[: len(headings)] == headings
    assert len(ours) == len(headings) + len(runs)
    for run, *values in ours[len(headings) :]:
        assert len(values) == len(rows[run])
        compared = slice(-1 if is_sampled else 0, None)
        assert_allclose(np.array(values, float)[compared], rows[run][compared], 1e-3, err_msg=run)
    if is_sampled:
        table = np.array(list(rows.values()))[:, :-1]
        ranges = [(column.low, column.high) for column in run_set.columns]
        found = np.column_stack([table.min(axis=0), table.max(axis=0)])
        assert (np.abs(found - ranges) < 0.02 * np.diff(ranges)).all()


def test_34_outputs_have_the_times_of_the_release(shared_data):
    outputs = find_run_set("SIMBA", "LH_0").outputs
    assert_allclose(list(outputs.values()), np.loadtxt(shared_data / "parameters/times.txt"))


def test_a_miniature_release_overwrites_nothing(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UsageError, match="not an empty folder"):
        write_release(tmp_path)
    with pytest.raises(UsageError, match="particles"):
        write_release(tmp_path / "new", particles=3)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
