"""`gc`: removing what killed writers left behind, and what was replaced long ago."""

import functools
import re
import time
from contextlib import suppress
from datetime import timedelta

from camels_lake.box.reader import Dependencies
from camels_lake.errors import DamagedLakeError, UsageError, check_flags, listing
from camels_lake.results.caching.cache import Cache
from camels_lake.results.caching.cleanup import remove_dead_results
from camels_lake.results.dependencies import InputFinder, irreplaceable_boxes
from camels_lake.results.entries import box_name
from camels_lake.schema.products import WHOLE_RUN
from camels_lake.store.data_folders import Freed, NeededFiles, condemn_and_remove, list_data_folders
from camels_lake.store.log import CommitLog
from camels_lake.store.storage import FileEntry, Folder, Location, open_for_writing
from camels_lake.store.stored_products import products_from_rows

DEFAULT_GRACE = "7d"
# The log does not guard drafts and results, so only their age can tell that nobody is at them.
_LEAST_UNGUARDED_AGE = 3600
_LONGEST_DOWNLOAD = 86400

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION = re.compile(r"(\d+(?:\.\d+)?) ?([smhd])|0")
_LEFTOVER = re.compile(
    r"\.(lake\.json|checkpoint\.msgpack|last-commit\.json)\.[0-9a-f]{12}"
    r"|log/\d{6}/\.\d{9}\.json\.[0-9a-f]{12}"
    r"|cache/[0-9a-f]{20}/\.[0-9a-f]{32}\.msgpack\.[0-9a-f]{12}"
    r"|scratch/tmp\w{8}"
)
_DOWNLOAD_LOCK = re.compile(r"(scratch/download-[^/]+-[0-9a-f]{12})\.lock")


def gc(
    lake: Location, *, grace: str | timedelta | int = DEFAULT_GRACE, dry_run: bool = False
) -> Freed:
    """Remove abandoned attempts, replaced data and stale cached results, once `grace` has passed.

    `grace` is such as "7d", "12h", "30m" or 0. Any is safe beside writers, but one whose attempt
    is removed starts it again, and a reader whose data is removed must reopen the lake.
    Removes nothing if the log is damaged, and never a file that is not the lake's own.
    """
    check_flags({"dry_run": dry_run}, "dry_run")
    seconds, now = _grace_seconds(grace), time.time()
    log, freed = CommitLog.open(open_for_writing(lake)), Freed(dry_run)
    if problem := next(log.find_problems(), None):
        raise DamagedLakeError(f"{problem} The log says what is in use, so nothing was removed.")
    before = now - max(seconds, _LEAST_UNGUARDED_AGE)
    _remove_stale_results(log, before, freed)
    if isinstance(log.storage, Folder):
        _remove_leftovers(log.storage, before, freed)
    # Without a grace, no difference between two machines' clocks may spare anything.
    _remove_unused_data(log, now - seconds if seconds else float("inf"), freed)
    if not dry_run:
        log.checkpoint()
    return freed


def _grace_seconds(grace: object) -> float:
    if isinstance(grace, timedelta) and grace >= timedelta():
        return grace.total_seconds()
    if match := _DURATION.fullmatch(str(grace).strip()):
        return float(match[1]) * _SECONDS[match[2]] if match[1] else 0
    raise UsageError(f"grace is a time with its unit, such as 7d, 12h or 30m, or 0; not {grace!r}.")


def _remove_unused_data(log: CommitLog, before: float, freed: Freed) -> None:
    since, needs = log.entries, NeededFiles(log)
    needs.add(log.replaced_since(before))
    current = [(run, p, rows) for p, held in log.product_rows.items() for run, rows in held.items()]
    needs.add(
        (run, product, unit) for run, product, rows in current for unit in products_from_rows(rows)
    )
    attempts, foreign = list_data_folders(log.storage, "data", needs.columns)
    attempts += list_data_folders(log.storage, "results", needs.columns)[0]
    settled = time.time() - _LEAST_UNGUARDED_AGE
    if not log.entries and any(
        file.modified < settled for a in attempts for file in a.manifest_files
    ):
        raise DamagedLakeError(
            f"{log.storage.location} has finished units but no log, so no data was removed. "
            "Restore log/ from a backup or, if its first ingestion was killed, run that again."
        )
    if foreign:
        freed.notes.append(f"Left alone, as not the lake's own: {listing(sorted(foreign), 4)}.")
    old = (
        a
        for a in attempts
        if max(file.modified for file in a.manifest_files + a.bulk_files) < before
    )
    condemn_and_remove(
        log, since, ((attempt.prefix, needs.unneeded_files(attempt)) for attempt in old), freed
    )


def _remove_stale_results(log: CommitLog, before: float, freed: Freed) -> None:
    boxes = {
        box_name(log.lake_id, run, number): (run, number)
        for run in log.runs
        for number in (WHOLE_RUN, *log.run_contents(run).scale_factors())
    }
    # Even what is unreadable: a backup or another version may yet make sense of it.
    spared = functools.lru_cache(1)(lambda entries: irreplaceable_boxes(log))

    inputs = InputFinder(log)

    def is_useless(box: str, reads: Dependencies | None) -> bool:
        return reads is None or inputs.is_stale(boxes[box], reads)

    def is_dead(box: str, reads: Dependencies | None) -> bool:
        if box not in boxes:  # of another lake, which keeps its results here
            return False
        if box in spared(log.entries) or not is_useless(box, reads):
            return False
        log.catch_up()
        return box not in spared(log.entries) and is_useless(box, reads)

    for layout in Cache.of(log, False, None).layouts:
        remove_dead_results(log.storage, layout, before, is_dead, freed)


def _remove_leftovers(storage: Folder, before: float, freed: Freed) -> None:
    """Drafts of small files, scratch files and downloads. An object store has none."""
    files = [file for folder in ("log", "cache", "scratch") for file in storage.entries(folder)]
    for path in storage.root.glob(".*"):
        with suppress(OSError):
            files.append(FileEntry(path.name, path.stat().st_size, path.stat().st_mtime))
    freed.remove(storage, [f for f in files if f.modified < before and _LEFTOVER.fullmatch(f.key)])
    # Downloaded files bear their source's time, so it is the lock that dates them.
    for lock in (f for f in files if f.modified < min(before, time.time() - _LONGEST_DOWNLOAD)):
        if match := _DOWNLOAD_LOCK.fullmatch(lock.key):
            freed.remove(storage, [*storage.entries(match[1]), lock], match[1])
