"""`gc`: removing what killed writers left behind, and data that was replaced long ago."""

import functools
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta

from camels_lake.box.reader import Dependencies
from camels_lake.errors import (
    DamagedLakeError,
    StorageError,
    UsageError,
    check_flags,
    listing,
    refusing_unknown_options,
)
from camels_lake.results.caching.cache import Cache
from camels_lake.results.caching.cleanup import remove_dead_results
from camels_lake.results.dependencies import InputFinder, irreplaceable_boxes
from camels_lake.results.entries import box_name
from camels_lake.schema.products import WHOLE_RUN
from camels_lake.store.claims import CLAIMS, subject_of
from camels_lake.store.data_folders import Freed, NeededFiles, condemn_and_remove, list_data_folders
from camels_lake.store.leases import LAST_USES
from camels_lake.store.listing import LISTING
from camels_lake.store.log import TAGGED_CHECKPOINTS, CommitLog, RunKey
from camels_lake.store.states import tagged_states
from camels_lake.store.storage import FileEntry, Folder, Location, open_for_writing
from camels_lake.store.stored_products import StoredProduct, products_from_rows
from camels_lake.upkeep.listing_checks import repair_listing

DEFAULT_GRACE = "7d"
# The commit log does not protect temporary files or cached results, so only their age, in seconds,
# can show that nobody is still writing them.
_MIN_UNLOGGED_AGE = 3600
_LONGEST_DOWNLOAD = 86400  # seconds

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION = re.compile(r"(\d+(?:\.\d+)?) ?([smhd])|0")
# The temporary names under which small files are written, and scratch files.
_LEFTOVER = re.compile(
    r"\.(lake\.json|checkpoint\.msgpack|last-commit\.json)\.[0-9a-f]{12}"
    r"|log/\d{6}/\.\d{9}\.json\.[0-9a-f]{12}"
    r"|cache/[0-9a-f]{20}/\.[0-9a-f]{32}\.msgpack\.[0-9a-f]{12}"
    r"|scratch/tmp\w{8}"
    r"|(leases/used|(source|listing)(/[^/]+)*)/\.[^/]+\.[0-9a-f]{12}"
)
_FOLDERS_WITH_LEFTOVERS = "log", "cache", "scratch", "leases", "source", LISTING
_TAGGED_CHECKPOINT = re.compile(
    rf"{TAGGED_CHECKPOINTS}/\.?\d{{9}}-[0-9a-f]{{16}}\.msgpack(\.[0-9a-f]{{12}})?"
)
_DOWNLOAD_LOCK = re.compile(r"(scratch/download-[^/]+-[0-9a-f]{12})\.lock")


@refusing_unknown_options
def gc(
    lake: Location, *, grace: str | timedelta | int = DEFAULT_GRACE, dry_run: bool = False
) -> Freed:
    """Remove abandoned files, replaced data and stale cached results from a lake.

    The call lists the lake's files and reads its manifests, but reads no bulk data. Files that are
    not the lake's own, or that a tag needs, are never removed. Any `grace` is safe beside writers,
    but a writer whose unfinished data is removed starts that product again, and a reader whose
    replaced data is removed must reopen the lake.

    Parameters
    ----------
    lake
        The lake's folder or `s3://` URL.
    grace
        How long a file must have been unused before it is removed: a text such as "7d", "12h",
        "30m" or "45s", a `datetime.timedelta`, or 0. Cached results and temporary files always
        stay for at least an hour.
    dry_run
        If True, remove nothing, and only report what would be removed.

    Returns
    -------
    Freed
        The number of files and bytes removed, and notes on what was left alone.

    Raises
    ------
    DamagedLakeError
        If the commit log is damaged. Nothing is removed then.

    See Also
    --------
    drop_particles : Free data that is still in use, and keep its results.

    Examples
    --------
    >>> _ = cl.ingest("CAMELS", "gc-lake", run="CV_0", z=0, products="subfind", progress=False)
    >>> cl.gc("gc-lake", grace="12h").files
    0
    """
    check_flags({"dry_run": dry_run}, "dry_run")
    seconds, now = _grace_seconds(grace), time.time()
    log, freed = CommitLog.open(open_for_writing(lake)), Freed(dry_run)
    if problem := next(log.find_problems(), None):
        raise DamagedLakeError(f"{problem} The log says what is in use, so nothing was removed.")
    cutoff = now - max(seconds, _MIN_UNLOGGED_AGE)
    _remove_stale_results(log, cutoff, freed)
    if isinstance(log.storage, Folder):
        _remove_leftovers(log.storage, cutoff, freed)
    if log.entries and not dry_run:  # first, so that it never names a file that is gone
        with suppress(StorageError):  # the disk is full, which is no reason to free nothing
            repair_listing(log.copy())
    # With no grace period, remove everything unused, even if another machine's clock runs ahead.
    _remove_unused_data(log, now - seconds if seconds else float("inf"), freed)
    _remove_old_claims(log, cutoff, freed)
    _remove_untagged_checkpoints(log, cutoff, freed)
    freed.note_spared()
    if not dry_run:
        log.checkpoint()
        for state in tagged_states(log).values():
            state.checkpoint_for_tag()
    return freed


