"""The names of the built-in statistics of a box, and options with which they suit tiny boxes."""

import camels_lake as cl

AT_LAST_SNAPSHOT = "published_grids", "published_maps", "mass_growth"
BIG = {"where": "Group_M_Crit200 > 1e13"}
OPTIONS = {
    "aperture_sum": BIG | {"members": True},
    "closure_radius": BIG,
    "compton_y": BIG,
    "enclosed_masses": BIG,
    "galaxy_overdensity": {"rank": 2, "limits": (1e7, 1e15), "bins": 3},
    "grids": {"fields": "Mgas", "pixels": 4},
    "maps": {"fields": ["Mtot", "T"], "pixels": 4},
    "mass_growth": {"limits": (1e10, 1e17)},
    "profiles": BIG | {"bins": 3},
    "published_grids": {"fields": "Mgas"},
    "published_maps": {"fields": "Mtot"},
    "relation": {"kind": "halos", "x": "GroupMass", "y": "GroupMass * sigma8", "bins": [1e9, 1e17]},
    "stamps": BIG | {"fields": "Mtot", "pixels": 4, "twin": True},
}
BUILT_IN = [name for name in cl.stats.__all__ if name != "mesh_spectrum"]  # which takes no box
