"""The result of a statistic for a box: kept, cached or computed. Sweeps, jobs and loaders use it.

Each function records in the box that it is given what the result depends on.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from camels_lake.box.box import Box
from camels_lake.box.snapshot import Dependencies
from camels_lake.box.tracing import dependencies_of, reader_of, trace, with_empty_trace
from camels_lake.errors import LakeError
from camels_lake.results.cache import NotCachedError
from camels_lake.results.call import Part, StatisticCall
from camels_lake.results.result import Result

# Called with the cause when a result cannot be cached. It warns or raises.
Complain = Callable[[str], None]


def evaluate(call: StatisticCall, box: Box, complain: Complain) -> Result:
    """Return the result of one box, computing and caching only the parts that are not stored."""
    if not call.keys:
        return _compute(call, box, call.options)
    found = {part: find(call, box, part) for part in call.keys}
    if lacking := [part for part, result in found.items() if result is None]:
        whole, stored = _compute_and_cache(call, box, lacking, complain)
        # Parts that do not fit in the cache together have evicted one another.
        evicted = [part for part in lacking[:-1] if part and find(call, box, part) is None]
        found |= stored | {part: whole.with_only(part) for part in evicted}
    return Result.merged([result for result in found.values() if result])


def evaluate_together(
    call: StatisticCall,
    boxes: list[Box],
    complain: Complain,
    map_reads: Callable[[Callable[[Any], Any], list[Any]], Iterable[Any]],
) -> list[Result]:
    """Return the result of each box, for a statistic that computes many boxes in one call.

    `map_reads` maps a function that does a few small reads or writes.
    """
    found: list[Result | None] = [None] * len(boxes)
    if call.keys:
        found = list(map_reads(lambda box: find(call, box, None), boxes))
    lacking = [
        with_empty_trace(box, recording=call.is_cached)
        for box, result in zip(boxes, found, strict=True)
        if result is None
    ]
    values = call.statistic.compute_together(lacking, call.options) if lacking else []
    new: Iterable[Result] = [Result.of(value, call.name) for value in values]
    if call.is_cached:
        description = call.description(call.options)

        def store(pair: tuple[Box, Result]) -> Result:
            box, result = pair[0], replace(pair[1], recipe=description)
            return _cache(call, box, None, result, dependencies_of(box), complain)

        new = map_reads(store, list(zip(lacking, new, strict=True)))
    computed = iter(new)
    return [result or next(computed) for result in found]


def find(call: StatisticCall, box: Box, part: Part) -> Result | None:
    """Return one part of a stored result, if nothing that it depends on has changed."""
    return call.cache.find(box, call.keys[part].digest)


def lacking_parts(call: StatisticCall, box: Box) -> list[Part]:
    """Return the parts that `evaluate` would compute."""
    if not call.keys:
        return [*call.statistic.parts(call.options)] or [None]
    return [part for part in call.keys if find(call, box, part) is None]


def recompute(call: StatisticCall, box: Box, complain: Complain, name: Part = None) -> Result:
    """Replace a result whose arrays were evicted or damaged after it was found.

    If its variable `name` is stored by itself, only that is computed. The result is in memory.
    """
    parts = [name] if name in call.keys else list(call.keys)
    return _compute_and_cache(call, box, parts, complain)[0]


def _compute_and_cache(
    call: StatisticCall, box: Box, parts: list[Part], complain: Complain
) -> tuple[Result, dict[Part, Result]]:
    """Return the result in memory, and each of its parts as it is cached."""
    options = call.options_for(parts)
    if not call.is_cached:
        result = _compute(call, box, options)
        return result, {parts[0]: result}
    result, dependencies = trace(box, lambda fresh: _compute(call, fresh, options))
    result = replace(result, recipe=call.description(options))
    pieces = {part: result if part is None else result.with_only(part) for part in parts}
    return result, {
        part: _cache(call, box, part, piece, dependencies, complain)
        for part, piece in pieces.items()
    }


def _cache(
    call: StatisticCall,
    box: Box,
    part: Part,
    result: Result,
    dependencies: Dependencies,
    complain: Complain,
) -> Result:
    try:
        return call.cache.store(box, call.keys[part], result, dependencies)
    except NotCachedError as error:
        complain(f"Results of {call.name} are not cached. {error}")
        return result


def _compute(call: StatisticCall, box: Box, options: dict[str, Any]) -> Result:
    try:
        return Result.of(call.statistic.compute(box, options), call.name)
    except Exception as error:
        if not isinstance(error, LakeError):
            error.add_note(f"In {call.name} of {reader_of(box).label}.")
        raise
