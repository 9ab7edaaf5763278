"""Finding the particles near rays, through the cells of a snapshot's spatial index.

Lengths are in sides of the box. A ray lies at (u, v) and runs along w, and `axes` says which of x,
y and z those three are. Its `reach`, over the index's steps along w, is how far from it particles
are wanted; 0 wants none. Candidates are laid out as `envelope` describes.
"""

import numpy as np

from camels_lake.kernels.sightlines.envelope import B2, CENTER, ROW, lower_envelope, widen_reach
from camels_lake.kernels.spatial.cells import box_fraction
from camels_lake.runtime.compiling import inline, kernel

Triple = tuple[int, int, int]


@kernel
def to_box_fractions(positions: np.ndarray, size: float, axes: Triple, out: np.ndarray) -> None:
    """Fill `out`, over (uvw, particle), with the fractions by which the particles were indexed."""
    for side in range(3):
        column, fractions = axes[side], out[side]
        for row in range(len(positions)):
            fractions[row] = box_fraction(positions[row, column], 1.0 / size)


@inline
def _cell_range(position: float, reach: float, cells: int) -> tuple[int, int]:
    """Return the first cell within `reach` of a position and the one after the last, unwrapped."""
    return int(np.floor((position - reach) * cells)), int(np.floor((position + reach) * cells)) + 1


