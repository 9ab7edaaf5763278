"""Getting a statistic's result for a box: a kept result, a cached result, or a new computation.

Sweeps, jobs and training-set loaders all use this. The inputs that a result depends on are recorded
in the box that is passed in.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from camels_lake.box.box import Box
from camels_lake.box.reader import ABUNDANCES, STORED_ABUNDANCES, Dependencies
from camels_lake.box.tracing import (
    catch_up,
    dependencies_of,
    depends_on_dropped_data,
    in_use,
    inputs_are_current,
    reader_of,
    supply_inputs,
    trace,
    with_empty_trace,
    with_final_frame,
)
from camels_lake.errors import DamagedLakeError, LakeError, OutdatedError
from camels_lake.results.caching.cache import NotCachedError
from camels_lake.results.caching.layout import FORMAT_1
from camels_lake.results.capture.captured import uncaptured_field_reason
from camels_lake.results.kept_results.reading import KeptResult, find_kept, read_kept_list
from camels_lake.results.result import Result
from camels_lake.results.statistics.call import StatisticCall
from camels_lake.results.statistics.statistic import BoundStatistic, ResultPart
from camels_lake.runtime.threads import io_map
from camels_lake.schema.products import KEPT_RESULTS
from camels_lake.store.product_files import DroppedError

# Called with a message when a result cannot be cached. It may warn or raise.
CacheFailureHandler = Callable[[str], None]


def evaluate(call: StatisticCall, box: Box, on_cache_failure: CacheFailureHandler) -> Result:
    """Return the result of one box, computing and caching only the parts that are not stored.

    A call without cache keys is always computed, and never cached. If a result cannot be cached,
    `on_cache_failure` is called with the reason.
    """
    call = call.for_box(box)
    if not call.keys:
        with _fetched_for(call.bound.parts, box) as fetched:
            return _compute(call.bound, fetched)
    results = _find_stored_parts(call, box, call.keys)
    if to_compute := [part for part in call.keys if part not in results]:
        in_memory, stored = _compute_or_recover(call, box, to_compute, on_cache_failure)
        results |= stored
        # If the parts do not fit in the cache together, the later ones have evicted the earlier.
        earlier = to_compute[:-1]
        still_stored = _find_stored_parts(call, box, earlier) if call.is_cached else stored
        for part in earlier:
            if part and part not in still_stored:
                results[part] = in_memory.with_only(part)
    return Result.merged([results[part] for part in call.keys if part in results])


def evaluate_together(
    call: StatisticCall,
    boxes: list[Box],
    on_cache_failure: CacheFailureHandler,
    map_reads: Callable[[Callable[[Any], Any], list[Any]], Iterable[Any]],
) -> list[Result]:
    """Return the result of each box, computing all that are not stored in one `compute_many` call.

    New results are cached, if the call is cached at all. `map_reads` works like `map`, for a
    function that does a few small reads or writes.
    """
    stored: list[Result | None] = [None] * len(boxes)
    if call.keys:
        stored = list(map_reads(lambda box: _find_stored_parts(call, box, [None]).get(None), boxes))
    to_compute = [
        with_empty_trace(box, recording=call.is_cached)
        for box, result in zip(boxes, stored, strict=True)
        if result is None
    ]
    if reader_of(boxes[0]).supplier:
        list(io_map(lambda box: _supply_expected([None], box), to_compute))
    values = call.bound.compute_many(to_compute) if to_compute else []
    new_results: Iterable[Result] = [Result.of(value, call.name) for value in values]
    if call.is_cached:
        description = call.bound.description

        def store(pair: tuple[Box, Result]) -> Result:
            """Cache the result of a (box, result) pair, and return it."""
            box, result = pair[0], replace(pair[1], description=description)
            return _store_in_cache(call, box, None, result, dependencies_of(box), on_cache_failure)

        new_results = list(map_reads(store, list(zip(to_compute, new_results, strict=True))))
    computed = iter(new_results)
    return [result or next(computed) for result in stored]


def parts_to_compute(call: StatisticCall, box: Box) -> list[ResultPart]:
    """Return the parts of a box's result that are not stored, which `evaluate` would compute."""
    call = call.for_box(box)
    stored = _find_stored_parts(call, box, call.keys)
    parts = call.keys or call.bound.parts
    return [part for part in parts if part not in stored]


