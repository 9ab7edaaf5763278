"""`python -m benchmarks.kills`: kill racing writers, run again, and compare with a clean lake.

Each round starts four writers on a new lake, beside a reader and a gc without grace. Each writer
gets SIGKILL soon after a randomly chosen one of its writes. The source is a small synthetic one.

This process forks all the others, so that imports and kernels are paid for once. It must therefore
never use obstore, and has no thread of ours left when it forks.
"""

import functools
import json
import multiprocessing
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import click
import msgspec

import camels_lake as cl
from benchmarks.moto_server import moto_bucket
from camels_lake.ingestion.conversion import dispatch
from camels_lake.results.caching import eviction
from camels_lake.results.caching.cache import Cache
from camels_lake.results.kept_results.writing import KeepPlan
from camels_lake.runtime import threads
from camels_lake.schema.products import KEPT_RESULTS, MEMBERS, SNAPSHOT
from camels_lake.store import storage
from camels_lake.store.log import CommitLog
from camels_lake.store.manifest import read_snapshot_manifest, read_table_manifest
from camels_lake.store.stored_products import data_folder_path

_FORK = multiprocessing.get_context("fork")
_SHEETS = ["subfind", "rockstar", "sublink", "consistent_trees"]
# A writer has several threads. A kill counts for the first of these that any of them is in.
_PHASES: dict[str, list[tuple[Any, str]]] = {
    "writing the checkpoint": [(CommitLog, "checkpoint")],
    "writing the listing": [(CommitLog, "_write_listing")],
    "tagging": [(CommitLog, "add_tag"), (CommitLog, "remove_tag")],
    "committing": [(CommitLog, "_append")],
    "evicting": [(eviction._CacheInventory, "_evict_next")],
    "copying kept results": [(KeepPlan, "_commit_box")],
    "caching a result": [(Cache, "_store_in")],
    "deleting": [(k, n) for k in (storage.Folder, storage.Bucket) for n in ("delete", "remove")],
    "writing data": [(storage.Folder, "write"), (storage.Bucket, "write")],
    "converting or flushing": [(dispatch, "convert")],
}
_LONGEST_ROUND = 600


def write_source(source: Path) -> None:
    """Two outputs of one run with catalogs and trees, and a run whose snapshots link to those."""
    options: dict[str, Any] = {"particles": 8, "pieces": 2, "twins": False, "tracers": False}
    products, fields = [SNAPSHOT, *_SHEETS], ["Masses", "ParticleIDs"]
    cl.synthetic.write_archive(
        source, snapshots=[89, 90], products=products, fields=fields, **options
    )
    [run] = source.glob("Sims/*/*/CV/CV_0")
    run.with_name("CV_1").symlink_to(run)


def write(role: int, source: Path, lake: str) -> None:
    """Each writer takes another way to the same lake."""
    ingest = functools.partial(cl.ingest, source, lake, progress=False)
    if role == 1:
        ingest(fields="mass")
    elif role == 2:
        ingest(products=_SHEETS)
    elif role == 3:
        ingest(snapshot=90, products=SNAPSHOT)
        cl.drop_particles(lake, snapshot=90, force=True)
    ingest()


class Victim:
    """A writer that shows its parent what it is doing."""

    def __init__(self, work: Callable[[], object], writes: int) -> None:
        self.last_write = writes
        self._writes, self._inside = _FORK.RawValue("i"), _FORK.RawArray("i", len(_PHASES))
        self.process = _FORK.Process(target=self._run, args=(work,))
        self.process.start()

    def _run(self, work: Callable[[], object]) -> None:
        lock = threading.Lock()

        def watched(function: Callable[..., Any], phase: int) -> Callable[..., Any]:
            def call(*args: Any, **options: Any) -> Any:
                with lock:
                    self._writes.value += 1
                    self._inside[phase] += 1
                try:
                    return function(*args, **options)
                finally:
                    with lock:
                        self._inside[phase] -= 1

            return call

        for phase, functions in enumerate(_PHASES.values()):
            for owner, name in functions:
                setattr(owner, name, watched(getattr(owner, name), phase))
        work()

    @property
    def writes(self) -> int:
        return self._writes.value

    @property
    def phase(self) -> str:
        inside = (name for name, count in zip(_PHASES, self._inside, strict=True) if count)
        return next(inside, "planning, or between steps")


