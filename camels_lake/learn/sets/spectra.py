"""Power spectra as a training set."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from camels_lake import limits
from camels_lake.ensemble.rebinning import rebin
from camels_lake.errors import MissingDataError, UsageError, check_flags, is_positive, listing
from camels_lake.learn.sets.base import Arrays, TrainingSet, moments, standardised
from camels_lake.learn.sets.labelled_boxes import Origin, Words, check_like, settle
from camels_lake.learn.sets.split import Split
from camels_lake.query.coordinates import GRID_DIMS
from camels_lake.query.lake import Lake
from camels_lake.schema.parameters import canonical_name
from camels_lake.schema.products import SNAPSHOT

K_MAX = 50.0
_SAME_K = 1e-4  # published files round their wavenumbers


class SpectraSet(TrainingSet):
    """A sample is the spectrum of one box."""

    kind = "spectra"

    @property
    def k(self) -> np.ndarray:
        """The bins' wavenumbers, in h/Mpc."""
        return self.shared["k"]

    @property
    def log_power(self) -> np.ndarray:
        """log10 of P in (Mpc/h)^3, over (sample, k)."""
        return self.columns["log_power"]

    @property
    def x(self) -> np.ndarray:
        """`log_power`, standardised bin by bin, in float32."""
        return standardised(self.log_power, self.normalisation)

    @staticmethod
    def _maker() -> Callable[..., Any]:
        return spectra_set


def box_bins(size: float, k_max: float = K_MAX) -> np.ndarray:
    """The edges in h/Mpc of the bins of a box of `size` Mpc/h, which a larger box can fill too."""
    edges = size * k_max / (2 * math.pi) if is_positive(size) and is_positive(k_max) else 0
    if not 2 <= edges <= limits.BINS.most + 1:
        raise UsageError(
            f"A box of {size!r} Mpc/h does not have 1 to {limits.BINS.most:,} bins up to "
            f"k = {k_max!r}."
        )
    step = 2 * math.pi / size
    return step * np.arange(1, round(k_max / step) + 1)


def spectra_set(
    lake: Lake,
    species: str = "matter",
    *,
    k_max: float = K_MAX,
    bins: int | Sequence[float] | None = None,
    published: bool = False,
    labels: Words = None,
    split: Split | int | None = None,
    like: SpectraSet | None = None,
    missing: Literal["raise", "drop"] = "raise",
    **options: Any,
) -> SpectraSet:
    """log10 P(k) of every box, below `k_max` in h/Mpc and the Nyquist frequency. Computes now.

    - `bins`: wider bins, as in `cl.ensemble.rebin`. `box_bins(25)` suits a 25 Mpc/h box too.
    - `published`, `missing` and the `options`: as in `Lake.power_spectrum`.
    - `labels`: parameters, "S8" or "all"; by default Omega0 and sigma8.
    - `split`: a `Split`, or its seed.
    - `like`: a set whose labels, split, normalisation and bins to take; see `for_lake`.
    """
    check_flags({"published": published}, "published")
    if not isinstance(species, str):
        raise UsageError(f"A set of spectra has one species, not {species!r}.")
    recipe = {"species": species, "k_max": k_max, "bins": bins, "published": published}
    recipe |= {"missing": missing} | options
    # A set of arrays does not say what it holds.
    check_like(
        like, SpectraSet.kind, recipe, "species" * ("species" in getattr(like, "recipe", ""))
    )
    needs = ("pk",) if published else (SNAPSHOT,)
    lake, origin = settle(lake, needs, missing, labels, split, like)
    power = lake.power_spectrum(species, published=published, **options).transpose(*GRID_DIMS, "k")
    power = _binned(power.isel(k=~power.beyond_nyquist.values), bins, like)
    power = power.isel(k=_kept(power.k.values, k_max, like))
    shared = {"k": power.k.values, "edges": np.append(power.k_low, power.k_high[-1])}
    return _finished(origin, recipe, power.values.reshape(-1, power.k.size), shared, like)


