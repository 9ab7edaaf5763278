"""The CAMELS spectrum as one would first write it in CuPy: scatter-add, `rfftn`, `bincount`."""

import itertools

import numpy as np

import camels_lake as cl


def spectrum(box: cl.Box) -> np.ndarray:
    import cupy

    mesh = 2 * round(box.count("dm") ** (1 / 3))
    grid = cupy.zeros(mesh**3, "f4")
    for species in ("gas", "dm", "stars", "wind", "bh"):
        particles = box.particles(species, ["Coordinates", "Masses"], units="code")
        place = cupy.asarray(particles.Coordinates.values) * (mesh / box.source_header["BoxSize"])
        masses = cupy.asarray(particles.Masses.values).astype("f4")
        node = cupy.floor(place).astype("i4")
        rest = (place - node).astype("f4")
        for corner in itertools.product((0, 1), repeat=3):
            index, share = 0, masses
            for axis, step in enumerate(corner):
                index = index * mesh + (node[:, axis].astype("i8") + step) % mesh
                share = share * (rest[:, axis] if step else 1 - rest[:, axis])
            cupy.add.at(grid, index, share)
    contrast = (grid / grid.mean(dtype="f8").astype("f4") - 1).reshape(mesh, mesh, mesh)
    power = abs(cupy.fft.rfftn(contrast)) ** 2
    n = np.minimum(np.arange(mesh), mesh - np.arange(mesh))
    x, y, z = (cupy.asarray(axis) for axis in np.ix_(n, n, n[: mesh // 2 + 1]))
    power = power / (np.sinc(x / mesh) * np.sinc(y / mesh) * np.sinc(z / mesh)) ** 4
    own_conjugate = (x % (mesh // 2) == 0) & (y % (mesh // 2) == 0)
    weight = np.where((z % (mesh // 2) == 0) & ~own_conjugate, 0.5, 1.0).ravel()
    bins = np.sqrt(x * x + y * y + z * z).astype("i4").ravel()
    sums, modes = (np.bincount(bins, values)[1:] for values in (power.ravel() * weight, weight))
    return cupy.asnumpy(sums / modes) * box.size**3 / mesh**6
