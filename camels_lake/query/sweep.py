"""Lifting a function of one box over runs and snapshots, as lazy xarray objects."""

from typing import Any, get_args

import xarray as xr

from camels_lake.box.particles import BOX_ATTRS
from camels_lake.errors import check_choice
from camels_lake.execution.tasks import warn
from camels_lake.query.assemble import concatenate, stack
from camels_lake.query.boxes import boxes_of
from camels_lake.query.graph import Graph
from camels_lake.query.planning import plan
from camels_lake.query.selection import Selection, provenance
from camels_lake.query.tasks import Job
from camels_lake.query.tokens import job_token
from camels_lake.results.cache import Cache
from camels_lake.results.call import StatisticCall
from camels_lake.results.declaration import Statistic
from camels_lake.schema.choices import Errors, Missing


def sweep(
    selection: Selection,
    cache: Cache,
    statistic: Statistic,
    options: dict[str, Any],
    *,
    template: object = None,
    missing: Missing = "raise",
    needs: tuple[str, ...] = (),
    errors: Errors = "raise",
    record_device: bool = False,
) -> Any:
    check_choice("errors", errors, get_args(Errors))
    whole, may_try = selection.with_fields(), template is None
    bound, selection = plan(whole, cache, statistic, options, missing, needs, may_try=may_try)
    boxes = boxes_of(selection, cache)
    if template is None:
        template = bound.template(boxes.distinct[0])
    if record_device and isinstance(template, xr.DataArray | xr.Dataset):
        # Not by default: xarray computes a lazy coordinate whenever it combines two results.
        template = template.assign_coords(device="")
    known = bound.labels(boxes.distinct)
    if isinstance(template, xr.DataArray | xr.Dataset):
        template = template.drop_vars(known, errors="ignore")
    job = Job(StatisticCall.of(bound, cache), lenient=errors == "nan")
    if job.call.complaint:
        warn(job.call.complaint)
    gaps = job.lenient or not selection.grid.present.all()
    graph = Graph(job, boxes, job_token(job, selection), template, gaps=gaps)
    form = graph.form
    dataset = concatenate(graph, selection) if form.is_table else stack(graph, selection, known)
    attrs = provenance(selection, whole) | bound.attrs
    result = dataset[form.example.only] if form.example.only else dataset
    of_all_boxes = {k: v for k, v in form.example.attrs.items() if k not in BOX_ATTRS}
    result.attrs = attrs | of_all_boxes | result.attrs
    return result
