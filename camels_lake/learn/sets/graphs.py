"""Periodic graphs of galaxies as a training set."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from scipy.spatial import KDTree

from camels_lake import limits
from camels_lake.errors import MissingDataError, UsageError, is_positive, listing
from camels_lake.learn.sets.base import Arrays, TrainingSet, moments, standardised
from camels_lake.learn.sets.labelled_boxes import Words, check_like, settle
from camels_lake.learn.sets.split import Split
from camels_lake.query.coordinates import GRID_DIMS
from camels_lake.query.lake import Lake
from camels_lake.schema.choices import as_list

_POSITION = "SubhaloPos"
_LOOP = np.array([0, 1, 0], np.float32)  # the features of a node's edge to itself


class Graph(NamedTuple):
    """One box, under the names that PyTorch Geometric uses."""

    x: np.ndarray  # (node, feature), standardised
    edge_index: np.ndarray  # (2, edge): i and j, with both directions of each pair
    edge_attr: np.ndarray  # (edge, 3): distance over linking length, alpha and beta
    u: np.ndarray  # (1,): log10 of the number of galaxies per volume, standardised
    pos: np.ndarray  # (node, 3), in units of the box


def periodic_edges(positions: np.ndarray, reach: float) -> tuple[np.ndarray, np.ndarray]:
    """The pairs within `reach` in the periodic unit box, both ways, and their features.

    With d = x_i - x_j and s = x - mean(x), both as nearest images, those are |d| / reach and the
    cosines between s_i and s_j, and between s_i and d.
    """
    pairs = KDTree(positions, boxsize=1).query_pairs(reach, output_type="ndarray")
    i, j = edges = np.concatenate([pairs, pairs[:, ::-1]]).T.astype(np.int64, order="C")
    center = positions.sum(axis=0) / max(1, len(positions))
    _, outward = _polar(positions - center)
    distance, along = _polar(positions[i] - positions[j])
    cosines = (np.einsum("ec,ec->e", outward[i], other) for other in (outward[j], along))
    return edges, np.column_stack([distance / reach, *cosines]).astype(np.float32)


def _polar(offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The lengths and directions of nearest images. No length has no direction: zeros."""
    nearest = offsets - np.round(offsets)
    lengths = np.linalg.norm(nearest, axis=1)
    return lengths, nearest / np.where(lengths > 0, lengths, 1)[:, None]


class GraphsSet(TrainingSet):
    """A sample is the galaxies of one box. Edges are found when a graph is asked for."""

    kind = "graphs"

    @property
    def features(self) -> list[str]:
        """The names of the nodes' features."""
        return self.recipe["features"]

    @property
    def linking_length(self) -> float:
        """In comoving Mpc/h."""
        return self.recipe["linking_length"]

    def with_linking_length(self, length: float) -> Self:
        """The same galaxies, linked within another length in comoving Mpc/h. Reads nothing."""
        half = self.columns["box_size"].min(initial=np.inf) / 2
        if not (is_positive(length) and length < half):
            raise UsageError(
                f"linking_length is above 0 and below half the box, {half:g} Mpc/h, not {length!r}."
            )
        # Counting pairs holds none of them, and only a very full box can have too many.
        for sample in np.flatnonzero(self.columns["nodes"] ** 2 > limits.LINKS.most).tolist():
            tree = KDTree(self.shared["positions"][self._nodes(sample)], boxsize=1)
            edges = tree.count_neighbors(tree, length / self.columns["box_size"][sample])
            if edges > limits.LINKS.most:
                raise UsageError(
                    f"The graph of {self.run[sample]} would have {edges:,} edges; the limit is "
                    f"{limits.LINKS.most:,}. Shorten linking_length, or choose fewer with where=."
                )
        return replace(self, recipe=self.recipe | {"linking_length": float(length)})

    def graph(self, sample: int) -> Graph:
        """Nodes that have features also have an edge to themselves, after all the others."""
        nodes = self._nodes(sample)
        positions = self.shared["positions"][nodes]
        reach = self.linking_length / self.columns["box_size"][sample]
        edges, attributes = periodic_edges(positions, reach)
        if self.features:
            edges = np.hstack([edges, np.tile(np.arange(len(positions)), (2, 1))])
            attributes = np.vstack([attributes, np.tile(_LOOP, (len(positions), 1))])
        x = standardised(self.shared["features"][nodes], self.normalisation)
        u = standardised(self.columns["log_density"][[sample]], self.normalisation, "density_")
        return Graph(x, edges, attributes, u, positions)

    def _nodes(self, sample: int) -> slice:
        first = self.columns["first_node"][sample]
        return slice(first, first + self.columns["nodes"][sample])

    def _measure(self) -> Arrays:
        nodes = np.concatenate([self.shared["features"][self._nodes(n)] for n in range(len(self))])
        return moments(nodes) | moments(self.columns["log_density"], "density_")

    @staticmethod
    def _maker() -> Callable[..., Any]:
        return graphs_set


def graphs_set(
    lake: Lake,
    linking_length: float = 1.25,
    *,
    where: str = "SubhaloLenType[stars] >= 20",
    features: str | Sequence[str] = ("SubhaloVel[z]",),
    labels: Words = None,
    split: Split | int | None = None,
    like: GraphsSet | None = None,
    missing: Literal["raise", "drop"] = "raise",
) -> GraphsSet:
    """A periodic graph of each box's subhalos that pass `where`. Reads the catalogs now.

    `linking_length` is in comoving Mpc/h. `features` are columns of `Lake.catalog`, one number a
    subhalo; `[]` leaves positions alone. The other options are those of `spectra_set`.
    """
    none = isinstance(features, list | tuple) and not features
    names = [] if none else as_list("features", features, str, "a name")
    recipe = {"where": where, "features": names, "missing": missing}
    check_like(like, GraphsSet.kind, recipe, "features")
    lake, origin = settle(lake, ("subfind",), missing, labels, split, like)
    table = lake.catalog("subhalos", list(dict.fromkeys([_POSITION, *names])), where).compute()
    values = np.empty((table.sizes["row"], len(names)))
    for name, column in zip(names, values.T, strict=True):
        # A parameter of the run is a column too, and would hand the model its label.
        if not name.startswith(("Subhalo", "Group")) or table[name].ndim != 1:
            raise UsageError(f"A feature is a catalog's column like SubhaloVel[z], not {name}.")
        column[:] = table[name].values
    places, sizes = origin.places(table), lake.index.box_size.transpose(*GRID_DIMS).values.ravel()
    positions = table[_POSITION].values.astype(float) / sizes[places, None]
    usable = np.isfinite(np.hstack([positions, values])).all(axis=1)
    if wrong := dict.fromkeys(table.run.values[~usable]):
        raise MissingDataError(
            f"Subhalos of {listing(wrong)} have a position or feature that is not finite. "
            "Leave them out with where=."
        )
    if not len(places):
        raise MissingDataError(f"No subhalo of these runs has {where}. Loosen where=.")
    order, counts = np.argsort(places, kind="stable"), np.bincount(places, minlength=len(sizes))
    columns = {"first_node": np.cumsum(counts) - counts, "nodes": counts, "box_size": sizes}
    columns["log_density"] = np.log10(np.maximum(counts, 1) / sizes**3)
    # Twice, since the remainder of a tiny negative number rounds to 1.
    shared = {"positions": positions[order] % 1 % 1, "features": values[order]}
    data = origin.set_of(GraphsSet, recipe, columns, shared).with_linking_length(linking_length)
    return data._normalised(like, GraphsSet._measure)
