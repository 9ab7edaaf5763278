"""illustris_python with its offsets files, one process a core."""

import illustris_python as il
import numpy as np
from clock import CORES, compete
from reading import on_all_cores, shared_array


def main_branches(path: str, ids: list[int]) -> dict:
    masses = shared_array((len(ids), 91))
    masses[:] = np.nan

    def load(first: int) -> None:
        for row in range(first, len(ids), CORES):
            branch = il.sublink.loadTree(path, 90, ids[row], ["SnapNum", "SubhaloMass"], True)
            masses[row, branch["SnapNum"]] = branch["SubhaloMass"]

    on_all_cores(load, range(CORES))
    return {"masses": masses}


compete(globals())
