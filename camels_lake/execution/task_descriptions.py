"""Tasks that describe themselves, so that any scheduler can count them and name their boxes.

The description travels in the graph. Progress therefore does not depend on which client computes a
result, or on whether that client shows a bar.
"""

import copy
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from dask.typing import Key

from camels_lake.execution.dask_internals import task_functions
from camels_lake.execution.tally import Tally

BoxName = tuple[tuple[str, str, str], int]  # the run's suite, volume and name, and the snapshot
ANY_PRODUCT = "any"  # stands for the products that a sweep will prove to need, and will fetch


class WorkKind(NamedTuple):
    """What the tasks of one piece of work have in common."""

    name: str  # the prefix of their Dask keys
    label: str  # of their progress bar
    lake: str = ""  # the location of the lake whose boxes they read
    products: tuple[str, ...] = ()  # those that a box is known to need
    work_id: str = ""  # for eager work, whose tasks are submitted a few at a time


class DescribedCall:
    """A task's function, with what progress bars and the dashboard need to know of the task.

    It does `items` items, which are expected to read `size` bytes. `boxes` are those of a sweep's
    task, and `label` names the item of an eager task. This is not a dataclass, since Dask would
    search one for lazy collections.
    """

    __slots__ = "boxes", "function", "items", "kind", "label", "size"

    def __init__(
        self,
        function: Callable[..., Any],
        kind: WorkKind,
        *,
        items: int = 1,
        size: int = 0,
        boxes: tuple[BoxName, ...] = (),
        label: str = "",
    ) -> None:
        self.function, self.kind, self.items = function, kind, items
        self.size, self.boxes, self.label = size, boxes, label

    def with_function(self, function: Callable[..., Any]) -> "DescribedCall":
        """Return a call of another function, with the same description."""
        call = copy.copy(self)
        call.function = function
        return call


def tracked_calls(task: object) -> list[DescribedCall]:
    """Return the tracked calls that a Dask task makes: several if Dask has fused tasks, or none."""
    return [function for function in task_functions(task) if isinstance(function, DescribedCall)]


def find_tracked(tasks: Iterable[tuple[Key, object]]) -> dict[Key, list[DescribedCall]]:
    """Return the tracked calls of (key, task) pairs by key, without the tasks that have none."""
    return {key: calls for key, task in tasks if (calls := tracked_calls(task))}


def tally_of(tracked: dict[Key, list[DescribedCall]]) -> Tally:
    """Return a new tally of a computation's tracked tasks, named by all their labels."""
    labels = sorted({call.kind.label for calls in tracked.values() for call in calls})
    items = {key: sum(call.items for call in calls) for key, calls in tracked.items()}
    tally = Tally(", ".join(labels), sum(items.values()))
    for key, count in items.items():
        tally.add_task(key, count)
    return tally