def recompute(
    call: StatisticCall, box: Box, on_cache_failure: CacheFailureHandler, name: ResultPart = None
) -> Result:
    """Compute, cache and return a result whose arrays were evicted or damaged after it was found.

    If the variable `name` is cached separately from the others, only that variable is computed.
    """
    call = call.for_box(box)
    parts = [name] if name in call.keys else list(call.keys)
    if reader_of(box).supplier:  # Freeing its particles turns a cached result into a kept one.
        catch_up(box)
        kept_parts = _find_kept_parts(_kept_now(call, box), call, box, parts)
        if parts and len(kept_parts) == len(parts):
            return Result.merged(list(kept_parts.values()))
    return _compute_or_recover(call, box, parts, on_cache_failure)[0]


@contextmanager
def _fetched_for(parts: list[ResultPart], box: Box) -> Iterator[Box]:
    """Yield a box that has what `parts` are expected to read, and keeps it until the block ends.

    The fetch comes before any wait for memory or a GPU, so that it overlaps other boxes' work.
    """
    with in_use(box) as used:
        _supply_expected(parts, used)
        yield used
    catch_up(box)


def _supply_expected(parts: list[ResultPart], box: Box) -> None:
    """Fetch the inputs that some parts of a box's result are expected to read."""
    if supplier := reader_of(box).supplier:
        supply_inputs(box, {name for part in parts for name in supplier.expected.get(part, ())})


def _kept_now(call: StatisticCall, box: Box) -> list[KeptResult]:
    """Return the results that a box keeps, including those kept since the lake was opened."""
    reader = reader_of(box)
    return call.latest_log.kept_list(reader.storage, reader.run.key, reader.snapshot)


def _find_stored_parts(
    call: StatisticCall, box: Box, parts: Collection[ResultPart]
) -> dict[ResultPart, Result]:
    """Return, by part, the kept or cached results of `parts` whose inputs have not changed.

    Kept results are preferred. If the cache is off, only kept results whose data was dropped are
    returned. The inputs of each result that is found are recorded as dependencies of `box`.
    """
    catch_up(box)
    try:
        return _look_up_parts(call, box, parts)
    except OutdatedError:
        if not reader_of(box).supplier:
            raise
    return _find_stored_parts(call, box, parts)  # Its particles were freed just now.


def _look_up_parts(
    call: StatisticCall, box: Box, parts: Collection[ResultPart]
) -> dict[ResultPart, Result]:
    """Return `_find_stored_parts` as of the state of the lake that the box knows."""
    reader, cache = reader_of(box), call.cache
    stored: dict[ResultPart, Result] = {}
    if parts and KEPT_RESULTS in reader.run_contents.rows:
        # Damage is reported later, and only if the result cannot be computed again.
        with suppress(DamagedLakeError):
            kept = read_kept_list(reader.storage, reader.run_contents, reader.snapshot)
            # Without a cache, a kept result is used only if it cannot be computed again.
            if not cache.read_from:
                kept = [result for result in kept if depends_on_dropped_data(box, result.reads)]
            stored = _find_kept_parts(kept, call, box, parts)
    if not cache.read_from:
        return stored
    for part in parts:
        result = stored.get(part)
        for digest in _digests(call, box, part):
            result = result or cache.find(box, digest)
        for digest in call.format1_digests.get(part, ()):
            result = result or cache.find(box, digest, FORMAT_1)
        if result:
            stored[part] = result
    if cache.fixed_at is not None and (lacking := [part for part in parts if part not in stored]):
        # A drop after that state has moved its results from the cache to the kept ones.
        with suppress(DamagedLakeError):
            where = reader.storage, reader.run.key, reader.snapshot
            kept = call.latest_log.kept_list(*where, catch_up=False)
            stored |= _find_kept_parts(kept, call, box, lacking)
    return stored


def _digests(call: StatisticCall, box: Box, part: ResultPart) -> list[str]:
    """Return the digests of the keys under which this release may have stored a part."""
    key = call.keys[part]
    if reader_of(box).stored_abundances:  # which only some results depend on
        return [key.with_stored_abundances().digest, key.digest]
    return [key.digest]


