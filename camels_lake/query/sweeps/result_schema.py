"""The shape that every box's result must have for the results to stack."""

import re
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from camels_lake.errors import UsageError, listing
from camels_lake.results.result import Result, ResultVariable
from camels_lake.schema.products import ROW

_RESERVED_NAMES = {"run", "snapshot", "set", "redshift"}


@dataclass(frozen=True)
class ResultSchema:
    """Variables that are `shared` keep their values. The rest are placeholders without memory."""

    example: Result
    shared: frozenset[str]
    from_template: bool  # by a template, whose labels the results themselves may leave out

    @classmethod
    def of(cls, result: Result, name: str, *, declared: bool, gaps: bool) -> "ResultSchema":
        """In a `declared` example, coordinates with values hold for all boxes; else only indexes.

        With `gaps`, whole numbers become floats so that a gap can be NaN.
        """
        variables = result.variables
        if taken := _RESERVED_NAMES & {
            word for key, v in variables.items() for word in (key, *v.dims)
        }:
            raise UsageError(
                f"The result of {name} uses the name {min(taken)!r}, which labels boxes."
            )
        table = any(ROW in variable.dims for variable in variables.values())
        shared = frozenset(
            key
            for key, v in variables.items()
            if ROW not in v.dims and (v.role == "index" or (declared and _is_filled_coordinate(v)))
        )
        for key, variable in variables.items():
            if table and key not in shared and variable.dims[:1] != (ROW,):
                raise UsageError(f"{name} returns a table, so {key} must have `row` first.")

        def blank(variable: ResultVariable) -> np.ndarray:
            dtype = variable.data.dtype
            if dtype.kind == "U":
                dtype = np.dtype(object)
            elif gaps and not table and dtype.kind in "biu":
                dtype = np.dtype(float)
            return np.broadcast_to(np.zeros((), dtype), variable.data.shape)

        data = {key: v.values if key in shared else blank(v) for key, v in variables.items()}
        return cls(result.with_data(dict(data)), shared, declared)

    def __reduce__(self) -> tuple[object, ...]:
        # Pickling would write out every element of a placeholder.
        shapes = {key: variable.data.shape for key, variable in self.stacked.items()}
        cells = {key: np.zeros((), variable.data.dtype) for key, variable in self.stacked.items()}
        return _unpickle_schema, (
            self.example.with_data(dict(cells)),
            self.shared,
            self.from_template,
            shapes,
        )

    @cached_property
    def is_table(self) -> bool:
        return any(ROW in variable.dims for variable in self.example.variables.values())

    @cached_property
    def stacked(self) -> dict[str, ResultVariable]:
        return {k: v for k, v in self.example.variables.items() if k not in self.shared}

    def conform(self, result: Result, where: str) -> Result:
        """The result under the example's names. Raises if stacking it would mislabel anything."""
        found = dict(result.variables)
        if result.only and self.example.only:
            found[self.example.only] = found.pop(result.only)
        names = {key for key, variable in found.items() if variable.role == "data"}
        expected = {key for key, variable in self.stacked.items() if variable.role == "data"}
        needed = self.stacked if self.from_template else self.example.variables
        surplus = not self.from_template and found.keys() - needed.keys()
        if names != expected or needed.keys() - found.keys() or surplus:
            odd = listing(sorted(names ^ expected or found.keys() ^ needed.keys()))
            raise UsageError(
                f"{where} has {sorted(found)}, but {sorted(needed)} is expected. Select boxes that "
                f"are alike in {odd}, or ask only for what all of them have."
            )
        for key, example in self.example.variables.items():
            if key in found:
                found[key] = self._conform_variable(key, found[key], example, where)
        if self.is_table and len({found[key].data.shape[0] for key in self.stacked}) > 1:
            raise UsageError(f"{where} has columns of different lengths.")
        return Result(found, result.attrs, result.only, result.recipe)

    def _conform_variable(
        self, key: str, variable: ResultVariable, example: ResultVariable, where: str
    ) -> ResultVariable:
        if variable.dims != example.dims and set(variable.dims) == set(example.dims):
            axes = [variable.dims.index(dim) for dim in example.dims]
            variable = replace(variable, dims=example.dims, data=variable.values.transpose(axes))
        shape, expected = variable.data.shape, example.data.shape
        ragged = int(example.dims[:1] == (ROW,))
        if len(shape) != len(expected) or shape[ragged:] != expected[ragged:]:
            raise UsageError(
                f"{where} has {key} of shape {shape}, but {expected} is expected. "
                "Select boxes that are alike, or return a table over a dimension `row`."
            )
        if (
            variable.dims != example.dims
            and _has_named_dims(variable.dims)
            and _has_named_dims(example.dims)
        ):
            raise UsageError(f"{where} has {key} over {variable.dims}, not over {example.dims}.")
        units, usual = variable.attrs.get("units"), example.attrs.get("units")
        if units and usual and units != usual:
            raise UsageError(f"{where} has {key} in {units}, but {usual} is expected.")
        if key in self.shared and not _labels_match(variable.values, example.values):
            origin = "template" if self.from_template else "first box"
            raise UsageError(f"{where} has other values of {key} than the {origin} has.")
        return variable


def _is_filled_coordinate(variable: ResultVariable) -> bool:
    if variable.role != "coordinate":
        return False
    if variable.data.dtype.kind == "U":
        return bool((variable.values != "").any())
    return variable.data.dtype.kind != "f" or not np.isnan(variable.values).all()


def _unpickle_schema(
    example: Result, shared: frozenset[str], declared: bool, shapes: dict[str, tuple[int, ...]]
) -> ResultSchema:
    data = {key: np.broadcast_to(example.variables[key].values, to) for key, to in shapes.items()}
    return ResultSchema(example.with_data(dict(data)), shared, declared)


@lru_cache(256)
def _has_named_dims(dims: tuple[str, ...]) -> bool:
    return not all(re.fullmatch(r"(.*_)?dim_\d+", dim) for dim in dims)


def _labels_match(one: np.ndarray, other: np.ndarray) -> bool:
    if np.array_equal(one, other):  # the usual case, and ten times as quick to find
        return True
    are_floats = one.dtype.kind == other.dtype.kind == "f"
    return are_floats and np.allclose(one, other, rtol=1e-9, atol=0, equal_nan=True)


def cast_safely(values: np.ndarray, dtype: np.dtype, where: str) -> np.ndarray:
    """`values` as `dtype`, unless that would change any of them by more than rounding a float."""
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
        f"{where} is of type {values.dtype}, which does not fit the expected {dtype}. "
        "Return one type for every box, or give an example with template=."
    )
