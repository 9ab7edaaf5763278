"""`python -m benchmarks.kills_of_drops`: kill racing drops and queries, and check the kept results.

In each round two processes compute results and drop their boxes. A third fills a small cache, and
so evicts. A fourth opened the lake before its source was corrected, and caches the old numbers
under the same keys. Each gets SIGKILL soon after a random one of its writes, beside a gc without
grace and a reader that verifies the lake. The source is a small synthetic one.

In every second round, a fifth process adds and removes tags, of the present state and of earlier
ones. Each tag that is left must then give the numbers of its state, without a cache.
"""

import random
import shutil
import tempfile
import warnings
from collections import Counter
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

import click
import dask
import numpy as np

import camels_lake as cl
from benchmarks.kills import (
    Victim,
    beside,
    check_listing,
    collect,
    end_threads,
    in_child,
    race,
    show_phases,
)
from benchmarks.moto_server import moto_bucket
from camels_lake.store.log import CommitLog
from camels_lake.store.states import open_state
from camels_lake.store.storage import open_storage

RUNS = [f"CV_{number}" for number in range(4)]
SIZES = 1, 40_000, 50_000  # numbers in a result: one fits in its record, and two are Zarr arrays
_CAP = 2_500_000  # bytes, which is less than all the results take
_MOST_WRITES = 120


def masses(box: cl.Box, size: int) -> np.ndarray:
    return np.resize(box.particles("gas", "Masses").Masses.values.astype(float), size)


def answer(lake: cl.Lake, run: str, size: int) -> np.ndarray:
    return lake.sel(run=run, z=0).apply(masses, np.empty(size), version=1, size=size).values


def compute_and_drop(lake: str, promises: Path, seed: int) -> None:
    """Write down what each drop says that it has kept."""
    for run in random.Random(seed).sample(RUNS, len(RUNS)):
        for size in SIZES:
            with suppress(cl.MissingDataError, cl.OutdatedError):  # the other was quicker
                answer(cl.open_lake(lake, cache_size=_CAP), run, size)
        with suppress(cl.UsageError, cl.DamagedLakeError):  # refusals, after an eviction
            for recipes in cl.drop_particles(lake, run=run).kept.values():
                with promises.open("a") as file:
                    file.write("".join(f"{run} {recipe}\n" for recipe in recipes))


def query(lake: cl.Lake, sizes: list[int]) -> None:
    for size in sizes:
        for run in RUNS:
            with suppress(cl.MissingDataError, cl.OutdatedError):
                answer(lake, run, size)


def tag_and_untag(lake: str, promises: Path, seed: int) -> None:
    """Write down the tags that must stay. The others are removed again."""
    chance = random.Random(seed)
    for number in range(12):
        at = chance.choice([None, chance.randrange(len(RUNS) - 1, 2 * len(RUNS))])
        with suppress(cl.OutdatedError):  # gc was quicker
            name = cl.tag(lake, f"tag-{number}", at=at).name
            if chance.random() < 0.7:
                cl.untag(lake, name)
                continue
            with promises.with_suffix(".tags").open("a") as file:
                file.write(f"{name}\n")
            with suppress(cl.MissingDataError):  # the box had been dropped
                answer(cl.open_lake(lake, at=name, cache_size=_CAP), RUNS[number % 4], SIZES[1])


def check_tags(lake: str, versions: list[dict[str, np.ndarray]], promises: Path) -> int:
    """Return how many tags there are. Each must give its own state's numbers, bit for bit."""
    tags, storage = cl.tags(lake), open_storage(lake)
    assert tags.keys() >= set(promises.with_suffix(".tags").read_text().split()), "a tag is lost"
    first = open_state(storage, len(RUNS) - 1)
    for name in tags:
        state, opened = open_state(storage, name), cl.open_lake(lake, at=name, cache=False)
        for key in state.runs:
            [stored], [original] = (log.stored_products(key).values() for log in (state, first))
            run, right = key[2], versions[stored.folder_id != original.folder_id][key[2]]
            sizes = list(SIZES)
            if stored.dropped:
                sizes = [kept.masses.size for kept in cl.kept_results(lake, run=run, at=name)]
            assert sizes, "a dropped box of a tag keeps nothing"
            for size in sizes:
                assert np.array_equal(answer(opened, run, size), np.resize(right, size)), name
    return len(tags)


