"""Sightlines: the dispersion measure, columns and means of the gas along rays."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import xarray as xr
from msgspec.structs import replace

from camels_lake import limits
from camels_lake.box import Box, ParticleField, split_product
from camels_lake.box.physics import MEGAPARSEC, PROTON, SOLAR_MASS
from camels_lake.docstrings import fill_docstring
from camels_lake.errors import UsageError, check_flags, check_unused, unknown_name
from camels_lake.kernels.sightlines.segments import Segments, add_integrals
from camels_lake.results import statistic
from camels_lake.runtime.threads import cores, thread_for_each
from camels_lake.schema.choices import as_list
from camels_lake.schema.maps import MAP_FIELDS, MapField
from camels_lake.stats.bins import bin_labels
from camels_lake.stats.halos.samples import Length
from camels_lake.stats.imaging.channels import (
    SUM,
    depends_on_sight,
    field_attrs,
    particle_map_field,
)
from camels_lake.stats.rays.atomic_hydrogen import open_atomic_density
from camels_lake.stats.rays.choice import LENGTH_UNIT, Rays, RayStatistic, length_label
from camels_lake.stats.rays.tracing import RayTracer

DISTANCE = "distance"

_ELECTRONS = "ElectronDensity*Volume"
_HI_ATOMS = SOLAR_MASS / PROTON / MEGAPARSEC**2
# A proper column goes as a^-2 h, and the observed DM has one more factor of a.
COLUMNS = {
    "DM": MapField("gas", _ELECTRONS, ("pc/cm^3",), "dispersion measure", None, 1e6, -1, 1),
    "N_e": MapField("gas", _ELECTRONS, ("cm^-2",), "electron column", None, MEGAPARSEC, -2, 1),
    "N_HI": MapField("gas", "HIMass", ("cm^-2",), "HI column", None, _HI_ATOMS, -2, 1),
}
_NAMED = [*COLUMNS, *(name for name, field in MAP_FIELDS.items() if field.species == "gas")]


@fill_docstring
@dataclass(frozen=True)
class Sightlines(RayStatistic):
    """Integrate the gas along rays: dispersion measures, columns, Compton y and weighted means.

    Rays run along an axis, through the whole periodic box. Each point of a ray belongs exactly to
    the nearest gas cell. Ramses uses its cubes instead, and SPH suites their kernel. As in maps,
    star-forming gas has no free electrons. Reads the gas near the rays, a block at a time.

    Parameters
    ----------
    {statistics.BOX}
    fields
        One name or several, all computed from one read of the gas:

        - "DM": the observed dispersion measure, the integral of n_e dl / (1 + z), in pc/cm^3.
        - "N_e", "N_HI": the proper columns of free electrons and of atomic hydrogen, in cm^-2.
        - Any named map of the gas, such as "y", "kSZ", "Mgas" or "T", in the map's units.

        Any other name is a field of the gas, and needs a `weight`.
    {sightlines.RAYS}
    {sightlines.KERNEL}
    weight
        How to weight a field of the gas: "Masses" or another field for a weighted mean, "Volume"
        for the mean by length, or "sum" for its amount per area. The plain integral of a field f
        over comoving Mpc/h is the "sum" of ``"f*Volume"``. Named fields ignore this option.
    bins
        The number of equal steps into which to divide each ray, which adds the dimension
        ``distance``. The steps of a column add up to that of the whole ray.
    depth
        The length of a ray about a halo, with the halo at its middle: a number of comoving Mpc/h,
        or a multiple of a length of the catalog. The default is the side of the box.
    stop_at_halo
        Whether to keep only the near half of a ray about a halo, which ends level with its centre.
        That is the host's contribution to a source there. The observer is at the low end of `axis`.

    Returns
    -------
    xarray.Dataset
        A float64 variable for each field, over ``sightline``, or about halos over (row, impact,
        sightline). ``u`` and ``v`` are the rays' positions. ``distance`` runs from the face of the
        box, or from the halo, in comoving Mpc/h or in units of a `depth` that names a length of the
        catalog. A mean without any weight is NaN.
        {statistics.HALO_ROWS}

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
    >>> rays = cl.stats.sightlines(box, ["DM", "N_HI"], count=100)
    >>> dict(rays.DM.sizes), rays.DM.units
    ({'sightline': 100}, 'pc/cm^3')
    """

    NAMED_FIELDS = _NAMED  # which a job file may list without a weight

    fields: str | Sequence[str] = "DM"
    _: KW_ONLY
    weight: str | None = None
    bins: int | None = None
    depth: Length | None = None
    stop_at_halo: bool = False

    def template(self, box: Box) -> xr.Dataset:
        """Check the options, and return a result with all its labels."""
        if set(as_list("fields", self.fields, str, "a name")) <= set(_NAMED):
            check_unused(self, "weight", "for named fields, which have their own weighting")
        plan = _SightlinePlan(box, self, empty=True)
        return plan.result({name: np.broadcast_to(np.nan, plan.shape) for name in plan.fields})

    def inputs(self, box: Box) -> int:
        """Open the fields that will be read, and return the bytes that are cached on the way: 0."""
        _SightlinePlan(box, self)
        return 0

    def memory(self, box: Box) -> int:
        """Return the bytes of a batch of segments, and of the result."""
        plan = _SightlinePlan(box, self)
        arrays = len(plan.products) + len(plan.fields) + 1
        return plan.tracer.memory(len(plan.rays)) + 8 * len(plan.rays) * (
            arrays * plan.shape[1] + 8
        )

    def compute(self, box: Box) -> xr.Dataset:
        """Read the gas near the rays, and return the labelled integrals."""
        plan = _SightlinePlan(box, self)
        return plan.result(plan.integrate())


sightlines = statistic(Sightlines, id="sightlines", version=1, separable="fields")


class _SightlinePlan:
    """The steps that integrate along one box's rays. Making it reads no particles."""

    def __init__(self, box: Box, options: Sightlines, *, empty: bool = False) -> None:
        """Check the options, place the rays, and open the fields. With `empty`, choose no halos."""
        self._box, self._options = box, options
        check_flags(vars(options), "stop_at_halo")
        if options.bins is not None:
            limits.RAY_STEPS.check("bins", options.bins)
        self.rays = Rays(box, options, empty=empty)
        self.shape = len(self.rays), options.bins or 1
        self._spans = self._integrated_spans()
        names = as_list("fields", options.fields, str, "a name")
        self.fields = {
            name: _definition(box, name, options.weight, self.rays.axis) for name in names
        }
        self.products = {
            product: _per_volume(box, product, name)
            for name, field in self.fields.items()
            for product in filter(None, [field.sum, field.per])
        }
        self.tracer = RayTracer(box, list(self.products.values()), options.kernel)

    def _integrated_spans(self) -> np.ndarray:
        """Return where each ray's integral starts and how long it is, in comoving Mpc/h."""
        options, rays, size = self._options, self.rays, float(self._box.size)
        if rays.sample is None:
            check_unused(options, "depth stop_at_halo", "without impact=")
            return np.tile([0.0, size], (len(rays), 1))
        depths = rays.sample.lengths("depth", size if options.depth is None else options.depth)
        depths = depths.repeat(np.prod(rays.shape[1:]))
        extents = depths / 2 if options.stop_at_halo else depths
        return np.column_stack([rays.halo_depths - depths / 2, extents])

    def integrate(self) -> dict[str, np.ndarray]:
        """Read the gas near the rays, and return each field's values over (ray, step)."""
        box, sums = self._box, {product: np.zeros(self.shape) for product in self.products}
        for segments, values in self.tracer.trace(self.rays.positions, self.rays.axis):
            for densities, out in zip(values, sums.values(), strict=True):
                self._add_batch(segments, densities, out)
            del segments, values, densities  # before the next batch is traced
        results = {}
        for name, field in self.fields.items():
            results[name] = sums[field.sum] * (field.factor * box.a**field.a * box.h**field.h)
            if field.per:
                results[name] /= np.where(sums[field.per] == 0, np.nan, sums[field.per])
            results[name][self._spans[:, 1] == 0] = np.nan
        return results

    def _add_batch(self, segments: Segments, densities: np.ndarray, out: np.ndarray) -> None:
        """Add the integrals of a density along a batch of rays to `out`, on all cores."""
        count, size = len(segments.rays), float(self._box.size)
        step = -(-count // cores())

        def add(first: int) -> None:
            """Add those of one thread's share of the rays."""
            add_integrals(
                segments, first, min(first + step, count), densities, self._spans, size, out
            )

        thread_for_each(add, range(0, count, step))

    def result(self, values: dict[str, np.ndarray]) -> xr.Dataset:
        """Return the labelled result, from each field's values over (ray, step)."""
        options, dims = self._options, () if self._options.bins is None else (DISTANCE,)
        variables = {
            name: (dims, values[name] if dims else values[name][:, 0], field_attrs(field, 2))
            for name, field in self.fields.items()
        }
        coords = self._distance_coords() if dims else {}
        if self.rays.sample is None:
            attrs = {"long_name": "length of the rays", "units": LENGTH_UNIT}
            coords["length"] = (), float(self._box.size), attrs
        span = "up to the halo" if options.stop_at_halo else "whole"
        return self.rays.dataset(variables, coords, {"kernel": self.tracer.kernel, "rays": span})

    def _distance_coords(self) -> dict[str, Any]:
        """Return the centres and edges of the steps along the rays."""
        depth = self._box.size if self._options.depth is None else self._options.depth
        depth, unit = (1, length_label(depth)) if isinstance(depth, str) else (depth, LENGTH_UNIT)
        if self.rays.sample is None:
            low, high, origin = 0.0, depth, "face of the box"
        else:
            low, high, origin = -depth / 2, 0 if self._options.stop_at_halo else depth / 2, "halo"
        attrs = {"long_name": f"distance from the {origin}", "units": unit}
        return bin_labels(DISTANCE, np.linspace(low, high, self.shape[1] + 1), attrs)


def _definition(box: Box, name: str, weight: str | None, axis: int) -> MapField:
    """Return what a field sums, as the definition of a map: a ray is an infinitely small pixel."""
    field = COLUMNS.get(name) or box.map_field(name)
    if field is None and weight is not None:
        return particle_map_field(box, name, weight, "gas")
    if field is None or field.species != "gas":
        raise UsageError(
            f"{unknown_name('field of a sightline', name, _NAMED)} For a field of the gas, state "
            f'its weighting: weight="Masses" or "Volume" for a mean, or "{SUM}" for a column.'
        )
    return replace(field, sum=f"{field.sum}[{axis}]") if depends_on_sight(field) else field


def _per_volume(box: Box, product: str, needed_for: str) -> ParticleField:
    """Open a product of fields divided by the volume, as float64, reading as little as possible."""
    gas, factors = box.species("gas"), split_product(product)
    needer = () if needed_for in factors else (needed_for,)
    if factors == ["HIMass"]:
        return open_atomic_density(box, needer)
    if "Volume" in factors and len(factors) > 1:
        factors.remove("Volume")
    elif "Masses" in factors:
        factors[factors.index("Masses")] = "Density"
    else:
        inputs = [gas.field_product(name, needer) for name in (product, "Volume")]
        return ParticleField.computed(lambda a, b: np.divide(a, b, dtype=float), inputs, {})
    density = gas.field_product("*".join(factors), needer)
    return ParticleField.computed(lambda values: values.astype(float), [density], {})
