"""Snapshots of SWIFT: real ones against swiftsimio's answers, and hand-made variants."""

import json

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import camels_lake as cl
from tests.helpers.code_conventions import GAS, swift, write_swift
from tests.helpers.handmade_snapshots import H, run_folder
from tests.helpers.small_lakes import in_source_order, ingest_and_open

SPECIES = {"gas": "gas", "dark_matter": "dm", "stars": "stars", "black_holes": "bh"}
RUN = "swift/Sims/Swift-EAGLE/L25n256/CV/CV_0"


@pytest.fixture(scope="module")
def real_lake(shared_data, tmp_path_factory):
    """Return the folder of a lake with all fields of the real snapshots."""
    folder = tmp_path_factory.mktemp("swift") / "lake"
    report = cl.ingest(shared_data / "swift", folder, progress=False)
    assert not [note for note in report.notes if "left out" in note]
    return folder


def real_box(folder, number=44):
    """Return one of the real snapshots as a `Lake`."""
    return cl.open_lake(folder, cache=False).sel(run="CV_0", snapshot=number)


@pytest.mark.parametrize("number", [44, 60])
def test_real_snapshots_equal_what_swiftsimio_reads(shared_data, real_lake, number):
    answers = json.loads((shared_data / "swift/expected.json").read_text())["snapshots"]
    expected, box = answers[f"snapshot_{number:03d}.hdf5"], real_box(real_lake, number).box()

    def values(species, name, units="comoving"):
        return box.particles(species, name, units=units)[name].values.astype(float)

    found = {"a": box.a, "z": box.redshift, "h": box.h, "box_size_cMpc_h": [box.size] * 3}
    found |= {"Omega_m": box.cosmology("Omega0"), "Omega_b": box.cosmology("OmegaBaryon")}
    found["counts"] = {key: box.count(species) for key, species in SPECIES.items()}
    for key, species in SPECIES.items():
        found[key] = {
            "total_mass_Msun_h": values(species, "Masses").sum(),
            "mean_position_cMpc_h": values(species, "Coordinates").mean(axis=0).tolist(),
            "rms_peculiar_speed_km_s": np.mean(values(species, "Speed") ** 2) ** 0.5,
        }
        assert box.species(species).mass_sums[0] == pytest.approx(found[key]["total_mass_Msun_h"])
    found["black_holes"]["total_subgrid_mass_Msun_h"] = values("bh", "BH_Mass").sum()
    for key, name in {
        "physical_density_Msun_Mpc3": "Density",
        "physical_internal_energy_km2_s2": "InternalEnergy",
        "temperature_K": "Temperature",
        "metal_mass_fraction": "MetalFraction",
    }.items():
        found["gas"][f"mean_{key}"] = values("gas", name, "physical").mean()
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        for part in value if isinstance(value, dict) else ():
            assert_allclose(found[key][part], value[part], rtol=1e-5, err_msg=part)
        if not isinstance(value, dict):
            assert_allclose(found[key], value, rtol=1e-5, err_msg=key)


def test_every_real_field_keeps_its_name_and_bits_and_has_its_stated_unit(shared_data, real_lake):
    box = real_box(real_lake).box()
    cgs = {"U_L": 3.08567758e24, "U_M": 1.98841e33, "U_t": 3.08567758e19}  # Mpc, Msun, Mpc s/km
    with h5py.File(shared_data / RUN / "snapshot_044.hdf5") as file:
        for kind in (f"PartType{number}" for number in (0, 1, 4, 5)):
            stored, physical = (
                box.particles(kind, units=units).sortby("source_row")
                for units in ("code", "physical")
            )
            assert set(stored.data_vars) == set(file[kind])
            for name, dataset in file[kind].items():
                assert_array_equal(stored[name].values, dataset[:], strict=True)
                attrs = {key: np.ravel(value)[0] for key, value in dataset.attrs.items()}
                scale = attrs["Conversion factor to CGS (not including cosmological corrections)"]
                if not attrs["Value stored as physical"]:
                    scale *= box.a ** float(attrs["a-scale exponent"])
                if physical[name].units == "Msun/yr":
                    scale *= 3.15576e7 / cgs["U_M"]
                else:
                    scale /= np.prod([cgs[u] ** float(attrs[f"{u} exponent"]) for u in cgs])
                expected = dataset[:].astype(float) * scale
                assert physical[name].units != "unknown"
                assert_allclose(physical[name], expected, rtol=1e-4, atol=1e-37, err_msg=name)


def test_real_snapshots_verify(shared_data, real_lake):
    assert len(cl.verify(real_lake, shared_data / "swift", progress=False).done) == 2


def test_real_hot_gas_is_fully_ionised_and_has_no_neutral_share(real_lake):
    gas = real_box(real_lake).particles("gas", ["Temperature", "ElectronAbundance"]).compute()
    assert_allclose(gas.ElectronAbundance[gas.Temperature > 1e5], 1.158, rtol=0.03)
    with pytest.raises(cl.MissingDataError, match="source has no NeutralHydrogenAbundance"):
        real_box(real_lake).maps("HI", pixels=4).compute()


