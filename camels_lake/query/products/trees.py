"""Opening the merger trees of a selection's runs."""

from functools import partial

from camels_lake.box.reader import BoxReader
from camels_lake.box.trees.trees import Trees
from camels_lake.errors import check_choice
from camels_lake.execution.batches import map_in_batches
from camels_lake.query.fetching.trees import map_within_limit
from camels_lake.query.selections.selection import Selection, provenance
from camels_lake.schema.halos import CATALOG_KINDS
from camels_lake.schema.products import WHOLE_RUN
from camels_lake.schema.trees import TREE_KINDS

_RUNS_PER_TASK = 8


def trees_of(selection: Selection, kind: str) -> Trees:
    """Return the `Trees` of one kind for the runs of a selection, without reading any yet.

    For N-body twins, a run counts as having no trees if they come from another twin than any of its
    selected catalogs.
    """
    check_choice("kind of tree", kind, TREE_KINDS)
    source, grid = selection.source, selection.requiring((kind,)).grid
    usable, run_indices = grid.present[:, 0], grid.run_indices[:, 0]
    if selection.of_twins and selection.snapshots:
        # A run can have two twins, and one twin's trees do not match the other's catalogs.
        catalog_product = CATALOG_KINDS[TREE_KINDS[kind].catalog].product
        catalogs = selection.requiring((catalog_product,)).grid
        from_other_twin = catalogs.present & (catalogs.run_indices != run_indices[:, None])
        usable = usable & ~from_other_twin.any(axis=1)
    runs = {run.name: run for run in selection.runs}
    rows = {run.name: row for row, run in enumerate(selection.runs)}  # a run may be listed twice

    def reader_of_run(name: str) -> BoxReader | None:
        """Return a reader of the named run's trees, or None if it has none that can be used."""
        if not usable[rows[name]]:
            return None
        stored_run = grid.runs[run_indices[rows[name]]]  # the twin, if twins are selected
        is_presumed = source and not grid.has(kind)[rows[name], 0]
        if (
            source
            and is_presumed
            and not source.offer.outputs([stored_run.key], kind, certain=True)[0]
        ):
            return None
        return selection.reader(stored_run.key, WHOLE_RUN).labelled_as(runs[name])

    map_runs = partial(map_in_batches, name="read-trees", size=_RUNS_PER_TASK)
    if source:
        map_runs = partial(map_within_limit, source, kind, map_runs)
    suite = provenance(selection)["suite"]
    return Trees(
        kind, suite, selection.volume, runs, reader_of_run, lambda: selection.snapshots, map_runs
    )
