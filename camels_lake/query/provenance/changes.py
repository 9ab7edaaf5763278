"""Whether the inputs that a result recorded are still what a lake has."""

from camels_lake.query.provenance.fingerprints import catalogs_of_trees, with_fingerprints
from camels_lake.query.selections.selection import Selection
from camels_lake.results.provenance.record import Inputs, unpacked_names, unpacked_numbers
from camels_lake.schema.products import WHOLE_RUN
from camels_lake.schema.twins import find_twins
from camels_lake.store.log import Commit, CommitLog, RunKey, entry_key
from camels_lake.store.records import read_record
from camels_lake.store.stored_products import Run

OfferedRuns = dict[RunKey, Run]  # the runs of a lake's source, with the parameters that they get


def are_unchanged(inputs: Inputs, log: CommitLog, offered: OfferedRuns) -> bool:
    """Return whether a lake has the data and parameters that a query recorded.

    Equal fingerprints decide that, except in two cases, for which the commits since the query are
    read: boxes that may have been fetched after it, and further catalogs that a function may not
    have asked for.
    """
    now = with_fingerprints(inputs, _selection(inputs, log, offered))
    if now.parameters != inputs.parameters:
        return False
    if not inputs.on_demand:
        if now == inputs:
            return True
        if now.fingerprint != inputs.fingerprint or catalogs_of_trees(inputs.needs):
            return False
    if log.lake_id != inputs.lake_id or log.entries <= inputs.commit:
        return False
    past = CommitLog.open_at_entry(log.storage, log.lake_id, inputs.commit + 1)
    # A copy of the lake has the same ID, but may have had other commits under these numbers.
    then = with_fingerprints(inputs, _selection(inputs, past, offered))
    if (then.fingerprint, then.tree_catalogs) != (inputs.fingerprint, inputs.tree_catalogs):
        return False
    return not _was_replaced(inputs, past, log)


def _selection(inputs: Inputs, log: CommitLog, offered: OfferedRuns) -> Selection:
    """Return the boxes that a query recorded, as one state of a lake has them."""
    keys = [(inputs.suite, inputs.volume, name) for name in unpacked_names(inputs.runs)]
    known = log.runs | offered if inputs.on_demand else log.runs
    runs = tuple(known.get(key) or Run(*key, key[2].partition("_")[0], {}) for key in keys)
    snapshots = tuple(unpacked_numbers(inputs.snapshots)) or (WHOLE_RUN,)
    return Selection(
        log, inputs.suite, inputs.volume, runs, snapshots, of_twins=inputs.nbody, needs=inputs.needs
    )


def _was_replaced(inputs: Inputs, past: CommitLog, log: CommitLog) -> bool:
    """Return whether a commit since the state `past` has changed an input, rather than added it."""
    selection = _selection(inputs, log, {})
    sets = {run.key: run.set for run in selection.runs}
    twins = {twin for found in find_twins(sets, log.runs).values() for twin in found}
    products = dict.fromkeys(sets, () if inputs.nbody else inputs.products)
    if twin_products := inputs.products if inputs.nbody else inputs.twin_products:
        products |= dict.fromkeys(twins, twin_products)
    linked, snapshots = catalogs_of_trees(inputs.products), {*selection.snapshots, WHOLE_RUN}

    def is_input(run: RunKey, product: str, snapshot: int) -> bool:
        """Return whether the query may have read a product of one of its runs or their twins."""
        has_trees = (run in log.product_rows.get(t, ()) for t in linked if linked[t] == product)
        is_selected = product in products[run] and snapshot in snapshots
        return is_selected or (bool(products[run]) and any(has_trees))

    def read_commit(number: int) -> Commit | None:
        """Return the commit of this number, or None if it is lost."""
        return read_record(log.storage, entry_key(number), Commit)

    runs, contents = dict(past.runs), {}
    for commit in log.storage.map_requests(read_commit, range(past.entries, log.entries)):
        if commit is None:
            return True
        if (run := commit.run) is None or run.key not in products:
            continue
        if _parameters_differ(runs.get(run.key, run), run):
            return True
        runs[run.key] = run
        if (stored := commit.stored) and is_input(run.key, commit.product, stored.snapshot):
            key = run.key, commit.product, stored.snapshot
            if key not in contents:
                contents[key] = (past.stored_product(*key) or stored).content
            if contents[key] != stored.content:
                return True
    return False


def _parameters_differ(old: Run, new: Run) -> bool:
    """Return whether a run's new record contradicts any parameters that its old one stated."""
    sources = "cosmology", "catalog_cosmology", "table_row"
    if any(getattr(old, name) not in ({}, getattr(new, name)) for name in sources):
        return True
    return not old.cosmology and old.conflicting_parameter(new.cosmology) is not None
