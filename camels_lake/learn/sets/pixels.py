"""Operations on the pixels of maps: cutting, taking logarithms, normalising and augmenting."""

import numpy as np

from camels_lake.learn.sets.base import Arrays, safe_divisor

WHOLE_MAP = -1  # stands in for the number of a quadrant
_SPARSE_FIELD = "Mstar"  # most of its pixels are zero, so 1 is added before the logarithm

# A map's summary has these items: the number, mean, variance and minimum of its finite logarithms,
# and whether any pixel is negative or infinite. Saved sets depend on their order.
SUMMARY_ITEMS = COUNT, MEAN, VARIANCE, MINIMUM, UNUSABLE = range(5)


def cut_quadrant(image: np.ndarray, quadrant: int) -> np.ndarray:
    """Return a view of one quadrant of a map over (u, v), or all of it for `WHOLE_MAP`.

    Quadrant number 2 a + b is half a (0 or 1) along u, and half b along v.
    """
    if quadrant == WHOLE_MAP:
        return image
    half = len(image) // 2
    top, left = (half * index for index in divmod(quadrant, 2))
    return image[top : top + half, left : left + half]


def log_pixels(image: np.ndarray, field: str) -> np.ndarray:
    """Return log10 of a map in float32, or of 1 + the map for Mstar.

    The result is not finite in "empty" pixels: those that are NaN or, except in Mstar, zero.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.log10(image + 1 if field == _SPARSE_FIELD else image, dtype=np.float32)


def summarise_maps(images: np.ndarray, field: str, quadrants: list[int]) -> np.ndarray:
    """Return the `SUMMARY_ITEMS` of maps over (..., u, v), as an array over (..., quadrant, item).

    The first four items are the count, mean, variance and minimum of the finite `log_pixels`, or
    0, 0, 0 and infinity if there are none. The fifth is 1 if any pixel is negative or infinite.
    `quadrants` lists numbers for `cut_quadrant`, in which `WHOLE_MAP` stands for all of a map.
    """
    summary = np.zeros((*images.shape[:-2], len(quadrants), len(SUMMARY_ITEMS)))
    for index in np.ndindex(summary.shape[:-1]):
        image = cut_quadrant(images[index[:-1]], quadrants[index[-1]])
        logs = log_pixels(image, field)
        finite = logs[np.isfinite(logs)].astype(float)
        moments = (finite.mean(), finite.var(), finite.min()) if finite.size else (0, 0, np.inf)
        summary[index] = finite.size, *moments, ((image < 0) | np.isinf(image)).any()
    return summary


def normalisation_from_summary(summary: np.ndarray, pixel_count: int, monopole: bool) -> Arrays:
    """Return each field's `floor`, `mean` and `std` of log pixels, without reading any map.

    `summary` is over (sample, field, item), of samples with `pixel_count` pixels each. The floor is
    the least value of any sample, and empty pixels count as having it. Without `monopole`, each
    sample is taken about its own mean, so the common mean is 0.
    """
    count, filled_mean, filled_variance, minimum, _ = np.moveaxis(summary, -1, 0)
    floor, filled = minimum.min(axis=0), count / pixel_count
    sample_means = filled * filled_mean + (1 - filled) * floor
    sample_variances = (
        filled * (filled_variance + (filled_mean - sample_means) ** 2)
        + (1 - filled) * (floor - sample_means) ** 2
    )
    mean, variance = sample_means.mean(axis=0), sample_variances.mean(axis=0)
    if monopole:
        variance += sample_means.var(axis=0)
    std = safe_divisor(np.sqrt(variance), mean)
    # Multiplying keeps the sign of the zero, which is part of a trained model's fingerprint.
    return {"floor": floor, "mean": mean if monopole else 0.0 * mean, "std": std}


def fill_empty_pixels(logs: np.ndarray, floor: float) -> tuple[float, float]:
    """Set the pixels of `logs` that are not finite to `floor`, in place.

    Returns the mean of the other pixels (0 if none), and the mean of all pixels after filling.
    """
    with np.errstate(invalid="ignore"):
        mean = float(logs.mean())
    if np.isfinite(mean):
        return mean, mean
    finite = np.isfinite(logs)
    logs[~finite] = floor
    return float(logs[finite].mean()) if finite.any() else 0.0, float(logs.mean())


def apply_symmetry(image: np.ndarray, symmetry: int) -> np.ndarray:
    """Return a view of a map under one of the square's eight symmetries, numbered from 0 to 7.

    Symmetries 4 to 7 flip the map first. Then it is rotated by `symmetry` % 4 quarter turns.
    """
    return np.rot90(image[::-1] if symmetry >= 4 else image, symmetry % 4)