def _grace_seconds(grace: object) -> float:
    """Return a grace period, such as "7d" or a `timedelta`, in seconds.

    A negative time, or a number other than 0 without a unit, raises `UsageError`.
    """
    if isinstance(grace, timedelta) and grace >= timedelta():
        return grace.total_seconds()
    if match := _DURATION.fullmatch(str(grace).strip()):
        return float(match[1]) * _SECONDS_PER_UNIT[match[2]] if match[1] else 0
    raise UsageError(f"grace is a time with its unit, such as 7d, 12h or 30m, or 0; not {grace!r}.")


def _remove_unused_data(log: CommitLog, cutoff: float, freed: Freed) -> None:
    """Remove the data folders that nothing has used or written to since the Unix time `cutoff`.

    The files are counted in `freed`, and a dry run only counts them. Files that are not the lake's
    own are left, with a note. Raises `DamagedLakeError` if the lake has finished products but an
    empty log.
    """
    log_length, needed = log.entries, NeededFiles(log)
    needed.add(log.replaced_since(cutoff))
    needed.add(_current_products(log))
    folders, foreign = list_data_folders(log.storage, "data", needed.columns)
    for root in _kept_result_roots(log):
        folders += list_data_folders(log.storage, root, needed.columns)[0]
    if not log.entries:
        # A recent manifest may belong to a first ingestion that is about to commit.
        recent = time.time() - _MIN_UNLOGGED_AGE
        if any(file.modified < recent for folder in folders for file in folder.manifest_files):
            raise DamagedLakeError(
                f"{log.storage.location} has finished products but no log, so no data was removed. "
                "Restore log/ from a backup or, if its first ingestion was killed, run that again."
            )
    if foreign:
        freed.notes.append(f"Left alone, as not the lake's own: {listing(sorted(foreign), 4)}.")
    unneeded = (
        (folder.prefix, needed.unneeded_files(folder))
        for folder in folders
        if max(file.modified for file in folder.manifest_files + folder.bulk_files) < cutoff
    )
    condemn_and_remove(log, log_length, (pair for pair in unneeded if pair[1]), freed)


def _remove_old_claims(log: CommitLog, cutoff: float, freed: Freed) -> None:
    """Remove claims, and times of use of freed boxes, from before the Unix time `cutoff`.

    A claim that is in force is renewed all the time, so an old one is of a killed process.
    """
    freeable = {f"{LAST_USES}/{subject_of(*box)}" for box in log.freeable}
    files = (file for folder in (CLAIMS, LAST_USES) for file in log.storage.entries(folder))
    freed.remove(log.storage, [f for f in files if f.modified < cutoff and f.key not in freeable])


