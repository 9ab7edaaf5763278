"""Job files: what they refuse, how they divide, wait and retry, and the statistics they keep."""

import errno
import json
import os
import pickle
import shutil
import time

import pytest
import xarray as xr
from click.testing import CliRunner

import camels_lake as cl
from camels_lake.cli import main
from camels_lake.errors import outlook_of
from camels_lake.ingestion.request import SourceRun
from camels_lake.jobs import job_pass
from camels_lake.jobs.parts import JobPart, parse_part
from camels_lake.results.statistics.statistic import BoundStatistic
from camels_lake.store.storage import Folder
from tests.helpers.paths import ROOT

JOBS = ROOT / "ingest"
RUNS = ["CV_0", "SB35_0", "SB35_1", "1P_p3_1", "1P_p4_1"]
SPECTRA = '[[statistics]]\nname = "power_spectrum"\nmesh = 8\nof = ["hydro", "nbody"]\n'
MASSES = 'z = 0\nproducts = "snapshot"\nfields = "mass"\n'


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """Return a small synthetic release, whose files are too old to be still arriving."""
    root = tmp_path_factory.mktemp("archive")
    products = ["snapshot", "subfind", "sublink", "sfr"]
    cl.synthetic.write_archive(
        root, runs=RUNS, snapshots=[60, 90], particles=8, pieces=2, products=products
    )
    for path in root.rglob("*"):
        os.utime(path, (1e9, 1e9))
    return root


@pytest.fixture
def job(tmp_path, archive):
    """Return a function that writes a job file with the given extra text, and returns its path."""

    def write(text="", source=archive):
        path = tmp_path / "job.toml"
        path.write_text(f'source = "{source}"\nlake = "lake"\n{text}')
        return path

    return write


@pytest.fixture
def own_copy(tmp_path, archive):
    """Return a copy of the synthetic release that the test may change."""
    return shutil.copytree(archive, tmp_path / "copy")


@pytest.fixture
def pauses(monkeypatch):
    """Replace the job's clock, and return the list of its pauses in seconds.

    Each function put into the list's `then` is called in place of one pause.
    """

    class Clock(list):
        then = ()

        def monotonic(self):
            return sum(self)

        def sleep(self, seconds):
            for act in self.then[len(self) : len(self) + 1]:
                act()
            self.append(seconds)

    monkeypatch.setattr("camels_lake.jobs.run.time", clock := Clock())
    return clock


def command(*arguments):
    """Run `camels-lake ingest` with the given arguments, and return its exit code and output."""
    result = CliRunner().invoke(main, ["ingest", *map(str, arguments)], catch_exceptions=False)
    return result.exit_code, result.output


def labels_with(report, *actions):
    """Return the sorted names, without suite and volume, of the outcomes with the given actions."""
    return sorted(o.unit.split(maxsplit=2)[2] for o in report.outcomes if o.action in actions)


def forbid_computing(monkeypatch):
    """Make the test fail if any statistic is computed, and not read from a cache."""
    monkeypatch.setattr(BoundStatistic, "compute", lambda *_: pytest.fail("It was not cached."))


