"""Build a derived field from the other fields of one species."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from camels_lake.box.derived_fields import CODE_FORMULAS, DerivedField
from camels_lake.box.particles.fields import FieldSource, ParticleField
from camels_lake.errors import MissingDataError, UncorrectedError, UsageError, listing
from camels_lake.schema.codes import CodeFormula, element_columns
from camels_lake.schema.fields import SPELLINGS, Units, description_of
from camels_lake.schema.header import omega_lambda_of


def derive_field(
    particles: FieldSource,
    name: str,
    needed_for: tuple[str, ...],
    formula: CodeFormula | None = None,
) -> ParticleField:
    """Return a derived field: a built-in one in comoving units, or a user's in its own unit.

    `needed_for` names the fields that are being derived from this one, outermost first. A
    `formula` is the simulation code's own. Raises a UsageError if the field depends on itself, and
    a MissingDataError if it lacks an input.
    """
    if name in needed_for:
        raise UsageError(f"{name} is derived from itself: {' needs '.join([*needed_for, name])}.")
    reader, chain = particles._reader, (*needed_for, name)
    derived = reader.derived_field(name)
    # The result depends on the absence of a stored field of this name, which would be preferred.
    reader.record_dependency(f"{particles.particle_type}/{name}")
    attrs = {"long_name": description_of(name)}
    if name in SPELLINGS:
        return _from_suite_spelling(particles, name, chain, attrs)
    if formula:
        derived = CODE_FORMULAS[formula.function]
        attrs["long_name"] += f", from {', '.join(formula.inputs)}"
    assert derived is not None
    try:
        inputs = _open_inputs(particles, derived, chain)
    except MissingDataError as error:
        if formula and particles.table and name in particles.table.columns:
            raise UncorrectedError(str(error)) from None
        raise
    constants = {
        argument: _box_constant(particles, argument, name)
        for argument in derived.arguments
        if argument not in inputs
    }
    if derived.units is not None:
        attrs["units"] = derived.units
    make = _wrap_formula(derived, name, list(inputs), constants)
    return ParticleField.computed(make, list(inputs.values()), attrs)


def _open_inputs(
    particles: FieldSource, derived: DerivedField, chain: tuple[str, ...]
) -> dict[str, ParticleField]:
    """Open the input fields of a formula, by name, in the formula's unit system.

    Raises one MissingDataError that names all it lacks. `chain` ends with the name of the formula's
    own field.
    """
    inputs, errors = {}, {}
    for argument in derived.inputs:
        if derived.units is None and counts_as_zero(particles, argument):
            inputs[argument] = ParticleField.generated(
                lambda start, stop: 0, np.dtype("f4"), (), {}
            )
            continue
        units = particles._reader.code.input_units(argument, derived.system)
        try:
            inputs[argument] = particles.field(argument, units, chain)
        except MissingDataError as error:
            errors[argument] = error
    if errors:
        first, *others = errors
        message = str(errors[first])
        if others:
            message += f" {chain[-1]} also lacks {', '.join(others)}."
        only_uncorrected = all(isinstance(error, UncorrectedError) for error in errors.values())
        raise (UncorrectedError if only_uncorrected else MissingDataError)(message)
    return inputs


def counts_as_zero(particles: FieldSource, name: str) -> bool:
    """Return whether a field is one that the simulation code does not write, and that counts as 0.

    If so, this records a dependency on its absence.
    """
    if name not in particles._reader.code.zero_inputs or _source_has(particles, name):
        return False
    particles._reader.record_dependency(f"{particles.particle_type}/{name}")
    return True


def _from_suite_spelling(
    particles: FieldSource, name: str, chain: tuple[str, ...], attrs: dict[str, str]
) -> ParticleField:
    """Return a field that suites store under different names, from the one that this source has.

    For example, `MetalFraction` is IllustrisTNG's `GFM_Metallicity` and SIMBA's `Metallicity[0]`.
    The spelling's `floor` is added to the values of a column.
    """
    spellings = SPELLINGS[name]
    spelling = next(
        (item for item in spellings if _source_has(particles, item.field)), spellings[0]
    )
    stored, floor = particles.field(spelling.field, "comoving", chain), 0.0
    if spelling.element:
        floor = spelling.floor if stored.row_shape else 0.0
        stored = element_field(particles, spelling.field, spelling.element, "comoving", chain)
    return ParticleField.computed(lambda values: values + floor, [stored], attrs)


def _source_has(particles: FieldSource, name: str) -> bool:
    """Return whether the source has a field for these particles, under any of its names."""
    table = particles.table
    return table is not None and particles._reader.code.provides(name, table.source_fields)


def element_field(
    particles: FieldSource, name: str, element: str, units: Units, needed_for: tuple[str, ...]
) -> ParticleField:
    """Return one element's column of a field of metals, which depends on how many it has.

    Raises a MissingDataError if the field has no such element.
    """
    metals = particles.field(name, units, needed_for)
    width = math.prod(metals.row_shape)
    elements = element_columns(particles._reader.code.common_name(name), width)
    if element not in elements:
        purpose = f"{needed_for[0]} needs {element}, but " if needed_for else ""
        raise MissingDataError(
            f"{particles._reader.label}: {purpose}{name} has no column that is known to be "
            f"{element}. With a width of {width}, it has {listing(elements) or 'unknown elements'}."
        )
    column = elements.index(element)
    attrs = metals.attrs | {"long_name": f"mass fraction in {element}"}
    return ParticleField.computed(
        lambda values: values.reshape(-1, width)[:, column], [metals], attrs
    )


def _box_constant(particles: FieldSource, argument: str, field_name: str) -> float:
    """Return the box's a, h or parameter that a formula's argument names, preferring the header.

    Raises a MissingDataError, which names the formula's field, if nothing gives the value.
    """
    header = particles.header
    header_values = header.cosmology | {"a": header.frame.a, "h": header.frame.h}
    header_values["OmegaLambda"] = omega_lambda_of(header.cosmology)
    if argument in header_values:
        return header_values[argument]
    value = particles._reader.parameter(argument)
    if math.isnan(value):
        raise MissingDataError(
            f"{particles._reader.label}: {field_name} needs {argument}, which neither the header "
            "nor a parameter table gave. Ingest again with --parameters."
        )
    return value


def _wrap_formula(
    derived: DerivedField, name: str, input_names: list[str], constants: dict[str, float]
) -> Callable[..., Any]:
    """Return a function of the inputs' arrays that calls a formula safely and checks its result."""

    def call(arrays: Sequence[Any]) -> Any:
        """Call the formula on read-only views, since other fields of the block share the arrays."""
        views = [array.view() for array in arrays]
        for view in views:
            if isinstance(view, np.ndarray):
                view.flags.writeable = False
        return derived.function(**dict(zip(input_names, views, strict=True)), **constants)

    def make(*arrays: Any) -> Any:
        """Return the field's values, as a writable array on the same device as the inputs.

        A user's formula that fails on a GPU is run again on the CPU. Raises a UsageError unless the
        result is numeric and has a row for each particle.
        """
        try:
            values = call(arrays)
        except (TypeError, ValueError, NotImplementedError):
            is_built_in, on_gpu = derived.units is None, hasattr(arrays[0], "get")
            if is_built_in or not on_gpu:
                raise
            # A user's function that CuPy cannot run, such as one with a table, runs on the CPU.
            values = np.asarray(call([array.get() for array in arrays]), like=arrays[0])
        has_all_rows = getattr(values, "shape", ())[:1] == arrays[0].shape[:1]
        if not has_all_rows or values.dtype.kind not in "biuf":
            raise UsageError(
                f"{name} must return an array of numbers with a row for each particle."
            )
        if isinstance(values, np.ndarray) and not values.flags.writeable:
            return values.copy()
        return values

    return make
