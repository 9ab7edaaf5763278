"""Passes over particles that are labelled with a halo or subhalo, or with -1 for none."""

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
    """Return the IDs and the labels of the particles that have a label."""
    kept_ids, kept_labels = np.empty(len(ids), np.uint64), np.empty(len(ids), np.int32)
    count = np.uint64(0)
    for row in range(len(ids)):
        kept_ids[count], kept_labels[count] = ids[row], labels[row]
        count += np.uint64(labels[row] >= 0)
    return kept_ids[:count], kept_labels[:count]


@kernel
def pack_label_pairs(places: np.ndarray, table: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return `table[place] << 32 | label` for each particle whose place is not negative."""
    pairs, count = np.empty(len(places), np.int64), 0
    for row in range(len(places)):
        if places[row] >= 0:
            pairs[count] = np.int64(table[places[row]]) << 32 | labels[row]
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
    """Add 1, the weight and the weighted value of each particle that lies in its label's sphere.

    `sphere_of` gives each label's column of `sums`, or -1 if it has none.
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
