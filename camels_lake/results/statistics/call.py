"""A statistic with its options, fixed at the moment that it was asked for."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

from camels_lake.results.caching.cache import Cache
from camels_lake.results.capture.captured import CapturedValues, capture
from camels_lake.results.capture.fingerprints import Fingerprinter
from camels_lake.results.entries import ResultKey
from camels_lake.results.statistics.format1_keys import format1_digests
from camels_lake.results.statistics.statistic import BoundStatistic, ResultPart
from camels_lake.store.records import fingerprint

# The names under which a call is captured. They appear in messages.
_CODE, _STATISTIC, _OPTION = "its code", "its declaration", "the option "


@dataclass(frozen=True)
class StatisticCall:
    """What is sent to the workers. The keys are made from the very values that they run."""

    name: str
    captured: CapturedValues
    keys: dict[ResultPart, ResultKey]  # empty if the results are not stored
    format1_digests: dict[
        ResultPart, list[str]
    ]  # under which a lake of format 1 has the same results
    cache: Cache

    @classmethod
    def of(cls, bound: BoundStatistic, cache: Cache) -> "StatisticCall":
        """Capture a statistic and its options."""
        statistic = bound.statistic
        options = {_OPTION + name: value for name, value in bound.options.items()}
        captured = capture({_CODE: statistic.definition, _STATISTIC: statistic} | options)
        parts = bound.parts if statistic.version is not None and not captured.problem else []
        keys = {part: _result_key(bound, part, captured.fingerprints) for part in parts}
        earlier = parts if cache.has_format1 and statistic.is_built_in else []
        digests = {
            part: format1_digests(statistic, _key_options(bound, part), bound.numpy_options)
            for part in earlier
        }
        return cls(statistic.id, captured, keys, digests, cache)

    def __reduce__(self) -> tuple[object, ...]:
        return StatisticCall, (
            self.name,
            self.captured,
            self.keys,
            self.format1_digests,
            self.cache,
        )

    @cached_property
    def bound(self) -> BoundStatistic:
        """The copy of the statistic and its options."""
        values = self.captured.values
        options = {k.removeprefix(_OPTION): v for k, v in values.items() if k.startswith(_OPTION)}
        return BoundStatistic(values[_STATISTIC], options)

    @property
    def is_cached(self) -> bool:
        """Whether new results go to a cache."""
        return bool(self.keys and self.cache.write_to)

    @property
    def caching_warning(self) -> str | None:
        """Why results that should be cached are not, if that is so."""
        is_meant_to = self.bound.statistic.version is not None and self.cache.write_to
        problem = self.captured.problem if is_meant_to else None
        return problem and f"Results of {self.name} are not cached, since {problem}."


def _result_key(bound: BoundStatistic, part: ResultPart, fingerprints: dict[str, str]) -> ResultKey:
    statistic, options = bound.statistic, _key_options(bound, part)
    if statistic.is_built_in:
        code, described = (
            "",
            {name: ascii(_normalise_option(value)) for name, value in options.items()},
        )
    else:
        code, described = (
            fingerprints[_CODE],
            {name: fingerprints[_OPTION + name] for name in options},
        )
        described |= {statistic.separable: ascii(part)} if statistic.separable else {}
    return ResultKey(statistic.id, str(statistic.version), fingerprint(described), code)


def _key_options(bound: BoundStatistic, part: ResultPart) -> dict[str, Any]:
    """Return the options that decide one part of the result."""
    statistic, options = bound.statistic, dict(bound.options)
    if statistic.separable:
        options[statistic.separable] = [part]
    if statistic.on_gpu:
        del options["device"]
    for name, earlier in statistic.added_options.items():
        if Fingerprinter().of(options[name]) == Fingerprinter().of(earlier):
            del options[name]
    return options


def _normalise_option(value: Any) -> Any:
    """Return a built-in's option in one spelling, so that 32, 32.0 and np.int8(32) are alike."""
    if isinstance(value, xr.DataArray) and value.indexes:
        labels = [[dim, _normalise_option(value[dim].values)] for dim in value.dims]
        return {"labels": labels, "values": _normalise_option(value.values)}
    if hasattr(value, "ndim"):
        value = np.asarray(value).tolist()
    if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    is_collection = isinstance(value, list | tuple | range | set | frozenset)
    return list(map(_normalise_option, value)) if is_collection else value
