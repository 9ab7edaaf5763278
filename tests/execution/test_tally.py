"""The figures of a piece of work, on a clock that the test sets."""

import pytest

from camels_lake.execution.tally import Tally


class Clock:
    """A clock that stands at `now`."""

    now = 0.0

    def __call__(self):
        return self.now


def tally_of(count, size=0):
    """Return a tally of `count` tasks of `size` bytes each, and its clock."""
    tally = Tally("Work", count, count * size, clock := Clock())
    for key in range(count):
        tally.add_task(key, size=size)
    return tally, clock


def test_one_large_box_is_timed_by_its_bytes():
    tally, clock = tally_of(1)
    tally.advance(0, 0, 1000, 0)  # its header, which must not pass for the whole
    clock.now = 1
    tally.advance(0, 0, 0, 10**9)
    for clock.now in range(2, 12):
        tally.advance(0, 0, 2 * 10**7, -2 * 10**7)
    progress = tally.measure()
    assert (progress.done, progress.bytes_text) == (0, "200.0 MB of 1.0 GB")
    assert (progress.rate_text, progress.left) == ("20.0 MB/s", pytest.approx(40))


def test_the_bytes_of_a_task_that_only_prepares_give_the_time_left():
    tally, clock = tally_of(1)
    tally.add_task("plan", items=0)
    tally.advance("plan", 0, 0, 1000)
    clock.now = 2
    tally.advance("plan", 0, 200, -200)
    assert tally.measure()[1:] == (0, 1, 0, 200, 1000, 100, 2, 8)


def test_a_plan_gives_the_total_bytes_until_they_are_exceeded():
    tally, _ = tally_of(4)
    tally.add_task("plan", items=0)
    tally.advance("plan", 0, 100, 0, 4000)
    tally.finish("plan")
    tally.advance(0, 0, 400, 600)
    assert tally.measure().total_bytes == 4100
    tally.advance(0, 0, 4000, -600)
    assert tally.measure().total_bytes is None


def test_a_plan_gives_the_time_left_before_any_box_is_done():
    tally, clock = tally_of(4)
    tally.add_task("plan", items=0)
    tally.advance("plan", 0, 0, 0, 4000)
    for clock.now in range(1, 5):
        tally.advance(0, 0, 100, 0)
    assert tally.measure().left == pytest.approx(36)


@pytest.mark.parametrize("cached", [lambda n: n < 900, lambda n: n % 10], ids=["first", "mixed"])
def test_cached_boxes_do_not_distort_the_time_left(cached):
    tally, clock = tally_of(1000)
    ends = []
    for key in range(1000):
        ends.append((ends[-1] if ends else 0) + (0.001 if cached(key) else 10))
    for key, clock.now in enumerate(end for end in ends if end < 205):
        tally.finish(key)
    clock.now = 205
    assert tally.measure().left == pytest.approx(ends[-1] - 205, rel=0.1)


def test_no_time_is_given_while_only_cached_boxes_have_finished():
    tally, clock = tally_of(100)
    for key in range(90):
        clock.now += 0.001
        tally.finish(key)
    clock.now = 5
    assert tally.measure().left is None


def test_items_weigh_as_much_as_their_sizes():
    tally = Tally("Work", 3, 1000, clock := Clock())
    for key, size in enumerate([100, 100, 800]):
        tally.add_task(key, size=size)
    for clock.now, key in ((1, 0), (2, 1)):
        tally.finish(key)
    assert tally.measure()[1:] == (2, 3, 0.2, 200, 1000, 100, 2, 8)


def test_a_restart_takes_back_progress_but_not_bytes():
    tally, clock = tally_of(2, size=100)
    tally.advance(0, 0, 50, 50)
    tally.restart(0)
    assert tally.measure()[3:6] == (0, 50, 250)
    tally.finish(0, failed=True)
    clock.now = 10
    tally.stop(is_complete=False)
    clock.now = 99
    assert tally.measure()[1:] == (1, 2, 0.5, 50, 50, 5, 10, None)
