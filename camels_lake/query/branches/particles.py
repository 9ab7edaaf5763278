"""Following particles along main branches: the starts' own by ID, or each progenitor's."""

from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
import xarray as xr

from camels_lake.box.catalogs.columns import ID
from camels_lake.box.field_names import Fields, field_list
from camels_lake.box.particles.by_id import BARYONS, PARTICLE_ID, checked_ids
from camels_lake.box.particles.id_lookup import expanded_ranges
from camels_lake.box.particles.membership import PARTICLE_IDS
from camels_lake.box.particles.tracers import PARENT_TYPES
from camels_lake.errors import (
    MissingDataError,
    UsageError,
    check_choice,
    check_flags,
    check_option,
    is_positive,
    listing,
    short_repr,
)
from camels_lake.query.branches.branch_sweep import (
    BoxName,
    BranchSweep,
    branch_groups,
    join_graphs,
    with_boxes,
)
from camels_lake.query.branches.grids import Layout, Placement, as_dataset, in_order, lazy_grids
from camels_lake.query.branches.halo_statistics import halo_sweeps
from camels_lake.query.chunks import row_slices
from camels_lake.query.selections.boxes import GAP
from camels_lake.query.selections.selection_list import SelectionList
from camels_lake.query.sweeps.arguments import SweepSettings
from camels_lake.query.sweeps.graph import SweepGraph
from camels_lake.results.caching.cache import Cache
from camels_lake.results.provenance.record import Provenance
from camels_lake.results.provenance_attributes import joined_record
from camels_lake.results.statistics.statistic import SelectionContext
from camels_lake.schema.choices import Errors
from camels_lake.schema.fields import SPECIES, Units
from camels_lake.schema.products import ROW
from camels_lake.stats.halos.halo_particles import ParticleIds, followed_particles, halo_particles
from camels_lake.store.manifest import BLOCK_ROWS
from camels_lake.store.records import digest

_PARTICLE = "particle"
# The coordinates of a branch that its particles get, where the branches have them.
_BRANCH_LABELS = "start", "suite", "volume", "run", "set", ID, "is_central", "redshift", "age"


@dataclass(frozen=True, kw_only=True)
class _Options:
    """The options of `Trees.follow` for a species."""

    fields: Fields = "Coordinates"
    units: Units = "comoving"
    radius: float | str | None = None
    recenter: bool = False
    same_particles: bool = True
    errors: Errors = "raise"