def _find_kept_parts(
    kept: list[KeptResult], call: StatisticCall, box: Box, parts: Collection[ResultPart]
) -> dict[ResultPart, Result]:
    """Return, by part, the results of `parts` that are among `kept` and have unchanged inputs."""
    storage, results = reader_of(box).storage, {}
    for part in parts:
        digests = *_digests(call, box, part), *call.format1_digests.get(part, ())
        if result := find_kept(storage, kept, box, digests):
            results[part] = result
    return results


def _compute_or_recover(
    call: StatisticCall, box: Box, parts: list[ResultPart], on_cache_failure: CacheFailureHandler
) -> tuple[Result, dict[ResultPart, Result]]:
    """Compute and cache `parts`, or return their kept results if the data has been dropped.

    Returns the whole result, and each part as it is now stored. If the data is gone and some part
    was not kept, the `DroppedError` or `OutdatedError` is raised.
    """
    try:
        with _fetched_for(parts, box) as fetched:
            return _compute_and_cache(call, fetched, parts, on_cache_failure)
    except (DroppedError, OutdatedError) as error:
        # A drop since the lake was opened may have turned the cached results into kept ones.
        kept = _kept_now(call, box)
        kept_parts = _find_kept_parts(kept, call, box, parts)
        if len(kept_parts) == len(parts):
            return Result.merged(list(kept_parts.values())), kept_parts
        if isinstance(error, DroppedError) and _is_kept_with_other_code(kept, call, box):
            raise DroppedError(
                f"{box.label} keeps a result of {call.name} with this version and these options, "
                "but its code, or a variable that it uses, cannot be shown to be the same as now. "
                f"cl.kept_results(LAKE) reads that result. {error}"
            ) from None
        raise


def _is_kept_with_other_code(kept: list[KeptResult], call: StatisticCall, box: Box) -> bool:
    """Return whether a current kept result differs from this call only in its function's code."""
    keys_without_code = {(key.statistic, key.version, key.options) for key in call.keys.values()}
    codes = {key.code for key in call.keys.values()}
    for result in kept:
        key = result.key
        if key is None or (key.statistic, key.version, key.options) not in keys_without_code:
            continue
        if key.code not in codes and inputs_are_current(box, result.reads):
            return True
    return False


def _compute_and_cache(
    call: StatisticCall, box: Box, parts: list[ResultPart], on_cache_failure: CacheFailureHandler
) -> tuple[Result, dict[ResultPart, Result]]:
    """Compute and cache `parts`. Return the whole result in memory, and each part as cached.

    If the call is not cached, nothing is stored, and the dict has the whole result under
    `parts[0]`.
    """
    bound = call.bound.with_parts(parts)
    if not call.is_cached:
        result = _compute(bound, box)
        return result, {parts[0]: result}
    result, dependencies = trace(box, lambda traced_box: _compute(bound, traced_box))
    stored = {}
    for part in parts:
        part_result = result if part is None else result.with_only(part)
        part_result = replace(part_result, description=bound.with_parts([part]).description)
        stored[part] = _store_in_cache(call, box, part, part_result, dependencies, on_cache_failure)
    return result, stored


def _store_in_cache(
    call: StatisticCall,
    box: Box,
    part: ResultPart,
    result: Result,
    dependencies: Dependencies,
    on_cache_failure: CacheFailureHandler,
) -> Result:
    """Cache one part of a result, and return it with its large arrays as references to the cache.

    If it cannot be cached, `on_cache_failure` is called with the reason, and `result` is returned
    unchanged.
    """
    key = call.keys[part]
    if dependencies.get(ABUNDANCES) == STORED_ABUNDANCES:  # or it would replace the corrected one
        key = key.with_stored_abundances()
        result = replace(result, description=f"{result.description}, with abundances as stored")
    try:
        if problem := uncaptured_field_reason(dependencies):
            raise NotCachedError(f"They use a derived field, and {problem}.")
        return call.cache.store(box, key, result, dependencies)
    except NotCachedError as error:
        on_cache_failure(f"Results of {call.name} are not cached. {error}")
        return result


def _compute(bound: BoundStatistic, box: Box) -> Result:
    """Run the statistic on a box without the cache, and return its value as a `Result`.

    An error other than a `LakeError` gains a note that names the box.
    """
    try:
        return Result.of(with_final_frame(box, bound.compute), bound.statistic.id)
    except Exception as error:
        if not isinstance(error, LakeError):
            error.add_note(f"In {bound.statistic.id} of {box.label}.")
        raise
