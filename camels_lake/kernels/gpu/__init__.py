"""Spectra, radii, maps and grids on an NVIDIA GPU. Importing these modules needs CuPy."""
