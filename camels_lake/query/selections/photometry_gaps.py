"""Finding the outputs that a run's photometry lacks, which the commit log does not record."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from camels_lake.box.catalogs.catalog import Catalog
from camels_lake.box.catalogs.photometry import outputs_with_photometry
from camels_lake.query.selections.selection import Selection
from camels_lake.runtime.threads import io_map
from camels_lake.schema.photometry import FEWEST_STARS, PHOTOMETRY
from camels_lake.schema.products import WHOLE_RUN
from camels_lake.store.product_files import DroppedError


def with_photometry_gaps(selection: Selection) -> Selection:
    """Return the selection in which a box is a gap if it has galaxies, but no photometry of them.

    Reads each run's list of outputs with photometry, and the star counts at any other output. A
    selection that does not need both Subfind's catalogs and the photometry is returned as it is.
    """
    if selection.of_twins or not {"subfind", PHOTOMETRY} <= set(selection.needs):
        return selection
    grid = selection.grid

    def gaps_of(row: int) -> list[tuple[str, int]]:
        """Return the run's name and the snapshot of each gap in one row of the grid."""
        run, gaps = selection.runs[row], []
        reader = selection.reader(run.key, WHOLE_RUN)
        with suppress(DroppedError):  # A kept result may still answer.
            covered = outputs_with_photometry(reader)
            for number in np.setdiff1d(grid.snapshots[grid.present[row]], covered):
                subhalos = Catalog(reader.at_output(int(number)), "subhalos", "comoving")
                if (subhalos.read("SubhaloLenType[stars]") > FEWEST_STARS).any():
                    gaps.append((run.name, int(number)))
        return gaps

    rows = np.flatnonzero(grid.present.any(axis=1)).tolist()
    gaps = tuple(gap for of_run in io_map(gaps_of, rows) for gap in of_run)
    return replace(selection, photometry_gaps=gaps) if gaps else selection
