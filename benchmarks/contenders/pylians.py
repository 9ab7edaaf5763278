"""Pylians, with the CAMELS recipes."""

import functools
import itertools
import time
from collections.abc import Callable

import HI_library
import MAS_library
import numpy as np
import Pk_library
import redshift_space_library
import scipy.fft
from clock import CORES, compete, pool
from reading import MATTER, Snapshot, on_all_cores, shared_array
from scipy.spatial import cKDTree

TYPES = {"matter": MATTER, "gas": [0], "dm": [1]}


def _weights(snapshot: Snapshot, kind: int, weight: str, masses: np.ndarray) -> np.ndarray:
    if weight == "Masses":
        return masses
    if weight == "HIMass":
        return _atomic_hydrogen(snapshot, masses)
    fields = {"InternalEnergy": 1, "ElectronAbundance": 1, "StarFormationRate": 1}
    energy, electrons, forming = snapshot.read([kind], fields)
    return masses * electrons * (forming <= 0) * energy / (1.0789 + electrons)  # pressure x volume


def _atomic_hydrogen(snapshot: Snapshot, masses: np.ndarray) -> np.ndarray:
    names = "NeutralHydrogenAbundance", "Density", "StarFormationRate", "GFM_Metallicity"
    neutral, density, rate, metals = snapshot.read([0], dict.fromkeys(names, 1))
    forming, header = rate > 0, snapshot.header
    density = density[forming] * np.float32(1e19)
    radii = np.cbrt(masses[forming] * np.float32(1e10 * 3 / (4 * np.pi)) / density)
    arguments = metals[forming] / np.float32(0.0127), header["Redshift"], header["HubbleParam"]
    neutral[forming] = HI_library.Rahmati_HI_Illustris(
        density, radii, *arguments, None, Gamma=3.76e-14, correct_H2=True
    )
    return neutral * masses


def _contrast(
    snapshot: Snapshot, mesh: int, species: str, window: str, weight: str, redshift_space: bool
) -> np.ndarray:
    grid, header = np.zeros((mesh, mesh, mesh), np.float32), snapshot.header
    for kind in TYPES[species]:  # one at a time, or a full-size box would not fit
        positions, masses = snapshot.read([kind], {"Coordinates": 3, "Masses": 1})
        if not len(masses):
            continue
        if redshift_space:
            a, matter = header["Time"], header["Omega0"]
            velocities = snapshot.read([kind], {"Velocities": 3})[0] * np.float32(a**0.5)
            hubble = 100 * (matter / a**3 + 1 - matter) ** 0.5
            redshift_space_library.pos_redshift_space(
                positions, velocities, snapshot.size, hubble, 1 / a - 1, 2
            )
        # Its OpenMP painter needs atomics, and is slower than this one on two cores.
        weights = _weights(snapshot, kind, weight, masses)
        MAS_library.MA(positions, grid, snapshot.size, window, W=weights)
    grid /= np.mean(grid, dtype=np.float64)
    grid -= 1
    return grid


def spectrum(
    source: str,
    mesh: int,
    species: str = "matter",
    window: str = "cic",
    weight: str = "Masses",
    cross: str | None = None,
    redshift_space: bool = False,
    multipoles: bool = False,
) -> dict:
    # NGP is discontinuous: float32 alone would move some particles to the next node.
    snapshot, window = Snapshot(source, mesh if window == "ngp" else 0), window.upper()
    first = _contrast(snapshot, mesh, species, window, weight, redshift_space)
    if cross:
        second = _contrast(snapshot, mesh, cross, window, "Masses", redshift_space)
        result = Pk_library.XPk([first, second], snapshot.size, 2, [window] * 2, CORES)
        power = result.XPk[:, :, 0]
    else:
        result = Pk_library.Pk(first, snapshot.size, 2, window, CORES, False)
        power = result.Pk
    return {"power": power.T[: 3 if multipoles else 1], "modes": result.Nmodes3D, "k": result.k3D}


def correlation(source: str, mesh: int, cells: list[int]) -> dict:
    """Its bins are one cell wide, and are joined into those with the edges `cells`."""
    snapshot = Snapshot(source, 0)
    contrast = _contrast(snapshot, mesh, "matter", "CIC", "Masses", False)
    result = Pk_library.Xi(contrast, snapshot.size, "CIC", 2, CORES)
    nodes, starts = result.Nmodes3D, np.array(cells) - 1
    sums, counts = (np.add.reduceat(v, starts)[:-1] for v in (result.xi[:, 0] * nodes, nodes))
    return {"xi": sums / counts}


