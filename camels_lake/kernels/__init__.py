"""Number crunching on plain arrays. Nothing here knows of Dask, Zarr or units."""
