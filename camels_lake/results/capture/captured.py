"""Some values as they are at the moment of a query, with their fingerprints."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from camels_lake.box.derived_fields import DerivedField, UserFields, registered_fields
from camels_lake.box.reader import Dependencies
from camels_lake.results.capture.contents import UncapturableError
from camels_lake.results.capture.fingerprints import Fingerprinter
from camels_lake.results.capture.pickling import dump, load
from camels_lake.store.records import fingerprint


@dataclass(frozen=True, eq=False)
class CapturedValues:
    """Values that later changes to the user's code and data cannot reach. It can be pickled."""

    data: bytes
    fingerprints: dict[str, str]  # of each value
    problem: str | None  # names something that could not be copied, so that nothing is cached
    shared: tuple[object, ...]  # all such objects, which are used as they are

    def __reduce__(self) -> tuple[object, ...]:
        return CapturedValues, (self.data, self.fingerprints, self.problem, self.shared)

    @cached_property
    def values(self) -> dict[str, Any]:
        """The copies to run."""
        return load(self.data, self.shared)


def capture(values: dict[str, Any]) -> CapturedValues:
    """Copy named values, with all of the user's own code and data that they reach."""
    fingerprinter = Fingerprinter()
    fingerprints = fingerprinter.of_variables(values)
    uncapturable = fingerprinter.uncapturable.values()
    shared, problem = (
        tuple(v for v, _ in uncapturable),
        next((why for _, why in uncapturable), None),
    )
    try:
        captured = CapturedValues(dump(values, shared), fingerprints, problem, shared)
        captured.values  # noqa: B018 - some classes refuse only when they are made again
    except Exception as error:
        problem = f"{next(iter(values))} cannot be copied: {str(error).rstrip('.')}"
        return CapturedValues(dump(values, [values]), fingerprints, problem, (values,))
    return captured


_UNCAPTURED = "uncaptured: "


@dataclass(frozen=True)
class _CapturedField:
    captured: CapturedValues
    fingerprint: str  # or, after _UNCAPTURED, why it has none

    @property
    def value(self) -> DerivedField:
        return DerivedField(*self.captured.values.values())

    def cache_identity(self) -> str:
        if self.captured.problem:
            raise UncapturableError(self.captured.problem)
        return self.fingerprint


def captured_fields() -> UserFields:
    """Return the user's derived fields as they are now."""
    fields = {}
    for name, field in list(registered_fields().items()):
        settings = {
            "its system": field.system,
            "its units": field.units,
            "its version": field.version,
        }
        captured = capture({name: field.function} | settings)
        known = _UNCAPTURED + captured.problem if captured.problem else None
        fields[name] = _CapturedField(captured, known or fingerprint(captured.fingerprints))
    return fields


def uncaptured_field_reason(dependencies: Dependencies) -> str | None:
    """Return why a derived field among these inputs has no fingerprint, if one has none."""
    found = (value for value in dependencies.values() if value.startswith(_UNCAPTURED))
    return next((value.removeprefix(_UNCAPTURED) for value in found), None)