def spectra_set_of_arrays(
    k: ArrayLike,
    power: ArrayLike,
    parameters: Mapping[str, ArrayLike],
    *,
    runs: Sequence[str],
    seeds: ArrayLike | None = None,
    suite: str = "IllustrisTNG",
    k_max: float = K_MAX,
    labels: Words = None,
    split: Split | int | None = None,
    like: SpectraSet | None = None,
) -> SpectraSet:
    """A set of `power` in (Mpc/h)^3, over (sample, `k` in h/Mpc), that comes from no lake.

    `runs`, each of the `parameters`, and the `seeds` of the initial conditions have an entry for
    each sample. Without seeds, the split is by name. The priors are those of `suite`.
    """
    check_like(like, SpectraSet.kind, {}, "")
    given = {canonical_name(name): values for name, values in parameters.items()}
    given |= {} if seeds is None else {"seed": seeds}
    try:
        k, power = np.asarray(k, float), np.asarray(power, float)
        table = {name: np.asarray(values, float) for name, values in given.items()}
    except (TypeError, ValueError) as error:
        raise UsageError(f"k, power, parameters and seeds are arrays of numbers: {error}") from None
    if k.ndim != 1 or power.shape[1:] != k.shape or not len(power) or not (np.diff(k) > 0).all():
        raise UsageError(f"power is over (sample, rising k), not {power.shape} for k of {k.shape}.")
    for name, values in ({"runs": np.asarray(runs)} | table).items():
        if values.shape != power.shape[:1]:
            raise UsageError(
                f"{name} has shape {values.shape}, but there are {len(power)} spectra."
            )
    names = list(map(str, runs))
    rows = [{name: values[row] for name, values in table.items()} for row in range(len(power))]
    firsts: dict[str, list[float]] = {}
    for name, row in zip(names, rows, strict=True):
        own = list(row.values())
        if not np.array_equal(firsts.setdefault(name, own), own, equal_nan=True):
            raise UsageError(f"The samples of {name} differ in their parameters or seeds.")
    if seeds is None and like is None and not isinstance(split, Split):
        split = Split(0 if split is None else split, by="name")
    origin = Origin.of(names, rows, {"suite": suite}, labels, split, like)
    kept = _kept(k, k_max, like)
    return _finished(origin, {"k_max": k_max}, power[:, kept], {"k": k[kept]}, like)


def _starts_with(k: np.ndarray, wanted: np.ndarray) -> bool:
    return len(k) >= len(wanted) and np.allclose(k[: len(wanted)], wanted, _SAME_K, 0)


def _binned(power: xr.DataArray, bins: Any, like: SpectraSet | None) -> xr.DataArray:
    """In the bins of `like`, if they can be filled, or else as it is."""
    if like is not None:
        bins = None if _starts_with(power.k.values, like.k) else like.shared.get("edges")
    if bins is None:
        return power
    wider = rebin(power, bins=bins)
    # A bin that reaches past the spectrum's end would be biased.
    wider = wider.isel(k=wider.k_high.values <= float(power.k_high[-1]) * (1 + _SAME_K))
    if like is not None:
        covered = wider.k_low >= float(power.k_low[0]) * (1 - _SAME_K)
        fits = wider.k.size == like.k.size and (covered & (wider.modes > 0)).all()
        return wider.assign_coords(k=like.k) if fits else power
    if not wider.modes.all():
        empty = wider.k.values[wider.modes.values == 0]
        raise UsageError(f"These boxes have no modes in the bin at k = {empty[0]:.3g}. Widen it.")
    return wider


def _kept(k: np.ndarray, k_max: float, like: SpectraSet | None) -> slice:
    if like is not None:
        if not _starts_with(k, like.k):
            raise UsageError(
                f"These spectra cannot fill the other set's {len(like.k)} bins from "
                f"k = {like.k[0]:.3g} to {like.k[-1]:.3g} h/Mpc. Make that set with a lower k_max, "
                "or with the smaller box's bins, as in bins=cl.learn.box_bins(25)."
            )
        return slice(len(like.k))
    if not (is_positive(k_max) and (k < k_max).any()):
        raise UsageError(f"k_max={k_max!r} keeps none of the spectra's bins, which are in h/Mpc.")
    return slice(int(k.searchsorted(k_max)))


def _finished(
    origin: Origin, recipe: dict[str, Any], power: np.ndarray, shared: Arrays, like: Any
) -> SpectraSet:
    usable = (np.isfinite(power) & (power > 0)).all(axis=1)
    if wrong := dict.fromkeys(origin.columns["run"][~usable].tolist()):
        raise MissingDataError(
            f"The spectra of {listing(wrong)} are NaN or not positive somewhere, so they have no "
            "logarithm. Leave out those runs, or lower k_max."
        )
    data = origin.set_of(SpectraSet, recipe, {"log_power": np.log10(power, dtype=float)}, shared)
    return data._normalised(like, lambda train: moments(train.log_power))
