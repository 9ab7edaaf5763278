"""Power spectra, from files to numbers."""

from collections.abc import Iterator

import numpy as np

from benchmarks.arena import Arena, Run, agreed, row


def agreement(ours: Run, peer: Run) -> str:
    """Over all the bins that the peer has. Multipoles are compared in units of the monopole."""
    bins = len(peer.answer["modes"])
    if not np.array_equal(ours.answer["modes"][:bins], peer.answer["modes"]):
        raise SystemExit("The mode counts differ.")
    own, other = np.atleast_2d(ours.answer["power"])[:, :bins], np.atleast_2d(peer.answer["power"])
    return agreed(np.abs((own - other) / other[0]).max(), 1e-4, f"worst of {bins} bins")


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
        yield row(task.strip(), name, other, ours, agreement(ours, other))
