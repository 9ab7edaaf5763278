"""Mass-assignment windows: B-splines of order 1 to 4, on mesh nodes at whole numbers."""

import numpy as np

from camels_lake.runtime.compiling import inline

ORDERS = {"ngp": 1, "cic": 2, "tsc": 3, "pcs": 4}


def first_node_offset(order: int) -> float:
    """Return the offset such that the first node of a particle at `u` is floor(u + offset).

    `u` is in mesh cells, and `order` is that of the window, from 1 (NGP) to 4 (PCS).
    """
    return 1 - order / 2


@inline
def node_weight(order: int, node: int, rest: float) -> float:
    """Return the share of a particle that goes to number `node` of the `order` nodes it touches.

    `rest` is the fractional part of the particle's coordinate plus `first_node_offset`.
    """
    if order == 1:
        return 1.0
    if order == 2:
        return rest if node > 0 else 1.0 - rest
    if order == 3 and node == 1:
        return 0.75 - (rest - 0.5) * (rest - 0.5)
    near = rest if 2 * node >= order else 1.0 - rest
    if order == 3:
        return 0.5 * near * near
    if node == 0 or node == 3:
        return near * near * near / 6.0
    far = 1.0 - near
    return (4.0 - 6.0 * far * far + 3.0 * far * far * far) / 6.0


def power_correction(order: float, mesh: int) -> np.ndarray:
    """Return the factors on one axis that remove the window from power, for n = 0 to mesh // 2.

    Multiply a mode's power by the factors of its three axes. n is k in units of the fundamental
    frequency.
    """
    return np.sinc(np.arange(mesh // 2 + 1) / mesh) ** (-2.0 * order)


def shift_phases(mesh: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the phase factors that undo a shift of half a cell: along x or y, and along z.

    Their lengths are `mesh` and `mesh // 2 + 1`. The Nyquist frequency is negative on x and y.
    """
    return np.exp(1j * np.pi * np.fft.fftfreq(mesh)), np.exp(1j * np.pi * np.fft.rfftfreq(mesh))
