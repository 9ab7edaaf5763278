"""The triangles that the options of a bispectrum choose, and the coordinates that label them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from camels_lake import limits
from camels_lake.errors import UsageError, check_units, is_number, short_repr
from camels_lake.kernels.bispectra.bispectrum import TriangleCounts
from camels_lake.kernels.bispectra.triangles import Shell, Triangles, squared_edges
from camels_lake.stats.bins import Bins, are_edges, checked_increasing

Numbers = float | Sequence[float] | np.ndarray

CAMELS_MU = tuple(tenths / 10 for tenths in range(-9, 10, 2))
_DEFAULT_SHELLS = 20
_ROUNDING = 1e-9  # an edge this close to a mode, relatively, is taken to be on it
_SIDES = "k1", "k2", "k3"
_COUNT_ATTRS = {"long_name": "closed triangles of modes"}


class Layout(NamedTuple):
    """How the values of a kernel's triangles are laid out in a result."""

    dims: tuple[str, ...]
    # For each element of the result, the number of its triangle, or -1 if it was not measured.
    numbers: np.ndarray
    coords: dict[str, Any]


def _wavenumber_attrs(long_name: str) -> dict[str, str]:
    """Return the attributes of a coordinate in h/Mpc."""
    return {"long_name": long_name, "units": "h/Mpc"}


def _check_resolved(subject: str, top: float, mesh: int, size: float) -> None:
    """Raise a UsageError if shells that end at `top` fundamental frequencies are out of range."""
    fundamental, most = 2 * np.pi / size, limits.SHELL_REACH.most
    if top > min(mesh / 2, most) * (1 + _ROUNDING):
        if top > most:
            bound, advice = f"the limit of {most} fundamental frequencies", "Ask for smaller k"
        else:
            bound = f"the Nyquist frequency of mesh={mesh}"
            advice = f"Ask for smaller k, or pass mesh={math.ceil(2 * top)} or more"
        raise UsageError(
            f"{subject} reach {top * fundamental:.4g} h/Mpc, past {bound}, which is "
            f"{min(mesh / 2, most) * fundamental:.4g} h/Mpc in a box of {size:g} Mpc/h. {advice}."
        )


