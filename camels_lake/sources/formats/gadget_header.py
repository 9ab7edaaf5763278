"""Read and check the HDF5 header of a Gadget, Arepo or Gizmo file."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from camels_lake.errors import SourceError
from camels_lake.schema.fields import CODE_UNITS, LENGTH_UNITS, PARTICLE_TYPES, Frame
from camels_lake.schema.header import Header
from camels_lake.sources.formats.hdf5 import read_attribute, top_group

_LENGTH_UNIT = "UnitLength_in_cm"
# The names that current versions of Gizmo use. Its units are those of the other codes divided by
# a power of h, which is given beside each name.
_GIZMO_NAMES = {"Omega0": "Omega_Matter", "OmegaBaryon": "Omega_Baryon"}
_GIZMO_UNITS = {
    _LENGTH_UNIT: ("UnitLength_In_CGS", 1),
    "UnitMass_in_g": ("UnitMass_In_CGS", 1),
    "UnitVelocity_in_cm_per_s": ("UnitVelocity_In_CGS", 0),
}
_MIN_BOX_SIZE_IN_KPC = 5000  # A BoxSize of at least this is taken to be in kpc/h, not in Mpc/h.


@dataclass(frozen=True)
class PieceHeader:
    """The header of one file of a snapshot, with its row counts and the number of files."""

    header: Header
    rows: tuple[int, ...]  # The number of particles of each type in this file.
    pieces: int


class HeaderValues:
    """Looks up numbers in a file's `Header` group, and raises `SourceError` for unusable ones.

    `file_kind`, such as "snapshot", is used in messages. `length_unit` is one of `LENGTH_UNITS`,
    and applies only if the header states none.
    """

    def __init__(
        self, path: Path, file: h5py.File, file_kind: str, length_unit: str | None
    ) -> None:
        """Find the groups `Header` and `Parameters`. Raise `SourceError` without a `Header`."""
        if top_group(path, file, "Header") is None:
            raise SourceError(f"{path} has no Header group, so it is not a {file_kind}.")
        self.path, self.file_kind, self._length_unit = path, file_kind, length_unit
        # Gadget-4 keeps its cosmology and units among the run's parameters.
        groups = (top_group(path, file, name) for name in ("Header", "Parameters"))
        self._groups = [group for group in groups if group is not None]
        self._group_of_attribute: dict[str, h5py.Group | None] = {}

    def __contains__(self, name: str) -> bool:
        """Return whether the group `Header` or `Parameters` has an attribute of this name."""
        return self._group_with(name) is not None

    def _group_with(self, name: str) -> h5py.Group | None:
        """Return the first of the groups `Header` and `Parameters` with this attribute, or None."""
        if name not in self._group_of_attribute:
            groups = (group for group in self._groups if h5py.h5a.exists(group.id, name.encode()))
            self._group_of_attribute[name] = next(groups, None)
        return self._group_of_attribute[name]

    def values(self, name: str, default: Any = None) -> list[Any]:
        """Return an attribute as a list of finite numbers. Without a `default`, it must exist."""
        if name in _GIZMO_NAMES and name not in self and _GIZMO_NAMES[name] in self:
            name = _GIZMO_NAMES[name]
        group = self._group_with(name)
        stated = default if group is None else read_attribute(group, name)
        if stated is None:
            raise SourceError(
                f"{self.path}: the header has no {name}. A {self.file_kind} in the HDF5 format of "
                "Gadget, Arepo or Gizmo can be ingested."
            )
        array = np.ravel(stated)
        numbers = array.tolist()
        if array.dtype.kind not in "iuf" or not numbers or not all(map(math.isfinite, numbers)):
            raise self._error(f"{name} is {stated!r}, not a finite number")
        return numbers

    def positive(self, name: str, default: float | None = None) -> float:
        """Return an attribute that must be one positive number, possibly repeated for each axis."""
        stated = self.values(name, default)
        if stated[0] <= 0 or len(set(stated)) > 1:
            raise self._error(f"{name} is {stated}, not one positive number")
        return float(stated[0])

    def frame(self) -> Frame:
        """Return the file's scale factor, h, and code units relative to the release's.

        Raises `SourceError` if `Time` contradicts `Redshift`, or if the units do not include h.
        """
        a, redshift = self.positive("Time"), self.values("Redshift")[0]
        if not math.isclose(a * (1 + redshift), 1, rel_tol=1e-3):
            raise self._error(f"Time {a:g} is not the scale factor of its Redshift {redshift:g}")
        h = self.positive("HubbleParam")
        ratios = [
            self._code_unit_in_cgs(name, h) / expected for name, expected in CODE_UNITS.items()
        ]
        # Codes differ in the fourth digit of the parsec and the solar mass, and mean the same.
        length, mass, velocity = (_snap_to_power_of_ten(ratio) for ratio in ratios)
        # Gadget-4 can put h into this constant, and leave it out of HubbleParam and all units.
        expected = 0.1 * length / velocity
        if not math.isclose(hubble := self.positive("Hubble", expected), expected, rel_tol=1e-3):
            raise self._error(
                f"Hubble is {hubble:g}, not the {expected:g} of 100 km/s/Mpc, so its "
                "HubbleParam is not h. Only files whose units include h can be read"
            )
        return Frame(a, h, (length, mass, velocity))

    def _code_unit_in_cgs(self, name: str, h: float) -> float:
        """Return the code unit `name` in cgs, in Gadget's convention for h.

        A file that does not state the unit is taken to use the release's. The exception is a
        missing length unit with a `BoxSize` below 5000, which may be in kpc/h or Mpc/h and so
        raises `SourceError` unless the user has stated the unit.
        """
        gizmo_name, h_power = _GIZMO_UNITS[name]
        if name not in self and gizmo_name in self:
            return self.positive(gizmo_name) * h**h_power
        if name == _LENGTH_UNIT and name not in self:
            if self._length_unit:
                return CODE_UNITS[name] * LENGTH_UNITS[self._length_unit]
            if self.positive("BoxSize") < _MIN_BOX_SIZE_IN_KPC:
                raise self._error(
                    f"BoxSize of {self.positive('BoxSize'):g} has no unit, since it lacks {name}. "
                    "State the unit with --length-unit kpc/h or --length-unit Mpc/h"
                )
        return self.positive(name, CODE_UNITS[name])

    def cosmology(self) -> dict[str, float]:
        """Return `Omega0`, `HubbleParam` and, if it is not zero, `OmegaBaryon`."""
        cosmology = {name: self.positive(name) for name in ("Omega0", "HubbleParam")}
        if baryons := self.values("OmegaBaryon", 0)[0]:  # It is zero in an N-body run.
            cosmology["OmegaBaryon"] = float(baryons)
        return cosmology

    def _error(self, problem: str) -> SourceError:
        """Return the error that reports a problem with this file's header."""
        return SourceError(f"{self.path}: the header's {problem}.")


