"""The names of the built-in statistics of a box, and options with which they suit tiny boxes."""

import camels_lake as cl

AT_LAST_SNAPSHOT = "published_grids", "published_maps", "mass_growth"
BIG = {"where": "Group_M_Crit200 > 1e13"}
OPTIONS = {
    "aperture_photometry": BIG | {"observed_z": 0.1},
    "aperture_sum": BIG | {"members": True},
    "bispectrum": {"mesh": 8},
    "compton_y": BIG,
    "field_pdf": {"field": "Mgas", "pixels": 4, "ndim": 3, "bins": [1e3, 1e10, 1e15]},
    "field_spectrum": {"field": "Mtot", "cross": "Mgas", "pixels": 4},
    "closure_radius": BIG,
    "enclosed_masses": BIG,
    "galaxy_overdensity": {"rank": 2, "limits": (1e7, 1e15), "bins": 3},
    "grids": {"fields": "Mgas", "pixels": 4},
    "maps": {"fields": ["Mtot", "T"], "pixels": 4},
    "mass_growth": {"limits": (1e10, 1e17)},
    "nearest_neighbours": {"queries": 200, "radii": [0.5, 2, 5]},
    "profiles": BIG | {"bins": 3},
    "published_grids": {"fields": "Mgas"},
    "published_maps": {"fields": "Mtot"},
    "relation": {"kind": "halos", "x": "GroupMass", "y": "GroupMass * sigma8", "bins": [1e9, 1e17]},
    "sightlines": {"count": 3},
    "stamps": BIG | {"fields": "Mtot", "pixels": 4, "twin": True},
    "sz_stack": {"observed_z": 0.1},
}
OF_MESHES = {"compare_meshes", "mesh_pdf", "mesh_spectrum"}  # which take arrays, and no box
BUILT_IN = [name for name in cl.stats.__all__ if name not in OF_MESHES]
FOREST = "flux_pdf", "flux_power_spectrum", "lyman_alpha", "mean_flux"
OPTIONS |= {name: {"count": 3, "pixels": 32} for name in FOREST}