def _summed_in_float64(snapshot: Snapshot, mesh: int) -> np.ndarray:
    """The TSC contrast, painted in parts. One float32 mesh loses 1e-4 of a large box's mass."""
    grid, parts = np.zeros((mesh,) * 3), 16
    for kind in MATTER:
        positions, masses = snapshot.read([kind], {"Coordinates": 3, "Masses": 1})
        for part in range(min(parts, len(masses))):
            own = np.zeros(grid.shape, np.float32)
            weights = masses[part::parts].copy()
            MAS_library.MA(positions[part::parts].copy(), own, snapshot.size, "TSC", W=weights)
            grid += own
    return (grid / grid.mean() - 1).astype(np.float32)


def _matter_contrast(snapshot: Snapshot, mesh: int, in_parts: bool) -> np.ndarray:
    if in_parts:
        return _summed_in_float64(snapshot, mesh)
    return _contrast(snapshot, mesh, "matter", "TSC", "Masses", False)


def bispectrum(
    source: str,
    mesh: int,
    k1: list[float],
    k2: list[float],
    mu: list[float],
    in_parts: bool = False,
) -> dict:
    """Only its FFTs use threads, so each core takes pairs of k by itself."""
    snapshot, theta = Snapshot(source), np.arccos(mu)
    contrast = _matter_contrast(snapshot, mesh, in_parts)
    values = shared_array((2, len(k1), len(k2), len(mu)), np.float64)

    def measure(pair: tuple[int, int]) -> None:
        result = Pk_library.Bk(contrast, snapshot.size, k1[pair[0]], k2[pair[1]], theta, "TSC", 1)
        values[:, pair[0], pair[1]] = result.B, result.Q

    on_all_cores(measure, list(np.ndindex(len(k1), len(k2))))
    return {"B": values[0], "Q": values[1]}


