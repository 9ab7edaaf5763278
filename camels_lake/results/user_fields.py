"""The user's derived fields, copied at the moment of a query so that they travel with its boxes."""

from dataclasses import dataclass

from camels_lake.box.derived import Derived, UserFields, registered
from camels_lake.box.snapshot import Dependencies
from camels_lake.results.capture.captured import Captured, capture
from camels_lake.results.capture.contents import UncapturableError
from camels_lake.store.records import fingerprint

_UNCAPTURED = "uncaptured: "


@dataclass(frozen=True)
class _CapturedField:
    captured: Captured
    fingerprint: str  # or, after _UNCAPTURED, why it has none

    @property
    def value(self) -> Derived:
        return Derived(*self.captured.values.values())

    def cache_identity(self) -> str:
        if self.captured.problem:
            raise UncapturableError(self.captured.problem)
        return self.fingerprint


def captured_fields() -> UserFields:
    """Return the user's derived fields as they are now."""
    fields = {}
    for name, field in list(registered().items()):
        settings = {
            "its system": field.system,
            "its units": field.units,
            "its version": field.version,
        }
        captured = capture({name: field.function} | settings)
        known = _UNCAPTURED + captured.problem if captured.problem else None
        fields[name] = _CapturedField(captured, known or fingerprint(captured.fingerprints))
    return fields


def uncaptured_among(dependencies: Dependencies) -> str | None:
    """Return why a derived field among these inputs has no fingerprint, if one has none."""
    found = (value for value in dependencies.values() if value.startswith(_UNCAPTURED))
    return next((value.removeprefix(_UNCAPTURED) for value in found), None)
