"""Training sets whose samples are power spectra."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from camels_lake import limits
from camels_lake.docstrings import fill_docstring
from camels_lake.ensemble.rebinning import rebin
from camels_lake.errors import (
    MissingDataError,
    UsageError,
    check_flags,
    is_positive,
    listing,
    refusing_unknown_options,
)
from camels_lake.learn.sets.base import Arrays, TrainingSet, mean_and_std, standardise
from camels_lake.learn.sets.labelled_boxes import (
    LabelledBoxes,
    LabelNames,
    check_compatible,
    label_boxes,
)
from camels_lake.learn.sets.several_suites import samples_of_suites
from camels_lake.learn.sets.split import Split
from camels_lake.query.coordinates import GRID_DIMS
from camels_lake.query.lake import Lake
from camels_lake.schema.parameters import canonical_name
from camels_lake.schema.products import SNAPSHOT

K_MAX = 50.0  # h/Mpc
_K_TOLERANCE = 1e-4  # relative; published files round their wavenumbers


class SpectraSet(TrainingSet):
    """A training set in which each sample is the power spectrum of one box.

    `cl.learn.spectra_set` makes one. It has all the members of `cl.learn.TrainingSet`.

    Examples
    --------
    >>> data = cl.learn.spectra_set(cl.open_lake("demo/lake").sel(set="SB35", z=0))
    >>> data.x.shape == (len(data), len(data.k))
    True
    """

    kind = "spectra"

    @property
    def k(self) -> np.ndarray:
        """The wavenumber of each bin, in comoving h/Mpc."""
        return self.shared["k"]

    @property
    def log_power(self) -> np.ndarray:
        """The log10 of P(k) in comoving (Mpc/h)^3, over (sample, k)."""
        return self.columns["log_power"]

    @property
    def x(self) -> np.ndarray:
        """A model's inputs: `log_power` standardised bin by bin, in float32 over (sample, k)."""
        return standardise(self.log_power, self.normalisation)

    @staticmethod
    def _factory() -> Callable[..., Any]:
        """Return `spectra_set`, which makes this kind of set."""
        return spectra_set


@refusing_unknown_options
def box_bins(size: float, k_max: float = K_MAX) -> np.ndarray:
    """Return the edges of the wavenumber bins in which a box of a given size is measured.

    The edges are multiples of the fundamental frequency, 2 pi / `size`. A larger box can fill
    these bins too, so train with them on the larger box in order to test on the smaller one.

    Parameters
    ----------
    size
        The side of the box, in comoving Mpc/h.
    k_max
        The wavenumber at which to stop, in comoving h/Mpc. The last edge is the nearest to it.

    Returns
    -------
    numpy.ndarray
        The edges in comoving h/Mpc, for `bins` of `cl.learn.spectra_set`.

    Examples
    --------
    >>> cl.learn.box_bins(25, k_max=1).round(2)
    array([0.25, 0.5 , 0.75, 1.01])
    """
    edge_count = size * k_max / (2 * math.pi) if is_positive(size) and is_positive(k_max) else 0
    if not 2 <= edge_count <= limits.BINS.most + 1:
        raise UsageError(
            f"A box of {size!r} Mpc/h does not have 1 to {limits.BINS.most:,} bins up to "
            f"k = {k_max!r}."
        )
    fundamental = 2 * math.pi / size
    return fundamental * np.arange(1, round(k_max / fundamental) + 1)


