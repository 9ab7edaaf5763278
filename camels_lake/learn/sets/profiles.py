"""Halo profiles, and Y with mass, as a training set."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import xarray as xr

from camels_lake import stats
from camels_lake.errors import MissingDataError, UsageError, check_choice, is_positive
from camels_lake.learn.sets.base import Arrays, TrainingSet, moments, standardised
from camels_lake.learn.sets.labelled_boxes import Words, check_like, settle
from camels_lake.learn.sets.split import Split, draws
from camels_lake.query.lake import Lake
from camels_lake.schema.choices import as_list
from camels_lake.stats.halos.samples import HALO_PRODUCTS

QUANTITIES = "temperature", "density", "metallicity", "y", "xray"
_Y = "Y"
_BOUNDARY = 0.9  # the bin that holds this many R200c is the first outer one
_THINNING_STEP = 0.1  # dex


class ProfilesSet(TrainingSet):
    """A sample is one halo, and a feature is one quantity in one radial bin, or Y."""

    kind = "profiles"

    @property
    def quantity(self) -> np.ndarray:
        """The name of each feature's quantity."""
        return self.shared["quantity"]

    @property
    def r(self) -> np.ndarray:
        """Each feature's radius, in R200c; NaN for Y."""
        return self.shared["r"]

    @property
    def log_values(self) -> np.ndarray:
        """log10 over (sample, feature), in the units of `cl.stats.profiles`; NaN if empty."""
        return self.columns["log_values"]

    @property
    def valid(self) -> np.ndarray:
        """Where `log_values` has a value: the bin holds gas, and the quantity is positive."""
        return np.isfinite(self.log_values)

    @property
    def x(self) -> np.ndarray:
        """`log_values`, standardised feature by feature, in float32. It is 0 where not `valid`."""
        return np.nan_to_num(standardised(self.log_values, self.normalisation))

    @property
    def log_mass(self) -> np.ndarray:
        """log10 of each halo's M200c in Msun/h."""
        return self.columns["log_mass"]

    @property
    def x_with_mass(self) -> np.ndarray:
        """`x`, with the standardised `log_mass` as a last column."""
        return np.column_stack([self.x, standardised(self.log_mass, self.normalisation, "mass_")])

    def _mass_bins(self) -> tuple[np.ndarray, int]:
        """Each halo's bin of thinning, and the number of the bin of those that all stay."""
        low, high = np.log10([self.recipe["min_mass"], self.recipe["thin_below"]])
        count = max(1, round((high - low) / _THINNING_STEP))
        return np.linspace(low, high, count + 1)[1:].searchsorted(self.log_mass, "right"), count

    def _shares_to_keep(self) -> Arrays:
        bins, last = self._mass_bins()
        counts = np.bincount(bins, minlength=last + 1)[:last]
        fewest = counts[counts > 0].min(initial=len(self))
        return {"kept_share": np.append(fewest / np.maximum(counts, fewest), 1)}

    def _thinned(self, like: "ProfilesSet | None") -> "ProfilesSet":
        shares = self._normalised(like, ProfilesSet._shares_to_keep).normalisation["kept_share"]
        halos = zip(*(self.columns[name] for name in ("run", "snapshot", "id")), strict=True)
        luck = draws(self.split.seed, ("halo {} {} {}".format(*halo) for halo in halos))
        kept = self.take(luck < shares[self._mass_bins()[0]])
        return replace(kept, normalisation={"kept_share": shares})

    def _measure(self) -> Arrays:
        return self.normalisation | moments(self.log_values) | moments(self.log_mass, "mass_")

    @staticmethod
    def _maker() -> Callable[..., Any]:
        return profiles_set


def profiles_set(
    lake: Lake,
    quantities: str | Sequence[str] = QUANTITIES,
    *,
    part: Literal["whole", "inner", "outer"] = "whole",
    min_mass: float = 1e13,
    thin_below: float | None = None,
    labels: Words = None,
    split: Split | int | None = None,
    like: ProfilesSet | None = None,
    missing: Literal["raise", "drop"] = "raise",
    **options: Any,
) -> ProfilesSet:
    """The gas of each halo with M200c above `min_mass`, in Msun/h. Computes now.

    - `quantities`: names of `cl.stats.profiles`, which takes the `options`; or just "Y", for
      `cl.stats.compton_y`.
    - `part`: the bin that holds 0.9 R200c is the first of the "outer" ones.
    - `thin_below`: lighter halos are thinned at random, to be about uniform in log mass.

    The other options are those of `spectra_set`.
    """
    names = as_list("quantities", quantities, str, "a name")
    check_choice("part", part, ("whole", "inner", "outer"))
    if _Y in names and (len(names) > 1 or part != "whole"):
        raise UsageError('"Y" is one number a halo, so it takes no other quantity and no part.')
    if not is_positive(min_mass):
        raise UsageError(f"min_mass is a positive mass in Msun/h, not {min_mass!r}.")
    if thin_below is not None and not (is_positive(thin_below) and thin_below > min_mass):
        raise UsageError(f"thin_below is a mass above min_mass={min_mass:g}, not {thin_below!r}.")
    if fixed := {"where", "catalog", "kind", "units", "scale", "errors"} & set(options):
        raise UsageError(f"A set of profiles takes no {min(fixed)}=.")
    recipe = {"quantities": names, "part": part, "min_mass": min_mass, "thin_below": thin_below}
    check_like(like, ProfilesSet.kind, recipe | options, " ".join([*recipe, "bins", "radius"]))
    lake, origin = settle(lake, HALO_PRODUCTS, missing, labels, split, like)
    where = f"Group_M_Crit200 > {float(min_mass)!r}"
    measured = {"f": stats.compton_y} if _Y in names else {"f": stats.profiles, "fields": names}
    table = lake.apply(**measured, where=where, **options).compute()
    if not table.sizes["row"]:
        raise MissingDataError(f"No halo of these runs has {where}. Lower min_mass.")
    values, shared = _features(table, names, part)
    usable = np.isfinite(values) & (values > 0)
    columns = {"id": table.id.values, "log_mass": np.log10(table.M200c.values)}
    columns["log_values"] = np.log10(np.where(usable, values, np.nan))
    whole = {**recipe, "missing": missing, **options}
    data = origin.set_of(ProfilesSet, whole, columns, shared, origin.places(table))
    data = data if thin_below is None else data._thinned(like)
    return data._normalised(like, ProfilesSet._measure)


def _features(table: xr.Dataset, names: list[str], part: str) -> tuple[np.ndarray, Arrays]:
    if _Y in names:
        return table[_Y].values[:, None], {"quantity": np.array(names), "r": np.array([np.nan])}
    outer = table.r_high.values > _BOUNDARY
    table = table if part == "whole" else table.isel(r=outer == (part == "outer"))
    if not table.r.size:
        raise UsageError(f"None of the bins is in the {part} part, which {_BOUNDARY} R200c bounds.")
    shared = {"quantity": np.repeat(names, table.r.size), "r": np.tile(table.r.values, len(names))}
    return np.hstack([table[name].values for name in names]).astype(float), shared
