"""Spectra and PDFs of many maps and grids, from .npy files."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.arena import Arena
from benchmarks.report import Row, Run, agreed, alike

_ENOUGH_MODES = 20
_FIELDS = 16  # each mesh mixes two of this many Gaussian fields, with a shift of its own


def lognormal_file(arena: Arena, count: int, side: int, ndim: int = 2, seed: int = 0) -> Path:
    """Different periodic densities, whose logarithms have a power that falls as k^-2.5."""
    path = arena.work / f"meshes-{count}x{side}^{ndim}-{seed}.npy"
    if not path.exists():
        random, shape, axes = np.random.default_rng(seed), (side,) * ndim, tuple(range(-ndim, 0))
        n = np.meshgrid(*[np.fft.fftfreq(side, 1 / side)] * ndim, sparse=True)
        amplitude = np.maximum(sum(each**2 for each in n), 1) ** (-2.5 / 4)
        modes = (np.fft.fftn(random.normal(size=shape)) * amplitude for _ in range(_FIELDS))
        fields = np.array([np.fft.ifftn(each).real for each in modes], np.float32)
        fields *= 0.8 / fields.std()
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_suffix(".part").open("wb") as file:
            header = {"descr": "<f4", "fortran_order": False, "shape": (count, *shape)}
            np.lib.format.write_array_header_1_0(file, header)
            for first, second in random.integers(_FIELDS, size=(count, 2)):
                shifted = np.roll(fields[second], random.integers(side, size=ndim), axes)
                file.write((np.exp(fields[first] + shifted) * np.float32(1e11)).data)
        path.with_suffix(".part").rename(path)
    return path


def _agreement(ours: Run, peer: Run) -> str:
    """The last bins hold a few corner modes, whose power can be as low as float32's rounding."""
    modes = peer.answer["modes"]
    if not np.array_equal(ours.answer["modes"], modes):
        raise SystemExit("The mode counts differ.")
    own, theirs = ours.answer["power"], peer.answer["power"]
    errors = abs(own - theirs) / np.maximum(theirs, 1e-100)  # a lone mode may round to zero
    corner = np.flatnonzero(modes >= _ENOUGH_MODES)[-1] + 1
    worst = max(errors[:, :corner].max(), abs(ours.answer["k"] / peer.answer["k"] - 1).max())
    typical = agreed(np.median(errors[:, corner:]), 1e-5, "median")
    return f"{agreed(worst, 1e-5, 'worst bin')}; last {len(modes) - corner}, {typical}"


def _count(arena: Arena, full: int) -> int:
    return full if arena.particles >= 256 else max(2, full // 100)


def spectra(arena: Arena) -> Iterator[Row]:
    """A set of CMD's, one box's maps, an odd side, small and large maps, and grids."""
    sizes = [(15_000, 256), (15, 256), (2000, 255), (15_000, 64), (100, 1024)]
    for full, side, ndim in [*((*size, 2) for size in sizes), (32, 128, 3)]:
        count, kind = _count(arena, full), "maps" if ndim == 2 else "grids"
        path = lognormal_file(arena, count, side, ndim)
        ours, peer = (arena.run(each, "mesh_spectra", path=path) for each in ("ours", "pylians"))
        data = f"{count:,} {kind} of {side}{'²' if ndim == 2 else '³'}"
        yield Row(f"P(k) of {kind}", ours, "Pylians", peer, _agreement(ours, peer), data)


def comparisons(arena: Arena) -> Iterator[Row]:
    count = _count(arena, 2000)
    model, truth = (lognormal_file(arena, count, 256, seed=seed) for seed in (1, 2))
    edges, data = np.geomspace(1e8, 1e14, 61).tolist(), f"{count:,} maps of 256²"
    ours, peer = (arena.run(c, "mesh_pdfs", path=truth, edges=edges) for c in ("ours", "pylians"))
    yield Row("PDFs of maps", ours, "NumPy", peer, alike(ours, peer, 1e-12), data)
    files = {"model": model, "truth": truth, "edges": edges}
    ours, peer = (arena.run(each, "compared_meshes", **files) for each in ("ours", "pylians"))
    yield Row("T(k), r(k) and PDFs", ours, "Pylians", peer, alike(ours, peer, 1e-5), data)