@dataclass(frozen=True)
class AllTriangles:
    """All the triangles of adjacent shells. `bins` is the number of shells, or their edges."""

    bins: Bins | None

    def __post_init__(self) -> None:
        """Raise a UsageError if `bins` is invalid."""
        if self.bins is None:
            return
        if not are_edges(self.bins):
            limits.SHELLS.check("bins", self.bins)
            return
        check_units("bins", self.bins, "h/Mpc")
        edges = checked_increasing("The edges in bins=", self.bins, 2, limits.SHELLS.most + 1)
        if edges[0] < 0:
            raise UsageError(
                f"The edges in bins= are wavenumbers in h/Mpc, which cannot be {edges[0]:g}."
            )

    def triangles(self, mesh: int, size: float) -> Triangles:
        """Return the kernel's triangles, or raise a UsageError if the mesh cannot resolve them."""
        edges = self._edges(mesh, size)
        _check_resolved("The shells of bins=", edges[-1], mesh, size)
        squares = np.maximum(1, squared_edges(edges * (1 - 2 * _ROUNDING))).tolist()
        return Triangles(tuple(map(Shell, squares[:-1], squares[1:])))

    def layout(self, mesh: int, size: float, counts: TriangleCounts) -> Layout:
        """Return the dimension `triangle`, without the triangles of shells that have no modes."""
        numbers, fundamental = np.flatnonzero(counts.triangles), 2 * np.pi / size
        edges, means = self._edges(mesh, size) * fundamental, counts.mean_n * fundamental
        if not len(numbers):
            raise UsageError(
                f"No modes form a triangle in the shells from {edges[0]:.4g} to {edges[-1]:.4g} "
                f"h/Mpc. The longest wave of this box has k = {fundamental:.4g} h/Mpc. Choose "
                "wider bins."
            )
        dim = "triangle"
        coords: dict[str, Any] = {dim: (dim, np.arange(len(numbers)), {"long_name": dim})}
        for name, shells in zip(_SIDES, self.triangles(mesh, size).sides()[numbers].T, strict=True):
            coords |= {
                name: (dim, means[shells], _wavenumber_attrs(name)),
                f"{name}_low": (dim, edges[shells], _wavenumber_attrs("lower edge of the shell")),
                f"{name}_high": (
                    dim,
                    edges[shells + 1],
                    _wavenumber_attrs("upper edge of the shell"),
                ),
            }
        coords["triangles"] = dim, counts.triangles[numbers], _COUNT_ATTRS
        return Layout((dim,), numbers, coords)

    def _edges(self, mesh: int, size: float) -> np.ndarray:
        """Return the shells' edges in units of the fundamental frequency."""
        if self.bins is not None and are_edges(self.bins):
            return np.array(self.bins, float) * size / (2 * np.pi)
        # Past two thirds of the Nyquist frequency, the mesh's aliases form triangles of their own.
        span = max(1, min(mesh // 3, limits.SHELL_REACH.most) - 1)
        count = min(_DEFAULT_SHELLS, span) if self.bins is None else int(self.bins)  # type: ignore[arg-type]
        return 1.0 + np.arange(count + 1) * max(1, span // count)


class TrianglesByAngle:
    """The triangles of CAMELS' form: two sides, and the cosine of the angle between their vectors.

    Each side is a shell that reaches one fundamental frequency either way, as in Pylians.
    """

    def __init__(self, k1: Numbers | None, k2: Numbers | None, mu: Numbers | None) -> None:
        """Keep the options as arrays, or raise a UsageError if they are invalid."""
        if k1 is None or k2 is None:
            raise UsageError(
                "Give both k1= and k2= for B(k1, k2, mu), or none of k1, k2 and mu for all "
                "triangles of shells."
            )
        self.k1, self.k2 = _distinct("k1", k1, "h/Mpc"), _distinct("k2", k2, "h/Mpc")
        self.mu = _distinct("mu", CAMELS_MU if mu is None else mu, "1")
        if (least := min(self.k1.min(), self.k2.min())) <= 0:
            raise UsageError(f"k1 and k2 are wavenumbers above 0, in h/Mpc, not {least:g}.")
        if abs(self.mu).max() > 1:
            raise UsageError(f"mu is the cosine of an angle, from -1 to 1, not {short_repr(mu)}.")
        count = len(self.k1) * len(self.k2) * len(self.mu)
        limits.TRIANGLES.check("The number of combinations of k1, k2 and mu", count)

    def triangles(self, mesh: int, size: float) -> Triangles:
        """Return the kernel's triangles: those whose third shell ends below the Nyquist frequency.

        Raises a UsageError if there are none, or if another shell does not.
        """
        edges, is_resolved = self._edges(mesh, size)
        squares = squared_edges(edges[is_resolved]).reshape(-1, 2)
        # Rounding must not bring in the modes that lie at the Nyquist frequency.
        squares = np.minimum(squares, math.ceil(mesh**2 / 4))
        shells, sides = np.unique(squares @ [1 << 32, 1], return_inverse=True)
        listed = tuple(map(tuple, sides.reshape(-1, 3).tolist()))
        return Triangles(tuple(Shell(*divmod(n, 1 << 32)) for n in shells.tolist()), listed)

    def layout(self, mesh: int, size: float, counts: TriangleCounts) -> Layout:
        """Return the dimensions (k1, k2, mu)."""
        dims, is_resolved = ("k1", "k2", "mu"), self._edges(mesh, size)[1]
        numbers = np.full(is_resolved.shape, -1)
        numbers[is_resolved] = np.arange(len(counts.triangles))
        coords = {
            "k1": ("k1", self.k1, _wavenumber_attrs("k1")),
            "k2": ("k2", self.k2, _wavenumber_attrs("k2")),
            "mu": ("mu", self.mu, {"long_name": "cosine of the angle between k1 and k2"}),
            "k3": (dims, self._sides()[..., 2], _wavenumber_attrs("k3")),
            "triangles": (dims, np.append(counts.triangles, 0)[numbers], _COUNT_ATTRS),
        }
        return Layout(dims, numbers, coords)

    def _sides(self) -> np.ndarray:
        """Return the wavenumbers in h/Mpc, over (k1, k2, mu, side)."""
        # NumPy's arccos rounds differently on different CPUs, which could move a shell's edge.
        angles = list(map(math.acos, self.mu))
        sine, cosine = (np.array(list(map(f, angles))) for f in (math.sin, math.cos))
        k1, k2 = self.k1[:, None, None], self.k2[:, None]
        k3 = np.sqrt((k2 * sine) ** 2 + (k2 * cosine + k1) ** 2)
        return np.stack(np.broadcast_arrays(k1, k2, k3), axis=-1)

    def _edges(self, mesh: int, size: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the shells' edges over (k1, k2, mu, side, edge), and which triangles are resolved.

        The edges are in units of the fundamental frequency. They are rounded as Pylians rounds
        them, so a mode that lies on an edge is in the same shell.
        """
        fundamental, longest = 2.0 * np.pi / size, max(self.k1.max(), self.k2.max())
        _check_resolved(
            "The shells of k1= and k2=", min(longest / fundamental, 1e9) + 1, mesh, size
        )
        edges = (self._sides()[..., None] + [-fundamental, fundamental]) / fundamental
        tops = edges[..., 2, 1]
        _check_resolved("The shells of all third sides", tops.min(), mesh, size)
        is_resolved = tops <= mesh / 2 * (1 + _ROUNDING)
        _check_resolved("The shells of the third sides", tops[is_resolved].max(), mesh, size)
        return edges, is_resolved


def _distinct(option: str, values: Numbers, units: str) -> np.ndarray:
    """Return one number or several as an array, or raise a UsageError unless all are different."""
    check_units(option, values, units)
    limits.BINS.check_length(option, values)
    items = np.asarray(values).tolist() if hasattr(values, "dtype") else values
    items = list(items) if isinstance(items, list | tuple | range) else [items]
    if not items or not all(map(is_number, items)) or len(set(items)) < len(items):
        raise UsageError(
            f"{option} is a finite number, or a list of different ones, not {short_repr(values)}."
        )
    return np.array(items, float)
