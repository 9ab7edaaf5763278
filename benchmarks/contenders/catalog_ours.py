"""Catalogs through camels_lake's public interface, with the result cache off unless given."""

from clock import compete

import camels_lake as cl


def cut(lake: str, fields: list[str], runs: int, least: float) -> dict:
    chosen = cl.open_lake(lake, cache=False).sel(run=slice("SB35_0", f"SB35_{runs - 1}"), z=0)
    table = chosen.catalog("halos", fields, f"{fields[0]} > {least}").compute()
    return {name: table[name].values for name in [*fields, "id"]}


def mass_functions(lake: str, cache: str | bool) -> dict:
    today = cl.open_lake(lake, cache=cache).sel(z=0)
    return {"dn_dM": today.apply(cl.stats.halo_mass_function).values}


compete(globals())
