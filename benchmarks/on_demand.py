"""`python -m benchmarks.on_demand`: a lake that fills itself, from nginx behind a slow link.

Every request is delayed by 50 ms, all share 20 MB/s, and camels_lake has its default limits. The
files are synthetic, with all of IllustrisTNG's fields. Each query starts from an empty lake.
"""

import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import click
import h5py

from benchmarks import tng_files
from benchmarks.arena import Arena
from benchmarks.nginx import NO_FAULTS, Faults, Request, serving
from benchmarks.report import Run, alike, exit_if_answers_differed
from benchmarks.scale import RUNS
from benchmarks.shapes import SHAPES
from camels_lake.errors import byte_size
from camels_lake.synthetic.layout import ArchiveLayout
from camels_lake.synthetic.parameters import table_row
from camels_lake.synthetic.run_sets import TNG, find_run_set
from camels_lake.synthetic.writers.parameter_tables import write_parameters

_HEADING = "Case", "camels_lake", "Requests", "Bytes", "Plain download", "Agreement"
_Cells = tuple[str, str, str, str, str, str]
_SMALL_BOX = 24  # particles on a side
_BOXES_KEPT = 10


def _run_folder(root: Path, tree: str, number: int) -> Path:
    return root / tree / TNG / "L50n512" / "SB35" / f"SB35_{number}"


def _files(root: Path) -> list[Path]:
    return sorted(root.rglob("*.hdf5"))


def _size(root: Path) -> int:
    return sum(path.stat().st_size for path in _files(root))


def _seconds(run: Run) -> str:
    return f"{run.seconds:.3g} s"


def _requests(requests: list[Request]) -> str:
    per_file = Counter(request.path for request in requests if request.path.endswith(".hdf5"))
    others = f"{len(requests) - per_file.total():,} listings and tables"
    if not per_file:
        return others
    mean, most = per_file.total() / len(per_file), max(per_file.values())
    return f"{mean:.2f} a file (at most {most}), and {others}"


def _bytes(requests: list[Request], whole: int = 0, of: str = "the files") -> str:
    size = sum(request.bytes for request in requests)
    return f"{byte_size(size)}, {size / whole:.3f} of {of}" if whole else byte_size(size)


@dataclass
class Bench:
    arena: Arena
    particles: int
    halos: int
    catalogs: int
    boxes: int

    def archive(self, name: str, write: Callable[[Path], object]) -> Path:
        root = self.arena.work / f"on-demand-{name}"
        if not (ready := root.with_name(f"{root.name}.ready")).exists():
            shutil.rmtree(root, ignore_errors=True)
            write(root)
            ready.touch()
        return root

    @cached_property
    def tiny(self) -> Path:
        def write(root: Path) -> None:
            tng_files.write_snapshot(_run_folder(root, "Sims", 0), 16, pieces=2)
            tng_files.write_catalog(_run_folder(root, "FOF_Subfind", 0), 1000, pieces=2)

        return self.archive("tiny", write)

    def catalog_set(self, count: int, pieces: int, storage: dict | None = None) -> Path:
        def write(root: Path) -> None:
            for run in range(count):
                folder = _run_folder(root, "FOF_Subfind", run)
                tng_files.write_catalog(
                    folder, self.halos, pieces=pieces, seed=run, storage=storage
                )

        kind = "gzip" if storage else "plain"
        return self.archive(f"catalogs-{count}-{self.halos}-{pieces}-{kind}", write)

    def served(
        self, root: Path, job: str, faults: Faults = NO_FAULTS, **options: object
    ) -> tuple[Run, list[Request]]:
        with serving(root, faults=faults) as nginx:
            run = self.arena.run("on_demand", job, url=nginx.url, warm_up=self.tiny, **options)
            return run, nginx.take_requests()

    def agreement(self, ours: Run, root: Path, statistic: str, fields: object) -> str:
        """With a lake that was ingested from the disk."""
        local = self.arena.run(
            "on_demand", "ingested", archive=root, statistic=statistic, fields=fields
        )
        return alike(ours, local._replace(answer={"value": local.answer["value"]}), 1e-6)

    def against_download(self, ours: Run, root: Path) -> str:
        listed = self.arena.work / "paths.txt"
        listed.write_text("\n".join(str(path.relative_to(root)) for path in _files(root)))
        peer, _ = self.served(root, "download", paths=listed)
        assert peer.answer["bytes"] == _size(root)
        return f"{_seconds(peer)}: ours is {peer.seconds / ours.seconds:.1f}x sooner"

    def mass_functions(
        self, case: str, root: Path, *, download: bool = False, faults: Faults = NO_FAULTS
    ) -> _Cells:
        ours, requests = self.served(root, "query", faults, statistic="mass_function")
        peer = self.against_download(ours, root) if download else ""
        same = self.agreement(ours, root, "mass_function", ["GroupMass", "GroupLenType"])
        return case, _seconds(ours), _requests(requests), _bytes(requests, _size(root)), peer, same


def _write_all_runs(root: Path) -> None:
    """The three sets' tables, and run folders that are links to one."""
    tng_files.write_snapshot(folder := root / "run", 8, pieces=2)
    for name in ("SB35", "CV", "1P"):
        runs = [run for run in RUNS if run.startswith(name)]
        run_set = find_run_set(TNG, runs[0])
        layout = ArchiveLayout(root, run_set, "L50n512")
        write_parameters(layout, {run: table_row(run_set, run, 0) for run in runs})
        for run in runs:
            layout.run_folder("snapshot", run).symlink_to(folder)