def _remove_untagged_checkpoints(log: CommitLog, cutoff: float, freed: Freed) -> None:
    """Remove the checkpoints of tags that are gone, if written before the Unix time `cutoff`."""
    tagged = {log.tagged_checkpoint_key(tag.commit) for tag in log.tags.values()}
    files = log.storage.entries(TAGGED_CHECKPOINTS)
    old = (f for f in files if f.modified < cutoff and _TAGGED_CHECKPOINT.fullmatch(f.key))
    freed.remove(log.storage, [file for file in old if file.key not in tagged])


def _current_products(log: CommitLog) -> Iterator[tuple[RunKey, str, StoredProduct]]:
    """Yield the run, the product's name and the log's record of everything that the lake stores."""
    for product, rows_by_run in log.product_rows.items():
        for run, rows in rows_by_run.items():
            for stored in products_from_rows(rows):
                yield run, product, stored


def _kept_result_roots(log: CommitLog) -> list[str]:
    """Return the folders to search for the data folders of kept results.

    A lake of format 1 also has its whole cache under `results/`, which `_remove_stale_results` has
    already listed. So there, only the suites' own subfolders are searched.
    """
    if not Cache.of(log, False, None).has_format1:
        return ["results"]
    return sorted({f"results/{suite}" for suite, _, _ in log.runs})


def _remove_stale_results(log: CommitLog, cutoff: float, freed: Freed) -> None:
    """Remove cached results from before the Unix time `cutoff` that are unreadable or outdated.

    Results of boxes whose data was dropped are spared, since they may be the only copies. What is
    removed is counted in `freed`.
    """
    boxes = {
        box_name(log.lake_id, run, number): (run, number)
        for run in log.runs
        for number in (WHOLE_RUN, *log.run_contents(run).scale_factors())
    }
    # Even unreadable results of these boxes are spared: a backup or another version may yet make
    # sense of them. The set is computed again only when the log has grown.
    spared_boxes = functools.lru_cache(1)(lambda entries: irreplaceable_boxes(log))

    inputs_of = functools.cache(InputFinder)

    def is_useless(box: str, dependencies: Dependencies | None) -> bool:
        """Return whether a result is unreadable, or fits neither the lake's data nor a tag's."""
        states = (s for s in (log, *tagged_states(log).values()) if boxes[box][0] in s.runs)
        return dependencies is None or all(
            inputs_of(state).is_stale(boxes[box], dependencies) for state in states
        )

    def can_remove(box: str, dependencies: Dependencies | None) -> bool:
        """Return whether a result is unreadable or outdated, and its box's data was not dropped.

        Before answering True, this reads the log's latest entries and checks again. A box of
        another lake gives False.
        """
        if box not in boxes:  # a box of another lake, which uses this one as its cache
            return False
        if box in spared_boxes(log.entries) or not is_useless(box, dependencies):
            return False
        log.catch_up()
        return box not in spared_boxes(log.entries) and is_useless(box, dependencies)

    for layout in Cache.of(log, False, None).layouts:
        remove_dead_results(log.storage, layout, cutoff, can_remove, freed)


def _remove_leftovers(storage: Folder, cutoff: float, freed: Freed) -> None:
    """Remove temporary files, scratch files and downloads from before the Unix time `cutoff`.

    Only a lake on disk has such files. A download must also be at least a day old. What is removed
    is counted in `freed`.
    """
    files = [file for folder in _FOLDERS_WITH_LEFTOVERS for file in storage.entries(folder)]
    for path in storage.root.glob(".*"):
        with suppress(OSError):
            files.append(FileEntry(path.name, path.stat().st_size, path.stat().st_mtime))
    freed.remove(storage, [f for f in files if f.modified < cutoff and _LEFTOVER.fullmatch(f.key)])
    # Downloaded files have their source's modification time, so the lock file gives their age.
    download_cutoff = min(cutoff, time.time() - _LONGEST_DOWNLOAD)
    for file in files:
        if file.modified < download_cutoff and (match := _DOWNLOAD_LOCK.fullmatch(file.key)):
            freed.remove(storage, [*storage.entries(match[1]), file], match[1])
