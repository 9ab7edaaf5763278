"""Power spectra, from files to numbers."""

from collections.abc import Iterator

import numpy as np

from benchmarks.arena import Arena
from benchmarks.report import Row, Run, agreed

_ENOUGH_MODES = 1000
_LARGEST_IN_FLOAT64 = 512  # the referee holds the whole mesh three times
_PEERS = {"pylians": "Pylians", "abacus": "abacusutils"}


def _errors(run: Run, other: Run) -> np.ndarray:
    """In each bin that `other` has. Multipoles are compared in units of the monopole."""
    modes, bins = _modes(other), len(_modes(other))
    if not np.array_equal(_modes(run)[:bins], modes):
        raise SystemExit("The mode counts differ.")
    own = run.answer["power"][..., :bins]
    theirs = other.answer["power"].reshape(own.shape)
    scale = theirs[0] if run.answer.get("has_multipoles") else theirs
    return np.abs((own - theirs) / scale).reshape(-1, bins).max(axis=0)


def _modes(run: Run) -> np.ndarray:
    return np.atleast_2d(run.answer["modes"])[0]


def _worst(ours: Run, peer: Run) -> float:
    """The last bins hold a few corner modes, whose power can be as low as float32's rounding."""
    judged = np.flatnonzero(_modes(peer) >= _ENOUGH_MODES)[-1] + 1
    return _errors(ours, peer)[:judged].max()


def _agreement(arena: Arena, mesh: int, ours: Run, peer: Run) -> str:
    """Where a peer's float32 mesh is not enough, as in a dense cluster, float64 decides."""
    if (error := _worst(ours, peer)) <= 1e-4:
        return agreed(error, 1e-4, "worst bin")
    if mesh > _LARGEST_IN_FLOAT64:
        return either_side(ours, peer, mesh, PEERS_ROUNDING)
    exact = arena.run(
        "float64", "spectrum", each=arena.snapshots, mesh=mesh, window="cic", repeats=1
    )
    verdict = agreed(_worst(ours, exact), 1e-5, "ours")
    return f"against float64: {verdict}, the peer's {_worst(peer, exact):.0e}"


def either_side(run: Run, other: Run, mesh: int, limit: float) -> str:
    """Past Nyquist, undoing the window magnifies float32 rounding, in bins with few modes."""
    errors = _errors(run, other)
    below = agreed(errors[: mesh // 2 - 1].max(), limit, "below Nyquist")
    return f"{below}, all {len(errors)} bins {errors.max():.0e}"


def _against_peers(arena: Arena, mesh: int) -> Iterator[Row]:
    ours = arena.run("ours", "spectrum", lake=arena.lake, mesh=mesh)
    tries = {"repeats": 1 + (arena.particles < 512)} if arena.particles >= 256 else {}
    for contender, name in _PEERS.items():
        if contender == "pylians" or mesh % 2 == 0:  # abacusutils takes no odd mesh
            peer = arena.run(contender, "spectrum", each=arena.snapshots, mesh=mesh, **tries)
            yield Row(f"P(k), {mesh}³", ours, name, peer, _agreement(arena, mesh, ours, peer))


def default_estimator(arena: Arena) -> Iterator[Row]:
    yield from _against_peers(arena, 2 * arena.particles)


def odd_meshes(arena: Arena) -> Iterator[Row]:
    """Far coarser than the particles, a prime, and far finer."""
    for mesh in (50, 211, 486):
        yield from _against_peers(arena, mesh)


def with_ingestion(arena: Arena) -> Iterator[Row]:
    mesh = 2 * arena.particles
    ours = arena.run("ours", "first_spectrum", source=arena.source, mesh=mesh)
    for contender, name in _PEERS.items():
        peer = arena.run(contender, "spectrum", source=arena.source, mesh=mesh, repeats=2)
        agreement = _agreement(arena, mesh, ours, peer)
        yield Row("Ingesting masses, then P(k)", ours, name, peer, agreement)


def correlation_function(arena: Arena) -> Iterator[Row]:
    """Pylians' shells are sharp and its window rings, so only wide bins can be compared."""
    mesh = 2 * arena.particles
    cells = np.unique(np.geomspace(8, mesh // 2, 1 + mesh.bit_length()).astype(int))
    options = {"kind": "matter", "mesh": mesh, "bins": (cells * arena.shape.size / mesh).tolist()}
    ours = arena.run(
        "ours", "applied", lake=arena.lake, statistic="correlation_function", **options
    )
    peer = arena.run(
        "pylians", "correlation", source=arena.source, mesh=mesh, cells=cells.tolist(), repeats=2
    )
    error = np.abs((1 + ours.answer["value"]) / (1 + peer.answer["xi"]) - 1).max()
    yield Row(f"ξ(r) of matter, {mesh}³", ours, "Pylians", peer, agreed(error, 0.03, "1 + ξ"))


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


def other_estimators(arena: Arena) -> Iterator[Row]:
    mesh = 2 * arena.particles
    for task, (peer, options) in ESTIMATORS.items():
        ours = arena.run("ours", "spectrum", lake=arena.lake, mesh=mesh, **options)
        other = arena.run(peer, "spectrum", source=arena.source, mesh=mesh, repeats=2, **options)
        verdict = either_side(ours, other, mesh, PEERS_ROUNDING)
        yield Row(f"P(k), {task.strip()}", ours, _PEERS[peer], other, verdict)


def against_float64(arena: Arena) -> Iterator[Row]:
    """Where ours and Pylians differ, this shows whose rounding it is."""
    mesh = 2 * arena.particles
    for window in ("ngp", "cic", "tsc", "pcs"):
        options = {"mesh": mesh, "window": window, "repeats": 1}
        exact = arena.run("float64", "spectrum", source=arena.source, **options)
        ours = arena.run("ours", "spectrum", lake=arena.lake, **options)
        peer = arena.run("pylians", "spectrum", source=arena.source, **options)
        verdicts = (
            either_side(ours, exact, mesh, 1e-6),
            either_side(peer, exact, mesh, PEERS_ROUNDING),
        )
        yield Row(f"P(k), {window.upper()}", ours, "Pylians", peer, " / ".join(verdicts))
