"""What runs on a worker: one statistic of one box, from the cache if it is there."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from camels_lake.box.box import Box
from camels_lake.box.recipes import recipe_of
from camels_lake.errors import DamagedLakeError, LakeError
from camels_lake.execution.tasks import prepare_process
from camels_lake.query.form import Form, cast
from camels_lake.stats.statistic import Statistic
from camels_lake.store.results import Result


@dataclass(frozen=True)
class Job:
    statistic: Statistic
    options: dict[str, Any]
    cached: bool
    form: Form | None = None

    @property
    def recipe(self) -> str:
        # Taken when the function runs, since what it refers to may have changed in the meantime.
        return recipe_of(self.statistic.function, self.statistic.version, self.options)

    def result(self, box: Box) -> Result:
        box = box.afresh()
        if not self.cached:
            return self._compute(box)
        recipe = self.recipe
        return box.recall(recipe) or box.remember(recipe, self._compute)

    def redo(self, box: Box) -> Result:
        """Replace a result that was evicted or damaged. Returned in memory, where it is safe."""
        made = []

        def compute(box: Box) -> Result:
            made.append(self._compute(box))
            return made[0]

        box.afresh().remember(self.recipe, compute)
        return self.conform(made[0], box)

    def _compute(self, box: Box) -> Result:
        prepare_process()
        try:
            return Result.of(self.statistic(box, **self.options), self.statistic.name)
        except Exception as error:
            if not isinstance(error, LakeError):
                error.add_note(f"In {self.where(box)}.")
            raise

    def conform(self, result: Result, box: Box) -> Result:
        return self.form.conform(result, self.where(box)) if self.form else result

    def where(self, box: Box) -> str:
        return f"{self.statistic.name} of {box.stored.label}"


@dataclass(frozen=True)
class Computed:
    """A box's result. Its large arrays are in the cache, if there is one, and read in parts."""

    box: Box
    result: Result

    def __sizeof__(self) -> int:
        arrays = (variable.data for variable in self.result.variables.values())
        return 1000 + sum(data.nbytes for data in arrays if isinstance(data, np.ndarray))


def compute(job: Job, box: Box, known: Computed | None = None) -> Computed:
    result = known.result if known else job.result(box)
    try:
        return Computed(box, job.conform(result, box))
    except DamagedLakeError:
        return Computed(box, job.redo(box))


def extract(job: Job, computed: Computed, name: str, rows: slice | None, lead: int) -> np.ndarray:
    """Part of one variable of a result, with `lead` new axes in front."""
    assert job.form is not None

    def read(result: Result) -> np.ndarray:
        variable = result.variables[name]
        return variable.values if rows is None else variable.data[rows]

    try:
        values = read(computed.result)
    except DamagedLakeError:  # evicted from the cache since it was computed, or damaged there
        values = read(job.redo(computed.box))
    dtype = job.form.example.variables[name].data.dtype
    values = cast(values, dtype, f"{name} in {job.where(computed.box)}")
    return values.reshape((1,) * lead + values.shape)


def row_count(computed: Computed, name: str) -> np.ndarray:
    return np.array(computed.result.variables[name].data.shape[:1])
