"""Planning the sweeps of a statistic that only combines others, as suppression does two spectra."""

from typing import Any

from camels_lake.query.selections.selection_list import SelectionList
from camels_lake.query.sweeps.arguments import SweepSettings
from camels_lake.query.sweeps.planning import SweepPlan, plan_sweeps
from camels_lake.results.caching.cache import Cache
from camels_lake.results.statistics.statistic import Statistic, Term, check_has_twin
from camels_lake.schema.suites import is_nbody

PlannedSweep = tuple[SelectionList, list[SweepPlan]]


def plan_terms(
    listed: SelectionList,
    cache: Cache,
    statistic: Statistic,
    options: dict[str, Any],
    settings: SweepSettings,
) -> list[PlannedSweep]:
    """Return `plan_sweeps` of each term of a statistic. Most statistics are their own only term.

    With `missing="drop"`, every term loses the runs and snapshots that any of them lacks.
    """
    if not statistic.has_terms:
        return [plan_sweeps(listed, cache, statistic, options, settings)]

    def plan(term: Term, boxes: SelectionList) -> PlannedSweep:
        """Return the plans for a term over some boxes, or over their twins."""
        boxes = boxes.changed(of_twins=term.of_twin)
        return plan_sweeps(boxes, cache, term.statistic, term.options, settings)

    for part in listed.parts:
        check_has_twin(statistic.id, " ".join(part.stored_names), is_nbody(part.stored_names[0]))
    terms, usable = statistic.terms(options, allow_absent=settings.missing == "nan"), listed
    for term in terms if settings.missing == "drop" else ():
        usable = plan(term, usable)[0]
    sweeps = [plan(term, usable) for term in terms]
    requested = {(part.suite, part.volume): part for part in listed.parts}
    for _, plans in sweeps:
        for each in plans:  # so that the result counts all the runs that were dropped
            each.requested = requested[each.requested.suite, each.requested.volume]
    return sweeps
