"""The exact redshifts of boxes that have not been fetched yet, as a lazy coordinate."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import dask.array as da
import numpy as np
import xarray as xr
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef

from camels_lake.errors import SourceError, outlook_of
from camels_lake.query.coordinates import GRID_DIMS, known_scale_factors
from camels_lake.query.library_internals import BlockKey, LazyLayer
from camels_lake.query.selections.box_grid import NO_RUN
from camels_lake.query.selections.selection import Selection
from camels_lake.schema.products import PER_OUTPUT_PRODUCTS
from camels_lake.store.log import RunKey
from camels_lake.store.records import digest, fingerprint
from camels_lake.store.stored_products import redshift_of

if TYPE_CHECKING:
    from camels_lake.ingestion.on_demand.offer import Offer


@dataclass(frozen=True)
class _Clock:
    """Finds the scale factor of any box of a selection, or else that of its twin."""

    offer: "Offer"
    products: list[str]  # whose headers may be read, the likeliest first
    runs: list[RunKey]
    snapshots: list[int]
    twins: list[RunKey]
    twin_indices: np.ndarray  # over (run, snapshot)
    known: np.ndarray  # over (run, snapshot), with NaN for what is unknown

    def redshift(self, row: int, column: int) -> np.ndarray:
        """Return one box's redshift as a block of the coordinate, with NaN if nothing gives it."""
        a, twin = self.known[row, column], self.twin_indices[row, column]
        for run in [self.runs[row]] + ([] if twin == NO_RUN else [self.twins[twin]]):
            if math.isnan(a):
                a = self._scale_factor(run, self.snapshots[column])
        return redshift_of(np.full((1, 1), a))

    def _scale_factor(self, run: RunKey, snapshot: int) -> float:
        """Return a box's scale factor from the lake or from a header in the source, or NaN."""
        from camels_lake.ingestion.on_demand.headers import dated_files  # slow to import

        if a := self.offer.contents(run).scale_factors().get(snapshot):
            return a
        for product in self.products:
            try:
                if found := dated_files(self.offer, (run, product, snapshot)):
                    return found[1]
            except SourceError as error:  # The box's own task reports a damaged file.
                if outlook_of(error) == "passing":
                    raise
        return math.nan


def lazy_redshifts(selection: Selection) -> dict[str, xr.Variable]:
    """Return the coordinate `redshift`, or nothing if the lake knows that of every selected box.

    Computing it reads one header for each of the others. The runs and their twins get the very
    same array, so that xarray need not compute it in order to divide their results.
    """
    known = known_scale_factors(selection)
    if selection.source is None or not (np.isnan(known) & selection.grid.present).any():
        return {}
    offer, twins = selection.source.offer, selection.twin_grid
    products = [p for p in PER_OUTPUT_PRODUCTS if p in selection.needs] or offer.main_products
    if not products or min(selection.snapshots) < 0:
        return {}
    runs, snapshots = [run.key for run in selection.runs], list(map(int, selection.snapshots))
    twin_keys = [run.key for run in twins.runs]
    clock = _Clock(offer, products, runs, snapshots, twin_keys, twins.run_indices, known)
    boxes = [offer.remembered.name, products, runs, snapshots, digest(known.tobytes())]
    name = f"read-redshift-{fingerprint([selection.log.lake_id, boxes])}"
    layer = LazyLayer(name, known.shape, _redshift_task, {f"clock-{name}": clock})
    chunks = tuple((1,) * size for size in known.shape)
    array = da.Array(HighLevelGraph({name: layer}, {name: set()}), name, chunks, meta=known[:0, :0])
    return {"redshift": xr.Variable(GRID_DIMS, array)}


def _redshift_task(key: BlockKey) -> Task:
    """Return the task that finds the redshift of one box."""
    return Task(key, _Clock.redshift, TaskRef(f"clock-{key[0]}"), *key[1:])
