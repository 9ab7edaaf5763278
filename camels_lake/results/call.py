"""A statistic with its options, fixed at the moment that it was asked for."""

from dataclasses import dataclass
from typing import Any

from camels_lake.results.cache import Cache
from camels_lake.results.capture import Captured, capture, digest_of
from camels_lake.results.keys import ResultKey
from camels_lake.results.statistic import Statistic

Part = str | None  # a variable that is stored by itself, or None for a whole result


@dataclass(frozen=True)
class StatisticCall:
    """What is sent to the workers. The keys are made from the very copy that they run."""

    name: str
    captured: Captured[tuple[Statistic, dict[str, Any]]]
    keys: dict[Part, ResultKey]  # empty if the results are not stored
    cache: Cache

    @classmethod
    def of(cls, statistic: Statistic, options: dict[str, Any], cache: Cache) -> "StatisticCall":
        """Capture a statistic and its complete options."""
        captured = capture((statistic, options))
        stored = statistic.version is not None and captured.problem is None
        return cls(statistic.name, captured, _keys(*captured.value) if stored else {}, cache)

    @property
    def statistic(self) -> Statistic:
        """The captured statistic."""
        return self.captured.value[0]

    @property
    def options(self) -> dict[str, Any]:
        """The captured options."""
        return self.captured.value[1]

    @property
    def is_cached(self) -> bool:
        """Whether new results go to a cache."""
        return bool(self.keys and self.cache.write_to)

    def options_for(self, parts: list[Part]) -> dict[str, Any]:
        """Return the options that compute only these parts."""
        return _options_for(self.statistic, self.options, parts)

    def description(self, options: dict[str, Any]) -> str:
        """Return the call in words, for whoever finds its result without the query."""
        return f"{self.statistic.recipe(options)['recipe']}, version {self.statistic.version}"


def _keys(statistic: Statistic, options: dict[str, Any]) -> dict[Part, ResultKey]:
    code = "" if statistic.is_built_in else digest_of(statistic.function)
    parts: list[Part] = [*statistic.parts(options)]
    return {
        part: ResultKey(
            statistic.id,
            str(statistic.version),
            digest_of(statistic.key_options(_options_for(statistic, options, [part]))),
            code,
        )
        for part in parts or [None]
    }


def _options_for(
    statistic: Statistic, options: dict[str, Any], parts: list[Part]
) -> dict[str, Any]:
    return options | {statistic.separable: parts} if statistic.separable else options
