"""Training sets whose samples are halos, described by their gas profiles or their Compton Y."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import xarray as xr

from camels_lake import stats
from camels_lake.docstrings import fill_docstring
from camels_lake.errors import MissingDataError, UsageError, check_choice, is_positive
from camels_lake.learn.sets.base import Arrays, TrainingSet, mean_and_std, standardise
from camels_lake.learn.sets.labelled_boxes import LabelNames, check_compatible, label_boxes
from camels_lake.learn.sets.several_suites import samples_of_suites
from camels_lake.learn.sets.split import Split, hashed_uniforms
from camels_lake.query.lake import Lake
from camels_lake.results.provenance.options import from_home
from camels_lake.schema.choices import as_list
from camels_lake.stats.halos.emission import BREMSSTRAHLUNG
from camels_lake.stats.halos.profiles import SIGNALS, SPHERE, is_table
from camels_lake.stats.halos.samples import HALO_PRODUCTS

_QUANTITIES = "temperature", "density", "metallicity", "y"  # the default, with the X-rays
_COMPTON_Y = "Y"
_OUTER_RADIUS = 0.9  # in R200c; the bin that contains it is the first of the outer part
_THINNING_BIN_WIDTH = 0.1  # dex of mass


class ProfilesSet(TrainingSet):
    """A training set in which each sample is the gas of one halo.

    A feature is one quantity in one radial bin, or the halo's integrated Compton Y.
    `cl.learn.profiles_set` makes one. It has all the members of `cl.learn.TrainingSet`, and
    `columns["id"]` identifies each halo in its catalog.

    Examples
    --------
    >>> one_run = cl.open_lake("demo/lake").sel(run="SB35_0", z=0)
    >>> data = cl.learn.profiles_set(one_run, "density", bins=[0.1, 0.5, 1])
    >>> data.quantity.tolist(), data.x.shape[1], data.x_with_mass.shape[1]
    (['density', 'density'], 2, 3)
    """

    kind = "profiles"

    @property
    def quantity(self) -> np.ndarray:
        """The name of the quantity that each feature measures."""
        return self.shared["quantity"]

    @property
    def r(self) -> np.ndarray:
        """The radius of each feature's bin in units of R200c, or NaN for Y."""
        return self.shared["r"]

    @property
    def log_values(self) -> np.ndarray:
        """The log10 of the features over (sample, feature), with NaN in empty bins.

        The units are those of `cl.stats.profiles` or `cl.stats.compton_y`.
        """
        return self.columns["log_values"]

    @property
    def valid(self) -> np.ndarray:
        """The mask of the `log_values` that exist: the bin has gas and the quantity is positive."""
        return np.isfinite(self.log_values)

    @property
    def x(self) -> np.ndarray:
        """The `log_values` standardised feature by feature, in float32, and 0 where not `valid`."""
        return np.nan_to_num(standardise(self.log_values, self.normalisation))

    @property
    def log_mass(self) -> np.ndarray:
        """The log10 of each halo's M200c in Msun/h."""
        return self.columns["log_mass"]

    @property
    def x_with_mass(self) -> np.ndarray:
        """A model's inputs: `x` with the standardised `log_mass` as a last column."""
        return np.column_stack([self.x, standardise(self.log_mass, self.normalisation, "mass_")])

    def _mass_bins(self) -> tuple[np.ndarray, int]:
        """Return the mass bin of each halo for thinning, and the number of bins that are thinned.

        Halos above `thin_below` are in one further bin, whose index is that number.
        """
        low, high = np.log10([self.recipe["min_mass"], self.recipe["thin_below"]])
        count = max(1, round((high - low) / _THINNING_BIN_WIDTH))
        return np.linspace(low, high, count + 1)[1:].searchsorted(self.log_mass, "right"), count

    def _fractions_to_keep(self) -> Arrays:
        """Return the fraction of each mass bin to keep, so that all match the emptiest one.

        The result has one array, "kept_share". It ends with an extra 1, for the halos above
        `thin_below`. Bins without halos do not count as the emptiest.
        """
        bins, bin_count = self._mass_bins()
        counts = np.bincount(bins, minlength=bin_count + 1)[:bin_count]
        fewest = counts[counts > 0].min(initial=len(self))
        return {"kept_share": np.append(fewest / np.maximum(counts, fewest), 1)}

    def _thin_by_mass(self, like: "ProfilesSet | None") -> "ProfilesSet":
        """Return the set with light halos dropped at random, to be about uniform in log mass.

        The fractions to keep are those of `like`, or are measured on the training side. Every
        side is thinned, reproducibly. The result's `normalisation` has only those fractions.
        """
        measured = self._with_normalisation(like, ProfilesSet._fractions_to_keep)
        fractions = measured.normalisation["kept_share"]
        halos = zip(*(self.columns[name] for name in ("run", "snapshot", "id")), strict=True)
        draws = hashed_uniforms(self.split.seed, ("halo {} {} {}".format(*halo) for halo in halos))
        kept = self.take(draws < fractions[self._mass_bins()[0]])
        return replace(kept, normalisation={"kept_share": fractions})

    def _measure_normalisation(self) -> Arrays:
        """Return the normalisation so far, plus the mean and deviation of features and log mass."""
        of_features = mean_and_std(self.log_values)
        return self.normalisation | of_features | mean_and_std(self.log_mass, "mass_")

    @staticmethod
    def _factory() -> Callable[..., Any]:
        """Return `profiles_set`, which makes this kind of set."""
        return profiles_set


