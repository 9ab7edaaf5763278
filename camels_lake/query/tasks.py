"""What runs on a worker: one statistic of one box, from the cache if it is there."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from camels_lake.box.box import Box
from camels_lake.box.recipes import recipe_of
from camels_lake.box.snapshot import HAS
from camels_lake.errors import DamagedLakeError, LakeError
from camels_lake.execution.events import watched
from camels_lake.execution.tasks import prepare_process
from camels_lake.query.form import Form, cast
from camels_lake.schema.products import STORED
from camels_lake.stats.statistic import Statistic
from camels_lake.store.results import Result


@dataclass(frozen=True)
class Job:
    statistic: Statistic
    options: dict[str, Any]
    cached: bool
    form: Form | None = None

    @property
    def task_name(self) -> str:
        return self.statistic.name.replace("_", "-")

    def result(self, box: Box) -> Result:
        return self._result(box.afresh())

    def products_read(self, box: Box) -> tuple[str, ...]:
        box = box.afresh()
        self._result(box)
        return tuple(p for p in STORED if box.stored.reads.get(f"{HAS}/{p}") == str(True))

    def _result(self, box: Box) -> Result:
        if not self.cached:
            return self._compute(box, self.options)
        recipes = self._recipes()
        found = {part: box.recall(recipe) for part, recipe in recipes.items()}
        if lacking := {part: recipes[part] for part, result in found.items() if result is None}:
            whole, kept = self._compute_and_keep(box, lacking)
            # Parts that do not fit in the cache together have evicted one another.
            evicted = [p for p in kept if p is not None and box.recall(recipes[p]) is None]
            found |= kept | {part: whole.with_only(part) for part in evicted}
        return Result.merged([result for result in found.values() if result])

    def redo(self, box: Box, name: str | None = None) -> Result:
        """Replace a result that was evicted or damaged, or only its part `name` if it has parts.

        It is returned in memory, where it is safe.
        """
        recipes = self._recipes()
        if name is not None and name in recipes:
            return self._compute_and_keep(box.afresh(), {name: recipes[name]})[0]
        return self.conform(self._compute_and_keep(box.afresh(), recipes)[0], box)

    def _recipes(self) -> dict[str | None, str]:
        """The cache key of each part that is kept by itself, or of the whole under None."""
        # Taken when the function runs, since what it refers to may have changed in the meantime.
        statistic = self.statistic
        parts: list[str | None] = [*statistic.parts(self.options)]
        shared = {"device": None} if statistic.on_gpu else {}
        return {
            part: recipe_of(
                statistic.function, statistic.version, self._options_for([part]) | shared
            )
            for part in parts or [None]
        }

    def _options_for(self, parts: list[str | None]) -> dict[str, Any]:
        word = self.statistic.separable
        return self.options | {word: parts} if word else self.options

    def _compute_and_keep(
        self, box: Box, recipes: dict[str | None, str]
    ) -> tuple[Result, dict[str | None, Result]]:
        options = self._options_for(list(recipes))
        result, reads = box.trace(lambda fresh: self._compute(fresh, options))
        return result, {
            part: box.keep(recipe, result if part is None else result.with_only(part), reads)
            for part, recipe in recipes.items()
        }

    def _compute(self, box: Box, options: dict[str, Any]) -> Result:
        prepare_process()
        try:
            return Result.of(self.statistic.compute(box, options), self.statistic.name)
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
    result = known.result if known else _watched_result(job, box)
    try:
        return Computed(box, job.conform(result, box))
    except DamagedLakeError:
        return Computed(box, job.redo(box))


def _watched_result(job: Job, box: Box) -> Result:
    stored = box.stored
    lake = stored.storage.location, stored.run.suite, stored.run.volume
    with watched(job.task_name, stored.label, *lake):
        return job.result(box)


def extract(job: Job, computed: Computed, name: str, rows: slice | None, lead: int) -> np.ndarray:
    """Part of one variable of a result, with `lead` new axes in front."""
    assert job.form is not None

    def read(result: Result) -> np.ndarray:
        variable = result.variables[name]
        return variable.values if rows is None else variable.data[rows]

    try:
        values = read(computed.result)
    except DamagedLakeError:  # evicted from the cache since it was computed, or damaged there
        values = read(job.redo(computed.box, name))
    dtype = job.form.example.variables[name].data.dtype
    values = cast(values, dtype, f"{name} in {job.where(computed.box)}")
    return values.reshape((1,) * lead + values.shape)


def row_count(computed: Computed, name: str) -> np.ndarray:
    return np.array(computed.result.variables[name].data.shape[:1])
