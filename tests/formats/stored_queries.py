"""The queries whose results the archived lakes store.

If a release can no longer answer a query from those results, remove it from `QUERIES` and say so in
the changelog. Its result must still be among `cl.kept_results`.
"""

import camels_lake as cl

VOLUME = "L25n256"
DROPPED, FETCHED, HELD_BACK = "SB35_0", "SB35_1", "SB35_2"
TAG = "paper-v1"  # lakes of format 2 and later have it
LARGE = "Group_M_Crit200 > 1e13"

# For each name, the run and what is asked of its box at z = 1.
QUERIES = {
    "spectrum": (DROPPED, lambda box: box.power_spectrum("gas")),
    "twin's spectrum": (DROPPED, lambda box: box.nbody.power_spectrum()),
    "small maps": (DROPPED, lambda box: box.maps("T")["T"]),
    "large maps": (DROPPED, lambda box: box.maps("Mstar", pixels=128).Mstar),
    "grid": (DROPPED, lambda box: box.grids("Mtot").Mtot),
    "table": (DROPPED, lambda box: box.apply(cl.stats.compton_y, where=LARGE).Y),
    "number": (DROPPED, lambda box: box.apply(cl.stats.igm_temperature).T0),
    "job's spectrum": (FETCHED, lambda box: box.power_spectrum()),
    "cached maps": ("CV_0", lambda box: box.maps("Mtot").Mtot),
}


def answer(name, lake):
    """Return the values that the named query gives for a lake."""
    run, query = QUERIES[name]
    return query(cl.open_lake(lake).sel(run=run, snapshot=61)).values
