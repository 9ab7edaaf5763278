"""When a failure on the dashboard stops being current."""

import pytest

from camels_lake.dashboard.failures import FailureLog

RUN = "SIMBA L25n256 CV_0"
BOX = f"{RUN} snapshot 90"


@pytest.mark.parametrize(
    ("failed", "later", "is_resolved"),
    [
        (("ingest", BOX), ("ingest", BOX, "ingested"), True),
        (("ingest", BOX), ("ingest", BOX, "unchanged"), True),
        (("ingest", BOX), ("ingest", BOX, "planned"), False),
        (("ingest", BOX), ("ingest", f"{RUN} snapshot 61", "ingested"), False),
        (("ingest", BOX), ("verify", BOX, "verified"), False),
        (("verify", BOX), ("ingest", BOX, "unchanged"), False),
        (("verify", BOX), ("ingest", BOX, "replaced"), True),
        (("verify", BOX), ("verify", BOX, "repaired"), True),
        (("verify", f"{RUN} results 90"), ("verify", BOX, "verified"), True),
        (("ingest", RUN), ("ingest", BOX, "ingested"), True),
        (("ingest", f"{RUN} snapshot"), ("ingest", BOX, "unchanged"), True),
        (("ingest", f"{RUN} subfind"), ("ingest", BOX, "unchanged"), False),
        (("ingest", "A folder"), ("ingest", BOX, "unchanged"), True),
    ],
)
def test_what_resolves_a_failure(failed, later, is_resolved):
    log = FailureLog()
    log.apply_outcomes("lake", failed[0], "first", [], [(failed[1], "why")])
    log.apply_outcomes("another lake", later[0], "second", [later[1:]], [])
    assert len(log.current) == 1
    log.apply_outcomes("lake", later[0], "third", [later[1:]], [])
    assert (len(log.current), len(log.resolved)) == (not is_resolved, is_resolved)


def test_a_call_does_not_resolve_its_own_failures_and_a_repeat_is_listed_once():
    log, failures = FailureLog(), [(f"{RUN} snapshot", "why"), ("A folder", "why")]
    for call in ("first", "second"):
        log.apply_outcomes("lake", "ingest", call, [(BOX, "unchanged")], failures)
        log.apply_outcomes("lake", "ingest", call, [(BOX, "unchanged")], [])
        assert (len(log.current), len(log.resolved)) == (2, 0)
