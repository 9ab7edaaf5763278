"""Declaring a statistic: its options, its cache key, and the arguments that are refused."""

import dataclasses
import functools
import importlib
import inspect
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import camels_lake as cl
from camels_lake.results import SelectionContext
from camels_lake.results.caching.cache import Cache
from camels_lake.results.statistics.call import StatisticCall
from tests.helpers.handmade_snapshots import random_particles
from tests.helpers.results import assert_identical
from tests.helpers.small_lakes import memory_limit, particle_reads, single_box_lake

DATA = random_particles(gas=3000, dm=500)
REQUIRED = {"fields": "T", "kind": "halos", "x": "GroupMass", "y": "GroupSFR"}
REQUIRED |= {"field": "T", "bins": (1, 2)}
# Kept results are found by these. A new option of a built-in belongs in its `added_options`.
DIGESTS = {
    "aperture_photometry": "8ca58f86",
    "aperture_sum": "27ff62d9",
    "baryon_fraction": "cce20f56",
    "bispectrum": "8a1da16e",
    "black_hole_mass": "8d92fa00",
    "circular_velocity": "ef4d6b1a",
    "closure_radius": "8b6cf7d2",
    "compton_y": "e904fea6",
    "concentration_mass": "33667542",
    "contamination": "f1348cd5",
    "correlation_function": "b5daab44",
    "field_pdf": "7f252040",
    "field_spectrum": "a8eb20f5",
    "flux_pdf": "5b80d030",
    "flux_power_spectrum": "60d6cfa9",
    "enclosed_masses": "9f6486a1",
    "galaxy_overdensity": "08d68f79",
    "galaxy_size": "e333842f",
    "gas_metallicity": "d3212ce4",
    "grids": "4b2389cb",
    "halo_mass_function": "7aff99c1",
    "igm_temperature": "5510fc70",
    "ionisation_history": "5601e97e",
    "lyman_alpha": "1d92eb85",
    "maps": "508aac8b",
    "mass_function": "950ffbf3",
    "mass_growth": "86fb9ffe",
    "match_halos": "b76b09e9",
    "nearest_neighbours": "5a64d5ab",
    "mean_flux": "d4e5b061",
    "pair_counts": "b21f8fc3",
    "phase_diagram": "76476077",
    "power_spectrum": "b99a3a54",
    "profiles": "ffb0c302",
    "projected_correlation_function": "3aadb53b",
    "relation": "c4f1d9b2",
    "sightlines": "fbae8b33",
    "stamps": "f456a284",
    "star_formation_rate": "232684cc",
    "star_formation_rate_density": "0358165b",
    "stellar_mass_function": "174afa78",
    "stellar_to_halo_ratio": "760c9bcc",
    "subhalo_temperature_function": "3333b4d2",
    "subhalo_temperatures": "c5ed1c8f",
    "sz_stack": "6dbe2ec5",
}


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    return single_box_lake(tmp_path_factory.mktemp("declaring"), DATA, cache=True)


def digest_of(statistic, **options):
    """Return the digest of the cache key that a statistic has with these options."""
    bound = statistic.bind(
        statistic.complete_options(**options), SelectionContext(lambda product: True)
    )
    [key] = StatisticCall.of(bound, Cache("")).keys.values()
    return key.digest


def test_the_keys_of_built_ins_never_change():
    found = {}
    for name in cl.stats.__all__:
        if getattr(statistic := getattr(cl.stats, name), "version", None):
            options = list(inspect.signature(statistic).parameters.values())[1:]
            given = {p.name: REQUIRED[p.name] for p in options if p.default is p.empty}
            given |= {"limits": (1, 2)} if name == "relation" else {}
            found[statistic.id] = digest_of(statistic, **given)[:8]
    assert found == DIGESTS


@pytest.mark.parametrize(
    ("options", "before", "is_revised"),
    [
        ({}, "42edd138", True),
        ({"fields": "y"}, "642d9626", True),
        ({"depth": 6}, "392bb477", True),  # whose bremsstrahlung was called xray
        ({"fields": "y", "depth": 6}, "53bfa045", False),
        (
            {"depth": 6, "emissivity": xr.DataArray([1, 2], {"temperature": [1, 1e9]})},
            "6395b3df",
            False,
        ),
        ({"fields": ["density", "temperature"]}, "63af0562", False),
        ({"species": "dm"}, "f47beaa4", False),
    ],
)
def test_only_the_profiles_whose_results_changed_have_new_keys(options, before, is_revised):
    assert (digest_of(cl.stats.profiles, **options)[:8] != before) == is_revised


