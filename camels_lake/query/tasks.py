"""What runs on a worker: one statistic of one box, from the cache if it is there."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from camels_lake.box.box import Box
from camels_lake.box.recipes import recipe_of
from camels_lake.box.snapshot import FRAME, HAS
from camels_lake.errors import DamagedLakeError, LakeError, ResourceError, UsageError
from camels_lake.execution.batches import map_reads
from camels_lake.execution.events import Watch
from camels_lake.execution.tasks import kept_failure, prepare_process, warn
from camels_lake.query.failure import Failure
from camels_lake.query.form import Form, cast
from camels_lake.schema.products import STORED
from camels_lake.stats.statistic import Statistic
from camels_lake.store.results import Result

Recipes = dict[str | None, str]


def lacking_parts(box: Box, recipes: Recipes) -> list[str | None]:
    return [part for part, recipe in recipes.items() if box.afresh().recall(recipe) is None]


@dataclass(frozen=True)
class Job:
    statistic: Statistic
    options: dict[str, Any]
    cached: bool
    form: Form | None = None
    lenient: bool = False  # a box that fails is a gap, with a warning

    @property
    def task_name(self) -> str:
        return self.statistic.name.replace("_", "-")

    def products_read(self, box: Box) -> tuple[str, ...]:
        box = box.afresh()
        self.result_of(box)
        return tuple(p for p in STORED if box.stored.reads.get(f"{HAS}/{p}") == str(True))

    def uncached(self, box: Box) -> tuple[dict[str, Any], float]:
        """The options that would compute what the cache lacks, and what share of all that is."""
        if not self.cached:
            return self.options, 1
        recipes = self.recipes()
        lacking = lacking_parts(box, recipes)
        return self._options_for(lacking), len(lacking) / len(recipes)

    def result_of(self, box: Box, recipes: Recipes | None = None) -> Result:
        """`box` must be fresh, and gets to know what was read."""
        if not self.cached:
            return self._compute(box, self.options)
        recipes = recipes or self.recipes()
        found = {part: box.recall(recipe) for part, recipe in recipes.items()}
        if lacking := {part: recipes[part] for part, result in found.items() if result is None}:
            whole, kept = self._compute_and_keep(box, lacking)
            # Parts that do not fit in the cache together have evicted one another.
            evicted = [p for p in kept if p is not None and box.recall(recipes[p]) is None]
            found |= kept | {part: whole.with_only(part) for part in evicted}
        return Result.merged([result for result in found.values() if result])

    def results_of(self, boxes: list[Box]) -> list[Result]:
        """Return the result of each box, for a statistic that computes many in one call."""
        prepare_process()
        name, remote = self.statistic.name, boxes[0].stored.storage.is_remote
        recipe = self.recipes()[None] if self.cached else ""
        results: list[Result | None] = [None] * len(boxes)
        if self.cached:
            results = map_reads(lambda box: box.afresh().recall(recipe), boxes, remote=remote)
        lacking = [box.afresh() for box, found in zip(boxes, results, strict=True) if not found]
        for box in lacking:
            box.stored.recording = self.cached  # only the cache needs fingerprints
            box.stored.note(FRAME)
        values = self.statistic.compute_together(lacking, self.options) if lacking else []
        new = [Result.of(value, name) for value in values]
        if self.cached:
            description = self._description(self.options)

            def keep(pair: tuple[Box, Result]) -> Result:
                box, result = pair
                return box.keep(recipe, replace(result, recipe=description), box.reads)

            new = map_reads(keep, list(zip(lacking, new, strict=True)), remote=remote)
        computed = iter(new)
        return [found or next(computed) for found in results]

    def redo(self, box: Box, name: str | None = None) -> Result:
        """Replace a result that was evicted or damaged, or only its part `name` if it has parts.

        It is returned in memory, where it is safe.
        """
        recipes = self.recipes()
        if name is not None and name in recipes:
            return self._compute_and_keep(box.afresh(), {name: recipes[name]})[0]
        return self.conform(self._compute_and_keep(box.afresh(), recipes)[0], box)

    def recipes(self) -> Recipes:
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
        self, box: Box, recipes: Recipes
    ) -> tuple[Result, dict[str | None, Result]]:
        options = self._options_for(list(recipes))
        result, reads = box.trace(lambda fresh: self._compute(fresh, options))
        result = replace(result, recipe=self._description(options))
        return result, {
            part: box.keep(recipe, result if part is None else result.with_only(part), reads)
            for part, recipe in recipes.items()
        }

    def _description(self, options: dict[str, Any]) -> str:
        return f"{self.statistic.recipe(options)['recipe']}, version {self.statistic.version}"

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
    result: Result | Exception

    def __sizeof__(self) -> int:
        variables = self.result.variables if isinstance(self.result, Result) else {}
        arrays = (variable.data for variable in variables.values())
        return 1000 + sum(data.nbytes for data in arrays if isinstance(data, np.ndarray))


def compute(
    job: Job,
    box: Box,
    known: Computed | None = None,
    recipes: Recipes | None = None,
    watch: Watch | None = None,
) -> Computed:
    """Once the results' form is known, the failure of one box is held back from the others."""
    try:
        result = known.result if known else _watched_result(job, box, recipes, watch)
        assert isinstance(result, Result)
        try:
            return Computed(box, job.conform(result, box))
        except DamagedLakeError:
            return Computed(box, job.redo(box))
    except (UsageError, ResourceError):  # the other boxes would fail in the same way
        raise
    except Exception as error:
        if job.form is None:
            raise
        if job.lenient:
            warn(f"{job.where(box)} failed, and is left out: {error}")
        else:
            error.add_note('Pass errors="nan" to go on without the boxes that fail.')
        return Computed(box, kept_failure(error))


