"""The shape that every box's result must have for the results to stack."""

from dataclasses import dataclass, replace

import numpy as np

from camels_lake.errors import UsageError
from camels_lake.store.results import Result, Variable

ROW = "row"
_TAKEN = {"run", "snapshot", "set", "redshift"}


@dataclass(frozen=True)
class Form:
    """Variables that are `shared` keep their values. The rest are placeholders without memory."""

    example: Result
    shared: frozenset[str]

    @classmethod
    def of(cls, result: Result, name: str, *, declared: bool, gaps: bool) -> "Form":
        """In a `declared` example, every coordinate holds for all boxes; else only the indexes do.

        With `gaps`, whole numbers become floats so that a gap can be NaN.
        """
        variables = result.variables
        if taken := _TAKEN & {word for key, v in variables.items() for word in (key, *v.dims)}:
            raise UsageError(
                f"The result of {name} uses the name {min(taken)!r}, which labels boxes."
            )
        table = any(ROW in variable.dims for variable in variables.values())
        shared = frozenset(
            key
            for key, v in variables.items()
            if ROW not in v.dims and (v.role == "index" or (declared and v.role == "coordinate"))
        )
        for key, variable in variables.items():
            if table and key not in shared and variable.dims[:1] != (ROW,):
                raise UsageError(f"{name} returns a table, so {key} must have `row` first.")

        def blank(variable: Variable) -> np.ndarray:
            dtype = variable.data.dtype
            if dtype.kind == "U":
                dtype = np.dtype(object)
            elif gaps and not table and dtype.kind in "biu":
                dtype = np.dtype(float)
            return np.broadcast_to(np.zeros((), dtype), variable.data.shape)

        data = {key: v.values if key in shared else blank(v) for key, v in variables.items()}
        return cls(result.with_data(dict(data)), shared)

    def __reduce__(self) -> tuple[object, ...]:
        # Pickling would write out every element of a placeholder.
        shapes = {key: variable.data.shape for key, variable in self.stacked.items()}
        cells = {key: np.zeros((), variable.data.dtype) for key, variable in self.stacked.items()}
        return _restore, (self.example.with_data(dict(cells)), self.shared, shapes)

    @property
    def is_table(self) -> bool:
        return any(ROW in variable.dims for variable in self.example.variables.values())

    @property
    def stacked(self) -> dict[str, Variable]:
        return {k: v for k, v in self.example.variables.items() if k not in self.shared}

    def conform(self, result: Result, where: str) -> Result:
        """The result under the example's names. Raises if stacking it would mislabel anything."""
        found = dict(result.variables)
        if result.only and self.example.only:
            found[self.example.only] = found.pop(result.only)
        names = {key for key, variable in found.items() if variable.role == "data"}
        expected = {key for key, variable in self.stacked.items() if variable.role == "data"}
        if names != expected or not self.stacked.keys() <= found.keys():
            raise UsageError(
                f"{where} has {sorted(found)}, but {sorted(self.stacked)} is expected."
            )
        for key, example in self.example.variables.items():
            if key in found:
                found[key] = self._conformed(key, found[key], example, where)
        return replace(result, variables=found)

    def _conformed(self, key: str, variable: Variable, example: Variable, where: str) -> Variable:
        if variable.dims != example.dims and set(variable.dims) == set(example.dims):
            axes = [variable.dims.index(dim) for dim in example.dims]
            variable = replace(variable, dims=example.dims, data=variable.values.transpose(axes))
        ragged = int(example.dims[:1] == (ROW,))
        if variable.data.shape[ragged:] != example.data.shape[ragged:]:
            raise UsageError(
                f"{where} has {key} of shape {variable.data.shape}, but {example.data.shape} is "
                "expected. Select boxes that are alike, or return a table over a dimension `row`."
            )
        if key in self.shared and not _alike(variable.values, example.values):
            raise UsageError(f"{where} has other values of {key} than the first box has.")
        return variable


def _restore(example: Result, shared: frozenset[str], shapes: dict[str, tuple[int, ...]]) -> Form:
    data = {key: np.broadcast_to(example.variables[key].values, to) for key, to in shapes.items()}
    return Form(example.with_data(dict(data)), shared)


def _alike(one: np.ndarray, other: np.ndarray) -> bool:
    if one.dtype.kind == other.dtype.kind == "f":
        return np.allclose(one, other, rtol=1e-9, atol=0, equal_nan=True)
    return np.array_equal(one, other)


def cast(values: np.ndarray, dtype: np.dtype, where: str) -> np.ndarray:
    """`values` as `dtype`, unless that would change any of them by more than rounding a float."""
    kinds = values.dtype.kind, dtype.kind
    if values.dtype == dtype or kinds in (("f", "f"), ("f", "c"), ("c", "c"), ("U", "O")):
        return values.astype(dtype, copy=False)
    if not {"U", "O", "c"} & set(kinds):
        with np.errstate(invalid="ignore"):
            converted = values.astype(dtype)
            if (
                np.array_equal(converted.astype(values.dtype), values)
                and (converted == values).all()
            ):
                return converted
    raise UsageError(
        f"{where} is of type {values.dtype}, which does not fit the expected {dtype}. "
        "Return one type for every box, or give an example with template=."
    )
