"""The class `Trees`, one interface to the merger trees of SubLink and Consistent-Trees."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, get_args

import numpy as np
import xarray as xr

from camels_lake import limits
from camels_lake.box.catalogs.columns import ID
from camels_lake.box.catalogs.table_sources import table_sources
from camels_lake.box.field_names import Fields, field_list
from camels_lake.box.reader import BoxReader
from camels_lake.box.trees.branch_labels import (
    HOST_FIELDS,
    followed_kind,
    with_host_ids,
)
from camels_lake.box.trees.datasets import Parts, as_grid, as_table
from camels_lake.box.trees.histories import (
    LabelledArray,
    Moment,
    NodeTable,
    RunStarts,
    Scope,
    TreeRequest,
    labelled,
)
from camels_lake.docstrings import fill_docstring
from camels_lake.errors import (
    MissingDataError,
    UsageError,
    check_choice,
    counted,
    listing,
    refusing_unknown_options,
)
from camels_lake.runtime.text_encoding import encode_text
from camels_lake.schema.choices import Missing
from camels_lake.schema.fields import UNIT_SYSTEMS, Units
from camels_lake.schema.halos import CATALOG_KINDS, HALO_KINDS
from camels_lake.schema.products import PRODUCTS
from camels_lake.schema.saved_names import with_saved_names
from camels_lake.schema.trees import NO_NODE, TREE_KINDS
from camels_lake.store.stored_products import Run

Start = xr.Dataset | int | Iterable[int]
_Work = Callable[[RunStarts], NodeTable]


@dataclass(frozen=True, repr=False)
class Trees:
    """The merger trees of one run or several.

    `Lake.trees` and `Box.trees` make one, and read nothing. Every method but `follow` reads at
    once.

    Attributes
    ----------
    kind : str
        The kind of tree: "sublink", "sublink_gal" or "consistent_trees".
    suite, volume : str or tuple of str
        The suite and the volume of the runs, or a tuple of them if the selection has a list.
    runs : mapping
        The runs, by name. With a list, that starts with the suite and the volume.

    Examples
    --------
    >>> today = cl.open_lake("demo/lake").sel(set="CV", z=0)
    >>> halos = today.catalog("halos", top=2, by="Group_M_Crit200")
    >>> dict(today.trees("sublink").main_branch(halos).sizes)
    {'row': 6, 'snapshot': 5}
    """

    kind: str
    suite: str | tuple[str, ...]
    volume: str | tuple[str, ...]
    runs: Mapping[str, Run]
    _reader_of: Callable[[str], BoxReader | None]  # a run's reader, or None if it lacks these trees
    _output_numbers: Callable[[], Sequence[int]]  # the outputs to which plain IDs could refer
    _map_runs: Callable[[_Work, list[RunStarts]], Iterable[NodeTable]] = map
    _of_lake: bool = False  # whether results get the coordinates `suite` and `volume`
    # Gives the attributes of a result's `run`, from its start, the outputs of that, and the runs
    # that turned out to lack trees.
    _run_attrs: Callable[[Start, np.ndarray, set[str]], dict[str, str]] | None = None
    # Gives a result its provenance, from the method's name, its start and its options.
    _finish: Callable[[xr.Dataset, str, Start, dict[str, Any]], xr.Dataset] | None = None
    # Computes `follow`, from the branches and its arguments `kind`, `what`, `snapshot`, `options`.
    _follow: Callable[[xr.Dataset, str, Any, Any, dict[str, Any]], Any] | None = None

    def __post_init__(self) -> None:
        """Raise a UsageError if `kind` is not a known kind of tree."""
        check_choice("kind of tree", self.kind, TREE_KINDS)

    def __repr__(self) -> str:
        """Return the kind of trees, with their suite, volume and runs."""
        return f"<{PRODUCTS[self.kind].plural} of {self._origin}: {listing(self.runs)}>"

    @property
    def _choices(self) -> dict[str, str | tuple[str, ...]]:
        """The suite and the volume, by the names of their coordinates."""
        return {"suite": self.suite, "volume": self.volume}

    @property
    def _origin(self) -> str:
        """The suites and the volumes, as messages name them."""
        return " ".join(",".join(np.atleast_1d(names)) for names in self._choices.values())

    @property
    def _list_dims(self) -> list[str]:
        """Which of "suite" and "volume" are lists."""
        return [dim for dim, names in self._choices.items() if not isinstance(names, str)]

    @fill_docstring
    @refusing_unknown_options
    def main_branch(
        self,
        start: Start,
        fields: Fields = None,
        *,
        units: Units = "comoving",
        missing: Missing = "raise",
    ) -> xr.Dataset:
        """Read the history of each start: the object itself and its main progenitors.

        Parameters
        ----------
        {merger_trees.START}
        {merger_trees.FIELDS}
        {merger_trees.UNITS}
        {merger_trees.MISSING}

        Returns
        -------
        xarray.Dataset
            A variable for each field, over (row, snapshot) and any components, with a row for each
            start. Where a branch has no node, values are NaN and `id` is -1. Coordinates give the
            `redshift`, the universe's `age` in Gyr, the catalog's `id`, and the run's parameters.

        Examples
        --------
        >>> trees = cl.open_lake("demo/lake").sel(run="CV_0", z=0).trees("sublink")
        >>> history = trees.main_branch([0, 1], "SubhaloMass")
        >>> history.SubhaloMass.shape, history.SubhaloMass.units
        ((2, 5), 'Msun/h')
        """
        request = self._request(fields, units, missing)
        grid = self._read_grid(request.main_branches, start, missing)
        return self._finished(
            grid, "main_branch", start, fields=fields, units=units, missing=missing
        )

    @fill_docstring
    @refusing_unknown_options
    def descendants(
        self,
        start: Start,
        fields: Fields = None,
        *,
        units: Units = "comoving",
        missing: Missing = "raise",
    ) -> xr.Dataset:
        """Read the future of each start: the object itself and all that it becomes or merges into.

        Parameters
        ----------
        {merger_trees.START}
        {merger_trees.FIELDS}
        {merger_trees.UNITS}
        {merger_trees.MISSING}

        Returns
        -------
        xarray.Dataset
            A variable for each field over (row, snapshot), with the same gaps and coordinates as
            the result of `Trees.main_branch`.

        Examples
        --------
        >>> trees = cl.open_lake("demo/lake").sel(run="CV_0", z=2).trees("sublink")
        >>> trees.descendants(0, "SubhaloPos").SubhaloPos.dims
        ('row', 'snapshot', 'xyz')
        """
        request = self._request(fields, units, missing)
        grid = self._read_grid(request.descendants, start, missing)
        return self._finished(
            grid, "descendants", start, fields=fields, units=units, missing=missing
        )

    @fill_docstring
    @refusing_unknown_options
    def subtree(
        self,
        start: Start,
        fields: Fields = None,
        *,
        units: Units = "comoving",
        missing: Missing = "raise",
    ) -> xr.Dataset:
        """Read the whole tree of each start: the object itself and all its progenitors.

        Parameters
        ----------
        {merger_trees.START}
        {merger_trees.FIELDS}
        {merger_trees.UNITS}
        {merger_trees.MISSING}

        Returns
        -------
        xarray.Dataset
            A variable for each field over `row`, with a row for each node. The coordinate `start`
            is the index of the node's start. Nodes come branch by branch, each back in time, and
            `branch` is 0 for the main one, which comes first. `descendant_snapshot` and
            `descendant_id` link each node to its descendant.

        See Also
        --------
        cl.plot.tree : Draw the result.

        Examples
        --------
        >>> trees = cl.open_lake("demo/lake").sel(run="CV_0", z=0).trees("sublink")
        >>> tree = trees.subtree(0, "SubhaloMass")
        >>> tree.SubhaloMass.dims, int(tree.branch[0])
        (('row',), 0)
        """
        request = self._request(fields, units, missing)
        table = self._as_dataset(as_table, *self._read_tables(request.subtrees, start, missing))
        return self._finished(table, "subtree", start, fields=fields, units=units, missing=missing)

    @fill_docstring
    @refusing_unknown_options
    def mergers(
        self,
        start: Start,
        fields: Fields = (),
        *,
        scope: Scope,
        mass: str | None = None,
        at: Moment = "own_peak",
        units: Units = "comoving",
        missing: Missing = "raise",
    ) -> xr.Dataset:
        """Read the mergers in the history of each start, with their mass ratios.

        The main progenitor of a node is the primary of one merger with each other progenitor, the
        secondary. A secondary counts with the greatest mass that its main branch had before the
        merger, since stripping lowers its mass well before it merges.

        Parameters
        ----------
        {merger_trees.START}
        fields
            The name of a field of the trees or the catalogs, or a list of names, to read for each
            merger's descendant. By default, none.
        scope
            Which mergers to list: "main_branch" for those onto the start's main branch, or "tree"
            to add those within its side branches.
        mass
            The field to use as the mass. By default, "Mass" for SubLink and "Mvir" for
            Consistent-Trees.
        at
            The mass with which the primary counts: "own_peak" for the greatest that it had before
            the merger, or "secondary_peak" for its mass when the secondary had its greatest
            (Rodriguez-Gomez et al. 2015).
        {merger_trees.UNITS}
        {merger_trees.MISSING}

        Returns
        -------
        xarray.Dataset
            A `row` for each merger, with `primary_mass`, `secondary_mass` and `mass_ratio`, which
            is the secondary's over the primary's. The ratio can exceed 1, and is NaN where the
            primary had no mass. `snapshot`, `id`, the times and the `fields` are the descendant's.

        Examples
        --------
        >>> trees = cl.open_lake("demo/lake").sel(run="CV_0", z=0).trees("sublink")
        >>> mergers = trees.mergers(0, scope="main_branch")
        >>> sorted(mergers.data_vars)
        ['mass_ratio', 'primary_mass', 'secondary_mass']
        """
        check_choice("scope", scope, get_args(Scope))
        check_choice("at", at, get_args(Moment))
        if not isinstance(mass, str | None):
            raise UsageError(f"mass= takes the name of one field, not {mass!r}.")
        work = partial(self._request(fields, units, missing).mergers, scope, mass, at)
        attrs = {"scope": scope, "mass": mass or TREE_KINDS[self.kind].mass, "at": at}
        mergers = self._as_dataset(as_table, *self._read_tables(work, start, missing))
        options = attrs | {"fields": fields, "units": units, "missing": missing}
        return self._finished(mergers.assign_attrs(attrs), "mergers", start, **options)

    @fill_docstring
    def follow(
        self,
        start: Start,
        what: str | Callable[..., Any],
        *,
        kind: str | None = None,
        snapshot: int | Iterable[int] | slice | None = None,
        missing: Missing = "raise",
        **options: Any,
    ) -> Any:
        """Follow a statistic of each start, or its particles, along its main branch.

        The branches are read at once, and so are the IDs of any particles. The rest is lazy, and
        each box is cached by itself. An output at which a branch has no node, or the lake has no
        snapshot, is a gap. Only the trees of a `Lake` can do this.

        Parameters
        ----------
        {merger_trees.START}
        what
            A statistic with a row for each halo, such as `cl.stats.profiles`; your own function
            `f(box, catalog)`, which returns a table with a `row` for each of the catalog's; or a
            species, such as "dm", for the starts' particles.
        kind
            What to measure at each output: the branch's "subhalos", or the FoF "halos" that host
            them. By default, the kind of the start, or for plain IDs the subhalos.
        snapshot
            The numbers of the outputs to keep, or a slice that includes both ends. By default, all
            that the trees have and, for the same particles, any others that have snapshots.
        missing
            What to do about a run without trees: "raise" makes it an error, "nan" leaves its rows
            empty, and "drop" leaves them out.
        **options
            The options of the statistic, and `version`, `template`, `needs` and `errors` as in
            `Lake.apply`. A species takes `fields`, `units`, `radius` and `recenter` as in
            `Lake.particles`, and `same_particles`. By default that is True, and the start's
            particles are found at every output by their IDs. False gives each progenitor's own,
            which are all read at once.

        Returns
        -------
        xarray.Dataset or xarray.DataArray
            A statistic is over (row, snapshot, ...), with the coordinates of `Trees.main_branch`.
            `id` is the measured object's, and `present` is False at the gaps, which are NaN. The
            same particles are over (particle, snapshot, ...), and the progenitors' own are a table
            over `particle`. In both, `start` says which row of the start a particle belongs to.

        Examples
        --------
        >>> today = cl.open_lake("demo/lake").sel(set="CV", z=0)
        >>> halos = today.catalog("halos", top=2, by="Group_M_Crit200")
        >>> dict(today.trees("sublink").follow(halos, cl.stats.aperture_sum).total.sizes)
        {'row': 6, 'snapshot': 5}
        >>> today.trees("sublink").follow(halos, "stars", fields="Masses").Masses.dims
        ('particle', 'snapshot')
        """
        if self._follow is None:
            raise UsageError(
                "follow reads many boxes, so a Box's trees cannot do it. Use lake.trees(...)."
            )
        check_choice("missing", missing, get_args(Missing))
        kind = followed_kind(self.kind, start, kind)
        request = TreeRequest(self.kind, HOST_FIELDS if kind == "halos" else (), "code", True)
        grid = self._read_grid(request.main_branches, start, missing)
        grid = self._finished(grid, "main_branch", start, fields=request.fields, missing=missing)
        branches = with_host_ids(grid) if kind == "halos" else grid
        return self._follow(branches, kind, what, snapshot, options)

    def _finished(
        self, result: xr.Dataset, method: str, start: Start, **options: Any
    ) -> xr.Dataset:
        """Return a method's result, with its provenance if these are the trees of a `Lake`."""
        if self._finish:
            return self._finish(result, method, start, options)
        return encode_text(with_saved_names(result))

    def _request(self, fields: Fields, units: Units, missing: Missing) -> TreeRequest:
        """Check the options that all methods share, and return them as a request.

        If `fields` is None, the request has only the trees' mass field.
        """
        check_choice("units", units, UNIT_SYSTEMS)
        check_choice("missing", missing, get_args(Missing))
        names = [TREE_KINDS[self.kind].mass] if fields is None else field_list(fields)
        return TreeRequest(self.kind, tuple(names), units, missing == "nan")

    def _read_grid(self, work: _Work, start: Start, missing: Missing) -> xr.Dataset:
        """Run `work` on each run's starts, and return a Dataset over (row, snapshot).

        The runs' parameters become coordinates, unless they were asked for as fields.
        """
        parts, labels = self._read_tables(work, start, missing)
        names = labels["run"].values
        parameters: dict[str, np.ndarray] = {}
        for name, rows in _rows_by_run(names).items():
            for parameter, value in self.runs[name].parameters.items():
                if parameter not in parameters:
                    parameters[parameter] = np.full(len(names), np.nan)
                parameters[parameter][rows] = value
        _, first_table = parts[0]
        for parameter, values in parameters.items():
            if parameter not in first_table.variables:
                labels[parameter] = labelled(values, parameter)
        return self._as_dataset(as_grid, parts, labels)

    def _as_dataset(
        self, combine: Callable[..., xr.Dataset], parts: Parts, labels: dict[str, LabelledArray]
    ) -> xr.Dataset:
        """Return `as_grid` or `as_table` of the runs' tables, with their suites and volumes."""
        attrs, keys, dims = {"trees": self.kind}, labels["run"].values, self._list_dims
        for dim, names in self._choices.items():
            attrs |= {dim: names} if isinstance(names, str) else {f"{dim}s": ", ".join(names)}
        if dims:
            columns = {name: np.empty(len(keys), object) for name in (*dims, "run")}
            for key, rows in _rows_by_run(keys).items():
                for name, value in zip(("suite", "volume", "run"), self.runs[key].key, strict=True):
                    if name in columns:
                        columns[name][rows] = value
            labels = labels | {"run": labels["run"]._replace(values=columns.pop("run"))}
            labels |= {name: labelled(values, name) for name, values in columns.items()}
        run = next(iter(self.runs.values()))
        scalars = [dim for dim in self._choices if self._of_lake and dim not in dims]
        coords = {dim: xr.Variable((), getattr(run, dim)) for dim in scalars}
        return combine(parts, labels, attrs).assign_coords(coords)

    def _read_tables(
        self, work: _Work, start: Start, missing: Missing
    ) -> tuple[Parts, dict[str, LabelledArray]]:
        """Run `work` on each run's starts, and return the runs' tables and the starts' coordinates.

        Each table comes with the indices of its starts. With `missing="drop"`, the starts of runs
        without trees are left out.
        """
        if isinstance(start, xr.Dataset):
            kind, names, numbers, ids = self._starts_from_catalog(start)
        else:
            kind, names, numbers, ids = self._starts_from_ids(start)
        groups = _rows_by_run(names)
        readers = self._readers_with_trees(list(groups), missing)
        run_rows = [groups.get(name, np.empty(0, int)) for name in readers]
        run_starts = [
            RunStarts(reader, kind, numbers[rows], ids[rows])
            for reader, rows in zip(readers.values(), run_rows, strict=True)
        ]
        map_runs = self._map_runs if len(readers) > 1 else map
        tables = list(map_runs(work, run_starts))
        sets, kept = np.empty(len(ids), object), np.full(len(ids), missing != "drop")
        for name, rows in groups.items():
            sets[rows] = self.runs[name].set
        for rows, table in zip(run_rows, tables, strict=True):
            numbers[rows], kept[rows] = table.start_numbers, True
        labels = {
            "start": labelled(np.flatnonzero(kept), "row of the start"),
            "run": labelled(names[kept].astype(object), "run"),
            "set": labelled(sets[kept], "set"),
            "start_snapshot": labelled(numbers[kept], "output of the start"),
            "start_id": labelled(ids[kept], "ID of the start"),
        }
        if self._run_attrs:
            lacking = groups.keys() - readers.keys()
            labels["run"].label.attrs.update(self._run_attrs(start, numbers, lacking))
        renumbered = kept.cumsum() - 1
        parts = [(renumbered[rows], table) for rows, table in zip(run_rows, tables, strict=True)]
        return parts, labels

    def _readers_with_trees(self, names: list[str], missing: Missing) -> dict[str, BoxReader]:
        """Return the readers of those named runs that have trees, by name.

        If no run is named, any one with trees is returned, to give the fields' shapes and units.
        Raises a MissingDataError if none has trees, or if one lacks them and `missing` is "raise",
        and a UsageError for a run that is not among `runs`.
        """
        if unknown_runs := [name for name in names if name not in self.runs]:
            raise UsageError(
                f"The start has rows of {listing(unknown_runs)}, but the trees are {self}."
            )
        readers = {}
        for name in names or self.runs:
            if reader := self._reader_of(name):
                readers[name] = reader
                if not names:
                    break
        if readers and (missing != "raise" or len(readers) >= len(names)):
            return readers
        lacking = (name for name in names or self.runs if name not in readers)
        advice = ' Pass missing="nan" or missing="drop" to go on without them.' if readers else ""
        raise MissingDataError(
            f"These runs of {self._origin} lack {self.kind}, which was never "
            f"ingested: {listing(lacking)}.{advice}"
        )

    def _starts_from_catalog(
        self, start: Any
    ) -> tuple[str | None, np.ndarray, np.ndarray, np.ndarray]:
        """Return the kind of a catalog Dataset, and the run name, output and ID of each row.

        Raises a UsageError unless it is a catalog of this suite and volume, from the halo finder
        that these trees link.
        """
        labels = start.attrs | dict(start.variables)
        required = "kind", "suite", "volume", "run", "snapshot", ID
        if absent := [name for name in required if name not in labels]:
            raise UsageError(
                f"The start is not a result of catalog(): it has no {listing(absent)}."
            )
        stretches = table_sources(start)
        for (suite, volume), _ in stretches:
            if suite not in np.atleast_1d(self.suite) or volume not in np.atleast_1d(self.volume):
                raise UsageError(
                    f"The start is a catalog of {suite} {volume}, but these are trees of "
                    f"{self._origin}. Twins have their own, in nbody.trees()."
                )
        product = CATALOG_KINDS[TREE_KINDS[self.kind].catalog].product
        valid_kinds = [name for name, kind in HALO_KINDS.items() if kind.product == product]
        if labels["kind"] not in valid_kinds:
            raise UsageError(
                f"{self.kind} starts from a catalog of {listing(valid_kinds)}, "
                f"not of {labels['kind']}."
            )
        ids = _checked_ids(labels[ID])
        names, numbers = (np.broadcast_to(labels[name], ids.shape) for name in ("run", "snapshot"))
        if self._list_dims:
            names = names.astype(object)
            for source, rows in stretches:
                names[rows] = run_key(*source, "") + names[rows]
        return labels["kind"], names, numbers.astype(np.int64), ids

    def _starts_from_ids(self, start: Any) -> tuple[str | None, np.ndarray, np.ndarray, np.ndarray]:
        """Return None for the kind of catalog, and the run name, output and ID of each plain ID.

        The output is -1 if the selection has none. Raises a UsageError unless the selection has one
        run and at most one output.
        """
        ids, numbers = _checked_ids(start), self._output_numbers()
        if len(self.runs) != 1 or len(numbers) > 1:
            raise UsageError(
                f"IDs belong to one box, but the selection has {counted(len(self.runs), 'run')} "
                f"and {counted(len(numbers), 'snapshot')}. Narrow it with sel(run=..., "
                "snapshot=...), or start from a result of catalog()."
            )
        if self._of_lake and isinstance(start, xr.DataArray) and start.name == ID:
            (run,) = self.runs.values()
            labels: dict[str, Any] = {"suite": run.suite, "volume": run.volume, "run": run.name}
            for name, own in (labels | ({"snapshot": numbers[0]} if numbers else {})).items():
                actual = np.unique(start.coords.get(name, own)).tolist()
                if set(actual) - {own}:
                    raise UsageError(
                        f"These IDs are of {name} {listing(actual)}, but the selection has {own}. "
                        "Select their box, or start from the catalog instead of its IDs."
                    )
        names = np.broadcast_to(np.array(list(self.runs), object), ids.shape)
        return None, names, np.full(len(ids), numbers[0] if numbers else NO_NODE), ids


