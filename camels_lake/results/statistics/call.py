"""A statistic with its options, copied at the moment of a query, and its cache keys."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

from camels_lake.box.box import Box
from camels_lake.results.caching.cache import Cache
from camels_lake.results.capture.captured import CapturedValues, capture
from camels_lake.results.capture.fingerprints import Fingerprinter
from camels_lake.results.entries import ResultKey
from camels_lake.results.kept_results.reading import LatestLog
from camels_lake.results.statistics.format1_keys import format1_digests
from camels_lake.results.statistics.statistic import BoundStatistic, ResultPart
from camels_lake.store.records import fingerprint

# The names under which a call's values are captured. They appear in messages.
_CODE, _STATISTIC, _OPTION = "its code", "its declaration", "the option "


@dataclass(frozen=True)
class StatisticCall:
    """A copy of a statistic and its options, with their cache keys, to be sent to the workers.

    The keys are made from the very values that the workers run, so they cannot be out of date.
    """

    name: str
    captured: CapturedValues
    keys: dict[ResultPart, ResultKey]  # empty if the results are not stored
    # The digests under which a lake of format 1 stores the same results.
    format1_digests: dict[ResultPart, list[str]]
    cache: Cache
    # Gives the options that differ between boxes, such as the halos of a branch. `for_box` puts
    # them in `own_options`, where they replace the copied ones.
    box_options: Callable[[Box], dict[str, Any]] | None = None
    own_options: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, bound: BoundStatistic, cache: Cache) -> "StatisticCall":
        """Copy a statistic and its options as they are now, and compute their cache keys.

        There are no keys, so nothing is cached, if the statistic has no version or cannot be
        copied.
        """
        statistic = bound.statistic
        options = {_OPTION + name: value for name, value in bound.options.items()}
        captured = capture({_CODE: statistic.definition, _STATISTIC: statistic} | options)
        parts = bound.parts if statistic.version is not None and not captured.problem else []
        keys = {part: _result_key(bound, part, captured.fingerprints) for part in parts}
        format1_parts = parts if cache.has_format1 and statistic.is_built_in else []
        digests = {
            part: format1_digests(statistic, _key_options(bound, part), bound.numpy_options)
            for part in format1_parts
        }
        return cls(statistic.id, captured, keys, digests, cache)

    def for_box(self, box: Box) -> "StatisticCall":
        """Return the call for one box: with that box's `box_options`, and cache keys of its own.

        A box's results are therefore found again whichever other boxes a query has.
        """
        if self.box_options is None:
            return self
        own = self.box_options(box)
        bound, fingerprints = self.bound.with_options(own), dict(self.captured.fingerprints)
        if self.keys and not bound.statistic.is_built_in:
            fingerprints |= {_OPTION + name: Fingerprinter().of(own[name]) for name in own}
        keys = {part: _result_key(bound, part, fingerprints) for part in self.keys}
        return replace(self, keys=keys, format1_digests={}, box_options=None, own_options=own)

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle the fields, but not the cached properties, which each process makes itself."""
        fields = self.name, self.captured, self.keys, self.format1_digests, self.cache
        return StatisticCall, (*fields, self.box_options, self.own_options)

    @cached_property
    def latest_log(self) -> LatestLog:
        """The lake's current commit log, shared by all the boxes that find their data dropped."""
        return LatestLog()

    @cached_property
    def bound(self) -> BoundStatistic:
        """The copied statistic and options, which are what is run."""
        values = self.captured.values
        options = {k.removeprefix(_OPTION): v for k, v in values.items() if k.startswith(_OPTION)}
        return BoundStatistic(values[_STATISTIC], options | self.own_options)

    @property
    def code_fingerprint(self) -> str:
        """The fingerprint of the statistic's code, and of the user's data that it refers to."""
        return self.captured.fingerprints[_CODE]

    @property
    def option_fingerprints(self) -> dict[str, str]:
        """The fingerprint of each option, by name."""
        return {name: self.captured.fingerprints[_OPTION + name] for name in self.bound.options}

    @property
    def is_cached(self) -> bool:
        """Whether newly computed results are written to a cache."""
        return bool(self.keys and self.cache.write_to)

    @property
    def caching_warning(self) -> str | None:
        """A message that says why results are not cached although they have a version, or None."""
        should_be_cached = self.bound.statistic.version is not None and self.cache.write_to
        if should_be_cached and self.captured.problem:
            return f"Results of {self.name} are not cached, since {self.captured.problem}."
        return None


def _result_key(bound: BoundStatistic, part: ResultPart, fingerprints: dict[str, str]) -> ResultKey:
    """Return the cache key of one part of a result, given the captured values' `fingerprints`."""
    statistic, options = bound.statistic, _key_options(bound, part)
    if statistic.is_built_in:
        code = ""
        described = {name: ascii(_normalise_option(value)) for name, value in options.items()}
    else:
        code = fingerprints[_CODE]
        described = {name: fingerprints[_OPTION + name] for name in options}
        if statistic.separable:
            described[statistic.separable] = ascii(part)
    return ResultKey(statistic.id, str(statistic.version), fingerprint(described), code)


def _key_options(bound: BoundStatistic, part: ResultPart) -> dict[str, Any]:
    """Return the options that go into the cache key of one part of the result.

    These leave out `device`, and any added option whose value gives the earlier behaviour. The
    option that lists separately cached variables is set to `[part]`. Options whose numbers have
    changed gain a "revision", so that they find no earlier result.
    """
    statistic, options = bound.statistic, dict(bound.options)
    if statistic.separable:
        options[statistic.separable] = [part]
    if statistic.on_gpu:
        del options["device"]
    for name, earlier_value in statistic.added_options.items():
        if Fingerprinter().of(options[name]) == Fingerprinter().of(earlier_value):
            del options[name]
    if revision := bound.revision:
        options["revision"] = revision
    return options


def _normalise_option(value: Any) -> Any:
    """Return a built-in's option in a standard form, so that 32, 32.0 and np.int8(32) are equal.

    Booleans and whole floats become integers, and arrays and collections become lists. A DataArray
    with indexes becomes a dict of its labels and values.
    """
    if isinstance(value, xr.DataArray) and value.indexes:
        labels = [[dim, _normalise_option(value[dim].values)] for dim in value.dims]
        return {"labels": labels, "values": _normalise_option(value.values)}
    if hasattr(value, "ndim"):
        value = np.asarray(value).tolist()
    if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    is_collection = isinstance(value, list | tuple | range | set | frozenset)
    return list(map(_normalise_option, value)) if is_collection else value
