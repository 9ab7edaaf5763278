"""The merger trees of a selection's runs."""

from functools import partial

from camels_lake.box.reader import BoxReader
from camels_lake.box.trees.trees import Trees
from camels_lake.errors import check_choice
from camels_lake.execution.batches import map_in_batches
from camels_lake.query.selections.selection import Selection, provenance
from camels_lake.schema.halos import CATALOG_KINDS
from camels_lake.schema.products import WHOLE_RUN
from camels_lake.schema.trees import TREE_KINDS

_RUNS_PER_TASK = 8


def trees_of(selection: Selection, kind: str) -> Trees:
    check_choice("kind of tree", kind, TREE_KINDS)
    log, grid = selection.log, selection.requiring((kind,)).grid
    usable, owners = grid.present[:, 0], grid.run_indices[:, 0]
    if selection.of_twins and selection.snapshots:
        # A run can have two twins, and the IDs in the catalogs of one mean nothing to the other.
        listed = selection.requiring((CATALOG_KINDS[TREE_KINDS[kind].catalog].product,)).grid
        usable = usable & ~(listed.present & (listed.run_indices != owners[:, None])).any(axis=1)
    runs = {run.name: run for run in selection.runs}
    places = {name: place for place, name in enumerate(runs)}

    def stored(name: str) -> BoxReader | None:
        if not usable[places[name]]:
            return None
        held = log.run_contents(grid.runs[owners[places[name]]].key).with_parameters_of(runs[name])
        return BoxReader(log.storage, held, WHOLE_RUN, {}).without_recording()

    each = partial(map_in_batches, name="read-trees", size=_RUNS_PER_TASK)
    suite = provenance(selection)["suite"]
    return Trees(kind, suite, selection.volume, runs, stored, lambda: selection.snapshots, each)
