"""The merger trees of a selection's runs."""

from functools import partial

from camels_lake.box.snapshot import Snapshot
from camels_lake.box.trees import Trees
from camels_lake.errors import check_choice
from camels_lake.execution.batches import in_batches
from camels_lake.query.selection import Selection, provenance
from camels_lake.schema.halos import KINDS
from camels_lake.schema.products import WHOLE_RUN
from camels_lake.schema.trees import TREE_KINDS

_RUNS_PER_TASK = 8


def trees_of(selection: Selection, kind: str) -> Trees:
    check_choice("kind of tree", kind, TREE_KINDS)
    log, grid = selection.log, selection.needing((kind,)).grid
    usable, owners = grid.present[:, 0], grid.owners[:, 0]
    if selection.of_twins and selection.snapshots:
        # A run can have two twins, and the IDs in the catalogs of one mean nothing to the other.
        listed = selection.needing((KINDS[TREE_KINDS[kind].catalog].product,)).grid
        usable = usable & ~(listed.present & (listed.owners != owners[:, None])).any(axis=1)
    runs = {run.name: run for run in selection.runs}
    places = {name: place for place, name in enumerate(runs)}

    def stored(name: str) -> Snapshot | None:
        if not usable[places[name]]:
            return None
        held = log.holdings(grid.runs[owners[places[name]]].key).serving(runs[name])
        return Snapshot(log.storage, held, WHOLE_RUN, {}).unrecorded()

    each = partial(in_batches, name="read-trees", size=_RUNS_PER_TASK)
    suite = provenance(selection)["suite"]
    return Trees(kind, suite, selection.volume, runs, stored, lambda: selection.snapshots, each)
