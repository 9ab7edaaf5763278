"""Dask and xarray still behave as `query/library_internals.py` assumes.

A failure here means that a new version of one of them has changed an interface that is not public.
`sweeps/test_lazy_graphs.py` checks the same for whole sweeps.
"""

import inspect

import dask.array as da
import numpy as np
import xarray as xr
from dask.highlevelgraph import HighLevelGraph, Layer
from dask.task_spec import Task, TaskRef

from camels_lake.query.library_internals import LazyLayer, repeat_along_rows


def test_dask_still_has_the_members_that_a_lazy_layer_overrides():
    assert hasattr(Layer, "has_legacy_tasks")
    for name in ("cull", "get_output_keys", "is_materialized"):
        ours, theirs = (inspect.signature(getattr(kind, name)) for kind in (LazyLayer, Layer))
        assert list(ours.parameters) == list(theirs.parameters)


def test_dask_makes_only_the_tasks_of_a_lazy_layer_that_it_computes():
    made = set()

    def make(key):
        made.add(key)
        return Task(key, np.add, TaskRef("offset"), np.array([key[1]]))

    layer = LazyLayer("numbers", (1000,), make, {"offset": 10})
    graph = HighLevelGraph({"numbers": layer}, {"numbers": set()})
    numbers = da.Array(graph, "numbers", ((1,) * 1000,), meta=np.empty(0, int))
    assert not made
    assert numbers[7].compute() == 17
    assert made == {("numbers", 7)}


def test_xarray_takes_repeated_text_without_copying_it():
    assert "fastpath" in inspect.signature(xr.Variable).parameters
    names = np.array(["CV_0", "CV_1"], object)
    rows = repeat_along_rows(names, [2, 1])
    assert (rows.dims, rows.values.tolist()) == (("row",), ["CV_0", "CV_0", "CV_1"])
    assert rows.values[1] is names[0]
