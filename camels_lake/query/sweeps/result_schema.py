"""The variables, shapes and types that every box's result must share for the results to stack."""

import re
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from camels_lake.errors import UsageError, listing
from camels_lake.query.coordinates import labels_match
from camels_lake.results.result import Result, ResultVariable
from camels_lake.runtime.text_encoding import TEXT
from camels_lake.schema.products import ROW

_RESERVED_NAMES = {"run", "snapshot", "set", "redshift"}


@dataclass(frozen=True)
class ResultSchema:
    """What the result of each box in a sweep must look like.

    Attributes
    ----------
    example
        A result in which the shared variables have their values. The others are placeholders of
        the right shape and type, which take no memory.
    shared
        The names of the coordinates that are the same for every box, and so are not stacked.
    from_template
        Whether the example came from a template, whose labels the results may then leave out.
    """

    example: Result
    shared: frozenset[str]
    from_template: bool

    @classmethod
    def of(cls, result: Result, name: str, *, from_template: bool, gaps: bool) -> "ResultSchema":
        """Return the schema that an example `result` of the statistic `name` implies.

        Indexes are shared between the boxes. If the example is `from_template`, the coordinates
        that have values are instead, but never one over `row`. With `gaps`, integers and booleans
        become floats, except in a table, so that a gap can be NaN. Raises `UsageError` if the
        result uses a name such as `run`, or if a table's column does not have `row` first.
        """
        variables = result.variables
        names = {*variables, *(dim for variable in variables.values() for dim in variable.dims)}
        if reserved := _RESERVED_NAMES & names:
            raise UsageError(
                f"The result of {name} uses the name {min(reserved)!r}, which labels boxes. "
                "Give that variable or dimension another name."
            )
        is_table = any(ROW in variable.dims for variable in variables.values())
        shared = frozenset(
            key
            for key, v in variables.items()
            if ROW not in v.dims
            and (_is_filled_coordinate(v) if from_template else v.role == "index")
        )
        for key, variable in variables.items():
            if is_table and key not in shared and variable.dims[:1] != (ROW,):
                raise UsageError(f"{name} returns a table, so {key} must have `row` first.")

        def placeholder(variable: ResultVariable) -> np.ndarray:
            """Return zeros of the variable's shape that use no memory, in the type to stack as.

            Text becomes `object`. With `gaps`, integers and booleans become floats, except in a
            table.
            """
            dtype = variable.data.dtype
            if dtype.kind == "U":
                dtype = TEXT
            elif gaps and not is_table and dtype.kind in "biu":
                dtype = np.dtype(float)
            return np.broadcast_to(np.zeros((), dtype), variable.data.shape)

        data = {key: v.values if key in shared else placeholder(v) for key, v in variables.items()}
        return cls(result.with_data(dict(data)), shared, from_template)

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle each placeholder as one value and a shape, instead of element by element."""
        shapes = {key: variable.data.shape for key, variable in self.stacked.items()}
        scalars = {key: np.zeros((), variable.data.dtype) for key, variable in self.stacked.items()}
        example = self.example.with_data(dict(scalars))
        return _unpickle_schema, (example, self.shared, self.from_template, shapes)

    @cached_property
    def is_table(self) -> bool:
        """Whether results are tables over `row`, which are concatenated instead of stacked."""
        return any(ROW in variable.dims for variable in self.example.variables.values())

    @cached_property
    def stacked(self) -> dict[str, ResultVariable]:
        """The variables that differ between boxes, by name."""
        return {k: v for k, v in self.example.variables.items() if k not in self.shared}

    def conform(self, result: Result, label: str) -> Result:
        """Return a box's result with the example's variable names and order of dimensions.

        Raises `UsageError`, starting with `label`, if stacking it would mislabel anything.
        """
        variables = dict(result.variables)
        if result.sole_variable and self.example.sole_variable:
            variables[self.example.sole_variable] = variables.pop(result.sole_variable)
        names = {key for key, variable in variables.items() if variable.role == "data"}
        expected = {key for key, variable in self.stacked.items() if variable.role == "data"}
        needed = self.stacked if self.from_template else self.example.variables
        has_too_few = bool(needed.keys() - variables.keys())
        has_too_many = not self.from_template and bool(variables.keys() - needed.keys())
        if names != expected or has_too_few or has_too_many:
            differing = listing(sorted(names ^ expected or variables.keys() ^ needed.keys()))
            raise UsageError(
                f"{label} has {sorted(variables)}, but {sorted(needed)} is expected. Select boxes "
                f"that are alike in {differing}, or ask only for what all of them have."
            )
        for key, example in self.example.variables.items():
            if key in variables:
                variables[key] = self._conform_variable(key, variables[key], example, label)
        if self.is_table and len({variables[key].data.shape[0] for key in self.stacked}) > 1:
            raise UsageError(f"{label} has columns of different lengths.")
        return Result(variables, result.attrs, result.sole_variable, result.description)

    def _conform_variable(
        self, key: str, variable: ResultVariable, example: ResultVariable, label: str
    ) -> ResultVariable:
        """Return a variable transposed like the example, after checking shape, units and labels.

        Raises `UsageError`, starting with `label`, if any of those or its dimensions' names differ.
        """
        if variable.dims != example.dims and set(variable.dims) == set(example.dims):
            axes = [variable.dims.index(dim) for dim in example.dims]
            variable = replace(variable, dims=example.dims, data=variable.values.transpose(axes))
        shape, expected = variable.data.shape, example.data.shape
        first_fixed_axis = 1 if example.dims[:1] == (ROW,) else 0  # tables may differ in length
        if len(shape) != len(expected) or shape[first_fixed_axis:] != expected[first_fixed_axis:]:
            raise UsageError(
                f"{label} has {key} of shape {shape}, but {expected} is expected. "
                "Select boxes that are alike, or return a table over a dimension `row`."
            )
        if (
            variable.dims != example.dims
            and _has_named_dims(variable.dims)
            and _has_named_dims(example.dims)
        ):
            raise UsageError(f"{label} has {key} over {variable.dims}, not over {example.dims}.")
        units, expected_units = variable.attrs.get("units"), example.attrs.get("units")
        if units and expected_units and units != expected_units:
            raise UsageError(f"{label} has {key} in {units}, but {expected_units} is expected.")
        if key in self.shared and not labels_match(variable.values, example.values):
            origin = "template" if self.from_template else "first box"
            raise UsageError(f"{label} has other values of {key} than the {origin} has.")
        return variable


def _is_filled_coordinate(variable: ResultVariable) -> bool:
    """Return whether a variable is a coordinate with values, not only NaN or empty text."""
    if variable.role == "data":
        return False
    if variable.role == "index" and (variable.data.dtype.kind != "f" or not variable.data.shape[0]):
        return True
    if variable.data.dtype.kind == "U":
        return bool((variable.values != "").any())
    return variable.data.dtype.kind != "f" or not np.isnan(variable.values).all()


def _unpickle_schema(
    example: Result, shared: frozenset[str], from_template: bool, shapes: dict[str, tuple[int, ...]]
) -> ResultSchema:
    """Rebuild a pickled schema, broadcasting each placeholder back to its shape."""
    data = {
        key: np.broadcast_to(example.variables[key].values, shape) for key, shape in shapes.items()
    }
    return ResultSchema(example.with_data(dict(data)), shared, from_template)


@lru_cache(256)
def _has_named_dims(dims: tuple[str, ...]) -> bool:
    """Return whether any dimension has a real name, not an automatic one such as `dim_0`."""
    return not all(re.fullmatch(r"(.*_)?dim_\d+", dim) for dim in dims)


def cast_safely(values: np.ndarray, dtype: np.dtype, label: str) -> np.ndarray:
    """Return `values` as `dtype`, or raise if that would do more than round a float.

    `label` names the values in the `UsageError`.
    """
    kinds = values.dtype.kind, dtype.kind
    if values.dtype == dtype or kinds == ("U", "O"):
        return values.astype(dtype, copy=False)
    if not values.size:
        return np.empty(values.shape, dtype)
    if not {"U", "O"} & set(kinds) and (kinds[0] != "c" or kinds[1] == "c"):
        with np.errstate(invalid="ignore", over="ignore"):
            converted = values.astype(dtype)
            if kinds[0] in "fc" and kinds[1] in "fc":
                same = np.isfinite(converted) == np.isfinite(values)
            else:
                same = (converted.real.astype(values.dtype) == values) & (converted == values)
        if same.all():
            return converted
    raise UsageError(
        f"{label} is of type {values.dtype}, which does not fit the expected {dtype}. "
        "Return one type for every box, or give an example with template=."
    )