@pytest.mark.parametrize("name", sorted(path.name for path in JOBS.glob("*.toml")))
@pytest.mark.slow
def test_shipped_jobs_run(name, archive, lake_root, monkeypatch):
    # Should overriding the source ever break, the release must still not be contacted.
    monkeypatch.delattr("camels_lake.runtime.http.WebTree._send")
    run = "SB35_0" if name.startswith("sb35") else "CV_0"
    code, output = command("--job", JOBS / name, archive, lake_root, "--run", run)
    assert code == 0, output
    assert list(cl.open_lake(lake_root).index.run.values) == [run]
    assert not cl.run_job(JOBS / name, archive, lake_root, run=run, log=None).done


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("snapshots = 90", "Did you mean 'snapshot'"),
        ('products = ["subfin"]', "Did you mean 'subfind'"),
        ("[cluster]\nworker = 2", "Did you mean 'workers'"),
        ('[cluster]\nworkers = 2\naddress = "tcp://127.0.0.1:1"', "not both"),
        ('[[statistics]]\nname = "powerspectrum"', "Did you mean 'power_spectrum'"),
        (SPECTRA + "interlace = true", "Did you mean 'interlaced'"),
        (SPECTRA + 'species = "mater"', "Did you mean 'matter'"),
        ('[[statistics]]\nname = "maps"\nfields = "T"\nof = "nbdy"', "Did you mean 'nbody'"),
        ('[[statistics]]\nname = "maps"', "fields"),
        ('[[statistics]]\nname = "maps"\nfields = "T"\nkernel = "spere"', "Did you mean 'sphere'"),
        ('[[statistics]]\nname = "maps"\nfields = "Mtott"', "Did you mean 'Mtot'"),
        (SPECTRA + 'window = "cik"', "Did you mean 'cic'"),
        ('products = "subfind"\n' + SPECTRA, "needs snapshot"),
        ("keep_particles = false", "nothing would remain"),
        ("retries = -1", "`retries`"),
        ('snapshot = "last"', "not a value"),
        ("snapshot = 90\nz = 0", "not by both"),
        ('set = "LH"', "No set LH"),
        ("z = ", "not TOML"),
        pytest.param("retries = " + "9" * 5000, "not TOML", id="long"),
        ('scratch = "$TMPDIR/camels"', "Variables are not expanded"),
        (r'scratch = "disk\temp"', "between single quotes"),
        (r'scratch = "disk\scratch"', "between single quotes"),
    ],
)
def test_an_invalid_job_file_is_refused_before_any_work(job, lake_root, text, message):
    code, output = command("--job", job(text))
    assert code == 2 and message in output
    assert not lake_root.exists()


def test_wrong_usage_exits_with_2(job, tmp_path):
    for arguments in (["--job", tmp_path / "absent"], ["--job", job(), "--part", "2/2"], ["one"]):
        assert command(*arguments)[0] == 2


def test_a_file_from_windows_with_relative_paths_and_ranges(tmp_path, own_copy):
    path = tmp_path / "jobs" / "job.toml"
    path.parent.mkdir()
    text = 'source = "../copy"\nlake = "../lake"\nrun = "SB35_0:SB35_9"\nz = "0.5:2"\n'
    path.write_text(text + 'products = "subfind"\n', "utf-8-sig", newline="\r\n")
    report = cl.run_job(path, log=None)
    assert set(labels_with(report, "ingested")) == {"SB35_0 subfind 60", "SB35_1 subfind 60"}
    report = cl.run_job(path, snapshot=90, run="CV_0", log=None)
    assert set(labels_with(report, "ingested")) == {"CV_0 subfind 90"}
    assert cl.open_lake(tmp_path / "lake").index.sizes["run"] == 3


def test_the_json_log_has_one_event_a_line(job):
    code, output = command("--job", job('run = "CV_0"\n' + MASSES), "--log", "json")
    events = [json.loads(line) for line in output.splitlines()]
    assert [event["event"] for event in events] == ["start", "unit", "unit", "end"]
    assert events[-1]["counts"] == {"ingested": 2} and events[-1]["exit_code"] == code == 0
    assert events[-1]["bytes_written"] == sum(event["bytes_written"] for event in events[1:3]) > 0


def test_a_dry_run_writes_nothing(job, lake_root):
    report = cl.run_job(job(MASSES + "keep_particles = false\n" + SPECTRA), dry_run=True, log=None)
    assert sum(o.product == "snapshot" for o in report.planned) == 9 and not lake_root.exists()
    assert "not all on disk together" in repr(report)


def test_parts_cover_everything_once(job, lake_root):
    path = job(MASSES + SPECTRA)
    reports = [cl.run_job(path, part=f"{i}/7", log=None) for i in range(7)]
    seen = [outcome.unit for report in reports for outcome in report.outcomes]
    assert len(seen) == len(set(seen)) == 2 * 9
    assert not cl.run_job(path, log=None).done


def test_parts_are_even_and_keep_twins_together():
    def part(suite, name):
        run = SourceRun(suite, "L50n512", name, name.partition("_")[0], ())
        [number] = [i for i in range(8) if JobPart(i, 8).includes(run, with_twin=True)]
        return number

    numbers = [part("IllustrisTNG", f"SB35_{n}") for n in range(1024)]
    assert [numbers.count(i) for i in range(8)] == [128] * 8
    assert numbers == [part("IllustrisTNG_DM", f"SB35_{n}") for n in range(1024)]
    sharing = {part("IllustrisTNG", name) for name in ("1P_p3_1", "1P_p4_n2", "1P_p2_0")}
    assert sharing == {part("IllustrisTNG_DM", "1P_p1_0")}


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        ("0 0 3 4", (0, 4)),
        ("4 1 4 4", (3, 4)),
        # Reruns of some tasks, which would each do a larger part, and not their own.
        *((array, None) for array in ["7 7 7 1", "0 0 0 1", "3 3 5 3", "0 0 7 2"]),
    ],
)
def test_parts_of_a_slurm_array(monkeypatch, array, expected):
    for suffix, value in zip(["ID", "MIN", "MAX", "COUNT"], array.split(), strict=True):
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{suffix}", value)
    if expected:
        assert parse_part("slurm") == expected
    else:
        with pytest.raises(cl.UsageError, match="To redo a task"):
            parse_part("slurm")


