"""Loops over particles that are labelled with their halo or subhalo, or with -1 for none."""

import numpy as np

from camels_lake.kernels.spatial.cutouts import nearest_offset
from camels_lake.runtime.compiling import kernel


@kernel
def relabel(labels: np.ndarray, table: np.ndarray, out: np.ndarray) -> None:
    """Set `out` to `table[labels]`. The table's last entry stands for -1 and any unknown label."""
    last = np.uint64(len(table) - 1)
    for row in range(len(labels)):
        out[row] = table[min(np.uint64(np.int64(labels[row])), last)]


@kernel
def labelled_particles(ids: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the IDs (uint64) and labels (int32) of the particles whose label is not negative.

    The IDs must be unsigned, or have 64 bits.
    """
    kept_ids, kept_labels = np.empty(len(ids), np.uint64), np.empty(len(ids), np.int32)
    count = np.uint64(0)
    for row in range(len(ids)):
        kept_ids[count], kept_labels[count] = ids[row], labels[row]
        count += np.uint64(labels[row] >= 0)
    return kept_ids[:count], kept_labels[:count]


@kernel
def pack_label_pairs(
    matches: np.ndarray, match_labels: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """Return each matched particle's labels in two simulations, packed into one int64.

    `matches` has each particle's index into `match_labels`, or -1 if it has no match, in which case
    it is left out. `labels` must not be negative. The match's label is in the upper 32 bits and the
    particle's own in the lower, so equal pairs of labels give equal numbers.
    """
    pairs, count = np.empty(len(matches), np.int64), 0
    for row in range(len(matches)):
        if matches[row] >= 0:
            pairs[count] = np.int64(match_labels[matches[row]]) << 32 | labels[row]
            count += 1
    return pairs[:count]


@kernel
def add_within_spheres(
    sums: np.ndarray,
    labels: np.ndarray,
    positions: np.ndarray,
    weights: np.ndarray,
    values: np.ndarray,
    sphere_of: np.ndarray,
    centers: np.ndarray,
    radii: np.ndarray,
    size: float,
) -> None:
    """Add the particles that lie inside the sphere of their own label to that sphere's sums.

    The output `sums` is over (3, sphere): the count, the weight, and the weight times the value.
    `sphere_of` gives each label's sphere, or -1 if it has none. `positions` (n, 3), `centers`
    (sphere, 3), `radii` and the side `size` of the periodic box have the same length unit.
    """
    for row in range(len(labels)):
        if not 0 <= labels[row] < len(sphere_of) or sphere_of[labels[row]] < 0:
            continue
        sphere, squared = sphere_of[labels[row]], 0.0
        for axis in range(3):
            squared += nearest_offset(positions[row, axis] - centers[sphere, axis], size) ** 2
        if squared <= radii[sphere] ** 2:
            sums[0, sphere] += 1
            sums[1, sphere] += weights[row]
            sums[2, sphere] += np.float64(weights[row]) * values[row]