@dataclass(frozen=True)
class ParticleQuery:
    """A species to follow along some branches, whose objects are of the catalog `kind`."""

    listed: SelectionList
    cache: Cache
    kind: str
    species: str
    options: _Options

    @classmethod
    def of(
        cls, listed: SelectionList, cache: Cache, kind: str, species: str, options: dict[str, Any]
    ) -> "ParticleQuery":
        """Return the query, or raise a UsageError for an unknown species or option."""
        check_choice("species", species, SPECIES)
        check_choice("kind of catalog whose particles are known", kind, ("halos", "subhalos"))
        for name in options:
            check_option("follow", name, [field.name for field in fields(_Options)])
        chosen = _Options(**options)
        check_flags(vars(chosen), "recenter same_particles")
        if not (isinstance(chosen.radius, str | None) or is_positive(chosen.radius)):
            raise UsageError(
                "radius is one positive number, or a length of the catalog as in "
                f"'2 * Group_R_Crit200', not {short_repr(chosen.radius)}."
            )
        if chosen.fields is None:
            raise UsageError("follow takes a name or a list of names as fields=, not None.")
        return cls(listed, cache, kind, species, chosen)

    def of_progenitors(self, branches: xr.Dataset) -> tuple[xr.Dataset, Provenance]:
        """Compute every box, and return a lazy table of each node's particles, with its record."""
        options, everywhere = self.options, np.ones(branches[ID].shape, bool)
        names = tuple(field_list(options.fields or ()))
        table, counts, _, record = self._read_nodes(branches, everywhere, names, options.recenter)
        rows, columns = np.divmod(np.arange(counts.size).repeat(counts.ravel()), counts.shape[1])
        at = {ROW: xr.Variable(_PARTICLE, rows), "snapshot": xr.Variable(_PARTICLE, columns)}
        labels = {
            name: branches.variables[name].to_base_variable().isel(at, missing_dims="ignore")
            for name in ("snapshot", *_BRANCH_LABELS)
            if name in branches.coords
        }
        return table.assign_coords(labels), record

    def _read_nodes(
        self, branches: xr.Dataset, wanted: np.ndarray, names: tuple[str, ...], recenter: bool
    ) -> tuple[xr.Dataset, np.ndarray, np.ndarray, Provenance]:
        """Compute the particles of the `wanted` nodes, and return them node by node.

        Also returns, over (row, snapshot), each node's number of particles and whether its box has
        the data, and the provenance.
        """
        options = {"species": self.species, "fields": names, "recenter": recenter}
        options |= {"radius": self.options.radius, "units": self.options.units}
        settings = SweepSettings(errors=self.options.errors)
        sweeps = halo_sweeps(
            self.listed, self.cache, branches, self.kind, halo_particles, options, settings, wanted
        )
        built = list(with_boxes(sweeps))
        lengths = [np.maximum(n, 0) for n in SweepGraph.count_rows([each.graph for each in built])]
        schema, tables = built[0].graph.schema, list(map(_columns, built, lengths))
        record = joined_record([sweep.provenance for sweep in built])
        firsts, counts = np.zeros((2, *wanted.shape), np.int64)
        present, offset = np.zeros(wanted.shape, bool), 0
        owners = dask.compute(*(table.pop(ID) for table in tables))
        for sweep, box_lengths, ids in zip(built, lengths, owners, strict=True):
            # A particle's key is its box and then its halo, and the keys ascend.
            rows, base = sweep.group.rows, int(branches[ID].values.max(initial=0)) + 1
            keys = np.arange(len(box_lengths)).repeat(box_lengths) * base + ids
            of_nodes = np.where(
                sweep.cells == GAP, -1, sweep.cells * np.int64(base) + branches[ID].values[rows]
            )
            first = keys.searchsorted(of_nodes)
            firsts[rows], counts[rows] = (
                offset + first,
                keys.searchsorted(of_nodes, "right") - first,
            )
            present[rows] = sweep.cells != GAP
            offset += len(keys)
        order, variables = expanded_ranges(firsts.ravel(), counts.ravel()), {}
        for name in tables[0]:
            example = schema.stacked[name]
            column = in_order(da.concatenate([table[name] for table in tables]), order)
            variables[name] = xr.Variable((_PARTICLE, *example.dims[1:]), column, example.attrs)
        return as_dataset(schema, variables), counts, present, record

    def of_starts(self, whole: xr.Dataset, branches: xr.Dataset) -> tuple[xr.Dataset, Provenance]:
        """Read the starts' IDs, and return those particles over (particle, snapshot), lazily.

        `whole` has all the outputs of the `branches`, and so those of the starts.
        """
        ids, counts, start_record = self._start_ids(whole)
        firsts, sweeps, layouts = np.cumsum(counts) - counts, [], []
        for group in branch_groups(self.listed, branches):
            options = self._followed_options()
            bound = followed_particles.bind(options, SelectionContext(group.selection.has_any))
            settings = SweepSettings(needs=bound.needs, errors=self.options.errors)
            wanted = np.broadcast_to((counts > 0)[:, None] | (not counts.any()), branches[ID].shape)
            sweep = BranchSweep(group, self.cache, bound, settings, branches, wanted)
            layouts.append(self._build(sweep, branches, ids, firsts, counts))
            sweeps.append(sweep)
        record = joined_record([start_record, join_graphs(sweeps)])
        rows = np.concatenate([sweep.group.rows for sweep in sweeps])
        order = expanded_ranges(firsts[rows], counts[rows]).argsort(kind="stable")
        result, present = (
            lazy_grids(sweeps, layouts, _PARTICLE, order),
            np.zeros(wanted.shape, bool),
        )
        for sweep in sweeps:
            present[sweep.group.rows] = sweep.cells != GAP
        labels = {n: branches.variables[n] for n in _BRANCH_LABELS if n in branches.coords}
        labels["present"] = xr.Variable(branches[ID].dims, present, {"long_name": "has data"})
        start_of = np.arange(len(counts)).repeat(counts)
        coords = {name: _for_each_particle(label, start_of) for name, label in labels.items()}
        coords[PARTICLE_ID] = xr.Variable(_PARTICLE, ids, {"long_name": "ID of the particle"})
        return result.assign_coords(coords | {"snapshot": branches.snapshot.values}), record

    def _start_ids(self, whole: xr.Dataset) -> tuple[np.ndarray, np.ndarray, Provenance]:
        """Return the IDs of all the starts' particles, the number of each start's, and a record.

        Raises a MissingDataError if the lake lacks the particles of a start's own output.
        """
        name = "TracerID" if self.species == "tracers" else PARTICLE_IDS
        is_start = whole.start_snapshot.values[:, None] == whole.snapshot.values
        table, counts, present, record = self._read_nodes(whole, is_start, (name,), False)
        lacking = (is_start & (whole[ID].values >= 0) & ~present).any(axis=1)
        if lacking.any() and self.options.errors == "raise":
            pairs = zip(
                whole.run.values[lacking], whole.start_snapshot.values[lacking], strict=True
            )
            boxes = dict.fromkeys(f"{run} snapshot {number}" for run, number in pairs)
            raise MissingDataError(
                f"The particles to follow are those of each start, but the lake has none of "
                f'{listing(boxes)}. Ingest them, or pass errors="nan" to go on without them.'
            )
        return checked_ids(table[name].values), counts.sum(axis=1), record

    def _followed_options(self) -> dict[str, Any]:
        """Return the options of `followed_particles` that all boxes share."""
        options = self.options
        return followed_particles.complete_options(
            species=BARYONS if SPECIES[self.species] in PARENT_TYPES else self.species,
            fields=tuple(field_list(options.fields or ())),
            units=options.units,
            kind=self.kind if options.recenter else None,
            centers=() if options.recenter else None,
        )

    def _build(
        self,
        sweep: BranchSweep,
        branches: xr.Dataset,
        ids: np.ndarray,
        firsts: np.ndarray,
        counts: np.ndarray,
    ) -> Layout:
        """Build the graph that finds each start's `counts` of `ids`, and return its layout.

        A twin that several runs share has the particles of all their starts.
        """
        by_run, indices = sweep.group.rows_by_run(), sweep.boxes.indices
        lengths, nodes = [int(counts[rows].sum()) for rows in by_run], branches[ID].values
        cells_by_box: dict[int, list[tuple[int, int]]] = {}
        for run, column in np.argwhere(indices != GAP).tolist():
            cells_by_box.setdefault(indices.item(run, column), []).append((run, column))
        offsets, totals, prepared = np.zeros(indices.shape, np.int64), [], []
        particles: dict[tuple[int, ...], ParticleIds] = {}  # shared by the outputs of some runs
        for _, cells in sorted(cells_by_box.items()):
            runs, column = tuple(run for run, _ in cells), cells[0][1]
            rows = np.concatenate([by_run[run] for run in runs])
            if runs not in particles:
                own = ids[expanded_ranges(firsts[rows], counts[rows])]
                particles[runs] = ParticleIds(
                    own, counts[rows], digest(own.tobytes() + counts[rows].tobytes())
                )
            offsets[runs, column] = np.cumsum([0, *(lengths[run] for run in runs[:-1])])
            totals.append(len(particles[runs].ids))
            centers = tuple(nodes[rows, column].tolist()) if self.options.recenter else None
            prepared.append({"particles": particles[runs], "centers": centers})
        if prepared:
            sweep.build(_as_prepared, prepared, [ids, counts, nodes, sweep.group.rows])
        return Layout(lengths, partial(_place_particles, offsets, totals))


