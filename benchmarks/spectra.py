"""Power spectra, from files to numbers."""

from collections.abc import Iterator

import numpy as np

from benchmarks.arena import Arena, Run, agreed, row

_ENOUGH_MODES = 1000


def _errors(run: Run, other: Run) -> np.ndarray:
    """In each bin that `other` has. Multipoles are compared in units of the monopole."""
    bins = len(other.answer["modes"])
    if not np.array_equal(run.answer["modes"][:bins], other.answer["modes"]):
        raise SystemExit("The mode counts differ.")
    own, theirs = np.atleast_2d(run.answer["power"])[:, :bins], np.atleast_2d(other.answer["power"])
    return np.abs((own - theirs) / theirs[0]).max(axis=0)


def agreement(ours: Run, peer: Run) -> str:
    """The last bins hold a few corner modes, whose power can be as low as float32's rounding."""
    errors = _errors(ours, peer)
    judged = np.flatnonzero(peer.answer["modes"] >= _ENOUGH_MODES)[-1] + 1
    verdict = agreed(errors[:judged].max(), 1e-4, f"worst of {judged} bins")
    rest = errors[judged:]
    return verdict + (f", of the last {len(rest)} {rest.max():.0e}" if len(rest) else "")


def _either_side(run: Run, other: Run, mesh: int, limit: float) -> str:
    """Past Nyquist, undoing the window magnifies float32 rounding, in bins with few modes."""
    errors = _errors(run, other)
    below = agreed(errors[: mesh // 2 - 1].max(), limit, "below Nyquist")
    return f"{below}, all {len(errors)} bins {errors.max():.0e}"


def default_estimator(arena: Arena) -> Iterator[str]:
    mesh = 2 * arena.particles
    task = f"P(k), {mesh}^3"
    ours = arena.run("ours", "spectrum", lake=arena.lake, mesh=mesh)
    yield row(task, "camels_lake", ours)
    pylians = arena.run("pylians", "spectrum", source=arena.source, mesh=mesh)
    yield row(task, "Pylians", pylians, ours, agreement(ours, pylians))
    abacus = arena.run("abacus", "spectrum", source=arena.source, mesh=mesh)
    yield row(task, "abacusutils", abacus, ours, agreement(ours, abacus))
    first = arena.run("ours", "first_spectrum", source=arena.source, mesh=mesh)
    task = "ingest masses, then P(k)"
    yield row(task, "camels_lake", first)
    yield row(task, "Pylians, P(k) alone", pylians, first, agreement(first, pylians))


PEERS_ROUNDING = 5e-4  # they hold positions and sum their meshes in float32

ESTIMATORS = {
    "NGP": ("pylians", {"window": "ngp"}),
    "TSC": ("pylians", {"window": "tsc"}),
    "TSC ": ("abacus", {"window": "tsc"}),
    "PCS": ("pylians", {"window": "pcs"}),
    "CIC, interlaced": ("abacus", {"interlaced": True}),
    "TSC, interlaced": ("abacus", {"window": "tsc", "interlaced": True}),
    "gas x dark matter": ("pylians", {"species": "gas", "cross": "dm"}),
    "electron pressure": ("pylians", {"species": "gas", "weight": "ElectronPressure*Volume"}),
    "HI": ("pylians", {"species": "gas", "weight": "HIMass"}),
    "redshift-space multipoles": ("pylians", {"redshift_space": True, "multipoles": True}),
}


def other_estimators(arena: Arena) -> Iterator[str]:
    mesh = 2 * arena.particles
    for task, (peer, options) in ESTIMATORS.items():
        ours = arena.run("ours", "spectrum", lake=arena.lake, mesh=mesh, **options)
        other = arena.run(peer, "spectrum", source=arena.source, mesh=mesh, **options)
        name = {"pylians": "Pylians", "abacus": "abacusutils"}[peer]
        yield row(task.strip(), "camels_lake", ours)
        yield row(task.strip(), name, other, ours, _either_side(ours, other, mesh, PEERS_ROUNDING))


def against_float64(arena: Arena) -> Iterator[str]:
    """Where ours and Pylians differ, this shows whose rounding it is."""
    mesh = 2 * arena.particles
    for window in ("ngp", "cic", "tsc", "pcs"):
        options = {"mesh": mesh, "window": window, "repeats": 1}
        exact = arena.run("float64", "spectrum", source=arena.source, **options)
        ours = arena.run("ours", "spectrum", lake=arena.lake, **options)
        peer = arena.run("pylians", "spectrum", source=arena.source, **options)
        yield row(window.upper(), "camels_lake", ours, None, _either_side(ours, exact, mesh, 1e-6))
        yield row(
            window.upper(), "Pylians", peer, None, _either_side(peer, exact, mesh, PEERS_ROUNDING)
        )
