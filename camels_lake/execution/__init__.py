"""Running work on local threads, worker processes or a Dask cluster, and showing its progress."""
