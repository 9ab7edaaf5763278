from .matching import match_halos as match_halos
from .meshes import grids as grids
from .projections import maps as maps
from .published import published_maps as published_maps
from .published import published_spectrum as published_spectrum
from .spectra import mesh_spectrum as mesh_spectrum
from .spectra import power_spectrum as power_spectrum
