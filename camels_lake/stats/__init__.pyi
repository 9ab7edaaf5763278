from .meshes import grids as grids
from .projections import maps as maps
from .spectra import mesh_spectrum as mesh_spectrum
from .spectra import power_spectrum as power_spectrum
