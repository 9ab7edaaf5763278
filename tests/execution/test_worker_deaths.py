"""Which item a scheduler blames for its workers' deaths. tests/deploy kills real workers."""

from camels_lake.execution.worker_deaths import WorkerDeaths


def test_only_an_item_that_ran_at_two_deaths_is_refused():
    deaths = WorkerDeaths(allowed_deaths=10)
    assert deaths.is_suspect("batch") is None
    assert deaths.record("first", ["batch", "bystander"]) == ""
    assert (deaths.is_suspect("bystander"), deaths.is_suspect("other")) == (True, False)
    for worker in ("second", "third"):
        assert deaths.set_running(worker, "batch", "CV_0")
        deaths.set_running(worker, "batch", None)
        assert deaths.set_running(worker, "batch", "CV_1")
        assert deaths.record(worker, ["batch", "bystander"]) == "CV_1"
    assert deaths.set_running("fourth", "batch", "CV_0")
    assert not deaths.set_running("fourth", "batch", "CV_1")
    assert deaths.set_running("fourth", "bystander", "CV_2")
    deaths.forget("batch")
    deaths.forget("bystander")
    assert deaths.is_suspect("batch") is None


def test_one_death_is_enough_if_dask_would_give_up_at_the_next():
    deaths = WorkerDeaths(allowed_deaths=2)
    deaths.record("first", ["box"])
    assert deaths.set_running("second", "box", "CV_1")
    deaths.record("second", ["box"])
    assert not deaths.set_running("third", "box", "CV_1")
