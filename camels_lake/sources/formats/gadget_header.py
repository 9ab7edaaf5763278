"""Read and check an HDF5 header in Gadget's format, with each code's own names for its values."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from camels_lake.errors import SourceError
from camels_lake.schema.codes import Code, recognise_code
from camels_lake.schema.fields import CODE_UNITS, LENGTH_UNITS, PARTICLE_TYPES, Frame
from camels_lake.schema.header import Header, curved_cosmology
from camels_lake.sources.cosmology_limits import check_cosmology
from camels_lake.sources.formats.hdf5 import read_attribute, top_group

_LENGTH_UNIT = "UnitLength_in_cm"
# For each code unit: its key in a code's `units`, and the power of h that Gadget's unit includes.
_UNIT_KEYS = {
    _LENGTH_UNIT: ("length", 1),
    "UnitMass_in_g": ("mass", 1),
    "UnitVelocity_in_cm_per_s": ("velocity", 0),
}
_BASE_UNITS = "length", "mass", "time"
_MOST_UNIT_RATIO = 1e50  # which allows for grams and centimetres, and keeps powers of it finite
_MIN_BOX_SIZE_IN_KPC = 5000  # A BoxSize of at least this is taken to be in kpc/h, not in Mpc/h.


@dataclass(frozen=True)
class PieceHeader:
    """The header of one file of a snapshot, with its row counts and the number of files."""

    header: Header
    rows: tuple[int, ...]  # The number of particles of each type in this file.
    pieces: int
    code: Code


class HeaderValues:
    """Looks up numbers in a file's `Header` group, and raises `SourceError` for unusable ones.

    `file_kind`, such as "snapshot", is used in messages. `length_unit` is one of `LENGTH_UNITS`,
    and applies only if the header states none. Without `code`, that is recognised from `Header`.
    """

    def __init__(
        self,
        path: Path,
        file: h5py.File,
        file_kind: str,
        length_unit: str | None,
        code: Code | None = None,
    ) -> None:
        """Find the group `Header`, and raise `SourceError` if there is none."""
        self.path, self.file_kind, self._length_unit = path, file_kind, length_unit
        self._file = file
        self._groups: dict[str, h5py.Group | None] = {}
        self._locations: dict[str, tuple[h5py.Group, str] | None] = {}
        if self._group("Header") is None:
            raise SourceError(f"{path} has no Header group, so it is not a {file_kind}.")
        self.code = code or recognise_code(
            lambda group, name: group == "Header" and f"{group}/{name}" in self
        )

    def __contains__(self, name: str) -> bool:
        """Return whether the file has a value, given by Gadget's name or as "Group/attribute"."""
        return self._locate(name) is not None

    def _group(self, name: str) -> h5py.Group | None:
        """Return a group at the top of the file, or None."""
        if name not in self._groups:
            self._groups[name] = top_group(self.path, self._file, name)
        return self._groups[name]

    def _locate(self, name: str) -> tuple[h5py.Group, str] | None:
        """Return the group and the attribute that hold a value, or None if the file lacks it."""
        if name not in self._locations:
            if "/" in name:
                group_name, attribute = name.split("/", 1)
                group = self._group(group_name)
                exists = group is not None and h5py.h5a.exists(group.id, attribute.encode())
                self._locations[name] = (group, attribute) if exists else None
            else:
                own = [self.code.header[name]] if name in self.code.header else []
                # Gadget-4 keeps its cosmology and units among the run's parameters.
                places = map(self._locate, [*own, f"Header/{name}", f"Parameters/{name}"])
                self._locations[name] = next(filter(None, places), None)
        return self._locations[name]

    def values(self, name: str, default: Any = None) -> list[Any]:
        """Return an attribute as a list of finite numbers. Without a `default`, it must exist."""
        location = self._locate(name)
        stated = default if location is None else read_attribute(*location)
        if stated is None:
            raise SourceError(
                f"{self.path}: the header has no {self.code.header.get(name, name)}. A "
                f"{self.file_kind} in the HDF5 format of Gadget, Arepo, Gizmo or SWIFT can be "
                "ingested."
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
        check_cosmology(self.path, {"HubbleParam": h}, a)
        length, mass, velocity = ratios = self._unit_ratios(h)
        if not all(1 / _MOST_UNIT_RATIO < ratio < _MOST_UNIT_RATIO for ratio in ratios):
            raise self._error(
                f"units of length, mass and velocity are {length:g} kpc, {mass:g} x 1e10 Msun and "
                f"{velocity:g} km/s, which no simulation uses. Correct the header"
            )
        # Gadget-4 can put h into this constant, and leave it out of HubbleParam and all units.
        expected = 0.1 * length / velocity
        if not math.isclose(hubble := self.positive("Hubble", expected), expected, rel_tol=1e-3):
            raise self._error(
                f"Hubble is {hubble:g}, not the {expected:g} of 100 km/s/Mpc, so its "
                "HubbleParam is not h. Only files whose units include h can be read"
            )
        return Frame(a, h, (length, mass, velocity))

    def _unit_ratios(self, h: float) -> list[float]:
        """Return the code units of length, mass and velocity, divided by the release's."""
        # Codes differ in the fourth digit of the parsec and the solar mass, and mean the same.
        if "time" in self.code.units:  # SWIFT's units are round numbers before h is put into them
            length, mass, time = (self.positive(self.code.units[key]) for key in _BASE_UNITS)
            ratios = np.divide([length, mass, length / time], [*CODE_UNITS.values()]).tolist()
            length, mass, velocity = map(_snap_to_power_of_ten, ratios)
            return [length * h, mass * h, velocity]
        return [
            _snap_to_power_of_ten(self._code_unit_in_cgs(name, h) / expected)
            for name, expected in CODE_UNITS.items()
        ]

    def _code_unit_in_cgs(self, name: str, h: float) -> float:
        """Return the code unit `name` in cgs, in Gadget's convention for h.

        A file that does not state the unit is taken to use the release's. The exception is a
        missing length unit with a `BoxSize` below 5000, which may be in kpc/h or Mpc/h and so
        raises `SourceError` unless the user has stated the unit.
        """
        key, h_power = _UNIT_KEYS[name]
        if name not in self and key in self.code.units and self.code.units[key] in self:
            return self.positive(self.code.units[key]) * h**h_power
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
        """Return `Omega0`, `HubbleParam`, `OmegaBaryon` unless zero, and `OmegaLambda` unless flat.

        Raises `SourceError` if no expanding universe has these values.
        """
        matter = self.positive("Omega0")
        baryons = float(self.values("OmegaBaryon", 0)[0])  # It is zero in an N-body run.
        vacuum = float(self.values("OmegaLambda", 1 - matter)[0])
        cosmology = {"Omega0": matter, "HubbleParam": self.positive("HubbleParam")}
        cosmology |= {"OmegaBaryon": baryons} if baryons else {}
        cosmology |= curved_cosmology(matter, vacuum)
        check_cosmology(self.path, cosmology, self.positive("Time"))
        return cosmology

    def _error(self, problem: str) -> SourceError:
        """Return the error that reports a problem with this file's header."""
        return SourceError(f"{self.path}: the header's {problem}.")


def snapshot_code(path: Path, file: h5py.File, fields: Iterable[str]) -> Code:
    """Return the code that wrote a file of a snapshot, which has these particle fields."""

    def has_attribute(group_name: str, name: str) -> bool:
        """Return whether a group at the top of the file has an attribute."""
        group = top_group(path, file, group_name)
        return group is not None and h5py.h5a.exists(group.id, name.encode())

    return recognise_code(has_attribute, fields)


def read_snapshot_header(
    path: Path, file: h5py.File, length_unit: str | None, fields: Iterable[str] = ()
) -> PieceHeader:
    """Read and check the header of one file of a snapshot.

    The names of its particle `fields` tell some codes apart, but do not change the header's values.
    """
    code = snapshot_code(path, file, fields)
    header = HeaderValues(path, file, "snapshot", length_unit, code)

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
    masses = tuple(map(float, by_type("MassTable", 0)))
    if min(masses) < 0:
        raise SourceError(
            f"{path}: the header's MassTable is {list(masses)}, but no mass can be negative. "
            "Correct the header."
        )
    return PieceHeader(
        Header(
            frame,
            header.positive("BoxSize"),
            tuple(_combine_count_words(int(low), int(high)) for low, high in totals),
            masses,
            cosmology,
        ),
        tuple(map(int, by_type("NumPart_ThisFile"))),
        int(header.positive("NumFilesPerSnapshot", 1)),
        code,
    )


def _combine_count_words(low: int, high: int) -> int:
    """Return a particle count from the low and high 32-bit words that the header stores.

    The low word may be stored signed, or in 64 bits with the high word already included.
    """
    return low if low >= 1 << 32 else low % (1 << 32) + (high << 32)


def _snap_to_power_of_ten(ratio: float) -> float:
    """Return the nearest power of ten if `ratio` is within 0.1% of it, or else `ratio` itself."""
    power = 10.0 ** round(math.log10(np.clip(ratio, 1 / _MOST_UNIT_RATIO, _MOST_UNIT_RATIO)))
    return power if math.isclose(ratio, power, rel_tol=1e-3) else ratio
