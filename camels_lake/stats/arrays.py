"""Small helpers for handing blocks of values to kernels."""

import numpy as np


def floats(values: np.ndarray) -> np.ndarray:
    """The values in one of the two forms for which kernels are compiled: float32 or float64."""
    return np.ascontiguousarray(values, np.float32 if values.dtype == np.float32 else np.float64)


def dot(first: np.ndarray, second: np.ndarray) -> float:
    """In double precision, and without the threads of a linear-algebra library."""
    return float(np.einsum("i,i", first, second, dtype=float, casting="unsafe"))
