"""`tag`, `tags` and `untag`: naming states of a lake, whose data then stays."""

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

from camels_lake.errors import OutdatedError, UsageError, listing, refusing_unknown_options
from camels_lake.schema.products import KEPT_RESULTS
from camels_lake.store.log import CommitLog, Tag
from camels_lake.store.states import (
    At,
    checked_tag_name,
    find_tag,
    has_same_data,
    products_not_in,
    resolve_state,
    state_at,
)
from camels_lake.store.storage import Location, open_for_writing, open_storage
from camels_lake.store.stored_products import product_label
from camels_lake.store.tagged_files import folder_of, folders_used
from camels_lake.upkeep.migrate import migrate


@runtime_checkable
class OpenLake(Protocol):
    """A `cl.Lake`, which this layer cannot import."""

    @property
    def _selections(self) -> Sequence[Any]:
        """The selection of each suite and volume."""


@refusing_unknown_options
def tag(lake: Location | OpenLake, name: str, *, at: At = None) -> Tag:
    """Name the present state of a lake, so that `cl.open_lake(lake, at=name)` always opens it.

    The tag covers the whole lake. From now on, `cl.gc`, `cl.drop_particles` and size limits leave
    the files that it needs. The call reads the commit log, and copies no data. A lake of an earlier
    format is first upgraded, as by `cl.migrate`.

    Parameters
    ----------
    lake
        The lake's folder or `s3://` URL. For an open `Lake`, the state that it shows is tagged.
    name
        The tag's name, such as "paper-v1". Any line of up to 100 characters will do, unless it is a
        whole number or starts with a minus sign.
    at
        A commit number or another tag, whose state to tag instead of the present one.

    Returns
    -------
    Tag
        The tag's name, commit number and time. If the name already stands for the same data,
        that tag is returned.

    Raises
    ------
    UsageError
        If the name stands for other data. A tag is never moved.
    OutdatedError
        If some data of an earlier state has already been deleted.

    See Also
    --------
    tags : List a lake's tags.
    untag : Remove a tag.

    Examples
    --------
    >>> _ = cl.ingest("CAMELS", "paper", run="CV_0", z=0, products="snapshot", progress=False)
    >>> _ = cl.tag("paper", "paper-v1")
    >>> _ = cl.drop_particles("paper", force=True)
    >>> cl.open_lake("paper", at="paper-v1").power_spectrum(mesh=8).compute().dims
    ('run', 'snapshot', 'k')
    """
    name, location = checked_tag_name(name), _location_of(lake)
    log = CommitLog.open(open_for_writing(location))
    commit = None if at is None else resolve_state(log, at)[0]
    if commit is None and isinstance(lake, OpenLake):
        shown = lake._selections[0].log
        log, commit = CommitLog.open_latest(log.storage, shown.lake_id), shown.last_commit
    if not log.runs:
        raise UsageError(f"The lake at {location} holds nothing yet, so there is nothing to tag.")
    log.check_writable()
    if not log.marker.migrated:  # Release 0.1.0 knows of no tags, and its gc must refuse the lake.
        migrate(location)
        before, log = log, CommitLog.open(log.storage)
        # The results that the migration has listed belong to the state from before it.
        if commit == before.last_commit and has_same_data(before, log):
            commit = log.last_commit
    if commit is None:
        wanted = log
        made, is_new = log.add_tag(name, log.copy)
    else:
        wanted = state_at(log, commit)
        entries, log = log.entries, wanted.copy()
        log.advance_to(entries)  # entry by entry, to learn of all that was condemned since
        made, is_new = log.add_tag(name, lambda: _checked_state(wanted, log))
    if not is_new and not has_same_data(state_at(log, made.commit), wanted):
        raise UsageError(
            f"The tag {name!r} already names commit {made.commit} of {location}, whose data "
            "differs, and a tag is never moved. Choose another name, or first remove this one with "
            "cl.untag or `camels-lake tag LAKE NAME --delete`."
        )
    return made


def _location_of(lake: Location | OpenLake) -> Location:
    """Return the folder or URL of a lake that may be open."""
    return lake._selections[0].log.storage.location if isinstance(lake, OpenLake) else lake


def _checked_state(state: CommitLog, log: CommitLog) -> CommitLog:
    """Return an earlier state of a lake, or raise `OutdatedError` if its data is gone.

    `log` must have caught up from that state. Files count as gone once they are condemned.
    """
    if any(other.commit == state.last_commit for other in log.tags.values()):
        return state
    condemned, lost = set(log.condemned[len(state.condemned) :]), []
    for key, stored in products_not_in(state, log):
        (run, product, number), folder = key, folder_of(state, key, stored)
        if stored.dropped and product == KEPT_RESULTS:
            continue
        used = {folder} if stored.dropped else folders_used(log.storage, product, folder)
        if used is None or not condemned.isdisjoint(used):
            lost.append(product_label(run, number, product))
    if lost:
        raise OutdatedError(
            f"Commit {state.last_commit} of {log.storage.location} cannot be tagged, since files "
            f"of {listing(lost, 4)} have been deleted. Tag a later commit, or the present state."
        )
    return state


def tags(lake: Location | OpenLake) -> dict[str, Tag]:
    """List the tags that a lake has now.

    Reads only the commit log.

    Parameters
    ----------
    lake
        The lake's folder or URL, or an open `Lake`.

    Returns
    -------
    dict of str to Tag
        Each tag by its name, oldest first.

    Examples
    --------
    >>> _ = cl.ingest("CAMELS", "drafts", run="CV_0", z=0, products="subfind", progress=False)
    >>> _ = cl.tag("drafts", "submitted")
    >>> list(cl.tags("drafts"))
    ['submitted']
    """
    return CommitLog.open(open_storage(_location_of(lake))).tags


def untag(lake: Location | OpenLake, name: str) -> Tag:
    """Remove a tag, so that `cl.gc` may delete the data that only it needs.

    The call itself deletes no data. Until a `cl.gc` or a drop does, the tag can be made again from
    its commit number.

    Parameters
    ----------
    lake
        The lake's folder or `s3://` URL, or an open `Lake`.
    name
        The tag's name.

    Returns
    -------
    Tag
        The tag that was removed.

    Raises
    ------
    MissingDataError
        If the lake has no such tag.

    Examples
    --------
    >>> _ = cl.ingest("CAMELS", "trial", run="CV_0", z=0, products="subfind", progress=False)
    >>> _ = cl.tag("trial", "draft")
    >>> cl.untag("trial", "draft").name, cl.tags("trial")
    ('draft', {})
    """
    log = CommitLog.open(open_for_writing(_location_of(lake)))
    removed = find_tag(log, name)
    log.remove_tag(removed)
    return removed
