"""Cutouts through camels_lake's public interface, from opening the lake to values."""

from collections.abc import Callable

from clock import compete

import camels_lake as cl


def one(lake: str, fields: list[str], **place: object) -> Callable:
    box = cl.open_lake(lake, cache=False).sel(run="CV_0", snapshot=90)
    gas = box.particles("gas", fields, units="code", **place).compute()
    return lambda: {name: array.values for name, array in gas.sortby("source_row").items()}


compete(globals())
