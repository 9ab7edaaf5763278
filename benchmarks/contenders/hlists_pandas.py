"""pandas only parses the hlists, on a process for each core, and sends back no table."""

from multiprocessing import Pool
from pathlib import Path

import numpy as np
import pandas as pd
from clock import CORES, compete


def column_sums(path: Path) -> list[float]:
    """Its pyarrow engine cannot split at runs of blanks, so this is the C engine."""
    with path.open() as file:
        comments = next(number for number, line in enumerate(file) if not line.startswith("#"))
    table = pd.read_csv(path, sep=r"\s+", header=None, skiprows=comments, na_filter=False)
    return [column.to_numpy().sum() for _, column in table.items()]


def parsing(folder: str) -> dict:
    return {"sums": np.sum(POOL.map(column_sums, sorted(Path(folder).rglob("*.list")), 1), axis=0)}


with Pool(CORES) as POOL:
    compete(globals())
