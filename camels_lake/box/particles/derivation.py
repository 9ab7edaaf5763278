"""Building a derived field from the fields of one species."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from camels_lake.box.derived_fields import DerivedField
from camels_lake.box.particles.fields import ParticleField
from camels_lake.errors import MissingDataError, UsageError
from camels_lake.schema.fields import SPELLINGS, description_of

if TYPE_CHECKING:
    from camels_lake.box.particles.species import Particles


def derive_field(particles: "Particles", name: str, needed_for: tuple[str, ...]) -> ParticleField:
    """A built-in field in comoving units, or a user's in its own."""
    if name in needed_for:
        raise UsageError(f"{name} is derived from itself: {' needs '.join([*needed_for, name])}.")
    snapshot, chain = particles._reader, (*needed_for, name)
    derived = snapshot.derived_field(name)
    snapshot.record_dependency(
        f"{particles.particle_type}/{name}"
    )  # a stored field of this name would take its place
    attrs = {"long_name": description_of(name)}
    if name in SPELLINGS:
        return _respelt(particles, name, chain, attrs)
    assert derived is not None
    inputs, lacking = {}, []
    for argument in derived.inputs:
        try:
            inputs[argument] = particles.field(argument, derived.system, chain)
        except MissingDataError as error:
            lacking.append((argument, error))
    if lacking:
        others = f" {name} also lacks {', '.join(word for word, _ in lacking[1:])}." * (
            len(lacking) > 1
        )
        raise MissingDataError(f"{lacking[0][1]}{others}")
    numbers = {
        word: _number(particles, word, name) for word in derived.arguments if word not in inputs
    }
    if derived.units is not None:
        attrs["units"] = derived.units
    return ParticleField.computed(
        _calling(derived, name, list(inputs), numbers), list(inputs.values()), attrs
    )


def _respelt(
    particles: "Particles", name: str, chain: tuple[str, ...], attrs: dict[str, str]
) -> ParticleField:
    held = particles.table.source_fields if particles.table else []
    spelling = next((item for item in SPELLINGS[name] if item.field in held), SPELLINGS[name][0])
    column = "" if spelling.column is None else f"[{spelling.column}]"
    stored = particles.field(spelling.field + column, "comoving", chain)
    return ParticleField.computed(lambda values: values + spelling.floor, [stored], attrs)


def _number(particles: "Particles", word: str, name: str) -> float:
    header = particles.header
    of_header = header.cosmology | {"a": header.frame.a, "h": header.frame.h}
    if word in of_header:
        return of_header[word]
    parameters = particles._reader.parameters
    if word not in parameters:
        raise MissingDataError(
            f"{particles._reader.label}: {name} needs {word}, which neither the header nor a "
            "parameter table gave. Ingest again with --parameters."
        )
    return parameters[word]


def _calling(
    derived: DerivedField, name: str, words: list[str], numbers: dict[str, float]
) -> Callable[..., Any]:
    def call(arrays: Sequence[Any]) -> Any:
        # Other fields of the same block share these arrays.
        inputs = [array.view() for array in arrays]
        for array in (array for array in inputs if isinstance(array, np.ndarray)):
            array.flags.writeable = False
        return derived.function(**dict(zip(words, inputs, strict=True)), **numbers)

    def make(*arrays: Any) -> Any:
        try:
            values = call(arrays)
        except (TypeError, ValueError, NotImplementedError):
            if derived.units is None or not hasattr(arrays[0], "get"):
                raise
            # A user's function that CuPy cannot run, such as one with a table, runs on the host.
            values = np.asarray(call([array.get() for array in arrays]), like=arrays[0])
        if (
            getattr(values, "shape", ())[:1] != arrays[0].shape[:1]
            or values.dtype.kind not in "biuf"
        ):
            raise UsageError(
                f"{name} must return an array of numbers with a row for each particle."
            )
        return (
            values.copy()
            if isinstance(values, np.ndarray) and not values.flags.writeable
            else values
        )

    return make
