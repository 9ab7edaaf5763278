"""The graph layers that have a progress bar, and the counting of their tasks in a computation."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping

from dask.typing import Key

from camels_lake.execution.dask_internals import task_layers
from camels_lake.execution.progress_bar import ProgressCount

MOST_LAYERS = 4096  # older layers are forgotten, and compute without a bar

# For each task that runs, the bar's label for each tracked task in it: several, if Dask fused them.
TaskLabels = dict[Key, list[str]]

layer_labels: OrderedDict[str, str] = OrderedDict()  # the bar's label, by the layer's name


def remember_layer(layer_name: str, label: str) -> None:
    """Record the label of a layer's bar, and forget the oldest layer if there are too many."""
    layer_labels.pop(layer_name, None)
    layer_labels[layer_name] = label
    if len(layer_labels) > MOST_LAYERS:
        layer_labels.popitem(last=False)


def label_tasks(tasks: Iterable[tuple[Key, object]], labels: Mapping[str, str]) -> TaskLabels:
    """Return, by task key, the bar's label for each tracked layer that the task runs.

    `tasks` are (key, task) pairs, and `labels` gives the label of each tracked layer by its name. A
    fused task may have several labels, and a task with none is left out.
    """
    task_labels = {}
    for key, task in tasks:
        if own_labels := [labels[layer] for layer in task_layers(task) if layer in labels]:
            task_labels[key] = own_labels
    return task_labels


def count_progress(task_labels: TaskLabels, is_finished: Callable[[Key], bool]) -> ProgressCount:
    """Return the joined distinct labels, and the finished and total numbers of tracked tasks.

    A fused task counts once for each tracked task in it.
    """
    distinct = sorted({label for labels in task_labels.values() for label in labels})
    done = sum(len(labels) for key, labels in task_labels.items() if is_finished(key))
    return ProgressCount(", ".join(distinct), done, sum(map(len, task_labels.values())))