@fill_docstring
def profiles_set(
    lake: Lake,
    quantities: str | Sequence[str] | None = None,
    *,
    part: Literal["whole", "inner", "outer"] = "whole",
    min_mass: float = 1e13,
    thin_below: float | None = None,
    labels: LabelNames = None,
    split: Split | int | None = None,
    like: ProfilesSet | None = None,
    missing: Literal["raise", "drop"] = "raise",
    **options: Any,
) -> ProfilesSet:
    """Make a training set of halo gas profiles, with one sample for each massive halo.

    A sample is the log10 of each quantity in each radial bin, standardised feature by feature.
    The profiles are computed, or read from the cache, now.

    Parameters
    ----------
    {learning.LAKE}
    quantities
        The profiles to take, by their names in `cl.stats.profiles`. Or just "Y", for the
        integrated Compton parameter of `cl.stats.compton_y`. The default is "temperature",
        "density", "metallicity", "y" and "bremsstrahlung", which "xray" replaces if the option
        `emissivity` gives a table.
    part
        Which radial bins to keep: the "whole" profile, or its "inner" or "outer" part. The outer
        part starts with the bin that contains 0.9 R200c.
    min_mass
        Only halos with M200c above this mass, in Msun/h, are samples.
    thin_below
        A mass in Msun/h, below which halos are dropped at random until each 0.1 dex has about as
        many training halos as the emptiest that has any. By default all halos are kept.
    {learning.LABELS}
    {learning.SPLIT}
    {learning.LIKE}
    {learning.MISSING}
    **options
        Further options of `cl.stats.profiles` or `cl.stats.compton_y`, such as `bins`.

    Returns
    -------
    ProfilesSet
        The set, with inputs `x` over (sample, feature), each halo's `log_mass`, and targets `y`
        over (sample, label).

    Examples
    --------
    >>> one_run = cl.open_lake("demo/lake").sel(run="SB35_0", z=0)
    >>> data = cl.learn.profiles_set(one_run, ["density", "temperature"], part="outer")
    >>> data.x.shape[1]
    16
    """
    if quantities is None:
        quantities = *_QUANTITIES, "xray" if is_table(options.get("emissivity")) else BREMSSTRAHLUNG
    names = as_list("quantities", quantities, str, "a name")
    if isinstance(like, ProfilesSet) and "depth" not in like.shared:
        like, names, options = _as_first_release(like, names, options)
    check_choice("part", part, ("whole", "inner", "outer"))
    if _COMPTON_Y in names and (len(names) > 1 or part != "whole"):
        raise UsageError('"Y" is one number for each halo, so it takes no other quantity or part.')
    if not is_positive(min_mass):
        raise UsageError(f"min_mass must be a positive mass in Msun/h, not {min_mass!r}.")
    if thin_below is not None and not (is_positive(thin_below) and thin_below > min_mass):
        raise UsageError(
            f"thin_below must be a mass above min_mass={min_mass:g}, not {thin_below!r}."
        )
    if refused := {"where", "catalog", "kind", "units", "scale", "errors"} & set(options):
        raise UsageError(f"A set of profiles takes no {min(refused)}=.")
    choices = {"quantities": names, "part": part, "min_mass": min_mass, "thin_below": thin_below}
    recipe = {**choices, "missing": missing, **options}
    if isinstance(file := options.get("emissivity"), str | os.PathLike) and is_table(file):
        recipe["emissivity"] = from_home(os.path.abspath(os.path.expanduser(file)))  # noqa: PTH100, PTH111
    compared = [*choices, "bins", "radius", "projected", "band", "solar_metallicity"]
    if not is_positive(options.get("depth")):  # a number may be the side of another volume
        compared.append("depth")
    check_compatible(like, ProfilesSet.kind, recipe, compared)

    def samples(lake: Lake, like: ProfilesSet | None) -> ProfilesSet:
        """Return the samples of one suite and volume, not yet normalised."""
        lake, boxes = label_boxes(lake, HALO_PRODUCTS, missing, labels, split, like)
        where = f"Group_M_Crit200 > {float(min_mass)!r}"
        if _COMPTON_Y in names:
            table = lake.apply(stats.compton_y, where=where, **options).compute()
        else:
            table = lake.apply(stats.profiles, fields=names, where=where, **options).compute()
        if not table.sizes["row"]:
            raise MissingDataError(f"No halo of these runs has {where}. Lower min_mass.")
        values, shared = _feature_matrix(table, names, part)
        shared |= _definitions(table, like)
        usable = np.isfinite(values) & (values > 0)
        columns = {"id": table.id.values, "log_mass": np.log10(table.M200c.values)}
        columns["log_values"] = np.log10(np.where(usable, values, np.nan))
        return boxes.make_set(ProfilesSet, recipe, columns, shared, boxes.box_indices(table))

    data = samples_of_suites(lake, like, samples)
    if thin_below is not None:
        data = data._thin_by_mass(like)
    return data._with_normalisation(like, ProfilesSet._measure_normalisation)