def _each_time(step: Callable[[CommitLog], None], lake: str, pause: float, count: Any) -> None:
    while True:
        if (log := CommitLog.find(storage.open_storage(lake))) and log.runs:
            step(log)
            count.value += 1
            time.sleep(random.uniform(0, pause))
        time.sleep(0.2)


def collect(log: CommitLog) -> None:
    cl.gc(log.storage.location, grace=0)


def read(log: CommitLog) -> None:
    """Every byte of a product must be there; so must a box, or else it says why not."""
    lake, product = log.storage.location, random.choice(list(log.product_rows))
    cl.verify(lake, products=SNAPSHOT if product == MEMBERS else product, progress=False)
    with suppress(cl.OutdatedError, cl.MissingDataError):
        box = cl.open_lake(lake, cache=False).sel(run="CV_1", snapshot=90).box()
        assert len(box.particles("dm", "Coordinates").Coordinates) == 8**3


def check_listing(log: CommitLog) -> None:
    """The listing must name the present version of every product that has data, and no other."""
    listed = {
        json.loads(bytes(log.storage.read(file.key) or b""))["folder"]
        for file in log.storage.entries("listing")
        if file.key.endswith(".json")
    }
    stored = ((key, log.stored_product(*key)) for key in log.product_keys())
    folders = {
        data_folder_path(log.runs[run], number, unit.folder_id, product)
        for (run, product, number), unit in stored
        if unit and not unit.dropped and product != KEPT_RESULTS
    }
    assert listed == folders, f"the listing is wrong about {sorted(listed ^ folders)}"


def rerun(source: Path, lake: str) -> dict[object, object]:
    """Finish the lake, check it against its source, and give all that it holds."""
    cl.ingest(source, lake, progress=False)
    check_listing(CommitLog.open(storage.open_storage(lake)))  # before gc, which would repair it
    cl.gc(lake, grace=0)
    cl.verify(lake, source, progress=False)
    log, named = CommitLog.open(storage.open_storage(lake)), set()
    contents: dict[object, object] = dict(log.runs.items())
    for product, runs in log.product_rows.items():
        for run, unit in (
            (key, u) for key in runs for u in log.stored_products(key, product).values()
        ):
            prefix = data_folder_path(log.runs[run], unit.snapshot, unit.folder_id, product)
            manifest: Any = (
                read_snapshot_manifest if product == SNAPSHOT else read_table_manifest
            )(log.storage, prefix)
            if product == SNAPSHOT:
                tables = {kind: table.arrays for kind, table in manifest.tables.items()}
            else:
                tables = {name: sheet.fields for name, sheet in manifest.tables.items()}
            values = {(t, n): c.fingerprint for t in tables for n, c in tables[t].items()}
            # That of a membership is made of the names of attempts, which are random.
            signature = "" if product == MEMBERS else unit.signature
            # So is this, for a snapshot that began with only some fields.
            content_id = "" if product == SNAPSHOT else unit.content_id
            summary = msgspec.structs.replace(
                unit, folder_id="", signature=signature, content_id=content_id
            )
            contents[run, product, unit.snapshot] = summary, manifest.header, values
            named |= manifest.shard_sizes.keys()
    shards = {file.key for file in log.storage.entries("data") if "/c." in file.key}
    assert shards == named, f"gc left {sorted(shards - named)}"
    return contents


@contextmanager
def beside(
    step: Callable[[CommitLog], None], lake: str, pause: float, tally: Counter
) -> Iterator[None]:
    count = _FORK.RawValue("i")
    process = _FORK.Process(target=_each_time, args=(step, lake, pause, count))
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()
    assert process.exitcode == -signal.SIGKILL, f"{step.__name__} failed"
    tally[step.__name__] += count.value