@inline
def _wrapped(cell: int, cells: int) -> tuple[int, float]:
    """Return a cell's number within the box, and how many sides its image is shifted by."""
    if 0 <= cell < cells:
        return cell, 0.0
    return cell % cells, float(cell // cells)


@inline
def _gap(position: float, low: float, high: float) -> float:
    """Return the distance from a position to the nearest periodic image of a range."""
    offset = position - 0.5 * (low + high)
    return max(abs(offset - np.rint(offset)) - 0.5 * (high - low), 0.0)


@kernel
def mark_lines(rays: np.ndarray, reach: np.ndarray, axis: int, lines: np.ndarray) -> None:
    """Set the output `lines`, over the index's (x, y), where rays along `axis` reach a cell."""
    slabs, columns = lines.shape
    for ray in range(len(rays)):
        u, v, widest = rays[ray, 0], rays[ray, 1], 0.0
        for step in range(reach.shape[1]):
            radius = reach[ray, step]
            if radius <= widest:
                continue
            if axis == 0:
                xs, ys = (step, step + 1), _cell_range(u, radius, columns)
            elif axis == 1:
                xs, ys = _cell_range(v, radius, slabs), (step, step + 1)
            else:
                xs, ys = _cell_range(u, radius, slabs), _cell_range(v, radius, columns)
                widest = radius
            for x in range(*xs):
                for y in range(*ys):
                    lines[_wrapped(x, slabs)[0], _wrapped(y, columns)[0]] = True


@kernel
def search_block(
    rays: np.ndarray,
    reach: np.ndarray,
    widest: np.ndarray,
    index: tuple[np.ndarray, np.ndarray, Triple, Triple],
    block: tuple[int, np.ndarray, np.ndarray, Triple, Triple],
    scratch: tuple[np.ndarray, np.ndarray, np.ndarray],
    out: np.ndarray,
    starts: np.ndarray,
) -> bool:
    """Write to `out` the particles of a block that matter to each ray, and return whether they fit.

    Ray i gets the rows `starts[i]:starts[i + 1]`. `widest` is each ray's largest reach.

    `index` has each cell's first row, each cell's largest kernel radius, and the numbers and
    strides of cells along (u, v, w). `block` has its first row, its box fractions, its kernel
    radii, and the first and last cells along (u, v, w) that bound it. With radii, the particles
    whose kernels cover a ray matter. Without, those on the envelope of its candidates do.
    """
    cell_starts, cell_radii, shape, strides = index
    first_row, fractions, radii, low, high = block
    points, links, depths = scratch
    us, vs, ws = fractions[0], fractions[1], fractions[2]
    has_kernels, total = len(radii) > 0, 0
    u_width, v_width = 1.0 / shape[0], 1.0 / shape[1]
    starts[0] = 0
    for ray in range(len(rays)):
        u, v, count = rays[ray, 0], rays[ray, 1], np.uint64(0)
        gap = max(
            _gap(u, low[0] * u_width, (high[0] + 1) * u_width),
            _gap(v, low[1] * v_width, (high[1] + 1) * v_width),
        )
        for step in range(low[2], high[2] + 1 if gap < widest[ray] else 0):
            radius = reach[ray, step]
            if radius <= gap:
                continue
            for i in range(*_cell_range(u, radius, shape[0])):
                u_cell, u_shift = _wrapped(i, shape[0])
                if not low[0] <= u_cell <= high[0]:
                    continue
                u_gap = max(i * u_width - u, u - (i + 1) * u_width, 0.0)
                for j in range(*_cell_range(v, radius, shape[1])):
                    v_cell, v_shift = _wrapped(j, shape[1])
                    v_gap = max(j * v_width - v, v - (j + 1) * v_width, 0.0)
                    cell = u_cell * strides[0] + v_cell * strides[1] + step * strides[2]
                    if u_gap**2 + v_gap**2 > (cell_radii[cell] if has_kernels else radius) ** 2:
                        continue
                    start = max(cell_starts[cell] - first_row, 0)
                    stop = max(min(cell_starts[cell + 1] - first_row, len(us)), start)
                    if np.int64(count) + stop - start + 2 > len(points):
                        return False
                    for row in range(np.uint64(start), np.uint64(stop)):
                        b2 = (us[row] - (u - u_shift)) ** 2 + (vs[row] - (v - v_shift)) ** 2
                        points[count, CENTER], points[count, B2] = ws[row], b2
                        points[count, ROW] = first_row + np.int64(row)
                        count += np.uint64(b2 < (radii[row] if has_kernels else radius) ** 2)
        found = int(np.int64(count))
        if total + found + 1 > len(out):
            return False
        if has_kernels:
            _copy_candidates(points, 0, found, out, total)
        elif found:
            found = lower_envelope(points, found, out[total:], links, depths)
        total = starts[ray + 1] = total + found
    return True


@inline
def _copy_candidates(source: np.ndarray, start: int, stop: int, out: np.ndarray, at: int) -> None:
    """Copy a range of candidates to `out`, from the row `at` on."""
    for row in range(start, stop):
        for column in range(3):
            out[at + row - start, column] = source[row, column]


@kernel
def append_to_rays(
    found: np.ndarray, starts: np.ndarray, out: np.ndarray, next_rows: np.ndarray
) -> None:
    """Copy each ray's candidates to `out` at its entry of `next_rows`, which is moved on."""
    for ray in range(len(next_rows)):
        _copy_candidates(found, starts[ray], starts[ray + 1], out, next_rows[ray])
        next_rows[ray] += starts[ray + 1] - starts[ray]


@kernel
def keep_envelopes(
    found: np.ndarray,
    starts: np.ndarray,
    is_proved: np.ndarray,
    reach: np.ndarray,
    wider: np.ndarray,
    scratch: tuple[np.ndarray, np.ndarray, np.ndarray],
) -> None:
    """Reduce the candidates `found`, and each ray's `starts` in them, to the rays' envelopes.

    `found` needs a spare row. A ray that `is_proved` has only its envelope already. For the others,
    the output `wider` gets what `widen_reach` says.
    """
    points, links, depths = scratch
    start = 0
    for ray in range(len(starts) - 1):
        stop, envelope = starts[ray + 1], found[starts[ray] :]
        size = stop - start
        if is_proved[ray]:
            _copy_candidates(found, start, stop, envelope, 0)
        else:
            _copy_candidates(found, start, stop, points, 0)
            for row in range(size):
                points[row, CENTER] -= points[row, CENTER] >= 1
            # The envelope's spare row may be the next ray's first.
            spare = found[stop, CENTER], found[stop, B2], found[stop, ROW]
            size = lower_envelope(points, size, envelope, links, depths)
            found[stop, CENTER], found[stop, B2], found[stop, ROW] = spare
            widen_reach(envelope[:size], reach[ray], wider[ray])
        start, starts[ray + 1] = stop, starts[ray] + size