def test_maps_and_cutouts_of_a_real_snapshot_hold_its_mass(real_lake):
    lake = real_box(real_lake)
    masses = sum(float(lake.particles(name, "Masses").Masses.sum()) for name in SPECIES.values())
    maps = lake.maps("Mtot", pixels=8).Mtot
    assert maps.size == 15 * 64
    assert float(maps.sum()) * (25 / 8) ** 2 / 3 == pytest.approx(masses, rel=1e-4)
    everything = lake.particles("gas", ["Coordinates", "Density"]).compute()
    offsets = (everything.Coordinates.values - [1, 2, 24] + 12.5) % 25 - 12.5
    cutout = lake.particles("gas", "Density", center=[1, 2, 24], radius=6)
    assert_array_equal(cutout.Density, everything.Density[np.linalg.norm(offsets, axis=1) < 6])


def test_presets_and_common_names_choose_the_stored_fields(shared_data, lake_root):
    def ingest(fields):
        report = cl.ingest(shared_data / "swift", lake_root, snapshot=44, fields=fields)
        assert not [note for note in report.notes if "The source has no" in note]
        return real_box(lake_root)

    lake = ingest("mass")
    assert set(lake.particles("bh").data_vars) == {"Coordinates", "DynamicalMasses"}
    assert np.isfinite(lake.power_spectrum()).all()
    with pytest.raises(cl.MissingDataError, match=r"Densities of gas was not .* --fields Density`"):
        lake.particles("gas", "Density")
    added = set(ingest(["ne", "Z"]).particles("gas").data_vars) - {"Coordinates", "Masses"}
    thermal = {"Densities", "InternalEnergies", "Temperatures", "StarFormationRates"}
    assert added == thermal | {"MetalMassFractions"}


def folder_in(root):
    """Return the folder of a hand-made run under `root`."""
    return run_folder(root / "release", suite="Swift-EAGLE", volume="L25n20")


def test_negative_star_formation_rates_count_as_zero(tmp_path):
    write_swift(folder_in(tmp_path))
    lake = ingest_and_open(tmp_path).sel(run="CV_0")
    density = lake.apply(cl.stats.star_formation_rate_density, source="gas")
    assert float(density) == pytest.approx(GAS["rate"].sum() / (25 / H) ** 3, rel=1e-4)
    stored = lake.particles("gas", ["StarFormationRate", "StarFormationRates"], units="code")
    assert stored.StarFormationRate.min() == 0 > stored.StarFormationRates.min()
    assert lake.particles("gas", "StarFormationRates").StarFormationRates.min() == 0


def test_a_datasets_own_power_of_a_is_preferred(tmp_path):
    data = swift()
    data["PartType0"] |= {"InternalEnergies": GAS["energy"], "Densities": GAS["density"] / 1e10}
    with h5py.File(write_swift(folder_in(tmp_path), data), "r+") as file:
        file["PartType0/InternalEnergies"].attrs["a-scale exponent"] = [0.0]
        file["PartType0/Densities"].attrs["Value stored as physical"] = [1]
    lake = ingest_and_open(tmp_path).sel(run="CV_0")
    gas = lake.particles("gas", ["InternalEnergy", "Density"], units="physical")
    assert_allclose(in_source_order(lake, "gas", gas.InternalEnergy), GAS["energy"])
    assert_allclose(in_source_order(lake, "gas", gas.Density), GAS["density"])


def test_lossy_filters_give_the_values_that_hdf5_reads(tmp_path):
    lossless = {"shuffle": True, "compression": "gzip", "chunks": True}
    path = write_swift(folder_in(tmp_path), storage=lossless | {"scaleoffset": 5})
    nine_bits = h5py.h5t.IEEE_F32LE.copy()
    nine_bits.set_fields(17, 9, 8, 0, 9)
    nine_bits.set_precision(18)
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_filter(h5py.h5z.FILTER_NBIT)
    with h5py.File(path, "r+") as file:
        gas = file["PartType0"]
        del gas["Temperatures"]
        options = lossless | {"fletcher32": True, "dcpl": settings}
        gas.create_dataset("Temperatures", (600,), h5py.Datatype(nine_bits), **options)
        gas["Temperatures"][:] = GAS["kelvin"]
    lake = ingest_and_open(tmp_path).sel(run="CV_0")
    found = lake.particles("gas", units="code").compute().sortby("source_row")
    assert_allclose(found.Temperatures, GAS["kelvin"], rtol=2**-9)
    with h5py.File(path) as file:
        for name, dataset in file["PartType0"].items():
            assert_array_equal(found[name].values, dataset[:], strict=True)


def test_neutrino_particles_are_refused(tmp_path):
    with h5py.File(write_swift(folder_in(tmp_path)), "r+") as file:
        file["Header"].attrs["NumPart_Total"] += np.array([0] * 6 + [8])
    with pytest.raises(cl.IngestError, match="only particle types 0 to 5"):
        ingest_and_open(tmp_path)
