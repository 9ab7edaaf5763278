"""Hand-made maps and grids, named as in the CAMELS Multifield Dataset."""

import numpy as np


def write_array(folder, field, side=4, *, maps=False):
    """Write the maps or grids of a CV set, and return the file and the values of CV_1."""
    folder.mkdir(parents=True, exist_ok=True)
    shape = (27, 15, side, side) if maps else (27, side, side, side)
    values = np.random.default_rng([side, *field.encode()]).uniform(1, 2, shape).astype("f4")
    ending = "z=0.00" if maps else f"{side}_z=0.0"
    path = folder / f"{'Maps' if maps else 'Grids'}_{field}_IllustrisTNG_CV_{ending}.npy"
    np.save(path, values.reshape(-1, side, side) if maps else values)
    return path, values[1]