def _watched_result(job: Job, box: Box, recipes: Recipes | None, watch: Watch | None) -> Result:
    """The box's result, with word to the dashboard."""
    stored = box.stored
    lake = stored.storage.location, stored.run.suite, stored.run.volume
    with (watch or Watch(job.task_name)).reading(stored.label, lake):
        box = box.afresh()
        box.stored.recording = job.cached  # only the cache needs fingerprints
        return job.result_of(box, recipes)


def first_result(job: Job, boxes: list[Box]) -> tuple[int, Computed]:
    """The first of the boxes that does not fail, and its number."""
    for number, box in enumerate(boxes[:-1]):
        with suppress(Exception):  # it fails again in its turn, and is reported then
            return number, compute(job, box)
    return len(boxes) - 1, compute(job, boxes[-1])


def extract(job: Job, computed: Computed | None, name: str, rows: slice | None, lead: int) -> Any:
    """Part of one variable of a result, or of a gap, with `lead` new axes in front."""
    assert job.form is not None

    def read(result: Result) -> np.ndarray:
        variable = result.variables[name]
        return variable.values if rows is None else variable.data[rows]

    example = job.form.example.variables[name].data
    if computed is None or isinstance(computed.result, Exception):
        shape = (1,) * lead + (example if rows is None else example[rows]).shape
        if computed is None or job.lenient:
            return blank(shape, example.dtype)
        assert isinstance(computed.result, Exception)
        return Failure(computed.result, shape, example.dtype)
    try:
        values = read(computed.result)
    except DamagedLakeError:  # evicted from the cache since it was computed, or damaged there
        values = read(job.redo(computed.box, name))
    if values.dtype != example.dtype:
        values = cast(values, example.dtype, f"{name} in {job.where(computed.box)}")
    return values.reshape((1,) * lead + values.shape)


def blank(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.full(shape, {"O": "", "f": np.nan, "c": np.nan}.get(dtype.kind, 0), dtype)


def _compute_each(job: Job, boxes: list[Box]) -> list[Computed]:
    """Compute the boxes together if the statistic can, and else one by one."""
    watch = Watch(job.task_name)
    if job.statistic.takes_many and len(boxes) > 1:
        stored = boxes[0].stored
        watch.announce((stored.storage.location, stored.run.suite, stored.run.volume))
        # After a failure each box is tried alone, so that only those at fault report an error.
        with suppress(Exception), watch.counting(len(boxes)):
            results = zip(boxes, job.results_of(boxes), strict=True)
            return [Computed(box, job.conform(result, box)) for box, result in results]
    recipes = job.recipes() if job.cached else None
    remote = any(box.stored.storage.is_remote for box in boxes)
    return map_reads(lambda box: compute(job, box, None, recipes, watch), boxes, remote=remote)


def compute_many(job: Job, boxes: list[Box | None]) -> dict[str, Any]:
    """Each variable over (run, one snapshot, ...), for boxes that take a moment each."""
    assert job.form is not None
    found = iter(_compute_each(job, [box for box in boxes if box]))
    results = [next(found) if box else None for box in boxes]
    stacked = {}
    for name, variable in job.form.stacked.items():
        shape, dtype = variable.data.shape, variable.data.dtype
        parts = [extract(job, computed, name, None, 2) for computed in results]
        failed = next((part.error for part in parts if isinstance(part, Failure)), None)
        whole = (len(parts), 1, *shape)
        stacked[name] = Failure(failed, whole, dtype) if failed else np.concatenate(parts)
    return stacked


def row_count(job: Job, computed: Computed, name: str) -> Any:
    if not isinstance(computed.result, Exception):
        return np.array(computed.result.variables[name].data.shape[:1])
    return np.zeros(1, int) if job.lenient else Failure(computed.result, (1,), np.dtype(int))
