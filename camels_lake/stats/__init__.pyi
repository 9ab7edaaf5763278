from .baryonic_suppression import suppression as suppression
from .catalogs.concentration_mass import concentration_mass as concentration_mass
from .catalogs.galaxy_overdensity import galaxy_overdensity as galaxy_overdensity
from .catalogs.mass_functions import halo_mass_function as halo_mass_function
from .catalogs.mass_functions import mass_function as mass_function
from .catalogs.mass_functions import stellar_mass_function as stellar_mass_function
from .catalogs.mass_growth import mass_growth as mass_growth
from .catalogs.relations import baryon_fraction as baryon_fraction
from .catalogs.relations import black_hole_mass as black_hole_mass
from .catalogs.relations import circular_velocity as circular_velocity
from .catalogs.relations import galaxy_size as galaxy_size
from .catalogs.relations import gas_metallicity as gas_metallicity
from .catalogs.relations import relation as relation
from .catalogs.relations import star_formation_rate as star_formation_rate
from .catalogs.relations import stellar_to_halo_ratio as stellar_to_halo_ratio
from .clustering.bispectrum import bispectrum as bispectrum
from .clustering.compare_meshes import compare_meshes as compare_meshes
from .clustering.correlation_function import correlation_function as correlation_function
from .clustering.correlation_function import pair_counts as pair_counts
from .clustering.correlation_function import (
    projected_correlation_function as projected_correlation_function,
)
from .clustering.mesh_pdf import mesh_pdf as mesh_pdf
from .clustering.mesh_spectrum import mesh_spectrum as mesh_spectrum
from .clustering.nearest_neighbours import nearest_neighbours as nearest_neighbours
from .clustering.power_spectrum import power_spectrum as power_spectrum
from .field_statistics import field_pdf as field_pdf
from .field_statistics import field_spectrum as field_spectrum
from .gas.igm_temperature import igm_temperature as igm_temperature
from .gas.ionisation_history import ionisation_history as ionisation_history
from .gas.phase_diagram import phase_diagram as phase_diagram
from .gas.star_formation_rate_density import (
    star_formation_rate_density as star_formation_rate_density,
)
from .gas.subhalo_temperatures import subhalo_temperature_function as subhalo_temperature_function
from .gas.subhalo_temperatures import subhalo_temperatures as subhalo_temperatures
from .halos.aperture_photometry import aperture_photometry as aperture_photometry
from .halos.aperture_sums import aperture_sum as aperture_sum
from .halos.aperture_sums import compton_y as compton_y
from .halos.contamination import contamination as contamination
from .halos.enclosed import closure_radius as closure_radius
from .halos.enclosed import enclosed_masses as enclosed_masses
from .halos.match_halos import match_halos as match_halos
from .halos.profiles import profiles as profiles
from .halos.stamps import stamps as stamps
from .halos.sz_stack import sz_stack as sz_stack
from .imaging.grids import grids as grids
from .imaging.maps import maps as maps
from .published import published_grids as published_grids
from .published import published_maps as published_maps
from .published import published_spectrum as published_spectrum
from .rays.flux_statistics import flux_pdf as flux_pdf
from .rays.flux_statistics import flux_power_spectrum as flux_power_spectrum
from .rays.flux_statistics import mean_flux as mean_flux
from .rays.lyman_alpha import lyman_alpha as lyman_alpha
from .rays.sightlines import sightlines as sightlines