def test_a_job_waits_for_a_missing_piece(job, own_copy, pauses):
    [piece] = own_copy.glob("FOF_Subfind/IllustrisTNG/*/CV/CV_0/groups_090/*.1.hdf5")
    aside = piece.rename(own_copy / "aside")
    path = job('set = "CV"\nz = 0\nproducts = "subfind"\nwait_seconds = 10', own_copy)
    code, output = command("--job", path)
    assert code == 75 and "still be arriving" in output and pauses == [2, 4, 4]
    pauses.clear()
    pauses.then = [lambda: None, lambda: aside.rename(piece)]
    report = cl.run_job(path, log=None)
    assert pauses == [2, 4]
    assert [outcome.action for outcome in report.outcomes] == ["unchanged", "ingested"]


@pytest.mark.parametrize("late", ["IllustrisTNG", "IllustrisTNG_DM"])
def test_a_statistic_of_twins_waits_for_either(job, own_copy, pauses, late):
    piece = max(own_copy.glob(f"Sims/{late}/*/CV/CV_0/**/snap*_090*.hdf5"))
    complete = piece.read_bytes()
    piece.write_bytes(complete[:3000])
    pauses.then = [lambda: piece.write_bytes(complete)]
    text = 'set = "CV"\nz = 0\nproducts = ["snapshot", "subfind"]\nkeep_particles = false\n'
    text += 'fields = "ParticleIDs"\nsettle_seconds = 0\n[[statistics]]\nname = "match_halos"'
    report = cl.run_job(job(text, own_copy), log=None)
    assert labels_with(report, "computed") == ["CV_0 snapshot 90 statistic 1 (match_halos)"]


def test_a_job_waits_for_a_file_that_was_just_written(job, own_copy, pauses):
    [log] = own_copy.glob("Sims/IllustrisTNG/*/CV/CV_0/extra_files/sfr.txt")
    log.touch()
    path = job('set = "CV"\nproducts = "sfr"\nsettle_seconds = 3600', own_copy)
    with pytest.raises(cl.TryLaterError, match="changed in the last 3600 s"):
        cl.run_job(path, log=None)
    pauses.clear()
    pauses.then = [lambda: os.utime(log, (1e9, 1e9))]
    assert labels_with(cl.run_job(path, log=None), "ingested") == ["CV_0 sfr"]


def test_a_transfer_that_stopped_long_ago_has_failed(job, own_copy, pauses, monkeypatch):
    next(own_copy.glob("Sims/IllustrisTNG/*/CV/CV_0/snapdir_090/*.1.hdf5")).unlink()
    next_week = time.time() + 7 * 86400
    monkeypatch.setattr("camels_lake.sources.partial_downloads.time.time", lambda: next_week)
    code, output = command("--job", job('set = "CV"\n' + MASSES, own_copy))
    assert code == 1 and "is incomplete" in output and "1 failed, 1 ingested" in output
    assert pauses == []


def test_a_temporary_fault_is_retried(job, pauses, monkeypatch):
    real, broken = Folder.write, [True]

    def write(self, key, parts):
        with self._reporting_errors("write", key):
            if broken and "_DM" in key:
                raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        real(self, key, parts)

    monkeypatch.setattr(Folder, "write", write)
    path = job('set = "CV"\n' + MASSES)
    assert command("--job", path)[0] == 75 and pauses == [2, 4, 8]
    pauses.clear()
    pauses.then = [broken.clear]
    assert len(cl.run_job(path, log=None).done) == 1 and pauses == [2]


