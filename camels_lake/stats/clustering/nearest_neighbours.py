"""kNN-CDFs, the void probability and counts in spheres of a catalog, from one search."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import xarray as xr

from camels_lake import limits
from camels_lake.box import Box
from camels_lake.docstrings import fill_docstring
from camels_lake.errors import UsageError, check_choice, check_flags, check_units, short_repr
from camels_lake.kernels.spatial.spheres import count_filled_spheres, counting_bytes
from camels_lake.kernels.spatial.tree import (
    BYTES_PER_POINT,
    BoundingBoxTree,
    build_tree,
    tree_bytes,
)
from camels_lake.results import statistic
from camels_lake.schema.halos import CATALOG_KINDS, HALO_KINDS
from camels_lake.stats.bins import checked_increasing, one_or_several
from camels_lake.stats.clustering.weighted_halos import WeightedHalos
from camels_lake.stats.whole_box import check_size_known, check_whole_box, exceeds_half_box

_DEFAULT_RADII = np.geomspace(0.1, 10, 41)  # in Mpc/h, and the same for every volume
_BATCH_QUERIES = 1 << 20  # query points that are searched at a time
_KEPT_BATCHES = 2  # whose trees stay in memory for the next run

_VARIABLES = {
    "cdf": (("k", "r"), "kNN-CDF"),
    "void_probability": (("r",), "void probability"),
    "counts_in_spheres": (("n", "r"), "probability of n objects in a sphere"),
    "objects": ((), "number of objects"),
}


@fill_docstring
@dataclass(frozen=True)
class NearestNeighbours:
    """Compute the kNN-CDFs of a catalog, with its void probability and counts in spheres.

    All three count the objects in periodic spheres around random query points, which are the same
    for every run. They depend on the number of objects, so compare runs at a fixed `top` or
    `subsample`. Reads the positions and the columns of the cut, and velocities in redshift space.

    Parameters
    ----------
    {statistics.BOX}
    kind
        The catalog: "subhalos", "halos" or "rockstar".
    {halo_catalogs.CUT}
    subsample
        The number of objects to draw at random from those that the cut keeps. By default, all.
    k
        The rank of the neighbour, or a rising list of ranks. The nearest is 1.
    radii
        The radius of the spheres, or a rising list of radii, in comoving Mpc/h and up to half the
        box. The default is 41 radii from 0.1 to 10, evenly spaced in the logarithm.
    queries
        The number of query points. They add an error of sqrt(p (1 - p) / queries) to a
        probability p.
    seed
        The seed of `subsample` and of the query points. As fractions of the box, these are
        ``numpy.random.default_rng(seed).random((queries, 3))``.
    redshift_space
        Whether to move the objects along z by v_z / (a H).

    Returns
    -------
    xarray.Dataset
        Shares of the spheres of radius ``r``, in comoving Mpc/h: ``cdf`` over (k, r), with at least
        k objects; ``void_probability`` over r, with none; and ``counts_in_spheres`` over (n, r),
        with exactly n, from 0 to one less than the largest k. ``objects`` is the size of the
        sample. If a box has too few for `top` or `subsample`, its shares are NaN.

    See Also
    --------
    cl.stats.correlation_function : The two-point statistic of the same objects.

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="SB35_0", z=0).box()
    >>> found = cl.stats.nearest_neighbours(box, top=20, by="SubhaloMassType[stars]")
    >>> found.cdf.dims, found.k.values.tolist(), int(found.objects)
    (('k', 'r'), [1, 2, 4, 8], 20)
    """

    kind: str = "subhalos"
    _: KW_ONLY
    where: str | None = None
    top: int | None = None
    by: str | None = None
    subsample: int | None = None
    k: int | Sequence[int] = (1, 2, 4, 8)
    radii: float | Sequence[float] | None = None
    queries: int = 1_000_000
    seed: int = 0
    redshift_space: bool = False

    def __post_init__(self) -> None:
        """Raise a UsageError if an option is invalid."""
        check_choice("catalog", self.kind, HALO_KINDS)
        check_flags(vars(self), "redshift_space")
        limits.QUERIES.check("queries", self.queries)
        limits.SEED.check("seed", self.seed)
        _ = self._halos.cut, self._ranks, self._radii  # each checks its options
        if self.subsample is not None:
            limits.TOP.check("subsample", self.subsample)
            if self.top is not None and self.subsample >= self.top:
                raise UsageError(
                    f"subsample={self.subsample} is drawn from the top={self.top} objects, so it "
                    "must be smaller. For a fixed number of objects, either one is enough."
                )

    def needs(self) -> tuple[str, ...]:
        """Return the product that the catalog comes from."""
        return (CATALOG_KINDS[self.kind].product,)

    def template(self, box: Box) -> xr.Dataset:
        """Return a result that has all its labels, and NaN for its values."""
        self.inputs(box)
        coords = {
            "k": ("k", self._ranks, {"long_name": "rank of the neighbour"}),
            "n": ("n", np.arange(self._ranks[-1]), {"long_name": "objects in the sphere"}),
            "r": ("r", self._radii, {"long_name": "radius", "units": "cMpc/h"}),
        }
        attrs: dict[str, Any] = {
            "units": "1",
            "kind": self.kind,
            "queries": self.queries,
            "space": "redshift, along z" if self.redshift_space else "real",
        }
        sample = {name: getattr(self, name) for name in ("where", "top", "by", "subsample")}
        attrs |= {name: value for name, value in sample.items() if value is not None}
        variables = {}
        for name, (dims, long_name) in _VARIABLES.items():
            values = np.full([len(coords[dim][1]) for dim in dims], np.nan)
            variables[name] = dims, values, {"long_name": long_name} | attrs
        return xr.Dataset(variables, coords)

    def inputs(self, box: Box) -> int:
        """Check the box, open the fields that will be read, and return the bytes to cache: 0."""
        self._check_box(box)
        self._halos.open_fields(box, self.redshift_space)
        return 0

    def memory(self, box: Box) -> int:
        """Return the bytes that the positions, their tree and the query points' tree need."""
        rows = box.catalog_columns(self.kind).rows
        batch = min(self.queries, _BATCH_QUERIES)
        kept = BYTES_PER_POINT * min(self.queries - batch, _KEPT_BATCHES * batch)
        trees = 2 * tree_bytes(rows) + tree_bytes(batch) + kept
        return trees + counting_bytes(len(self._radii), int(self._ranks[-1]))

    def compute(self, box: Box) -> dict[str, np.ndarray]:
        """Read the objects, and return the values of each variable of the template."""
        self._check_box(box)
        positions = self._halos.read_points([box], self.redshift_space)[0].positions
        is_complete = len(positions) >= (self.top or self.subsample or 0)
        if self.subsample and is_complete:
            random = np.random.default_rng([self.seed, 1])  # independent of the query points
            positions = random.choice(positions, self.subsample, replace=False)
        # Row k has the number of spheres with at least k objects.
        filled = np.zeros((self._ranks[-1] + 1, len(self._radii)))
        filled[0] = self.queries
        if not is_complete:  # a sparser sample would pass for a difference in clustering
            filled[:] = np.nan
        elif len(positions):
            filled[1:] = self._count_spheres(positions, box.size)
        exactly = (filled[:-1] - filled[1:]) / self.queries
        return {
            "cdf": filled[self._ranks] / self.queries,
            "void_probability": exactly[0],
            "counts_in_spheres": exactly,
            "objects": np.array(float(len(positions))),
        }

    @property
    def _halos(self) -> WeightedHalos:
        """The rows of the catalog that the cut chooses."""
        return WeightedHalos(self.kind, where=self.where, top=self.top, by=self.by)

    @cached_property
    def _ranks(self) -> np.ndarray:
        """The option `k` as an array of integers. Raises a UsageError if it is invalid."""
        ranks = limits.NEIGHBOURS.listed("k", one_or_several(self.k))
        for rank in ranks:
            limits.NEIGHBOURS.check("k", rank)
        return checked_increasing("The ranks in k=", ranks, 1, limits.NEIGHBOURS.most).astype(int)

    @cached_property
    def _radii(self) -> np.ndarray:
        """The option `radii` as an array, in Mpc/h. Raises a UsageError if it is invalid."""
        check_units("radii", self.radii, "cMpc/h")
        given = one_or_several(_DEFAULT_RADII if self.radii is None else self.radii)
        radii = checked_increasing("The radii", given, 1, limits.BINS.most)
        if radii[0] < 0:
            raise UsageError(
                f"The radii are lengths in comoving Mpc/h, not logarithms: {short_repr(given)}."
            )
        return radii

    def _check_box(self, box: Box) -> None:
        """Raise an error for a zoom, a box of unknown size, or one too small for the radii."""
        check_whole_box(box, "the distances from random points to its objects")
        check_size_known(box)
        if exceeds_half_box(box, self._radii[-1]):
            raise UsageError(
                f"A sphere of radius {self._radii[-1]:g} Mpc/h overlaps itself in the periodic box "
                f"of {box.label}. Give radii= in comoving Mpc/h, up to {box.size / 2:g}."
            )

    def _count_spheres(self, positions: np.ndarray, size: float) -> np.ndarray:
        """Return how many spheres contain at least k of the `positions`, over (k - 1, radius)."""
        tree = build_tree(lambda start, stop: positions[start:stop], [(0, len(positions))], size)
        counts = np.zeros((self._ranks[-1], len(self._radii)), np.int64)
        for first in range(0, self.queries, _BATCH_QUERIES):
            centres = _query_tree(self.seed, first, min(first + _BATCH_QUERIES, self.queries))
            counts += count_filled_spheres(tree, centres, self._radii, len(counts))
        return counts


nearest_neighbours = statistic(NearestNeighbours, id="nearest_neighbours", version=1)


@lru_cache(maxsize=_KEPT_BATCHES)
def _query_tree(seed: int, first: int, last: int) -> BoundingBoxTree:
    """Return the tree of a seed's random points from number `first` to `last`, in a box of side 1.

    It is kept, since sorting the points takes as long as the search, and all runs share them.
    """

    def draw(start: int, stop: int) -> np.ndarray:
        """Return a range of the points, without drawing those before it."""
        generator = np.random.Generator(np.random.PCG64(seed).advance(3 * start))
        return generator.random((stop - start, 3))

    return build_tree(draw, [(first, last)], 1.0)
