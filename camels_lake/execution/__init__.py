"""Where work runs: local threads or a Dask cluster, with progress."""