@pytest.mark.parametrize(("code", "outlook"), [(errno.ESTALE, "passing"), (errno.EACCES, "final")])
def test_the_cause_gives_the_outlook_even_from_a_worker(tmp_path, code, outlook):
    with pytest.raises(cl.StorageError) as caught, Folder(tmp_path)._reporting_errors("write", "x"):
        raise OSError(code, os.strerror(errno.EIO))
    assert outlook_of(pickle.loads(pickle.dumps(caught.value))) == outlook


@pytest.mark.parametrize(
    ("spoil", "outlook"),
    [(lambda text: text + b"\0" * 9, "arriving"), (lambda text: text + b"no\n", "final")],
)
def test_the_text_of_a_name_does_not_decide_the_outlook(job, archive, tmp_path, spoil, outlook):
    [log] = archive.glob("Sims/IllustrisTNG/*/CV/CV_0/extra_files/sfr.txt")
    source = tmp_path / f"truncated {os.strerror(errno.EIO)}".replace("/", " ")
    (copy := source / log.relative_to(archive)).parent.mkdir(parents=True)
    copy.write_bytes(spoil(log.read_bytes()))
    with pytest.raises(cl.IngestError) as caught:
        cl.run_job(job("settle_seconds = 0\nwait_seconds = 0", source), log=None)
    assert [outcome.outlook for outcome in caught.value.report.failed] == [outlook]


def test_statistics_are_cache_hits(job, lake_root, monkeypatch):
    maps = '[[statistics]]\nname = "maps"\nfields = ["Mtot", "Mgas"]\npixels = 4\n'
    report = cl.run_job(job('set = ["CV", "1P"]\n' + MASSES + SPECTRA + maps), log=None)
    assert len(labels_with(report, "computed")) == 5 + 3
    expected = cl.open_lake(lake_root, cache=False).nbody.power_spectrum(mesh=8).compute()
    forbid_computing(monkeypatch)
    lake = cl.open_lake(lake_root)
    xr.testing.assert_equal(lake.nbody.power_spectrum(mesh=8).compute(), expected)
    assert lake.power_spectrum("matter", 8).notnull().all()
    assert (lake.maps("Mgas", pixels=4).Mgas.sum(["slab", "u", "v"]) > 0).all()


def test_keeping_only_statistics(job, own_copy, lake_root, monkeypatch):
    lean = 'set = "1P"\nz = 0\nproducts = ["snapshot", "subfind"]\nkeep_particles = false\n'
    lean += 'fields = ["mass", "ParticleIDs"]\n'

    def fetched(text):
        report = cl.run_job(job(lean + text, own_copy), log=None)
        assert not list(lake_root.glob("**/Coordinates/c*"))
        assert not list(lake_root.glob("**/members_*/**/c.*"))
        read = (o for o in report.outcomes if o.product == "snapshot" and o.bytes_read)
        return sorted(outcome.unit.split()[2] for outcome in read)

    assert fetched(SPECTRA) == ["1P_p1_0", "1P_p3_1", "1P_p4_1"]
    assert fetched(SPECTRA) == []
    for path in own_copy.glob("Sims/*/*/1P/1P_p4_1/snapdir_090/*"):
        os.utime(path, (2e8, 2e8))
    assert fetched(SPECTRA) == ["1P_p4_1"]
    # Matching reads the shared twin, which is therefore fetched again for each run.
    matching = SPECTRA + '[[statistics]]\nname = "match_halos"'
    assert fetched(matching) == ["1P_p1_0", "1P_p1_0", "1P_p3_1", "1P_p4_1"]
    assert fetched(matching) == []
    forbid_computing(monkeypatch)
    lake = cl.open_lake(lake_root)
    assert lake.nbody.power_spectrum(mesh=8).notnull().all()
    assert lake.apply(cl.stats.match_halos).sizes["row"] > 0


