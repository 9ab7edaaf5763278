"""Training sets whose samples are periodic graphs of galaxies."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from scipy.spatial import KDTree

from camels_lake import limits
from camels_lake.docstrings import fill_docstring
from camels_lake.errors import (
    MissingDataError,
    UsageError,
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
from camels_lake.query.selections.boxes import boxes_of
from camels_lake.schema.choices import as_list
from camels_lake.stats.whole_box import check_whole_box

_POSITION = "SubhaloPos"
_SELF_LOOP_FEATURES = np.array([0, 1, 0], np.float32)  # of the edge from a node to itself


class Graph(NamedTuple):
    """The galaxies of one box as a graph, under the names that PyTorch Geometric uses.

    Below, d is the offset of node i from node j, and s is a node's offset from the plain mean of
    all positions, both taken to the nearest periodic image. As in CosmoGraphNet, the edge features
    are unchanged by the box's rotations and reflections, but not by periodic shifts.

    Attributes
    ----------
    x
        The standardised features of the nodes, over (node, feature).
    edge_index
        The nodes i and j of each edge, over (2, edge). Each pair appears in both directions.
    edge_attr
        The features over (edge, 3): the length of d over the linking length, the cosine between s
        of i and s of j, and the cosine between s of i and d. A self-loop has (0, 1, 0).
    u
        The standardised log10 of the number of galaxies per volume, of shape (1,).
    pos
        The positions over (node, 3), as fractions of the box's side.

    Examples
    --------
    >>> sobol = cl.open_lake("demo/lake").sel(set="SB35", z=0)
    >>> graph = cl.learn.graphs_set(sobol, where="SubhaloMass > 0").graph(0)
    >>> graph.edge_attr.shape == (graph.edge_index.shape[1], 3)
    True
    """

    x: np.ndarray
    edge_index: np.ndarray
    edge_attr: np.ndarray
    u: np.ndarray
    pos: np.ndarray


def periodic_edges(positions: np.ndarray, radius: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the `edge_index` and `edge_attr` of a `Graph` that links points within `radius`.

    `positions` is over (node, 3) in a periodic box of side 1, and `radius` is in the same units.
    Each pair gives an edge in both directions, and there are no self-loops.
    """
    pairs = KDTree(positions, boxsize=1).query_pairs(radius, output_type="ndarray")
    edges = np.concatenate([pairs, pairs[:, ::-1]]).T.astype(np.int64, order="C")
    i, j = edges
    center = positions.sum(axis=0) / max(1, len(positions))
    _, outward = _lengths_and_directions(positions - center)
    distance, direction = _lengths_and_directions(positions[i] - positions[j])
    cos_between_nodes = np.einsum("ec,ec->e", outward[i], outward[j])
    cos_with_edge = np.einsum("ec,ec->e", outward[i], direction)
    features = np.column_stack([distance / radius, cos_between_nodes, cos_with_edge])
    return edges, features.astype(np.float32)


