"""Interpreting the header of a Gadget, Arepo or Gizmo file."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from camels_lake.errors import SourceError
from camels_lake.schema.fields import CODE_UNITS, PARTICLE_TYPES, Frame
from camels_lake.schema.header import Header
from camels_lake.sources.formats.hdf5 import read_attribute

_LENGTH = "UnitLength_in_cm"
# Gizmo's present names. Its units are those of the other codes over h.
_GIZMO = {"Omega0": "Omega_Matter", "OmegaBaryon": "Omega_Baryon"}
_GIZMO_UNITS = {
    _LENGTH: ("UnitLength_In_CGS", 1),
    "UnitMass_in_g": ("UnitMass_In_CGS", 1),
    "UnitVelocity_in_cm_per_s": ("UnitVelocity_In_CGS", 0),
}
_SURELY_KPC = 5000  # a BoxSize from here on is no number of Mpc/h


@dataclass(frozen=True)
class PieceHeader:
    """The header of one file of a snapshot."""

    header: Header
    rows: tuple[int, ...]  # in this file
    pieces: int


class HeaderValues:
    """The checked numbers of a file's `Header`."""

    def __init__(self, path: Path, file: h5py.File, what: str) -> None:
        if "Header" not in file:
            raise SourceError(f"{path} has no Header group, so it is not a {what}.")
        self.path, self.what = path, what
        # Gadget-4 keeps its cosmology and units among the run's parameters.
        self._groups = [file[name] for name in ("Header", "Parameters") if name in file]
        self._holders: dict[str, h5py.Group | None] = {}

    def __contains__(self, name: str) -> bool:
        return self._group_with(name) is not None

    def _group_with(self, name: str) -> h5py.Group | None:
        if name not in self._holders:
            holders = (group for group in self._groups if h5py.h5a.exists(group.id, name.encode()))
            self._holders[name] = next(holders, None)
        return self._holders[name]

    def values(self, name: str, default: Any = None) -> list[Any]:
        if name in _GIZMO and name not in self and _GIZMO[name] in self:
            name = _GIZMO[name]
        group = self._group_with(name)
        found = default if group is None else read_attribute(group, name)
        if found is None:
            raise SourceError(
                f"{self.path}: the header has no {name}. A {self.what} in the HDF5 format of "
                "Gadget, Arepo or Gizmo can be ingested."
            )
        array = np.ravel(found)
        numbers = array.tolist()
        if array.dtype.kind not in "iuf" or not numbers or not all(map(math.isfinite, numbers)):
            raise self._wrong(f"{name} is {found!r}, not a finite number")
        return numbers

    def positive(self, name: str, default: float | None = None) -> float:
        found = self.values(name, default)
        if found[0] <= 0 or len(set(found)) > 1:
            raise self._wrong(f"{name} is {found}, not one positive number")
        return float(found[0])

    def frame(self) -> Frame:
        a, redshift = self.positive("Time"), self.values("Redshift")[0]
        if not math.isclose(a * (1 + redshift), 1, rel_tol=1e-3):
            raise self._wrong(f"Time {a:g} is not the scale factor of its Redshift {redshift:g}")
        h = self.positive("HubbleParam")
        ratios = [self._unit(name, h) / usual for name, usual in CODE_UNITS.items()]
        # Codes differ in the fourth digit of the parsec and the solar mass, and mean the same.
        length, mass, velocity = (_nearest_power_of_ten(ratio) for ratio in ratios)
        # Gadget-4 can put h into this constant, and leave it out of HubbleParam and all units.
        usual = 0.1 * length / velocity
        if not math.isclose(hubble := self.positive("Hubble", usual), usual, rel_tol=1e-3):
            raise self._wrong(
                f"Hubble is {hubble:g}, not the {usual:g} of 100 km/s/Mpc, so its HubbleParam is "
                "not h. Only files whose units include h can be read"
            )
        return Frame(a, h, (length, mass, velocity))

    def _unit(self, name: str, h: float) -> float:
        in_gizmo, power = _GIZMO_UNITS[name]
        if name not in self and in_gizmo in self:
            return self.positive(in_gizmo) * h**power
        if name == _LENGTH and name not in self and self.positive("BoxSize") < _SURELY_KPC:
            raise self._wrong(
                f"BoxSize of {self.positive('BoxSize'):g} has no unit, and may be in kpc/h or in "
                f"Mpc/h. Give the Header the attribute {name}: 3.085678e21 or 3.085678e24"
            )
        return self.positive(name, CODE_UNITS[name])

    def cosmology(self) -> dict[str, float]:
        cosmology = {name: self.positive(name) for name in ("Omega0", "HubbleParam")}
        if baryons := self.values("OmegaBaryon", 0)[0]:  # zero in an N-body run
            cosmology["OmegaBaryon"] = float(baryons)
        return cosmology

    def _wrong(self, how: str) -> SourceError:
        return SourceError(f"{self.path}: the header's {how}.")


def read_snapshot_header(path: Path, file: h5py.File) -> PieceHeader:
    header = HeaderValues(path, file, "snapshot")

    def by_type(name: str, default: int | None = None) -> list[Any]:
        found = header.values(name, default)
        if any(found[len(PARTICLE_TYPES) :]):
            raise SourceError(f"{path}: {name} is {found}; only particle types 0 to 5 are read.")
        return (found + [0] * len(PARTICLE_TYPES))[: len(PARTICLE_TYPES)]

    frame, cosmology = header.frame(), header.cosmology()
    words = zip(by_type("NumPart_Total"), by_type("NumPart_Total_HighWord", 0), strict=True)
    return PieceHeader(
        Header(
            frame,
            header.positive("BoxSize"),
            tuple(_whole_count(int(low), int(high)) for low, high in words),
            tuple(map(float, by_type("MassTable", 0))),
            cosmology,
        ),
        tuple(map(int, by_type("NumPart_ThisFile"))),
        int(header.positive("NumFilesPerSnapshot", 1)),
    )


def _whole_count(low: int, high: int) -> int:
    """The low word may be stored signed, or in 64 bits with the high word already in it."""
    return low if low >= 1 << 32 else low % (1 << 32) + (high << 32)


def _nearest_power_of_ten(ratio: float) -> float:
    power = 10.0 ** round(math.log10(ratio))
    return power if math.isclose(ratio, power, rel_tol=1e-3) else ratio
