"""The result of a statistic for a box: kept, cached or computed. Sweeps, jobs and loaders use it.

Each function records in the box that it is given what the result depends on.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from camels_lake.box.box import Box
from camels_lake.box.reader import Dependencies
from camels_lake.box.tracing import (
    dependencies_of,
    depends_on_dropped_data,
    inputs_are_current,
    reader_of,
    trace,
    with_empty_trace,
)
from camels_lake.errors import DamagedLakeError, LakeError, OutdatedError
from camels_lake.results.caching.cache import NotCachedError
from camels_lake.results.caching.layout import FORMAT_1
from camels_lake.results.capture.captured import uncaptured_field_reason
from camels_lake.results.kept_results.reading import KeptResult, find_kept, read_kept_list
from camels_lake.results.result import Result
from camels_lake.results.statistics.call import StatisticCall
from camels_lake.results.statistics.statistic import BoundStatistic, ResultPart
from camels_lake.schema.products import KEPT_RESULTS
from camels_lake.store.log import CommitLog
from camels_lake.store.product_files import DroppedError

# Called with the cause when a result cannot be cached. It warns or raises.
CacheFailureHandler = Callable[[str], None]


def evaluate(call: StatisticCall, box: Box, complain: CacheFailureHandler) -> Result:
    """Return the result of one box, computing and caching only the parts that are not stored."""
    if not call.keys:
        return _compute(call.bound, box)
    found = _find_stored_parts(call, box, call.keys)
    if lacking := [part for part in call.keys if part not in found]:
        whole, stored = _compute_or_recover(call, box, lacking, complain)
        # Parts that do not fit in the cache together have evicted one another.
        held = _find_stored_parts(call, box, lacking[:-1]) if call.is_cached else stored
        found |= stored | {p: whole.with_only(p) for p in lacking[:-1] if p and p not in held}
    return Result.merged([found[part] for part in call.keys if part in found])


def evaluate_together(
    call: StatisticCall,
    boxes: list[Box],
    complain: CacheFailureHandler,
    map_reads: Callable[[Callable[[Any], Any], list[Any]], Iterable[Any]],
) -> list[Result]:
    """Return the result of each box, for a statistic that computes many boxes in one call.

    `map_reads` maps a function that does a few small reads or writes.
    """
    found: list[Result | None] = [None] * len(boxes)
    if call.keys:
        found = list(map_reads(lambda box: _find_stored_parts(call, box, [None]).get(None), boxes))
    lacking = [
        with_empty_trace(box, recording=call.is_cached)
        for box, result in zip(boxes, found, strict=True)
        if result is None
    ]
    values = call.bound.compute_many(lacking) if lacking else []
    new: Iterable[Result] = [Result.of(value, call.name) for value in values]
    if call.is_cached:
        description = call.bound.description

        def store(pair: tuple[Box, Result]) -> Result:
            box, result = pair[0], replace(pair[1], recipe=description)
            return _store_in_cache(call, box, None, result, dependencies_of(box), complain)

        new = list(map_reads(store, list(zip(lacking, new, strict=True))))
    computed = iter(new)
    return [result or next(computed) for result in found]


def parts_to_compute(call: StatisticCall, box: Box) -> list[ResultPart]:
    """Return the parts that `evaluate` would compute."""
    found = _find_stored_parts(call, box, call.keys)
    return [part for part in call.keys or call.bound.parts if part not in found]


def recompute(
    call: StatisticCall, box: Box, complain: CacheFailureHandler, name: ResultPart = None
) -> Result:
    """Replace a result whose arrays were evicted or damaged after it was found.

    If its variable `name` is stored by itself, only that is computed.
    """
    parts = [name] if name in call.keys else list(call.keys)
    return _compute_or_recover(call, box, parts, complain)[0]


def _find_stored_parts(
    call: StatisticCall, box: Box, parts: Iterable[ResultPart]
) -> dict[ResultPart, Result]:
    """Return those of the parts that are stored, if nothing that they depend on has changed."""
    reader, cache, found = reader_of(box), call.cache, {}
    if KEPT_RESULTS in reader.run_contents.rows and (parts := list(parts)):
        with suppress(DamagedLakeError):  # which is reported if it cannot be computed again
            kept = read_kept_list(reader.storage, reader.run_contents, reader.snapshot)
            if not cache.read_from:  # without a cache, whatever can be computed is
                kept = [result for result in kept if depends_on_dropped_data(box, result.reads)]
            found = _find_kept_parts(kept, call, box, parts)
    for part in parts if cache.read_from else ():
        result = found.get(part) or cache.find(box, call.keys[part].digest)
        for digest in call.format1_digests.get(part, ()):
            result = result or cache.find(box, digest, FORMAT_1)
        if result:
            found[part] = result
    return found


def _find_kept_parts(
    kept: list[KeptResult], call: StatisticCall, box: Box, parts: list[ResultPart]
) -> dict[ResultPart, Result]:
    storage, found = reader_of(box).storage, {}
    for part in parts:
        digests = call.keys[part].digest, *call.format1_digests.get(part, ())
        if result := find_kept(storage, kept, box, digests):
            found[part] = result
    return found


def _compute_or_recover(
    call: StatisticCall, box: Box, parts: list[ResultPart], complain: CacheFailureHandler
) -> tuple[Result, dict[ResultPart, Result]]:
    """Return a result that was not found, and each of its parts as it is now stored."""
    try:
        return _compute_and_cache(call, box, parts, complain)
    except (DroppedError, OutdatedError) as error:
        # A drop since the lake was opened has moved the box's results out of the cache.
        reader = reader_of(box)
        latest = CommitLog.open(reader.storage).run_contents(reader.run.key)
        kept = read_kept_list(reader.storage, latest, reader.snapshot)
        if len(found := _find_kept_parts(kept, call, box, parts)) == len(parts):
            return Result.merged(list(found.values())), found
        if isinstance(error, DroppedError) and _is_kept_with_other_code(kept, call, box):
            raise DroppedError(
                f"{box.label} keeps a result of {call.name} with this version and these options, "
                "but its code, or a variable that it uses, cannot be shown to be the same as now. "
                f"cl.kept_results(LAKE) reads that result. {error}"
            ) from None
        raise


def _is_kept_with_other_code(kept: list[KeptResult], call: StatisticCall, box: Box) -> bool:
    names = {(key.statistic, key.version, key.options) for key in call.keys.values()}
    codes = {key.code for key in call.keys.values()}
    return any(
        (key := result.key)
        and (key.statistic, key.version, key.options) in names
        and key.code not in codes
        and inputs_are_current(box, result.reads)
        for result in kept
    )


def _compute_and_cache(
    call: StatisticCall, box: Box, parts: list[ResultPart], complain: CacheFailureHandler
) -> tuple[Result, dict[ResultPart, Result]]:
    """Return the result in memory, and each of its parts as it is cached."""
    bound = call.bound.with_parts(parts)
    if not call.is_cached:
        result = _compute(bound, box)
        return result, {parts[0]: result}
    result, dependencies = trace(box, lambda fresh: _compute(bound, fresh))
    stored = {}
    for part in parts:
        piece = result if part is None else result.with_only(part)
        piece = replace(piece, recipe=bound.with_parts([part]).description)
        stored[part] = _store_in_cache(call, box, part, piece, dependencies, complain)
    return result, stored


def _store_in_cache(
    call: StatisticCall,
    box: Box,
    part: ResultPart,
    result: Result,
    dependencies: Dependencies,
    complain: CacheFailureHandler,
) -> Result:
    try:
        if problem := uncaptured_field_reason(dependencies):
            raise NotCachedError(f"They use a derived field, and {problem}.")
        return call.cache.store(box, call.keys[part], result, dependencies)
    except NotCachedError as error:
        complain(f"Results of {call.name} are not cached. {error}")
        return result


def _compute(bound: BoundStatistic, box: Box) -> Result:
    try:
        return Result.of(bound.compute(box), bound.statistic.id)
    except Exception as error:
        if not isinstance(error, LakeError):
            error.add_note(f"In {bound.statistic.id} of {box.label}.")
        raise
