"""The logarithmic scaling of maps."""

import numpy as np

from camels_lake.learn.sets.base import Arrays, spread

WHOLE = -1  # in place of a quadrant's number
_SPARSE = "Mstar"
SUMMARY = "count", "level", "variance", "least", "unusable"


def cut(image: np.ndarray, quadrant: int) -> np.ndarray:
    """Quadrant 2 a + b is half a of u and half b of v."""
    if quadrant == WHOLE:
        return image
    half = len(image) // 2
    top, left = (half * index for index in divmod(quadrant, 2))
    return image[top : top + half, left : left + half]


def logarithm(image: np.ndarray, field: str) -> np.ndarray:
    """log10 in float32, of 1 + Mstar. It is not finite in an empty pixel."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.log10(image + 1 if field == _SPARSE else image, dtype=np.float32)


def summaries(images: np.ndarray, field: str, quadrants: list[int]) -> np.ndarray:
    """The `SUMMARY` of the logarithms of pixels that are not empty, over (..., quadrant, item)."""
    found = np.zeros((*images.shape[:-2], len(quadrants), len(SUMMARY)))
    for *place, number in np.ndindex(found.shape[:-1]):
        image = cut(images[tuple(place)], quadrants[number])
        logs = logarithm(image, field)
        full = logs[np.isfinite(logs)].astype(float)
        moments = (full.mean(), full.var(), full.min()) if full.size else (0, 0, np.inf)
        found[(*place, number)] = full.size, *moments, ((image < 0) | np.isinf(image)).any()
    return found


def normalisation_of(summary: np.ndarray, pixels: int, monopole: bool) -> Arrays:
    """From a summary over (sample, field, item) of maps with that many pixels each."""
    count, level, variance, least, _ = np.moveaxis(summary, -1, 0)
    floor, full = least.min(axis=0), count / pixels
    means = full * level + (1 - full) * floor
    within = full * (variance + (level - means) ** 2) + (1 - full) * (floor - means) ** 2
    mean, total = means.mean(axis=0), within.mean(axis=0) + monopole * means.var(axis=0)
    return {"floor": floor, "mean": mean * monopole, "std": spread(np.sqrt(total), mean)}


def fill(logs: np.ndarray, floor: float) -> tuple[float, float]:
    """Put `floor` in the empty pixels. Returns the mean of the others, and then that of all."""
    with np.errstate(invalid="ignore"):
        mean = float(logs.mean())
    if np.isfinite(mean):
        return mean, mean
    full = np.isfinite(logs)
    logs[~full] = floor
    return float(logs[full].mean()) if full.any() else 0.0, float(logs.mean())


def turned(image: np.ndarray, turn: int) -> np.ndarray:
    """One of the square's eight symmetries: `turn` % 4 quarter turns, after a flip from 4 on."""
    return np.rot90(image[::-1] if turn >= 4 else image, turn % 4)