def _lengths_and_directions(offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the lengths and unit vectors of offsets, taken to the nearest image in a unit box.

    An offset of zero gets the zero vector as its direction.
    """
    nearest = offsets - np.round(offsets)
    lengths = np.linalg.norm(nearest, axis=1)
    return lengths, nearest / np.where(lengths > 0, lengths, 1)[:, None]


class GraphsSet(TrainingSet):
    """A training set in which each sample is the graph of one box's galaxies.

    `cl.learn.graphs_set` makes one. It has all the members of `cl.learn.TrainingSet`. Only the
    nodes are stored; the edges are found whenever a graph is asked for.

    Examples
    --------
    >>> sobol = cl.open_lake("demo/lake").sel(set="SB35", z=0)
    >>> data = cl.learn.graphs_set(sobol, where="SubhaloMass > 0")
    >>> data.features, data.linking_length
    (['SubhaloVel[z]'], 1.25)
    """

    kind = "graphs"

    @property
    def features(self) -> list[str]:
        """The names of the catalog columns that are the nodes' features."""
        return self.recipe["features"]

    @property
    def linking_length(self) -> float:
        """The distance within which two galaxies share an edge, in comoving Mpc/h."""
        return self.recipe["linking_length"]

    def with_linking_length(self, length: float) -> Self:
        """Return a set of the same galaxies with another linking length.

        This reads no data.

        Parameters
        ----------
        length
            The new linking length in comoving Mpc/h, which must be below half the box's side.

        Returns
        -------
        GraphsSet
            The set, with the same nodes, labels, split and normalisation.

        Examples
        --------
        >>> sobol = cl.open_lake("demo/lake").sel(set="SB35", z=0)
        >>> data = cl.learn.graphs_set(sobol, where="SubhaloMass > 0")
        >>> data.with_linking_length(3).linking_length
        3.0
        """
        half_box = self.columns["box_size"].min(initial=np.inf) / 2
        if not (is_positive(length) and length < half_box):
            raise UsageError(
                f"linking_length must be above 0 and below half the box, {half_box:g} Mpc/h, "
                f"not {length!r}."
            )
        # Only a box with very many nodes can have too many edges. Counting them needs no memory.
        for sample in np.flatnonzero(self.columns["nodes"] ** 2 > limits.LINKS.most).tolist():
            tree = KDTree(self.shared["positions"][self._node_rows(sample)], boxsize=1)
            edges = tree.count_neighbors(tree, length / self.columns["box_size"][sample])
            if edges > limits.LINKS.most:
                raise UsageError(
                    f"The graph of {self.run[sample]} would have {edges:,} edges; the limit is "
                    f"{limits.LINKS.most:,}. Shorten linking_length, or choose fewer with where=."
                )
        return replace(self, recipe=self.recipe | {"linking_length": float(length)})

    def graph(self, sample: int) -> Graph:
        """Build the graph of one sample by finding its edges.

        If the nodes have features, each also has an edge to itself, after all the other edges. A
        box without galaxies gives a graph without nodes. This reads no data.

        Parameters
        ----------
        sample
            The index of the sample in this set.

        Returns
        -------
        Graph
            The nodes, edges and their features, as NumPy arrays.

        Examples
        --------
        >>> sobol = cl.open_lake("demo/lake").sel(set="SB35", z=0)
        >>> graph = cl.learn.graphs_set(sobol, where="SubhaloMass > 0").graph(0)
        >>> graph.x.shape == (len(graph.pos), 1)
        True
        """
        nodes = self._node_rows(sample)
        positions = self.shared["positions"][nodes]
        radius = self.linking_length / self.columns["box_size"][sample]
        edges, edge_features = periodic_edges(positions, radius)
        if self.features:
            edges = np.hstack([edges, np.tile(np.arange(len(positions)), (2, 1))])
            loop_features = np.tile(_SELF_LOOP_FEATURES, (len(positions), 1))
            edge_features = np.vstack([edge_features, loop_features])
        x = standardise(self.shared["features"][nodes], self.normalisation)
        u = standardise(self.columns["log_density"][[sample]], self.normalisation, "density_")
        return Graph(x, edges, edge_features, u, positions)

    def _followed_by(self, others: Sequence[Self]) -> Self:
        """Return this set with the samples of `others` after its own, and with their nodes."""
        sets, joined = [self, *others], super()._followed_by(others)
        shared = {name: np.concatenate([s.shared[name] for s in sets]) for name in self.shared}
        nodes = joined.columns["nodes"]
        columns = joined.columns | {"first_node": np.cumsum(nodes) - nodes}
        return replace(joined, columns=columns, shared=shared)

    def _node_rows(self, sample: int) -> slice:
        """Return the rows of the shared `positions` and `features` that belong to one sample."""
        first = self.columns["first_node"][sample]
        return slice(first, first + self.columns["nodes"][sample])

    def _measure_normalisation(self) -> Arrays:
        """Return the mean and deviation of the node features, and of the log number density.

        The keys are "mean", "std", "density_mean" and "density_std". All of this set's samples
        count, so call it on the training side.
        """
        features = [self.shared["features"][self._node_rows(n)] for n in range(len(self))]
        of_nodes = mean_and_std(np.concatenate(features))
        return of_nodes | mean_and_std(self.columns["log_density"], "density_")

    @staticmethod
    def _factory() -> Callable[..., Any]:
        """Return `graphs_set`, which makes this kind of set."""
        return graphs_set


@fill_docstring
@refusing_unknown_options
def graphs_set(
    lake: Lake,
    linking_length: float = 1.25,
    *,
    where: str = "SubhaloLenType[stars] >= 20",
    features: str | Sequence[str] = ("SubhaloVel[z]",),
    labels: LabelNames = None,
    split: Split | int | None = None,
    like: GraphsSet | None = None,
    missing: Literal["raise", "drop"] = "raise",
) -> GraphsSet:
    """Make a training set of galaxy graphs, with one sample for each selected box.

    The nodes are Subfind subhalos, and edges join those within the linking length, across the
    faces of the periodic box too. This reads the catalogs now.

    Parameters
    ----------
    {learning.LAKE}
    linking_length
        The distance within which two galaxies share an edge, in comoving Mpc/h. It must be below
        half the box's side.
    where
        The condition that a subhalo must meet to be a node, as in `Lake.catalog`. The default asks
        for at least 20 star particles, winds included.
    features
        The columns of `Lake.catalog` that become the nodes' features, each with one number for a
        subhalo. With `[]` the graphs have only positions.
    {learning.LABELS}
    {learning.SPLIT}
    {learning.LIKE}
    {learning.MISSING}

    Returns
    -------
    GraphsSet
        The set, whose `graph` method gives a sample's inputs, with targets `y` over
        (sample, label).

    Examples
    --------
    >>> sobol = cl.open_lake("demo/lake").sel(set="SB35", z=0)
    >>> data = cl.learn.graphs_set(sobol, 2.0, where="SubhaloMass > 1e11", features=[])
    >>> len(data), data.graph(0).edge_index.shape[0]
    (4, 2)
    """
    no_features = isinstance(features, list | tuple) and not features
    names = [] if no_features else as_list("features", features, str, "a name")
    recipe = {"where": where, "features": names, "missing": missing}
    check_compatible(like, GraphsSet.kind, recipe, ["features"])

    def samples(part: Lake, like: GraphsSet | None) -> GraphsSet:
        """Return the samples of one suite and volume, not yet normalised."""
        return _graphs_of(*label_boxes(part, ("subfind",), missing, labels, split, like), recipe)

    data = samples_of_suites(lake, like, samples).with_linking_length(linking_length)
    return data._with_normalisation(like, GraphsSet._measure_normalisation)


def _graphs_of(lake: Lake, boxes: LabelledBoxes, recipe: dict[str, Any]) -> GraphsSet:
    """Read the galaxies of some labelled boxes, and return them as a set without edges."""
    names, where = recipe["features"], recipe["where"]
    first_box = boxes_of(lake._selection, lake._cache, twins=False).distinct[0]
    first_box.has("subfind")  # With a source, this header is the one to fetch.
    check_whole_box(first_box, "a graph of all its galaxies")
    table = lake.catalog("subhalos", list(dict.fromkeys([_POSITION, *names])), where).compute()
    values = np.empty((table.sizes["row"], len(names)))
    for name, column in zip(names, values.T, strict=True):
        # A parameter of the run is a column of the table too, and would give the model its label.
        if not name.startswith(("Subhalo", "Group")) or table[name].ndim != 1:
            raise UsageError(
                "A feature must be a catalog column with one number for each subhalo, such as "
                f"SubhaloVel[z], not {name}."
            )
        column[:] = table[name].values
    box_of_row = boxes.box_indices(table)
    box_sizes = lake.index.box_size.transpose(*GRID_DIMS).values.ravel()
    positions = table[_POSITION].values.astype(float) / box_sizes[box_of_row, None]
    usable = np.isfinite(np.hstack([positions, values])).all(axis=1)
    if bad_runs := dict.fromkeys(table.run.values[~usable]):
        raise MissingDataError(
            f"Subhalos of {listing(bad_runs)} have a position or feature that is not finite. "
            "Leave them out with where=."
        )
    if not len(box_of_row):
        raise MissingDataError(f"No subhalo of these runs has {where}. Loosen where=.")
    order = np.argsort(box_of_row, kind="stable")
    counts = np.bincount(box_of_row, minlength=len(box_sizes))
    columns = {"first_node": np.cumsum(counts) - counts, "nodes": counts, "box_size": box_sizes}
    columns["log_density"] = np.log10(np.maximum(counts, 1) / box_sizes**3)
    # Positions are wrapped twice, since the remainder of a tiny negative number rounds to 1.
    shared = {"positions": positions[order] % 1 % 1, "features": values[order]}
    return boxes.make_set(GraphsSet, recipe, columns, shared)
