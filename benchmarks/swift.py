"""A snapshot in SWIFT's format, from its file to a power spectrum."""

from collections.abc import Iterator
from pathlib import Path

import camels_lake as cl
from benchmarks.arena import Arena
from benchmarks.report import Row, Run
from benchmarks.spectra import PEERS_ROUNDING, either_side


def _run_folder(arena: Arena) -> Path:
    """A synthetic box in SWIFT's chunks, with shuffle, gzip and Fletcher32."""
    root, shape = arena.work / f"swift-{arena.shape.name}", arena.shape
    if not (root / "ready").exists():
        cl.synthetic.write_archive(
            root,
            suite="Swift-EAGLE",
            runs=["CV_0"],
            snapshots=shape.snapshots[:1],
            products="snapshot",
            particles=shape.particles,
            box_size=shape.size,
            volume=f"L{shape.size:.0f}n{shape.particles}",
            twins=False,
            fields=["Velocities", "ParticleIDs"],
        )
        (root / "ready").touch()
    return next(root.rglob("*.hdf5")).parent


def with_ingestion(arena: Arena) -> Iterator[Row]:
    """swiftsimio and Pylians cannot share an environment, so their times are added."""
    source, mesh = _run_folder(arena), 2 * arena.particles
    handover = arena.work / "swift-particles.npz"
    ours = arena.run("ours", "first_spectrum", source=source, mesh=mesh)
    reading = arena.run("swift_reader", "matter", source=source, save_as=handover, repeats=2)
    spectrum = arena.run("pylians", "spectrum_in_memory", particles=handover, mesh=mesh, repeats=2)
    handover.unlink()
    seconds, memory = reading.seconds + spectrum.seconds, max(reading.memory, spectrum.memory)
    peer = Run(seconds, memory, spectrum.answer)
    agreement = either_side(ours, peer, mesh, PEERS_ROUNDING)
    yield Row("Ingesting SWIFT's masses, then P(k)", ours, "swiftsimio, Pylians", peer, agreement)