@fill_docstring
def spectra_set(
    lake: Lake,
    species: str = "matter",
    *,
    k_max: float = K_MAX,
    bins: int | Sequence[float] | None = None,
    published: bool = False,
    labels: LabelNames = None,
    split: Split | int | None = None,
    like: SpectraSet | None = None,
    missing: Literal["raise", "drop"] = "raise",
    **options: Any,
) -> SpectraSet:
    """Make a training set of power spectra, with one sample for each selected box.

    A sample is log10 P(k), standardised bin by bin. The spectra are computed, or read from the
    cache, now. With `like`, they are rebinned to the bins of that set, and `k_max` and `bins` are
    ignored.

    Parameters
    ----------
    {learning.LAKE}
    species
        The particles whose spectrum is taken, such as "matter", "dm" or "gas".
    k_max
        Only bins below this wavenumber, in comoving h/Mpc, are kept. Bins beyond the Nyquist
        frequency of the mesh are always left out.
    bins
        Wider bins, as in `cl.ensemble.rebin`: their edges in comoving h/Mpc, or their greatest
        number. `cl.learn.box_bins` gives those of a smaller box. By default each spectrum keeps
        its own bins.
    published
        Whether to take the release's own spectra instead of computing them from snapshots.
    {learning.LABELS}
    {learning.SPLIT}
    {learning.LIKE}
    {learning.MISSING}
    **options
        Further options of `Lake.power_spectrum`, such as `mesh`.

    Returns
    -------
    SpectraSet
        The set, with inputs `x` over (sample, k) and targets `y` over (sample, label).

    See Also
    --------
    spectra_set_of_arrays : Make the same kind of set from spectra that are not in a lake.

    Examples
    --------
    >>> sobol = cl.open_lake("demo/lake").sel(set="SB35", z=0)
    >>> data = cl.learn.spectra_set(sobol, k_max=2, labels=["Omega0", "S8"])
    >>> data["train"].x.shape, data["train"].y.shape
    ((3, 7), (3, 2))
    """
    check_flags({"published": published}, "published")
    if not isinstance(species, str):
        raise UsageError(f"A set of spectra has one species, not {species!r}.")
    recipe = {"species": species, "k_max": k_max, "bins": bins, "published": published}
    recipe |= {"missing": missing} | options
    # A set that was made from arrays does not record a species, so there is none to compare.
    has_species = isinstance(like, TrainingSet) and "species" in like.recipe
    check_compatible(like, SpectraSet.kind, recipe, ["species"] if has_species else [])
    products = ("pk",) if published else (SNAPSHOT,)

    def samples(lake: Lake, like: SpectraSet | None) -> SpectraSet:
        """Return the samples of one suite and volume, not yet normalised."""
        lake, boxes = label_boxes(lake, products, missing, labels, split, like)
        power = lake.power_spectrum(species, published=published, **options).transpose(
            *GRID_DIMS, "k"
        )
        power = _rebin_for_set(power.isel(k=~power.beyond_nyquist.values), bins, like)
        power = power.isel(k=_bins_to_keep(power.k.values, k_max, like))
        shared = {"k": power.k.values, "edges": np.append(power.k_low, power.k_high[-1])}
        return _make_set(boxes, recipe, power.values.reshape(-1, power.k.size), shared)

    return _normalised(samples_of_suites(lake, like, samples), like)


@fill_docstring
@refusing_unknown_options
def spectra_set_of_arrays(
    k: ArrayLike,
    power: ArrayLike,
    parameters: Mapping[str, ArrayLike],
    *,
    runs: Sequence[str],
    seeds: ArrayLike | None = None,
    suite: str = "IllustrisTNG",
    k_max: float = K_MAX,
    labels: LabelNames = None,
    split: Split | int | None = None,
    like: SpectraSet | None = None,
) -> SpectraSet:
    """Make a training set from power spectra that you already have as arrays.

    No lake is needed, and nothing is read. With `like`, `k` must start with the wavenumbers of
    that set, and just those are kept.

    Parameters
    ----------
    k
        The increasing wavenumbers of the bins, in comoving h/Mpc.
    power
        The spectra over (sample, k), in comoving (Mpc/h)^3. The kept bins must be positive.
    parameters
        The true parameters by name or alias, each with a value for every sample.
    runs
        The name of each sample's run. Samples of one run must have the same parameters and seed.
    seeds
        The seed of each sample's initial conditions. Without them, the split is by run name.
    suite
        The suite whose prior ranges scale the labels.
    k_max
        Only bins below this wavenumber, in comoving h/Mpc, are kept.
    {learning.LABELS}
    {learning.SPLIT}
    {learning.LIKE}

    Returns
    -------
    SpectraSet
        The set, with inputs `x` over (sample, k) and targets `y` over (sample, label).

    Examples
    --------
    >>> k, power = [0.5, 1, 2], [[90, 30, 9], [120, 40, 12]]
    >>> parameters = {"Omega0": [0.2, 0.4], "sigma8": [0.7, 0.9]}
    >>> data = cl.learn.spectra_set_of_arrays(k, power, parameters, runs=["LH_0", "LH_1"])
    >>> data.x.shape, data.split.by
    ((2, 3), 'name')
    """
    check_compatible(like, SpectraSet.kind, {}, [])
    columns = {canonical_name(name): values for name, values in parameters.items()}
    if seeds is not None:
        columns["seed"] = seeds
    try:
        k, power = np.asarray(k, float), np.asarray(power, float)
        table = {name: np.asarray(values, float) for name, values in columns.items()}
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"k, power, parameters and seeds must be arrays of numbers: {error}"
        ) from None
    if k.ndim != 1 or power.shape[1:] != k.shape or not len(power) or not (np.diff(k) > 0).all():
        raise UsageError(
            f"power must be over (sample, k), and k must increase, but power has shape "
            f"{power.shape} and k has shape {k.shape}."
        )
    for name, values in ({"runs": np.asarray(runs)} | table).items():
        if values.shape != power.shape[:1]:
            raise UsageError(
                f"{name} has shape {values.shape}, but there are {len(power)} spectra."
            )
    names = list(map(str, runs))
    rows = [{name: values[row] for name, values in table.items()} for row in range(len(power))]
    first_of_run: dict[str, list[float]] = {}
    for name, row in zip(names, rows, strict=True):
        row_values = list(row.values())
        first = first_of_run.setdefault(name, row_values)
        if not np.array_equal(first, row_values, equal_nan=True):
            raise UsageError(f"The samples of {name} differ in their parameters or seeds.")
    if seeds is None and like is None and not isinstance(split, Split):
        split = Split(0 if split is None else split, by="name")
    boxes = LabelledBoxes.from_parameters(names, rows, {"suite": suite}, labels, split, like)
    kept = _bins_to_keep(k, k_max, like)
    return _normalised(_make_set(boxes, {"k_max": k_max}, power[:, kept], {"k": k[kept]}), like)


