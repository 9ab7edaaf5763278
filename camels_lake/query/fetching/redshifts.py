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
from camels_lake.execution.tasks import warn_user
from camels_lake.query.coordinates import GRID_DIMS, known_scale_factors
from camels_lake.query.library_internals import BlockKey, LazyLayer
from camels_lake.query.selections.box_grid import NO_RUN
from camels_lake.query.selections.selection import Selection
from camels_lake.schema.products import PER_OUTPUT_PRODUCTS, SNAPSHOT
from camels_lake.store.log import RunKey
from camels_lake.store.records import digest, fingerprint
from camels_lake.store.stored_products import product_label, redshift_of

if TYPE_CHECKING:
    from camels_lake.ingestion.on_demand.offer import Offer

_EXACT = SNAPSHOT, "subfind"  # The other products state their times to a few digits.


@dataclass
class _Clock:
    """Finds the scale factor of any box of a selection, or else that of its twin."""

    offer: "Offer"
    products: list[str]  # whose headers may be read, the likeliest first
    runs: list[RunKey]
    snapshots: list[int]
    twins: list[RunKey]
    twin_indices: np.ndarray  # over (run, snapshot)
    known: np.ndarray  # over (run, snapshot), with NaN for what is unknown
    is_offline: bool = False  # whether the source has been out of reach

    def redshift(self, row: int, column: int) -> np.ndarray:
        """Return one box's redshift as a block of the coordinate, with NaN if nothing gives it."""
        a, twin = self.known[row, column], self.twin_indices[row, column]
        if math.isnan(a):
            runs = [self.runs[row]] + ([] if twin == NO_RUN else [self.twins[twin]])
            try:
                a = self._best_scale_factor(runs, self.snapshots[column])
            except SourceError as error:  # Raising would abandon the sweep's other boxes.
                label = product_label(runs[0], self.snapshots[column])
                warn_user(f"The redshift of {label} is NaN until it can be fetched. {error}")
        return redshift_of(np.full((1, 1), a))

    def _best_scale_factor(self, runs: list[RunKey], snapshot: int) -> float:
        """Return the scale factor of the first run that has one. Offline, the lake's will do."""
        stored = [self.offer.contents(run).scale_factors().get(snapshot) for run in runs]
        if not (self.is_offline and any(stored)):
            try:
                for run, in_lake in zip(runs, stored, strict=True):
                    if a := self._scale_factor(run, snapshot) or in_lake:
                        return a
            except SourceError:
                if not any(stored):
                    raise
                self.is_offline = True
        return next(filter(None, stored), math.nan)

    def _scale_factor(self, run: RunKey, snapshot: int) -> float | None:
        """Return a box's scale factor as the lake will have it once the products are fetched."""
        from camels_lake.ingestion.on_demand import headers  # slow to import

        contents = self.offer.contents(run)
        for product in (*_EXACT, self.products[0]):
            if stored := contents.stored_product(product, snapshot):
                return stored.a
        for product in self.products:
            try:
                if a := headers.scale_factor_in_source(self.offer, (run, product, snapshot)):
                    return a
            except SourceError as error:  # The box's own task reports a damaged file.
                if outlook_of(error) == "passing":
                    raise
        return None


def lazy_redshifts(selection: Selection) -> dict[str, xr.Variable]:
    """Return the coordinate `redshift`, or nothing if the lake knows that of every selected box.

    Computing it reads one header for each of the others. The runs and their twins get the very
    same array, so that xarray need not compute it in order to divide their results.
    """
    if selection.source is None:
        return {}
    offer, own, twins = selection.source.offer, selection.own_grid, selection.twin_grid
    products = [p for p in PER_OUTPUT_PRODUCTS if p in selection.needs] or offer.main_products
    if not products or min(selection.snapshots) < 0:
        return {}
    # The time of a twin, or the rounded one of a text file, must not stand in for the box's own.
    is_settled = np.any([own.has(product) for product in (*_EXACT, products[0])], axis=0)
    will_change = ~is_settled & (own.offered(products[0]) | (own.occupied & np.isnan(own.a)))
    known = np.where(will_change, np.nan, known_scale_factors(selection))
    if not (np.isnan(known) & selection.grid.present).any():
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
