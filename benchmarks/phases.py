"""The mass of gas over overdensity and temperature, from files to numbers."""

from collections.abc import Iterator

import numpy as np

from benchmarks.arena import Arena, agreed, row


def diagram(arena: Arena) -> Iterator[str]:
    task = "phase diagram of the gas, 240 x 180 bins"
    ours = arena.run("phases_ours", "diagram", lake=arena.lake, memory="2GB")
    peer = arena.run("phases_h5py", "diagram", source=arena.source)
    mass = ours.answer["mass"]
    # The peer's logarithms in single precision move a few cells across an edge.
    error = np.abs(mass - peer.answer["mass"]).sum() / mass.sum()
    yield row(task, "camels_lake, limited to 2 GB", ours)
    agreement = agreed(error, 1e-4, "share of the mass in other bins")
    yield row(task, "h5py and bincount, two processes", peer, ours, agreement)