def opening(bench: Bench) -> Iterator[_Cells]:
    root, lake = bench.archive("runs", _write_all_runs), bench.arena.work / "on-demand-lake"
    shutil.rmtree(lake, ignore_errors=True)
    with serving(root) as nginx:
        for time in ("the first time", "again"):
            run = bench.arena.run(
                "on_demand", "opening", url=nginx.url, lake=lake, warm_up=bench.tiny
            )
            requests = nginx.take_requests()
            case = f"Opening {run.answer['runs']:,} runs and building a sweep, {time}"
            yield case, _seconds(run), _requests(requests), _bytes(requests), "", ""


def _needed_bytes(root: Path) -> int:
    """The stored bytes of all positions and masses."""
    size = 0
    for path in _files(root):
        with h5py.File(path) as file:
            names = (f"{group}/{name}" for group in file for name in ("Coordinates", "Masses"))
            size += sum(file[name].id.get_storage_size() for name in names if name in file)
    return size


def spectrum(bench: Bench) -> Iterator[_Cells]:
    root = bench.archive(
        f"snapshot-{bench.particles}",
        lambda root: tng_files.write_snapshot(_run_folder(root, "Sims", 0), bench.particles),
    )
    ours, requests = bench.served(root, "query", statistic="spectrum")
    yield (
        f"P(k) of 2 x {bench.particles}³ in 16 pieces, {byte_size(_size(root))}",
        _seconds(ours),
        _requests(requests),
        _bytes(requests, _needed_bytes(root), "its columns"),
        bench.against_download(ours, root),
        bench.agreement(ours, root, "spectrum", "mass"),
    )


def pieces(bench: Bench) -> Iterator[_Cells]:
    case = f"Mass functions of {bench.catalogs} catalogs in 16 pieces"
    yield bench.mass_functions(case, bench.catalog_set(bench.catalogs, 16))


def single_files(bench: Bench) -> Iterator[_Cells]:
    root = bench.catalog_set(bench.catalogs, 1)
    case = f"Mass functions of {bench.catalogs} catalogs in one file each, {byte_size(_size(root))}"
    yield bench.mass_functions(case, root, download=True)


def faults(bench: Bench) -> Iterator[_Cells]:
    root = bench.catalog_set(2, 16, tng_files.AREPO_FILTERS)
    yield bench.mass_functions("Mass functions of 2 gzip catalogs in 16 pieces", root)
    case = "The same with 429, 503 and dropped connections"
    yield bench.mass_functions(case, root, faults=Faults(23, 17, 400_000))


def size_limit(bench: Bench) -> Iterator[_Cells]:
    def write(root: Path) -> None:
        for run in range(bench.boxes):
            folder = _run_folder(root, "Sims", run)
            tng_files.write_snapshot(folder, _SMALL_BOX, pieces=1, seed=run, storage=None)

    root, options = bench.archive(f"boxes-{bench.boxes}", write), {"statistic": "small_spectrum"}
    masses = bench.arena.run("on_demand", "ingested", archive=root, fields="mass", **options)
    box = int(masses.answer["box_bytes"])
    ours, requests = bench.served(root, "limited_sweep", max_size=_BOXES_KEPT * box, **options)
    yield (
        f"P(k) of {bench.boxes} boxes of 2 x {_SMALL_BOX}³, with `max_size` of {_BOXES_KEPT}",
        f"{_seconds(ours)}; at most {ours.answer['peak'] / box:.1f} boxes of particles on disk, "
        f"and {byte_size(int(ours.answer['metadata']) // bench.boxes)} of metadata for each box",
        _requests(requests),
        _bytes(requests, _size(root)),
        "",
        bench.agreement(ours, root, "small_spectrum", None),
    )


ROWS = {row.__name__: row for row in (opening, spectrum, pieces, single_files, faults, size_limit)}


@click.command()
@click.argument("rows", nargs=-1, type=click.Choice(list(ROWS)))
@click.option("--particles", default=256, help="On a side, in the snapshot of `spectrum`.")
@click.option("--halos", default=80_000, help="In each catalog.")
@click.option("--catalogs", default=64)
@click.option("--boxes", default=200, help="In the sweep of `size_limit`.")
@click.option("--work", type=click.Path(path_type=Path), default=Path(__file__).parent / ".work")
def main(rows: tuple[str, ...], work: Path, **sizes: int) -> None:
    """Print a Markdown table of some ROWS, or of all. The files take 13 GB, and are kept."""
    os.environ["no_proxy"] = "127.0.0.1"
    for name in ("CAMELS_LAKE_CONNECTIONS", "CAMELS_LAKE_REQUESTS_PER_SECOND"):
        os.environ.pop(name, None)
    work.mkdir(parents=True, exist_ok=True)
    bench = Bench(Arena(work.absolute(), SHAPES["256"], repeats=1), **sizes)
    click.echo(f"| {' | '.join(_HEADING)} |\n{'|---' * len(_HEADING)}|")
    for name in rows or ROWS:
        for cells in ROWS[name](bench):
            click.echo(f"| {' | '.join(cells)} |")
    exit_if_answers_differed()


if __name__ == "__main__":
    main()