def test_a_job_drops_only_what_was_fetched_for_it(job, own_copy, lake_root, monkeypatch):
    def runs_with_particles():
        index = cl.open_lake(lake_root).index
        return index.run.values[(index.present & ~index.dropped).values[:, 0]].tolist()

    def kill(*_):
        raise KeyboardInterrupt

    options = {"suite": "IllustrisTNG", "z": 0, "products": "snapshot", "progress": False}
    cl.ingest(own_copy, lake_root, run="CV_0", fields="Coordinates", **options)
    for piece in own_copy.glob("Sims/*/*/CV/CV_0/snapdir_090/*"):
        os.utime(piece, (2e8, 2e8))
    lean = 'set = ["CV", "SB35"]\nkeep_particles = false\nruns_at_once = 3\n'
    path = job(lean + MASSES + SPECTRA, own_copy)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("camels_lake.jobs.job_pass.SizeLimit.enforce", kill)
        cl.run_job(path, log=None)
    assert runs_with_particles() == ["CV_0", "SB35_0", "SB35_1"]
    assert not cl.ingest(own_copy, lake_root, run="SB35_1", fields="mass", **options).done
    cl.run_job(path, log=None)
    cl.gc(lake_root, grace=0)
    assert runs_with_particles() == ["CV_0", "SB35_1"]
    assert len(list(lake_root.glob("**/PartType1/Coordinates/c*"))) == 4
    assert cl.verify(lake_root, own_copy, progress=False).done


def test_a_box_is_not_dropped_while_another_job_reads_it(job, lake_root, pauses, monkeypatch):
    lean = 'run = "CV_0"\nkeep_particles = false\n' + MASSES
    compute = job_pass.compute_statistics

    def after_the_other(tasks):
        monkeypatch.setattr(job_pass, "compute_statistics", compute)
        cl.run_job(job(lean + SPECTRA.replace("8", "4")), log=None)
        return compute(tasks)

    monkeypatch.setattr(job_pass, "compute_statistics", after_the_other)
    report = cl.run_job(job(lean + SPECTRA), log=None)
    assert len(labels_with(report, "computed")) == 2 and pauses == []
    assert not list(lake_root.glob("**/Coordinates/c*"))
    assert len(list(cl.kept_results(lake_root))) == 4


def test_a_job_leaves_the_boxes_that_fit_its_max_size(job, lake_root):
    lean = 'set = "SB35"\nkeep_particles = false\nmax_size = {}\n' + MASSES + SPECTRA

    def read_and_left(max_size, mesh):
        report = cl.run_job(job(lean.replace("8", str(mesh)).format(max_size)), log=None)
        assert len(labels_with(report, "computed")) == 4
        shards = lake_root.glob("data/**/c.*")
        return report.total("bytes_read"), sum(path.stat().st_size for path in shards)

    read, size = read_and_left('"1 GB"', mesh=8)
    assert read > 0 and read_and_left(size, mesh=6) == (0, size)
    assert 0 < read_and_left(size - 1, mesh=4)[1] < size
    assert read_and_left(0, mesh=10)[1] == 0
    for text, message in ((lean.format('"much"'), "max_size"), ("max_size = 5", "keep_particles")):
        with pytest.raises(cl.UsageError, match=message):
            cl.run_job(job(text), log=None)


def test_a_statistic_that_never_works_stops_the_fetching(job):
    text = 'products = "snapshot"\nfields = "mass"\nkeep_particles = false\n'
    with pytest.raises(cl.IngestError, match="failed for every box so far") as caught:
        cl.run_job(job(text + '[[statistics]]\nname = "maps"\nfields = "T"'), log=None)
    assert sum(outcome.product == "maps" for outcome in caught.value.report.failed) == 5


def test_scratch_space_counts_towards_the_disk_space_needed(archive, lake_root, monkeypatch):
    options = {"run": "CV_0", "z": 0, "products": "snapshot", "suite": "IllustrisTNG_DM"}
    assert cl.ingest(archive, lake_root, dry_run=True, **options).scratch_bytes == 0
    monkeypatch.setattr("camels_lake.sources.reorder.IN_MEMORY_BYTES", 100)
    planned = cl.ingest(archive, lake_root, dry_run=True, **options)
    assert planned.scratch_bytes == 8**3 * (12 + 4)
    monkeypatch.setattr(Folder, "free_bytes", lambda _: planned.total("bytes_written") + 1)
    with pytest.raises(cl.ResourceError, match=r"8\.2 kB of scratch space"):
        cl.ingest(archive, lake_root, **options)


@pytest.mark.server
def test_a_job_runs_on_an_existing_scheduler(job):
    from distributed import LocalCluster

    quiet = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp://"}
    with LocalCluster(n_workers=1, threads_per_worker=1, processes=False, **quiet) as running:
        text = f'set = "CV"\n{MASSES}{SPECTRA}[cluster]\naddress = "{running.scheduler_address}"'
        assert len(cl.run_job(job(text), log=None).done) == 4
        assert {"ingest-snapshot", "power-spectrum"} <= set(running.scheduler.task_prefixes)