def _as_first_release(
    like: ProfilesSet, names: list[str], options: dict[str, Any]
) -> tuple[ProfilesSet, list[str], dict[str, Any]]:
    """Return a set, and the quantities and options of one like it, with today's names for both.

    A set that release 0.1.0 saved has rings of the outermost sphere unless it states a depth, and
    calls bremsstrahlung "xray". A model that was trained on it needs those same features.
    """
    own_names, own_depth = like.recipe["quantities"], like.recipe.get("depth")
    if own_depth is None and not set(SIGNALS).isdisjoint(own_names):
        own_depth, options = SPHERE, options | {"depth": options.get("depth") or SPHERE}
    if not is_table(like.recipe.get("emissivity")):
        own_names, names = (
            [BREMSSTRAHLUNG if name == "xray" else name for name in each]
            for each in (own_names, names)
        )
    recipe = like.recipe | {"quantities": own_names, "depth": own_depth}
    return replace(like, recipe=recipe), names, options


def _definitions(table: xr.Dataset, like: ProfilesSet | None) -> Arrays:
    """Return what a recipe leaves open: the default `depth`, and the hash of an `emissivity` table.

    Raises a UsageError if `like` was made with other emissivities.
    """
    definitions = {}
    for profile in table.values():
        if "depth_limit" in profile.attrs:
            definitions["depth"] = np.array(str(profile.attrs["depth"]))
        if is_table(profile.attrs.get("emissivity")):
            definitions["emissivity"] = np.array(profile.attrs["emissivity"])
    found = definitions.get("emissivity")
    if like is not None and like.shared.get("emissivity", found) != found:
        raise UsageError(
            "The other set was made with other emissivities, so its normalisation does not fit. "
            f"Give its table and band: it had emissivity={like.recipe['emissivity']!r}."
        )
    return definitions


def _feature_matrix(table: xr.Dataset, names: list[str], part: str) -> tuple[np.ndarray, Arrays]:
    """Return a table's values over (halo, feature), and each feature's `quantity` and `r`."""
    if _COMPTON_Y in names:
        feature_labels = {"quantity": np.array(names), "r": np.array([np.nan])}
        return table[_COMPTON_Y].values[:, None], feature_labels
    if part != "whole":
        is_outer = table.r_high.values > _OUTER_RADIUS
        table = table.isel(r=is_outer if part == "outer" else ~is_outer)
    if not table.r.size:
        raise UsageError(
            f"None of the bins is in the {part} part. The parts meet at {_OUTER_RADIUS} R200c."
        )
    radii = table.r.values
    feature_labels = {"quantity": np.repeat(names, radii.size), "r": np.tile(radii, len(names))}
    return np.hstack([table[name].values for name in names]).astype(float), feature_labels
