"""The headers of snapshots and of the other products, and HDF5 attributes in a storable form."""

import math
from typing import Any

import msgspec
import numpy as np

from camels_lake.schema.fields import QUANTITIES, Frame

# The side of a box, as a header or a user gives it, may be rounded by this fraction.
SIDE_TOLERANCE = 1e-6


def particles_per_side(rows: tuple[int, ...]) -> int:
    """Return the cube root of the particle count, which is the side of the initial lattice.

    `rows` has the count of each particle type. Dark matter is used if there is any, and otherwise
    the most numerous type.
    """
    return max(1, round((rows[1] or max(rows)) ** (1 / 3)))


def is_flat(omega_matter: float, omega_lambda: float) -> bool:
    """Return whether the densities sum to 1 within 0.001, to allow for rounding and radiation."""
    return not abs(omega_matter + omega_lambda - 1) > 1e-3  # An unknown density counts as flat.


def curved_cosmology(omega_matter: float, omega_lambda: float) -> dict[str, float]:
    """Return `{"OmegaLambda": omega_lambda}` for a curved universe, and `{}` for a flat one."""
    return {} if is_flat(omega_matter, omega_lambda) else {"OmegaLambda": omega_lambda}


def omega_lambda_of(cosmology: dict[str, float]) -> float:
    """Return the density of the cosmological constant in a header's cosmology."""
    return cosmology.get("OmegaLambda", 1 - cosmology["Omega0"])


class Header(msgspec.Struct, frozen=True):
    """What a snapshot's header says about its box and particles, in the file's own code units.

    Attributes
    ----------
    frame
        The scale factor, h and the code units, which convert stored values into other units.
    box_size
        The side of the box in the file's unit of length, usually comoving kpc/h.
    rows
        The number of particles of each of the six types, summed over all the snapshot's files.
    mass_table
        The mass of one particle of each type in the file's unit of mass, usually 1e10 Msun/h.
        It is zero for a type whose particles each have their own mass.
    cosmology
        The cosmological parameters, under names such as "Omega0" and "HubbleParam".
        "OmegaLambda" is among them only if the universe is not flat.

    Examples
    --------
    >>> header = cl.open_lake("demo/lake").sel(run="SB35_0", z=0).box().header
    >>> header.box_size, header.size
    (25000.0, 25.0)
    """

    frame: Frame
    box_size: float
    rows: tuple[int, ...]
    mass_table: tuple[float, ...]
    cosmology: dict[str, float]

    @property
    def size(self) -> float:
        """The side of the box in comoving Mpc/h."""
        side = self.box_size * QUANTITIES["length"].scale("comoving", self.frame)
        if math.log10(self.frame.unit_ratios[0]).is_integer():
            return side
        # A unit without h gives 25 Mpc/h as 37.25227 Mpc. Unless that is rounded back, the k and
        # the pixels of a run differ from its twin's, and xarray finds nothing to divide.
        rounded = float(f"{side:.4g}")
        return rounded if math.isclose(side, rounded, rel_tol=SIDE_TOLERANCE) else side


class Attribute(msgspec.Struct, frozen=True, array_like=True):
    """An HDF5 attribute, stored as raw bytes so that its value and dtype are kept exactly."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes

    @classmethod
    def from_value(cls, value: Any) -> "Attribute":
        """Return the `Attribute` that stores a number, a string or an array."""
        array = np.asarray(value)
        if array.dtype.kind == "O":
            array = array.astype(str)
        return cls(array.dtype.str, array.shape, array.tobytes())

    @property
    def value(self) -> Any:
        """The attribute's value, as a NumPy scalar or array."""
        return np.frombuffer(self.data, self.dtype).reshape(self.shape).copy()[()]

    @property
    def json(self) -> Any:
        """The value as numbers, strings and lists. What JSON lacks, such as NaN, becomes text."""
        array = np.asarray(self.value)
        if array.dtype.kind == "S":
            array = np.strings.decode(array, "utf-8", "replace")
        elif array.dtype.kind not in "biuf" or not np.isfinite(array).all():
            return array.astype(str).tolist() if array.dtype.kind != "V" else self.data.hex()
        return array.tolist()


Attributes = dict[str, Attribute]


class TableHeader(msgspec.Struct, frozen=True):
    """What the files of a product other than a snapshot say about themselves.

    A value that the files do not state is zero or empty. Probing a snapshot gives this class too.
    """

    a: float = 0.0
    size: float = 0.0  # of the box, in comoving Mpc/h
    cosmology: dict[str, float] = {}  # under the parameters' names
    unit_ratios: tuple[float, float, float] = (1.0, 1.0, 1.0)  # as in a Frame
    totals: tuple[int, ...] = ()  # row counts, which two copies of an output must share
