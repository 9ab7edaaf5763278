"""Cutouts through camels_lake's public interface, from opening the lake to values."""

from collections.abc import Callable

import numpy as np
from clock import compete
from shells import BINS, mass_in_shells

import camels_lake as cl


def one(lake: str, fields: list[str], **place: object) -> Callable:
    box = cl.open_lake(lake, cache=False).sel(run="CV_0", snapshot=90)
    gas = box.particles("gas", fields, units="code", **place).compute()
    return lambda: {name: array.values for name, array in gas.sortby("source_row").items()}


def profiles(lake: str, centers: list, radii: list[float]) -> dict:
    box, mass = cl.open_lake(lake, cache=False).box(), np.zeros((len(radii), BINS))
    visits = box.visit("gas", "Masses", center=centers, radius=radii, units="code")
    for number, part in visits.map(lambda p: mass_in_shells(p.offsets, *p.values, radii[p.number])):
        mass[number] += part
    return {"mass": mass}


compete(globals())