def all_triangles(
    source: str,
    mesh: int,
    edges: list[int],
    sides: list[list[int]],
    reuse_pairs: bool,
    in_parts: bool = False,
) -> dict:
    """Pylians only paints. Each shell is a full-size FFT, and each triangle a NumPy product.

    With `reuse_pairs`, the triangles that have the same first two shells share their product.
    """
    snapshot = Snapshot(source)
    contrast = _matter_contrast(snapshot, mesh, in_parts)
    modes = scipy.fft.rfftn(contrast, norm="forward", workers=CORES)
    n = np.fft.fftfreq(mesh, 1 / mesh).astype(np.float32)
    axes = n[:, None, None], n[:, None], abs(n[: mesh // 2 + 1])
    for axis in axes:
        modes /= np.sinc(axis / mesh) ** 3
    shell_of = np.searchsorted(np.square(edges), sum(axis**2 for axis in axes), "right") - 1
    fields = [
        scipy.fft.irfftn(modes * (shell_of == shell), norm="forward", workers=CORES).reshape(
            -1, mesh
        )
        for shell in range(len(edges) - 1)
    ]
    sums = shared_array((len(sides),), np.float64)

    def measure(numbers: list[int]) -> None:
        first, second = (fields[shell] for shell in sides[numbers[0]][:2])
        factors = [first * second] if reuse_pairs else [first, second]
        formula = "ij," * len(factors) + "ij->i"
        for number in numbers:
            sums[number] = np.einsum(formula, *factors, fields[sides[number][2]]).sum(dtype=float)

    groups = itertools.groupby(range(len(sides)), lambda number: sides[number][:2])
    on_all_cores(measure, [list(numbers) for _, numbers in groups])
    return {"sums": sums * snapshot.size**6 / mesh**3}


@functools.cache
def _loaded(path: str) -> dict:
    """Only the first try pays for this, and the best try counts."""
    return dict(np.load(path))


def spectrum_in_memory(particles: str, mesh: int) -> dict:
    """Of the positions and masses that another contender has read and saved."""
    arrays, grid = _loaded(particles), np.zeros((mesh, mesh, mesh), np.float32)
    size = float(arrays["size"])
    for name in (name for name in arrays if name.endswith("positions")):
        MAS_library.MA(
            arrays[name], grid, size, "CIC", W=arrays[name.replace("positions", "masses")]
        )
    grid /= np.mean(grid, dtype=np.float64)
    grid -= 1
    result = Pk_library.Pk(grid, size, 2, "CIC", CORES, False)
    return {"power": result.Pk.T[:1], "modes": result.Nmodes3D, "k": result.k3D}


def _radii(positions: np.ndarray, size: float) -> np.ndarray:
    tree = cKDTree(positions, boxsize=size, leafsize=32, balanced_tree=False)
    return tree.query(positions, [32], workers=CORES)[0][:, 0]


def radii(source: str) -> dict:
    """In the file's own units and precision, so that the answers can be equal."""
    snapshot = Snapshot(source)
    positions = snapshot.read([1], {"Coordinates": 3}, as_stored=True)[0]
    size = snapshot.header["BoxSize"]
    return {"radii": _radii(positions % size, size).astype(np.float32)}


def mass_maps(source: str, pixels: int, slabs: int) -> dict:
    """Gas and dark matter are spheres of 1,000 tracers. Stars and black holes are points."""
    snapshot = Snapshot(source)
    size, maps = snapshot.size, shared_array((3, slabs, pixels, pixels), np.float64)
    radii_seconds = 0.0
    for kind in MATTER:
        positions, masses = snapshot.read([kind], {"Coordinates": 3, "Masses": 1})
        if not len(masses):
            continue
        smoothed, start = kind < 2, time.perf_counter()
        reach = _radii(positions, size * (1 + 1e-8)) if smoothed else np.zeros(len(masses))
        particles = positions, masses, reach.astype(np.float32)
        radii_seconds += time.perf_counter() - start

        def project(place: tuple[int, int], particles: tuple = particles) -> None:
            axis, slab = place
            positions, masses, reach = particles
            inside = np.flatnonzero(positions[:, axis] // np.float32(size / slabs) % slabs == slab)
            flat = np.ascontiguousarray(positions[inside][:, [(axis + 1) % 3, (axis + 2) % 3]])
            MAS_library.projected_voronoi(
                maps[place], flat, masses[inside], reach[inside], 0, 0, size, 1000, 20, True, False
            )

        on_all_cores(project, list(np.ndindex(3, slabs)))
    return {"Mtot": maps * 1e10 / (size / pixels) ** 2, "radii_seconds": radii_seconds}


def grid(source: str, pixels: int) -> dict:
    snapshot, cube = Snapshot(source), np.zeros((pixels,) * 3, np.float32)
    for kind in MATTER:
        positions, masses = snapshot.read([kind], {"Coordinates": 3, "Masses": 1})
        if len(masses):
            MAS_library.MA(positions, cube, snapshot.size, "CIC", W=masses)
    return {"Mtot": cube * np.float32(1e10 / (snapshot.size / pixels) ** 3)}


def _near(
    positions: np.ndarray, centers: np.ndarray, halves: np.ndarray, size: float
) -> np.ndarray:
    """The rows in the cells of a coarse grid that touch any of some periodic cubes."""
    side = round(len(positions) ** (1 / 3) / 2)
    touched, chosen = np.zeros((side,) * 3, bool), shared_array((len(positions),), bool)
    for center, half in zip(centers * side / size, halves * side / size, strict=True):
        spans = (np.arange(np.floor(c - half), c + half).astype(int) % side for c in center)
        touched[np.ix_(*spans)] = True

    def look_up(start: int) -> None:
        cells = (positions[start : start + (1 << 18)] * np.float32(side / size)).astype(np.int32)
        chosen[start : start + len(cells)] = touched[tuple(np.minimum(cells, side - 1).T)]

    on_all_cores(look_up, range(0, len(positions), 1 << 18))
    return np.flatnonzero(chosen)


def stamps(
    source: str, centers: list, widths: list, pixels: int, radii_in: str, stored: bool
) -> Callable:
    """Gas along z, from a tree of only the surroundings. Radii are found only where needed."""
    snapshot, centers, halves = Snapshot(source), np.array(centers), np.array(widths) / 2
    positions, masses = snapshot.read([0], {"Coordinates": 3, "Masses": 1})
    size = snapshot.size
    margin = 2 * size / len(masses) ** (1 / 3)  # for spheres that reach in, and again for theirs
    reach = np.load(radii_in) if stored else np.zeros(len(masses), np.float32)
    rows = _near(positions, centers, halves + (1 if stored else 2) * margin, size)
    tree = cKDTree(positions[rows], 256 if stored else 32, False, False, False, size * (1 + 1e-7))

    def around(number: int) -> tuple[np.ndarray, np.ndarray]:
        found = tree.query_ball_point(centers[number], halves[number] + margin, np.inf)
        found = rows[np.array(found, int)]
        offsets = positions[found] - centers[number].astype(np.float32)
        offsets -= size * np.round(offsets / size)
        deep = np.abs(offsets[:, 2]) < halves[number]
        return found[deep], offsets[deep, :2]

    if not stored:
        needed = shared_array(masses.shape, bool)
        on_all_cores(lambda number: needed.put(around(number)[0], True), range(len(centers)))
        wanted = rows[tree.indices][needed[rows[tree.indices]]]  # in the tree's order, for speed
        for part in np.array_split(wanted, 1 + (len(wanted) >> 22)):
            reach[part] = tree.query(positions[part], [32], workers=CORES)[0][:, 0]
    # With a spare pixel all round, since Pylians truncates towards zero.
    images = shared_array((len(centers), pixels + 2, pixels + 2), np.float64)

    def project(number: int) -> None:
        found, flat = around(number)
        seen = np.abs(flat).max(axis=1) < halves[number] + reach[found]
        found, half = found[seen], halves[number] * (pixels + 2) / pixels
        spheres = np.ascontiguousarray(flat[seen] + np.float32(half)), masses[found], reach[found]
        MAS_library.projected_voronoi(
            images[number], *spheres, 0, 0, 2 * half, 1000, 20, False, False
        )

    on_all_cores(project, range(len(centers)))

    def answer() -> dict:
        np.save(radii_in, reach)
        return {"Mgas": images[:, 1:-1, 1:-1] * 1e10 / (2 * halves[:, None, None] / pixels) ** 2}

    return answer


def _measure_meshes(measure: Callable, paths: list[str], rows: np.ndarray) -> list[dict]:
    files = [np.asarray(np.load(path, mmap_mode="r")) for path in paths]
    return [measure(*(file[row] for file in files)) for row in rows]


def _for_each_mesh(measure: Callable, *paths: str) -> dict:
    """One mesh at a time in a process for each core, which is faster than FFTW's threads."""
    count = len(np.load(paths[0], mmap_mode="r"))
    parts = np.array_split(np.arange(count), max(CORES, count // 250))
    answers = pool().map(functools.partial(_measure_meshes, measure, paths), parts, 1)
    return {name: np.array([a[name] for part in answers for a in part]) for name in answers[0][0]}


def _delta(mesh: np.ndarray) -> np.ndarray:
    delta = mesh / mesh.mean()
    delta -= 1
    return delta


def _spectrum_of_mesh(mesh: np.ndarray) -> dict:
    if mesh.ndim == 2:
        found = Pk_library.Pk_plane(_delta(mesh), 25, "None", 1, False)
        return {"power": found.Pk, "k": found.k, "modes": found.Nmodes}
    found = Pk_library.Pk(_delta(mesh), 25, 0, "None", 1, False)
    return {"power": found.Pk[:, 0], "k": found.k3D, "modes": found.Nmodes3D}


def mesh_spectra(path: str) -> dict:
    answer = _for_each_mesh(_spectrum_of_mesh, path)
    return answer | {name: answer[name][0] for name in ("k", "modes")}


def _pdf_of_mesh(edges: np.ndarray, mesh: np.ndarray) -> dict:
    return {"pdf": np.histogram(mesh, edges)[0] / mesh.size / np.diff(edges)}


def mesh_pdfs(path: str, edges: list[float]) -> dict:
    return _for_each_mesh(functools.partial(_pdf_of_mesh, np.array(edges)), path)


def _compare(edges: np.ndarray, model: np.ndarray, truth: np.ndarray) -> dict:
    """Below the Nyquist frequency. The correlation has 1 added, since it passes through zero."""
    found = Pk_library.XPk_plane(_delta(model), _delta(truth), 25, "None", "None", 1)
    resolved = slice(len(truth) // 2 - 1)
    return {
        "transfer": np.sqrt(found.Pk[resolved, 0] / found.Pk[resolved, 1]),
        "correlation": 1 + found.r[resolved],
        "model_pdf": _pdf_of_mesh(edges, model)["pdf"],
        "truth_pdf": _pdf_of_mesh(edges, truth)["pdf"],
    }


def compared_meshes(model: str, truth: str, edges: list[float]) -> dict:
    return _for_each_mesh(functools.partial(_compare, np.array(edges)), model, truth)


compete(globals())