def _starts_with(k: np.ndarray, prefix: np.ndarray) -> bool:
    """Return whether the first wavenumbers of `k` are those of `prefix`, to within rounding."""
    return len(k) >= len(prefix) and np.allclose(k[: len(prefix)], prefix, _K_TOLERANCE, 0)


def _rebin_for_set(power: xr.DataArray, bins: Any, like: SpectraSet | None) -> xr.DataArray:
    """Return `power` averaged over `bins` or, if `like` is given, over the bins of that set.

    `power` is returned unchanged if there are no bins to apply, or if it cannot fill those of
    `like`; `_bins_to_keep` then reports the mismatch. Bins that reach past the end of the spectrum
    are dropped.
    """
    if like is not None:
        bins = None if _starts_with(power.k.values, like.k) else like.shared.get("edges")
    if bins is None:
        return power
    rebinned = rebin(power, bins=bins)
    # A bin that reaches past the end of the spectrum would be biased.
    k_end = float(power.k_high[-1]) * (1 + _K_TOLERANCE)
    rebinned = rebinned.isel(k=rebinned.k_high.values <= k_end)
    if like is not None:
        covered = rebinned.k_low >= float(power.k_low[0]) * (1 - _K_TOLERANCE)
        fills_all = rebinned.k.size == like.k.size and (covered & (rebinned.modes > 0)).all()
        return rebinned.assign_coords(k=like.k) if fills_all else power
    if not rebinned.modes.all():
        empty = rebinned.k.values[rebinned.modes.values == 0]
        raise UsageError(f"These boxes have no modes in the bin at k = {empty[0]:.3g}. Widen it.")
    return rebinned


def _bins_to_keep(k: np.ndarray, k_max: float, like: SpectraSet | None) -> slice:
    """Return the slice of `k` that a set keeps: the bins of `like`, or else those below `k_max`."""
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


def _make_set(
    boxes: LabelledBoxes, recipe: dict[str, Any], power: np.ndarray, shared: Arrays
) -> SpectraSet:
    """Return the set of `power`, which is over (box, k) and must be positive."""
    usable = (np.isfinite(power) & (power > 0)).all(axis=1)
    if bad_runs := dict.fromkeys(boxes.columns["run"][~usable].tolist()):
        raise MissingDataError(
            f"The spectra of {listing(bad_runs)} are NaN or not positive somewhere, so they have "
            "no logarithm. Leave out those runs, or lower k_max."
        )
    return boxes.make_set(SpectraSet, recipe, {"log_power": np.log10(power, dtype=float)}, shared)


def _normalised(data: SpectraSet, like: SpectraSet | None) -> SpectraSet:
    """Return a set with the normalisation of `like`, or else with that of its training side."""
    return data._with_normalisation(like, lambda train: mean_and_std(train.log_power))
