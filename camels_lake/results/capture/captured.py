"""Copies of a user's functions, options and derived fields, made at the moment of a query."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from camels_lake.box.derived_fields import DerivedField, UserFields, registered_fields
from camels_lake.box.reader import Dependencies
from camels_lake.results.capture.contents import UncapturableError
from camels_lake.results.capture.fingerprints import Fingerprinter
from camels_lake.results.capture.pickling import dump, load
from camels_lake.results.provenance.record import Provenance
from camels_lake.store.records import fingerprint


@dataclass(frozen=True, eq=False)
class CapturedValues:
    """Pickled copies of named values, unaffected by later changes to the user's code or data."""

    data: bytes  # the pickle of all the values
    fingerprints: dict[str, str]  # of each value
    problem: str | None  # says what could not be copied, in which case nothing is cached
    shared: tuple[object, ...]  # the objects that could not be copied, which are used as they are
    results: tuple[Provenance | None, ...] = ()  # as in `Fingerprinter`; not sent to the workers

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle the fields, but not the unpickled `values`, which each process makes itself."""
        return CapturedValues, (self.data, self.fingerprints, self.problem, self.shared)

    @cached_property
    def values(self) -> dict[str, Any]:
        """The unpickled copies, by name."""
        return load(self.data, self.shared)


def capture(values: dict[str, Any]) -> CapturedValues:
    """Copy and fingerprint named values, with all the user's own code and data that they refer to.

    A value that cannot be copied raises no error: it is shared, and `problem` says why.
    """
    fingerprinter = Fingerprinter()
    fingerprints = fingerprinter.of_variables(values)
    uncapturable = fingerprinter.uncapturable.values()
    shared = tuple(value for value, _ in uncapturable)
    problem = next((reason for _, reason in uncapturable), None)
    results = tuple(fingerprinter.results)
    try:
        captured = CapturedValues(dump(values, shared), fingerprints, problem, shared, results)
        captured.values  # noqa: B018 - some objects fail only when they are unpickled
    except Exception as error:
        problem = f"{next(iter(values))} cannot be copied: {str(error).rstrip('.')}"
        return CapturedValues(dump(values, [values]), fingerprints, problem, (values,), results)
    return captured


_UNCAPTURED = "uncaptured: "


@dataclass(frozen=True)
class _CapturedField:
    """A copy of one derived field of the user's, which travels to the workers with the boxes."""

    captured: CapturedValues
    fingerprint: str  # or _UNCAPTURED followed by the reason why it has none

    @property
    def value(self) -> DerivedField:
        """The derived field, made from the copies."""
        return DerivedField(*self.captured.values.values())

    def cache_identity(self) -> str:
        """Return the field's fingerprint, or raise `UncapturableError` if it has none."""
        if self.captured.problem:
            raise UncapturableError(self.captured.problem)
        return self.fingerprint


def captured_fields() -> UserFields:
    """Return copies of all the derived fields that the user has defined, as they are now."""
    fields = {}
    for name, field in list(registered_fields().items()):
        settings = {
            "its system": field.system,
            "its units": field.units,
            "its version": field.version,
        }
        captured = capture({name: field.function} | settings)
        if captured.problem:
            fields[name] = _CapturedField(captured, _UNCAPTURED + captured.problem)
        else:
            fields[name] = _CapturedField(captured, fingerprint(captured.fingerprints))
    return fields


def uncaptured_field_reason(dependencies: Dependencies) -> str | None:
    """Return why a derived field among these inputs could not be copied, or None if all could."""
    uncaptured = (value for value in dependencies.values() if value.startswith(_UNCAPTURED))
    return next((value.removeprefix(_UNCAPTURED) for value in uncaptured), None)