def prepare(sources: list[Path], lake: str, part: int) -> None:
    cl.ingest(sources[part], lake, progress=False)


def verify(log: CommitLog) -> None:
    cl.verify(log.storage.location, progress=False)


def check(lake: str, versions: list[dict[str, np.ndarray]], promises: Path) -> tuple[int, int, int]:
    """Return how many boxes were dropped, results kept and tags left. Each must be right."""
    cl.gc(lake, grace=0)
    open_storage(lake).delete("cache")
    cl.verify(lake, progress=False)
    check_listing(CommitLog.open(open_storage(lake)))
    opened, found, right = cl.open_lake(lake), set(), versions[-1]
    dropped = [run for run in RUNS if opened.sel(run=run, z=0).index.dropped]
    for result in cl.kept_results(lake):
        values = result.masses.values
        assert np.array_equal(values, np.resize(right[result.run], len(values))), result.recipe
        assert np.array_equal(answer(opened, result.run, len(values)), values)
        found.add(f"{result.run} {result.recipe}")
    assert found >= set(promises.read_text().splitlines()), "a promised result is lost"
    assert {line.split()[0] for line in found} >= set(dropped), "a dropped box keeps nothing"
    tags = check_tags(lake, versions, promises)
    open_storage(lake).delete("")
    return len(dropped), len(found), tags


def _round(
    sources: list[Path], lake: str, promises: Path, chance: random.Random, tagging: bool
) -> list[str]:
    in_child(prepare, sources, lake, 0)
    # obstore does not survive a fork, so a child opens the lake.
    outdated = in_child(partial(cl.open_lake, cache_size=_CAP), lake)
    in_child(prepare, sources, lake, 1)
    promises.write_text("")
    promises.with_suffix(".tags").write_text("")
    works = [
        partial(compute_and_drop, lake, promises, chance.randrange(10**6)),
        partial(compute_and_drop, lake, promises, chance.randrange(10**6)),
        lambda: query(cl.open_lake(lake, cache_size=_CAP), [60_000 + n for n in range(20)]),
        partial(query, outdated, [*SIZES] * 20),
    ]
    if tagging:
        works.append(partial(tag_and_untag, lake, promises, chance.randrange(10**6)))
    with beside(collect, lake, 1, Counter()), beside(verify, lake, 0.2, Counter()):
        return race([Victim(work, chance.randint(1, _MOST_WRITES)) for work in works])


@click.command(help=__doc__)
@click.option("--s3", is_flag=True, help="Use a bucket of moto, on loopback.")
@click.option("--rounds", default=50, show_default=True)
@click.option("--seed", default=0, show_default=True)
def main(s3: bool, rounds: int, seed: int) -> None:
    dask.config.set(scheduler="sync")
    warnings.simplefilter("ignore", RuntimeWarning)  # that a result did not fit in the cache
    with tempfile.TemporaryDirectory() as work, moto_bucket() if s3 else nullcontext(work) as place:
        sources = [Path(work, name) for name in ("first", "corrected")]
        for number, source in enumerate(sources):
            boxes = {"particles": 8, "products": "snapshot", "twins": False, "tracers": False}
            cl.synthetic.write_archive(source, runs=RUNS, fields="Masses", seed=number, **boxes)
        clean, versions = f"{work}/clean", []
        for part in range(len(sources)):
            prepare(sources, clean, part)
            boxes = {run: cl.open_lake(clean).sel(run=run, z=0).box() for run in RUNS}
            versions.append({run: masses(box, box.count("gas")) for run, box in boxes.items()})
        answer(cl.open_lake(clean), RUNS[0], SIZES[-1])  # which loads the modules and kernels
        shutil.rmtree(clean)
        end_threads()
        landed, totals, chance = Counter[str](), np.zeros(3, int), random.Random(seed)
        for number in range(rounds):
            lake, promises = f"{place}/{number}", Path(work, "promises")
            landed.update(_round(sources, lake, promises, chance, number % 2 == 1))
            totals += in_child(check, lake, versions, promises)
    click.echo(
        f"{rounds} rounds, {landed.total()} kills: {totals[0]} boxes were dropped and "
        f"{totals[1]} results kept. Each was whole and right, and none that was promised is lost. "
        f"{totals[2]} tags gave the numbers of their states."
    )
    show_phases(landed)


if __name__ == "__main__":
    main()