def read_snapshot_header(path: Path, file: h5py.File, length_unit: str | None) -> PieceHeader:
    """Read and check the header of one file of a snapshot."""
    header = HeaderValues(path, file, "snapshot", length_unit)

    def by_type(name: str, default: int | None = None) -> list[Any]:
        """Return an attribute as six values, one for each particle type, padded with zeros.

        A value other than zero for a further type raises `SourceError`.
        """
        stated = header.values(name, default)
        if any(stated[len(PARTICLE_TYPES) :]):
            raise SourceError(f"{path}: {name} is {stated}; only particle types 0 to 5 are read.")
        return (stated + [0] * len(PARTICLE_TYPES))[: len(PARTICLE_TYPES)]

    frame, cosmology = header.frame(), header.cosmology()
    totals = zip(by_type("NumPart_Total"), by_type("NumPart_Total_HighWord", 0), strict=True)
    return PieceHeader(
        Header(
            frame,
            header.positive("BoxSize"),
            tuple(_combine_count_words(int(low), int(high)) for low, high in totals),
            tuple(map(float, by_type("MassTable", 0))),
            cosmology,
        ),
        tuple(map(int, by_type("NumPart_ThisFile"))),
        int(header.positive("NumFilesPerSnapshot", 1)),
    )


def _combine_count_words(low: int, high: int) -> int:
    """Return a particle count from the low and high 32-bit words that the header stores.

    The low word may be stored signed, or in 64 bits with the high word already included.
    """
    return low if low >= 1 << 32 else low % (1 << 32) + (high << 32)


def _snap_to_power_of_ten(ratio: float) -> float:
    """Return the nearest power of ten if `ratio` is within 0.1% of it, or else `ratio` itself."""
    power = 10.0 ** round(math.log10(ratio))
    return power if math.isclose(ratio, power, rel_tol=1e-3) else ratio
