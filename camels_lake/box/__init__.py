"""One run at one snapshot, read eagerly and free of Dask."""
