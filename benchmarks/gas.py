"""Sums over all the gas of a box, from files to numbers."""

from collections.abc import Iterator

import numpy as np

from benchmarks.arena import Arena
from benchmarks.report import Row, agreed, alike
from benchmarks.s3_server import copy_of

_PEER = "h5py, NumPy"
_SCIDA = "scida, on its uncompressed copy"
_SUMS = {
    "IGM temperature": ("igm_temperature", 1e-4),
    "Ionisation": ("ionisation_history", 1e-5),
    "Star-formation rate": ("star_formation_rate_density", 1e-6),
    "Your own function of `blocks`": ("hot_fraction", 1e-5),
}


def _diagram(arena: Arena, contender: str, name: str, **options: object) -> Row:
    # The limit shows that the gas is streamed, but it would leave a cluster with only one worker.
    limit = "" if arena.way == "cluster" else "2GB"
    ours = arena.run("ours", "applied", lake=arena.lake, statistic="phase_diagram", memory=limit)
    peer = arena.run(contender, "phase_diagram", each=arena.snapshots, **options)
    mass = ours.answer["value"]
    # The peer's logarithms in single precision move a few cells across an edge.
    error = np.abs(mass - peer.answer["value"]).sum() / mass.sum()
    return Row("Phase diagram", ours, name, peer, agreed(error, 1e-4, "mass in other bins"))


def diagram(arena: Arena) -> Iterator[Row]:
    if arena.way == "s3":
        yield _diagram(arena, "gas_h5py", f"{_PEER}, from S3", url=copy_of(arena.snapshots[0]))
        yield _diagram(arena, "gas_h5py", f"{_PEER}, from a local disk")
    else:
        yield _diagram(arena, "gas_h5py", _PEER)


def against_scida(arena: Arena) -> Iterator[Row]:
    yield _diagram(arena, "gas_scida", _SCIDA)
    statistic = "star_formation_rate_density"
    ours = arena.run("ours", "applied", lake=arena.lake, statistic=statistic)
    peer = arena.run("gas_scida", statistic, each=arena.snapshots)
    yield Row("Star-formation rate", ours, _SCIDA, peer, alike(ours, peer, 1e-6))


def sums(arena: Arena) -> Iterator[Row]:
    for feature, (statistic, limit) in _SUMS.items():
        ours = arena.run("ours", "applied", lake=arena.lake, statistic=statistic)
        peer = arena.run("gas_h5py", statistic, each=arena.snapshots)
        yield Row(feature, ours, _PEER, peer, alike(ours, peer, limit))
    ours = arena.run("ours", "whole_field", lake=arena.lake)
    peer = arena.run("gas_h5py", "whole_field", each=arena.snapshots)
    yield Row("All positions, into memory", ours, "h5py", peer, alike(ours, peer, 1e-9))