def test_an_added_option_is_left_out_of_the_key_at_its_earlier_value(monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class Later(cl.stats.ionisation_history.definition):
        helium: bool = False

    Later.__module__, Later.__qualname__ = "camels_lake.stats.gas.ionisation_history", "Later"
    monkeypatch.setattr("camels_lake.stats.gas.ionisation_history.Later", Later, raising=False)

    later = cl.statistic(Later, id="ionisation_history", version=1, added_options={"helium": False})
    assert (
        digest_of(later) == digest_of(cl.stats.ionisation_history) != digest_of(later, helium=True)
    )


@pytest.mark.parametrize("name", ["power_spectrum", "suppression", "maps", "grids"])
def test_a_method_of_the_lake_shows_every_option_and_passes_it_on(lake, name, monkeypatch):
    own = dict(list(inspect.signature(getattr(cl.stats, name)).parameters.items())[1:])
    shown = inspect.signature(getattr(lake, name)).parameters
    assert shown.keys() - own.keys() <= {"record_device", "published", "missing", "errors"}
    for option in own.keys() - {"kernel"}:
        assert (shown[option].default, shown[option].kind) == (
            own[option].default,
            own[option].kind,
        )
    monkeypatch.setattr("camels_lake.query.sweeps.sweep.sweep", lambda *given, **_: given[3])
    marks = {option: object() for option in own}
    assert getattr(lake, name)(**marks) == marks
    with pytest.raises(cl.UsageError, match="Did you mean 'device'"):
        getattr(lake, name)("T", devise="cpu")


@dataclasses.dataclass(frozen=True)
class Heavy:
    """The mass of the cells above a mass."""

    above: float = 0.0

    def template(self, box) -> xr.DataArray:
        return xr.DataArray(0.0, attrs={"units": "Msun/h"})

    def compute(self, box):
        def add(total, masses):
            total += masses.sum(dtype=float)

        return box.stream("gas", "Masses", where=f"Masses > {self.above}").total(add, ())


def test_a_dataclass_is_a_statistic(lake):
    heavy, masses = cl.statistic(Heavy, id="heavy", version=1), lake.box().particles("gas").Masses
    above = float(masses.median())
    with particle_reads() as reads:
        lazy = lake.apply(heavy, above=above)
    assert not reads and lazy.recipe == f"heavy(above={above})"
    for found in (lazy, heavy(lake.box(), above)):
        assert_allclose(found, masses.astype(float)[masses > above].sum())
        assert found.units == "Msun/h"
    assert list(inspect.signature(heavy).parameters) == ["box", "above"]
    assert (heavy.__doc__, lake.estimate(heavy, above=above).cached) == (Heavy.__doc__, 1)


@pytest.mark.parametrize("wrong", [int, 3])
def test_a_definition_that_is_not_a_function_or_dataclass_is_refused(wrong):
    with pytest.raises(cl.UsageError, match="a function of one Box, or a dataclass"):
        cl.statistic(wrong)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("phase_diagram", {}),
        ("power_spectrum", {"mesh": 8}),
        ("maps", {"fields": "T", "pixels": 4}),
    ],
)
def test_a_copy_of_the_file_of_a_built_in_works_as_a_user_statistic(
    lake, tmp_path, monkeypatch, name, options
):
    built_in = getattr(cl.stats, name)
    (tmp_path / "copied.py").write_text(Path(sys.modules[built_in.__module__].__file__).read_text())
    monkeypatch.syspath_prepend(tmp_path)
    copied = getattr(importlib.import_module("copied"), name)
    del sys.modules["copied"]
    expected = lake.apply(built_in, **options).compute()
    assert not lake.estimate(copied, **options).cached
    assert_identical(lake.apply(copied, **options).compute(), expected)
    assert lake.estimate(copied, **options).cached == 1


def test_a_function_gets_its_own_option_errors(lake):
    def counted(box, errors="none"):
        return float(errors == "poisson")

    def failing(box, errors):
        raise ZeroDivisionError

    assert lake.apply(counted, errors="poisson") == 1
    assert lake.estimate(counted, errors="poisson").boxes == 1
    with pytest.warns(RuntimeWarning, match="left out"):
        assert np.isnan(lake.apply(functools.partial(failing, errors=1), 0.0, errors="nan").values)


@pytest.mark.parametrize("given", [{"version": 2}, {"missing": "nan"}, {"needs": "snapshot"}])
def test_an_argument_that_may_be_meant_for_the_function_is_refused(lake, given):
    with pytest.raises(cl.UsageError, match="both of the sweep and of lambda"):
        lake.apply(lambda box, version=0, missing=0, needs=0: 0.0, **given)


def test_estimate_takes_the_arguments_of_apply(lake):
    arguments = {"template": 0.0, "version": 7, "errors": "nan", "missing": "nan"}
    assert lake.estimate(lambda box: box.a, **arguments).boxes == 1
    with pytest.raises(cl.UsageError, match="Unknown errors"):
        lake.estimate(cl.stats.power_spectrum, errors="skip")


class Length(np.ndarray):
    """An array with a unit, like a quantity of astropy or unyt."""

    unit = "kpc"


@pytest.mark.parametrize(
    "query",
    [
        lambda lake, length: lake.particles("gas", center=[1, 2, 3], radius=length),
        lambda lake, length: lake.box().particles("gas", center=[length] * 3, width=1),
        lambda lake, length: lake.maps("T", center=(1, 2, 3), width=length),
        lambda lake, length: cl.stats.grids(lake.box(), "T", center=[length] * 3, width=1),
    ],
)
def test_a_quantity_with_a_unit_is_refused(lake, query):
    with pytest.raises(cl.UsageError, match="not a quantity with a unit"):
        query(lake, np.array(2.0).view(Length))


@pytest.mark.parametrize(
    "load",
    [
        lambda box: box.particles("gas", ["Coordinates", "Temperature"]),
        lambda box: box.particles("gas", center=[1, 2, 3], width=box.size),
        lambda box: list(box.cutouts("gas", center=[[1, 2, 3]], width=box.size)),
    ],
)
def test_an_eager_load_that_cannot_fit_is_refused_before_its_fields_are_read(lake, load):
    refusal = pytest.raises(cl.ResourceError, match="Read it in blocks")
    with memory_limit(100_000), particle_reads() as reads, refusal:
        load(lake.box())
    assert "PartType0/InternalEnergy" not in reads


def test_a_derived_field_that_cannot_be_copied_is_named_and_never_cached(lake):
    factor = [1]

    @cl.derived_field(units="1")
    def Scaled(Masses):
        return Masses * 0 + eval("factor[0]", {"factor": factor})

    for factor[0] in (1, 2):
        with pytest.warns(RuntimeWarning, match="Scaled finds names at run time"):
            assert_allclose(lake.maps("Scaled", 2, weight="Masses").Scaled.max(), factor[0])