def race(victims: list[Victim]) -> list[str]:
    """Kill each writer once it has made its last write. Returns where the kills landed."""
    deadline = time.monotonic() + _LONGEST_ROUND
    try:
        while alive := [victim for victim in victims if victim.process.is_alive()]:
            assert time.monotonic() < deadline, "a writer hangs"
            time.sleep(random.uniform(0, 0.004))
            for victim in alive:
                if victim.writes >= victim.last_write:
                    victim.process.kill()
    finally:
        for victim in victims:
            victim.process.kill()
            victim.process.join()
    assert {v.process.exitcode for v in victims} <= {0, -signal.SIGKILL}, "a writer failed"
    return [victim.phase for victim in victims if victim.process.exitcode]


def in_child(work: Callable[..., Any], *args: Any) -> Any:
    with _FORK.Pool(1) as child:
        return child.apply_async(work, args).get(_LONGEST_ROUND)


def _warm_up(source: Path, lake: Path) -> None:
    """Load modules and kernels, then end the threads that did so."""
    cl.ingest(source, lake, progress=False)
    read(CommitLog.open(storage.Folder(lake)))
    end_threads()


def end_threads() -> None:
    for pool in (threads._pool, storage._flushers):
        pool().shutdown()
        pool.cache_clear()
    for thread in threading.enumerate():
        if thread.name.startswith("camels-lake"):
            thread.join()


def campaign(folder: Path, place: str, rounds: int, seed: int, minutes: float) -> None:
    source, chance = folder / "source", random.Random(seed)
    in_child(write_source, source)
    clean = in_child(rerun, source, str(folder / "clean"))
    _warm_up(source, folder / "warm")
    start = time.monotonic()
    alone = Victim(functools.partial(write, 0, source, f"{place}/alone"), sys.maxsize)
    race([alone])
    pause, start = 2 * (time.monotonic() - start), time.monotonic()
    landed: Counter[str] = Counter()
    tally: Counter[str] = Counter()
    while tally["rounds"] < rounds and time.monotonic() - start < 60 * minutes:
        lake = f"{place}/{tally['rounds']}"
        with beside(collect, lake, pause, tally), beside(read, lake, pause, tally):
            ends = [chance.randint(1, alone.writes) for _ in range(4)]
            writers = (functools.partial(write, role, source, lake) for role in range(4))
            landed.update(race(list(map(Victim, writers, ends))))
        contents, condemned = in_child(_finish, source, lake)
        different = [key for key in clean | contents if clean.get(key) != contents.get(key)]
        assert not different, f"{lake} differs from a clean lake in {different}"
        tally.update(rounds=1, condemned=condemned)
    click.echo(
        f"{tally['rounds']} rounds, {landed.total()} kills: every lake verified and equalled a "
        f"clean one. Beside the writers, {tally['collect']} runs of gc and the drops condemned "
        f"{tally['condemned']} attempts, and a reader checked the lake {tally['read']} times."
    )
    show_phases(landed)


def show_phases(landed: Counter[str]) -> None:
    for phase, count in landed.most_common():
        click.echo(f"{count:6} while {phase}")


def _finish(source: Path, lake: str) -> tuple[dict[object, object], int]:
    where = storage.open_storage(lake)
    history = CommitLog(where, "")
    history.catch_up()
    contents = rerun(source, lake)
    where.delete("")
    return contents, len(history.condemned)


@click.command(help=__doc__)
@click.option("--s3", is_flag=True, help="Use a bucket of moto, on loopback.")
@click.option("--rounds", default=100, show_default=True)
@click.option("--minutes", default=float("inf"), help="Start no round after this time.")
@click.option("--seed", default=0, show_default=True)
@click.option("--folder", type=click.Path(exists=True), help="Where to work. Default: TMPDIR.")
def main(s3: bool, rounds: int, minutes: float, seed: int, folder: str | None) -> None:
    with (
        tempfile.TemporaryDirectory(dir=folder) as work,
        moto_bucket() if s3 else nullcontext(work) as place,
    ):
        campaign(Path(work), place, rounds, seed, minutes)


if __name__ == "__main__":
    main()
