"""Write a miniature of the whole release: a few runs of every set, and the release's oddities."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from camels_lake.errors import UsageError, refusing_unknown_options
from camels_lake.synthetic.archive import plan_set, released_products, write_planned_set
from camels_lake.synthetic.layout import mark_as_synthetic
from camels_lake.synthetic.oddities import add_oddities
from camels_lake.synthetic.run_files import SetOptions
from camels_lake.synthetic.run_sets import ASTRID, EAGLE, SAM, SIMBA, TNG, find_run_set

# The runs of L25n256 that have only a snapshot at z = 0, besides the LH runs of every suite.
_FURTHER_RUNS = {
    TNG: (["1P_p1_0", "1P_p3_1"], ["SB28_0"], ["EX_1"], ["BE_1"]),
    SIMBA: (["1P_p1_0", "1P_p4_n1"], ["EX_3"], ["BE_1"]),
    ASTRID: (["1P_p1_0", "1P_p7_2"], ["SB7_0"], ["EX_2"], ["BE_1"]),
    EAGLE: (["1P_p1_0", "1P_p6_2"],),
}


@refusing_unknown_options
def write_release(root: str | os.PathLike[str], *, particles: int = 14, seed: int = 0) -> None:
    """Write a synthetic miniature of the whole public release, to try an ingestion on.

    It has a few runs of every set of IllustrisTNG, SIMBA, Astrid and Swift-EAGLE, a base and a
    surrogate zoom of GZ28, and two runs of CAMELS-SAM. In the volume L25n256, each suite's `CV_0`
    has a twin and every product, and holds the same physical gas in its own code's conventions.

    The release's oddities are there too: tracers that are counted but absent, duplicate and signed
    IDs, a spectrum at z = 127, catalogs in `Sims` that are links, broken or outdated, a volume
    folder that links to its parent, and the folders that `cl.ingest` does not read.

    Parameters
    ----------
    root
        The release's top folder, which must be empty or absent. Its file system must allow
        symbolic links.
    particles
        The number of dark-matter particles per side of each box, from 4 to 1,024.
    seed
        The seed of the archive, as in `cl.synthetic.write_archive`.

    Raises
    ------
    UsageError
        If an argument is invalid, or if `root` already has files. Nothing is written then.

    See Also
    --------
    camels_lake.synthetic.write_archive : Write chosen runs of one suite.

    Examples
    --------
    >>> cl.synthetic.write_release("miniature", particles=6)
    >>> report = cl.ingest("miniature", "miniature_lake", suite="SIMBA", set="LH", progress=False)
    >>> cl.open_lake("miniature_lake", suite="SIMBA").index.run.values.tolist()
    ['LH_0', 'LH_1']
    """
    root = Path(root)
    if root.exists() and (not root.is_dir() or any(root.iterdir())):
        raise UsageError(
            f"{root} is not an empty folder. Write the miniature release to a new folder."
        )
    sets = list(_plan_sets(root, particles, seed))
    mark_as_synthetic(root, [])
    for options in sets:
        write_planned_set(options)
    add_oddities(root, seed)


def _plan_sets(root: Path, particles: int, seed: int) -> Iterator[SetOptions]:
    """Yield what to write of each set."""
    plan = partial(plan_set, root, particles=particles, seed=seed, pieces=2)
    plan_small = partial(plan, products=["snapshot"], twins=False)
    with_catalogs = ["snapshot", "subfind"]

    yield plan(find_run_set(TNG, "CV_0"), ["CV_0"], snapshots=[61, 90], tracers="removed")
    yield plan(find_run_set(TNG, "SB35_0"), ["SB35_0"], products=with_catalogs)
    yield plan_small(find_run_set(TNG, "1P_p1_0"), ["1P_p1_0", "1P_p30_n2"])
    zooms = find_run_set(TNG, "GZ28_0")
    yield plan(zooms, ["GZ28_0"])
    # Zooms differ in their numbers of particles.
    yield plan(zooms, ["GZ28_128"], particles=max(particles - 1, 4), tracers="removed")
    yield plan(find_run_set(SAM, "LH_0"), ["LH_0", "LH_1"], snapshots=[0, 50, 99])
    for suite, further_runs in _FURTHER_RUNS.items():
        cv, lh = (find_run_set(suite, run, "L25n256") for run in ("CV_0", "LH_0"))
        yield plan(cv, ["CV_0"], snapshots=[60, 90], products=released_products(cv), winds=False)
        yield plan(lh, ["LH_0", "LH_1"], products=with_catalogs, twins=False)
        for runs in further_runs:
            yield plan_small(find_run_set(suite, runs[0], "L25n256"), runs)