def run_key(suite: str, volume: str, run: str) -> str:
    """Return the name by which the trees of a list of suites or volumes know a run."""
    return f"{suite} {volume} {run}"


def _rows_by_run(names: np.ndarray) -> dict[str, np.ndarray]:
    """Return the indices at which each run's name occurs in `names`."""
    # Equal names come in stretches, and comparing neighbours is quicker than sorting text.
    firsts = np.flatnonzero(np.append(True, names[1:] != names[:-1])[: len(names)])
    stretches: dict[str, list[np.ndarray]] = {}
    for rows in np.split(np.arange(len(names)), firsts)[1:]:
        stretches.setdefault(str(names[rows[0]]), []).append(rows)
    return {name: np.concatenate(parts) for name, parts in stretches.items()}


def _checked_ids(start: Any) -> np.ndarray:
    """Return one ID or a list of IDs as an int64 array. Raise a UsageError for anything else."""
    limits.OBJECTS.check_length("The start", start)
    ids = np.atleast_1d(start)
    if ids.ndim > 1 or (ids.size and (ids.dtype.kind not in "iu" or ids.min() < NO_NODE)):
        raise UsageError(
            "A start is a result of catalog(), or a list of IDs, which are whole numbers; not "
            f"{listing(ids.ravel(), 3)}."
        )
    return ids.astype(np.int64)
