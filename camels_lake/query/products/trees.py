"""Opening the merger trees of a selection's runs."""

from functools import cached_property, partial
from typing import Any

import numpy as np
import xarray as xr

from camels_lake.box.reader import BoxReader
from camels_lake.box.trees.trees import Start, Trees, run_key
from camels_lake.errors import check_choice
from camels_lake.execution.batches import map_in_batches
from camels_lake.query.fetching.trees import map_within_limit
from camels_lake.query.provenance.recording import query_provenance
from camels_lake.query.selections.selection import Selection
from camels_lake.query.selections.selection_list import SelectionList
from camels_lake.query.table_boxes import RECORD, TableRecord, read_record, record_of
from camels_lake.results.caching.cache import Cache
from camels_lake.results.provenance.record import Inputs
from camels_lake.results.provenance_attributes import describe, terms_among, with_provenance
from camels_lake.schema.halos import CATALOG_KINDS
from camels_lake.schema.products import WHOLE_RUN
from camels_lake.schema.suites import nbody_name
from camels_lake.schema.trees import TREE_KINDS
from camels_lake.store.records import digest

_RUNS_PER_TASK = 8


def trees_of(listed: SelectionList, cache: Cache, kind: str) -> Trees:
    """Return the `Trees` of one kind for the selected runs, without reading any yet."""
    check_choice("kind of tree", kind, TREE_KINDS)
    runs, places = {}, {}
    for part in listed.parts:
        readers = _TreeReaders(part, kind)
        for row, run in enumerate(part.runs):
            key = run_key(*part.stored_names, run.name) if listed.dims else run.name
            runs[key], places[key] = run, (readers, row)
    first = listed.parts[0]
    map_runs = partial(map_in_batches, name="read-trees", size=_RUNS_PER_TASK)
    if first.source:
        map_runs = partial(map_within_limit, first.source, kind, map_runs)
    suites = tuple(dict.fromkeys(map(nbody_name if first.of_twins else str, listed.suites)))
    suite = suites if "suite" in listed.dims else suites[0]
    volume = listed.volumes if "volume" in listed.dims else listed.volumes[0]
    reader_of, outputs = partial(_reader_of, places), partial(getattr, first, "snapshots")
    run_attrs = partial(_run_attrs, listed, frozenset(runs))
    of_lake: dict[str, Any] = {
        "_of_lake": True,
        "_run_attrs": run_attrs,
        "_finish": _TreeProvenance(listed, kind),
        "_follow": partial(_follow, listed, cache),
    }
    return Trees(kind, suite, volume, runs, reader_of, outputs, map_runs, **of_lake)


def _follow(listed: SelectionList, cache: Cache, *arguments: Any) -> Any:
    """Return `follow` of a selection's branches. Its module, which needs Numba, is imported now."""
    from camels_lake.query.branches.follow import follow

    return follow(listed, cache, *arguments)


class _TreeProvenance:
    """Gives the results of a selection's trees their provenance."""

    def __init__(self, listed: SelectionList, kind: str) -> None:
        self._listed, self._kind = listed, kind

    @cached_property
    def _inputs(self) -> list[Inputs]:
        """The state of the trees and of the catalogs that they link, which all calls share."""
        selections = [part.requiring((self._kind,)) for part in self._listed.parts]
        return query_provenance(selections, self._kind, {}, [self._kind]).inputs

    def __call__(
        self, result: xr.Dataset, method: str, start: Start, options: dict[str, Any]
    ) -> xr.Dataset:
        """Return the result of a method of `Trees`, with the catalog it started from as a term."""
        # Each row of the result names its start, and numbers are quicker to hash than a catalog.
        starts = np.stack([result[name].values for name in ("start", "start_snapshot", "start_id")])
        options = {"trees": self._kind, "start": digest(starts.astype(np.int64))} | options
        record = describe(method, options, inputs=self._inputs, terms=terms_among([start]))
        return with_provenance(result, record)


def _run_attrs(
    listed: SelectionList,
    keys: frozenset[str],
    start: Start,
    outputs: np.ndarray,
    lacking: set[str],
) -> dict[str, str]:
    """Return the attributes of `run` that record the boxes at which a result's branches start.

    They are those of the catalog `start`, or for plain IDs the one selected box, at `outputs`. A
    run is a gap if it is `lacking` trees, or is not among the `keys` of `Trees.runs`.
    """
    if not isinstance(start, xr.Dataset):
        selection = listed.parts[0]
        if not selection.snapshots:
            selection = selection.at_snapshots(tuple(outputs[:1].tolist()))
        covered = np.ones((len(selection.runs), len(selection.snapshots)), bool)
        record = TableRecord([record_of(selection, covered)], tuple(listed.dims))
    elif RECORD in start["run"].attrs:
        record = read_record(start["run"].attrs[RECORD])
    else:
        return {}
    usable, record.of_starts = keys - lacking, True
    for part in record.parts:
        prefix = run_key(part.attrs["suite"], part.attrs["volume"], "") if listed.dims else ""
        part.keep_runs({key.removeprefix(prefix) for key in usable if key.startswith(prefix)})
    return record.as_attrs()


class _TreeReaders:
    """Makes the readers of the trees of one suite and volume's runs.

    For N-body twins, a run counts as having no trees if they come from another twin than any of its
    selected catalogs.
    """

    def __init__(self, selection: Selection, kind: str) -> None:
        """Find which runs have such trees, from the commit log."""
        self._selection, self._kind = selection, kind
        self._grid = grid = selection.requiring((kind,)).grid
        self._usable = grid.present[:, 0]
        if selection.of_twins and selection.snapshots:
            # A run can have two twins, and one twin's trees do not match the other's catalogs.
            catalog_product = CATALOG_KINDS[TREE_KINDS[kind].catalog].product
            catalogs = selection.requiring((catalog_product,)).grid
            from_other_twin = catalogs.present & (catalogs.run_indices != grid.run_indices[:, :1])
            self._usable = self._usable & ~from_other_twin.any(axis=1)

    def of_row(self, row: int) -> BoxReader | None:
        """Return a reader of one selected run's trees, or None if it has none that can be used."""
        selection, grid, offer = self._selection, self._grid, self._selection.offer
        if not self._usable[row]:
            return None
        stored = grid.runs[grid.run_indices[row, 0]].key  # the twin, if twins are selected
        is_stored = grid.has(self._kind)[row, 0]
        if offer and not is_stored and not offer.outputs([stored], self._kind, certain=True)[0]:
            return None
        return selection.reader(stored, WHOLE_RUN).labelled_as(selection.runs[row])


def _reader_of(places: dict[str, tuple[_TreeReaders, int]], key: str) -> BoxReader | None:
    """Return the reader of the trees of the run that has this key in `Trees.runs`, if any."""
    readers, row = places[key]
    return readers.of_row(row)
