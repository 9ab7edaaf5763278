"""camels_lake, through its public interface, with the result cache off."""

from collections.abc import Callable

from clock import OUTPUT, compete, store_summary

import camels_lake as cl


def spectrum(lake: str, **options: object) -> dict:
    power = cl.open_lake(lake, cache=False).power_spectrum(**options).squeeze().compute()
    return {"power": power.values, "modes": power.modes.values}


def first_spectrum(source: str, mesh: int) -> dict:
    cl.ingest(source, OUTPUT, fields="mass", progress=False)
    return spectrum(str(OUTPUT), mesh=mesh)


def conversion(source: str) -> Callable:
    cl.ingest(source, OUTPUT, progress=False)
    return lambda: store_summary(OUTPUT, leave_out=("source_row", "cell_offsets"))


compete(globals())
