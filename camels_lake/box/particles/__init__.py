"""Read particles: whole species, derived fields, cutouts, halo members and smoothing radii."""
