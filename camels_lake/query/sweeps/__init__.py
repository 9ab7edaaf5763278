"""Sweeps: a statistic of every selected box, as one lazy xarray object.

`planning` chooses the boxes, `graph` builds the Dask graph from the tasks of `task_factory`, and
`sweep` labels the result. The functions of `worker` are what the tasks run.
"""
