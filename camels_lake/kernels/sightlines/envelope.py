"""The Voronoi cells that a periodic ray crosses, as the lower envelope of parabolas.

The squared distance from the point s of a ray to a particle is (s - center)^2 + b^2, so the nearest
particles form the lower envelope of these parabolas. That is the lower convex hull of the points
(center, center^2 + b^2), and the envelope of any subset contains all of its members that are on the
envelope of the whole.

A candidate is a row of a float64 array: its CENTER in [0, 1), its squared distance B2 from the ray,
and its stored ROW. Lengths are in sides of the box.
"""

import numpy as np

from camels_lake.runtime.compiling import inline, kernel

CENTER, B2, ROW = range(3)
_CANDIDATES_PER_SEED = 8
_ROUNDING = 1 + 1e-9


@inline
def boundary(left: float, left_b2: float, right: float, right_b2: float) -> float:
    """Return the point of the ray that is equally far from two particles with different centres."""
    return 0.5 * (left + right + (right_b2 - left_b2) / (right - left))


@inline
def _depth(points: np.ndarray, left: int, right: int, center: float, b2: float) -> float:
    """Return a positive number if a particle between two others is somewhere nearer than both."""
    before, after = center - points[left, CENTER], points[right, CENTER] - center
    chord = (points[left, B2] - b2) * after + (points[right, B2] - b2) * before
    return chord + before * after * (before + after)


@kernel
def lower_envelope(
    points: np.ndarray, count: int, out: np.ndarray, links: np.ndarray, depths: np.ndarray
) -> int:
    """Copy those of `count` candidates that are nearest somewhere to `out`, and return how many.

    They are in order along the ray, with centres that rise through less than one period. `points`
    needs two spare rows and `out` one. The work arrays `links` (five rows of integers) and
    `depths` are as long as `points`.

    Nothing is sorted. The nearest candidates of short stretches form a first chain, and each round
    inserts the deepest candidate under each of its links, and discards those above it (quickhull).
    """
    if count == 0:
        return 0
    following, deepest, pending, lefts, seeds = links[0], links[1], links[2], links[3], links[4]
    low, high = 1.0, 0.0
    for point in range(count):
        low, high = min(low, points[point, CENTER]), max(high, points[point, CENTER])
    stretches = 1 + count // _CANDIDATES_PER_SEED
    scale = (stretches - 0.5) / (high - low + 1e-300)
    for stretch in range(stretches):
        seeds[stretch], depths[stretch] = -1, np.inf
    for point in range(count):
        stretch = lefts[point] = int((points[point, CENTER] - low) * scale)
        is_nearer = points[point, B2] < depths[stretch]
        seeds[stretch] = point if is_nearer else seeds[stretch]
        depths[stretch] = min(points[point, B2], depths[stretch])

    # The chain starts and ends with periodic images of its last and first seeds.
    head, tail = count, count + 1
    last = head
    for stretch in range(stretches):
        seed, seeds[stretch] = seeds[stretch], last
        if seed >= 0:
            following[last] = seed
            last = seed
    following[last] = tail
    points[head, CENTER], points[head, B2] = points[last, CENTER] - 1, points[last, B2]
    first = following[head]
    points[tail, CENTER], points[tail, B2] = points[first, CENTER] + 1, points[first, B2]
    for point in range(count):
        pending[point], lefts[point] = point, seeds[lefts[point]]

    remaining = count
    while remaining:
        kept = 0
        for index in range(remaining):
            point, left = pending[index], lefts[index]
            center, right = points[point, CENTER], following[left]
            left = right if center >= points[right, CENTER] else left
            pending[kept], lefts[kept] = point, left
            depths[kept] = _depth(points, left, following[left], center, points[point, B2])
            kept += depths[kept] > 0
        for index in range(kept):
            deepest[lefts[index]] = index
        for index in range(kept):
            if depths[index] > depths[deepest[lefts[index]]]:
                deepest[lefts[index]] = index
        for index in range(kept):
            point, left = pending[index], lefts[index]
            if deepest[left] == index:
                following[point], following[left] = following[left], point
        remaining = kept

    # The candidate nearest to the ray is surely on the envelope, so the circle is cut there.
    nodes, start, node = 0, 0, following[head]
    while node != tail:
        pending[nodes] = node
        if points[node, B2] < points[pending[start], B2]:
            start = nodes
        nodes, node = nodes + 1, following[node]
    size = 0
    for index in range(start, start + nodes + 1):
        node = pending[index if index < nodes else index - nodes]
        center, b2 = points[node, CENTER] + (index >= nodes), points[node, B2]
        if size and center <= out[size - 1, CENTER]:
            if b2 >= out[size - 1, B2] and index < start + nodes:
                continue
            size -= 1
        out[size, CENTER], out[size, B2], out[size, ROW] = center, b2, points[node, ROW]
        while (
            size > 1 and _depth(out, size - 2, size, out[size - 1, CENTER], out[size - 1, B2]) <= 0
        ):
            size -= 1
            out[size, CENTER], out[size, B2], out[size, ROW] = center, b2, points[node, ROW]
        size += 1
    return size - 1


@kernel
def widen_reach(envelope: np.ndarray, reach: np.ndarray, wider: np.ndarray) -> None:
    """Prove that an envelope is complete, or say in `wider` how far to search again.

    The ray is cut into equal steps, and all particles whose centres lie in a step and within its
    `reach` of the ray were candidates. Another particle, at t between the neighbours l and r of the
    envelope, is nearest somewhere only if its b^2 is below
    ((r - t) b_l^2 + (t - l) b_r^2) / (r - l) + (t - l) (r - t).
    Where the root of the largest such value in a step exceeds the reach, the output `wider` gets
    it, and elsewhere 0. More candidates only lower the envelope, so that search is the last.
    """
    steps = len(reach)
    for step in range(steps):
        wider[step] = 0.0 if len(envelope) else 1.0
    for index in range(len(envelope)):
        is_last = index + 1 == len(envelope)
        following = 0 if is_last else index + 1
        left, left_b2 = envelope[index, CENTER], envelope[index, B2]
        right, right_b2 = envelope[following, CENTER] + is_last, envelope[following, B2]
        peak = min(max(boundary(left, left_b2, right, right_b2), left), right)
        for step in range(int(left * steps), int(right * steps) + 1):
            t = min(max(peak, step / steps), (step + 1) / steps)
            chord = ((right - t) * left_b2 + (t - left) * right_b2) / (right - left)
            needed = (chord + (t - left) * (right - t)) * _ROUNDING
            wrapped = step % steps
            if needed > reach[wrapped] ** 2:
                # No nearest image is a whole side from the ray.
                wider[wrapped] = max(wider[wrapped], min(np.sqrt(needed), 1.0))
