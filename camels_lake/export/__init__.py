"""Writing results in the formats of other tools: CMD, text spectra, tables, netCDF and Zarr."""