def _as_prepared(box: BoxName, options: dict[str, Any]) -> dict[str, Any]:
    """Return the options that were prepared for a box, which need no further work."""
    return options


def _place_particles(
    offsets: np.ndarray, totals: list[int], run: int, output: int, box: int, rows: slice
) -> Placement:
    """Return the rows of a box's table that have some of a run's particles."""
    offset = offsets.item(run, output)
    return Placement(totals[box], None, np.arange(offset + rows.start, offset + rows.stop))


def _columns(sweep: BranchSweep, lengths: np.ndarray) -> dict[str, da.Array]:
    """Return each column of a sweep's computed tables, which have these `lengths`, box by box."""
    graph, columns = sweep.graph, {}
    pieces = [
        (box, rows)
        for box, length in enumerate(lengths.tolist())
        for rows in (row_slices(length, BLOCK_ROWS) if length else ())
    ] or [(0, slice(0, 0))]
    heights = tuple(rows.stop - rows.start for _, rows in pieces)
    for number, (name, variable) in enumerate(graph.schema.stacked.items()):
        chunks = heights, *((size,) for size in variable.data.shape[1:])
        make = partial(graph.tasks.extract_rows_task, name, pieces)
        columns[name] = graph.array(
            f"rows-{number}-{graph.token}", make, chunks, variable.data.dtype
        )
    return columns


def _for_each_particle(label: xr.Variable, start_of: np.ndarray) -> xr.Variable:
    """Return a coordinate of the branches for each of their particles; lazily if it has outputs."""
    if ROW not in label.dims:
        return label
    dims, values = (_PARTICLE, *label.dims[1:]), label.values
    if label.ndim == 1:
        return xr.Variable(dims, values[start_of], label.attrs, fastpath=True)
    rows = da.from_array(start_of, BLOCK_ROWS)
    take = partial(np.take, values, axis=0)
    chunks = rows.chunks[0], values.shape[1:]
    return xr.Variable(
        dims, rows.map_blocks(take, new_axis=1, chunks=chunks, meta=values[:0]), label.attrs
    )
