"""`Lake`: a selection of runs and snapshots, and what can be asked of it.

The modules that build lazy results are imported by the methods that use them, since opening a
lake and looking at its index need neither Dask nor Numba.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Unpack

import xarray as xr

from camels_lake import stats
from camels_lake.box.box import Box
from camels_lake.box.catalogs.cuts import Cut
from camels_lake.box.field_names import Fields
from camels_lake.box.particles.apertures import CutoutOptions
from camels_lake.box.trees.trees import Trees
from camels_lake.errors import MissingDataError, UsageError, check_flags
from camels_lake.query.coordinates import index_of
from camels_lake.query.selections.boxes import boxes_of
from camels_lake.query.selections.selection import Selection
from camels_lake.query.selections.subsets import restrict_to_products, subsample
from camels_lake.query.summary import as_html, as_text
from camels_lake.query.sweeps.arguments import as_statistic, refusing_unknown_options, split_options
from camels_lake.results.caching.cache import Cache
from camels_lake.results.statistics.decorator import Statistic
from camels_lake.results.statistics.statistic import checked_needs
from camels_lake.runtime.devices import Device
from camels_lake.schema.choices import Errors, Missing, NameChoice, NumberChoice
from camels_lake.schema.fields import Units
from camels_lake.schema.products import SNAPSHOT
from camels_lake.store.log import CommitLog
from camels_lake.store.storage import Location, open_storage

if TYPE_CHECKING:
    from camels_lake.query.sweeps.estimate import Estimate


def open_lake(
    path_or_url: Location,
    *,
    suite: str | None = None,
    volume: str | None = None,
    cache: Location | bool | None = True,
    cache_size: float | None = None,
) -> "Lake":
    """Open one suite and volume of a lake, as it is now. Reads no particles.

    `suite` and `volume` choose where the lake holds several. `cache` is a place for computed
    results: by default the lake if it is writable, else your cache folder. With `False`, all that
    can be computed is, and nothing is stored. `cache_size` caps the large results there, in bytes.
    """
    log = CommitLog.open(open_storage(path_or_url))
    results = Cache.of(log, True if cache is None else cache, cache_size)
    return Lake(Selection.everything(log, suite, volume), results)


class Lake:
    """Runs and snapshots of one suite and volume. `open_lake` makes one, and `sel` narrows it."""

    def __init__(self, selection: Selection, cache: Cache) -> None:
        self._selection = selection
        self._cache = cache

    def __repr__(self) -> str:
        return as_text(self._selection)

    def __reduce__(self) -> tuple[object, ...]:
        return Lake, (self._selection.with_user_fields(), self._cache)

    def cache_identity(self) -> object:
        """Return what tells this selection from others when a user's function refers to it.

        :meta private:
        """
        return self._selection.with_user_fields().identity

    def _repr_html_(self) -> str:
        return as_html(self._selection)

    @property
    def index(self) -> xr.Dataset:
        """What is present over (run, snapshot), with particle counts, sizes and parameters."""
        return index_of(self._selection)

    def sel(
        self,
        /,
        *,
        set: NameChoice = None,
        run: NameChoice = None,
        snapshot: NumberChoice = None,
        z: NumberChoice = None,
        **parameters: NumberChoice,
    ) -> "Lake":
        """Narrow the selection by scalars, lists or slices, which include both ends.

        A scalar `run`, `snapshot` or `z` drops that dimension from results. `z` picks the nearest
        of the release's 91 outputs, ingested or not. Parameters select by name, as in
        `Omega0=slice(0.2, 0.4)`. Reads nothing.
        """
        narrowed = self._selection.narrow(set=set, run=run, snapshot=snapshot, z=z, **parameters)
        return Lake(narrowed, self._cache)

    def vary(self, parameter: str) -> "Lake":
        """The 1P runs of one parameter and their fiducial run, in order of its value.

        Name it as in `sel`, or by its number, as in "p4". Reads nothing.
        """
        return Lake(self._selection.varying(parameter), self._cache)

    def has(self, product: str) -> bool:
        """Whether any selected box has a product, such as "snapshot", "subfind" or "pk"."""
        return self._selection.has_any(*checked_needs(product))

    def having(self, *products: str, twins: bool = False) -> "Lake":
        """The runs and snapshots at which some box has all these products. Reads nothing.

        With `twins`, the box's N-body twin must have them too. It is an error if none is left.
        """
        return Lake(
            restrict_to_products(self._selection, checked_needs(products), twins), self._cache
        )

    def thin(self, *, runs: int | None = None, snapshots: int | None = None) -> "Lake":
        """The first `runs` of each set, at so many `snapshots` spread evenly up to the last."""
        return Lake(subsample(self._selection, runs, snapshots), self._cache)

    @property
    def nbody(self) -> "Lake":
        """The N-body twins, under the hydro runs' names and coordinates, so that ratios align."""
        return Lake(replace(self._selection, of_twins=True), self._cache)

    def box(self) -> Box:
        """The one selected box, as a statistic sees it."""
        return self._single_box(())

    def _single_box(self, needs: tuple[str, ...]) -> Box:
        selection = self._selection.requiring(needs)
        runs, snapshots = selection.grid.present.shape
        if runs * snapshots != 1:
            raise UsageError(
                f"This takes one box, but the selection has {runs:,} runs and {snapshots} "
                "snapshots. Narrow it with sel(run=..., snapshot=...), or use apply."
            )
        if not selection.grid.present.all():
            raise MissingDataError(selection.describe_gaps())
        return boxes_of(selection, self._cache).distinct[0]

    def particles(
        self,
        species: str,
        fields: Fields = None,
        *,
        units: Units = "comoving",
        recenter: bool = False,
        **place: Unpack[CutoutOptions],
    ) -> xr.Dataset:
        """The particles of one box, as a lazy Dataset over `particle`.

        `species` is gas, dm, stars (without winds), wind, bh or tracers. Rows are in spatial order;
        the coordinate `source_row` gives each one's row in the source's particle type.
        `units` is "comoving" (comoving Mpc/h, Msun/h, peculiar km/s), "physical" (Mpc, Msun, km/s)
        or "code" (the stored values, bit for bit).

        `halo=` or `subhalo=` gives the members of one. `center=`, `halo=` or `subhalo=` with
        `radius=` or `width=`, in `units`, gives all that is in a periodic sphere or box.
        `recenter` measures positions from its centre. A cutout's rows are found now, since xarray
        needs their number. Fields include GroupID, SubhaloID and those of the Subfind catalog.
        """
        from camels_lake.query.products.particles import lazy_particles
        from camels_lake.query.sweeps.tokens import selection_token

        fixed = Lake(self._selection.with_user_fields(), self._cache)
        box, token = fixed._single_box((SNAPSHOT,)), selection_token(fixed._selection)
        return lazy_particles(box, token, species, fields, units, place, recenter)

    def catalog(
        self,
        kind: str,
        fields: Fields = None,
        where: str | None = None,
        *,
        top: int | None = None,
        by: str | None = None,
        units: Units = "comoving",
        missing: Missing = "raise",
    ) -> xr.Dataset:
        """The halos of every box, as one lazy Dataset over `row`, with run, snapshot and id.

        `kind` is halos (FoF), subhalos or rockstar. `fields` may hold components, as in
        `SubhaloMassType[stars]`, run parameters, a subhalo's host's `Group*` fields and a halo's
        central's `Subhalo*` fields. `where` is a condition on the same, such as
        "Group_M_Crit200 > 1e13", and `top` keeps the largest of each box `by` one of them.
        Both speak the chosen `units`, which are those of `particles`.

        The columns of `where` and `by` are read now, since xarray needs the table's length.
        """
        from camels_lake.query.products.catalogs import lazy_catalog

        cut = Cut.from_options(where, top, by)
        return lazy_catalog(self._selection, kind, fields, cut, units, missing)

    def trees(self, kind: str) -> Trees:
        """The merger trees of the selected runs, over all their outputs. Reads nothing.

        `kind` is sublink, sublink_gal or consistent_trees. Ask the result for `main_branch`,
        `descendants`, `subtree` or `mergers`.
        """
        from camels_lake.query.products.trees import trees_of

        return trees_of(self._selection, kind)

    @refusing_unknown_options
    def power_spectrum(
        self,
        species: str | Sequence[str] = "matter",
        mesh: int | None = None,
        *,
        window: str = "cic",
        interlaced: bool = False,
        remove_shot_noise: bool = False,
        weight: str | None = None,
        cross: str | None = None,
        cross_weight: str | None = None,
        where: str | None = None,
        redshift_space: bool = False,
        multipoles: bool = False,
        wind: bool = True,
        device: Device = "auto",
        record_device: bool = False,
        published: bool = False,
        missing: Missing = "raise",
        errors: Errors = "raise",
    ) -> xr.DataArray:
        """P(k) of every box in (Mpc/h)^3, as a lazy DataArray over (run, snapshot, k in h/Mpc).

        `species` is matter, gas, dm, stars or bh; a list adds a dimension. `mesh` is twice the
        particles per side unless given. The default is the CAMELS estimator: CIC with its window
        removed, no interlacing, shot noise left in, and winds counted as stars. A species without
        particles gives NaN. `cl.stats.power_spectrum` explains its other options, and `apply`
        explains `missing`, `errors` and `record_device`.
        `published` reads the release's own spectra instead, which needs no particles.
        """
        options = {"species": species, "mesh": mesh, "window": window, "interlaced": interlaced}
        options |= {"weight": weight, "cross": cross, "cross_weight": cross_weight, "where": where}
        options |= {"redshift_space": redshift_space, "multipoles": multipoles, "wind": wind}
        options |= {"remove_shot_noise": remove_shot_noise, "device": device}
        return self._sweep_built_in(
            stats.power_spectrum, options, published, missing, errors, record_device
        )

    @refusing_unknown_options
    def maps(
        self,
        fields: str | Sequence[str],
        pixels: int | None = None,
        slabs: int | None = None,
        kernel: str | None = None,
        *,
        axis: str | Sequence[str] = ("x", "y", "z"),
        center: Sequence[float] | None = None,
        width: float | None = None,
        depth: float | None = None,
        weight: str | None = None,
        species: str | None = None,
        wind: bool = True,
        device: Device = "auto",
        record_device: bool = False,
        published: bool = False,
        missing: Missing = "raise",
        errors: Errors = "raise",
    ) -> xr.Dataset:
        """Projected maps of every box, as a lazy Dataset over (run, snapshot, axis, slab, u, v).

        `fields` are those of the CAMELS Multifield Dataset, in its units, or `y` and `tau`. By
        default there is one pixel to each particle spacing, and slabs are about 5 Mpc/h thick.
        The `kernel` is "sphere" unless given. `cl.stats.maps` explains its other options, such as
        regions and particle fields of your own, and `apply` explains `missing`, `errors` and
        `record_device`. `published` reads CMD's own maps instead, which needs no particles.
        """
        options: dict[str, Any] = {"fields": fields, "pixels": pixels, "slabs": slabs, "axis": axis}
        options |= {"center": center, "width": width, "depth": depth, "device": device}
        options |= {"weight": weight, "species": species, "wind": wind}
        options |= {} if kernel is None else {"kernel": kernel}
        return self._sweep_built_in(stats.maps, options, published, missing, errors, record_device)

    @refusing_unknown_options
    def grids(
        self,
        fields: str | Sequence[str],
        pixels: int | None = None,
        kernel: str = "sphere",
        *,
        center: Sequence[float] | None = None,
        width: float | None = None,
        weight: str | None = None,
        species: str | None = None,
        wind: bool = True,
        device: Device = "auto",
        record_device: bool = False,
        missing: Missing = "raise",
        errors: Errors = "raise",
    ) -> xr.Dataset:
        """The fields of `maps` in 3D, as a lazy Dataset over (run, snapshot, x, y, z).

        `cl.stats.grids` explains its options, and `apply` explains `missing`, `errors` and
        `record_device`.
        """
        options: dict[str, Any] = {"fields": fields, "pixels": pixels, "kernel": kernel}
        options |= {"center": center, "width": width, "device": device}
        options |= {"weight": weight, "species": species, "wind": wind}
        return self._sweep_built_in(stats.grids, options, False, missing, errors, record_device)

    def _sweep_built_in(
        self,
        statistic: Statistic,
        options: dict[str, Any],
        published: bool,
        missing: Missing,
        errors: Errors,
        record_device: bool,
    ) -> Any:
        from camels_lake.query.sweeps.sweep import sweep

        check_flags({"published": published}, "published")
        if published:
            from camels_lake.stats.published import published_counterpart

            statistic, options = published_counterpart(
                statistic, options, allow_absent=missing == "nan"
            )
        settings: dict[str, Any] = {
            "errors": errors,
            "record_device": record_device and not published,
        }
        return sweep(self._selection, self._cache, statistic, options, missing=missing, **settings)

    def apply(
        self,
        f: Callable[..., Any],
        template: object = None,
        version: int | str | None = None,
        *,
        missing: Missing = "raise",
        needs: str | Sequence[str] = (),
        **options: Any,
    ) -> Any:
        """Call `f(box, **options)` lazily for each selected box.

        Numbers and arrays stack along `run` and `snapshot`. Without a `template`, an example of
        the result, one box is computed now to learn the shape. Tables (Datasets over `row`) are
        concatenated, which takes their lengths, so they are all computed now and read lazily.

        `f` is copied now, with the options and with your own code and variables that it uses.
        Results are cached only under a `version`; raise it when a file or an installed package
        that `f` uses changes.

        A box that was never ingested is an error, unless `missing` is "nan" or "drop". `needs`
        names the products that a box must have; without it, trying one box tells.
        A box that fails raises once the others are done or, with `errors="nan"`, is a gap. If `f`
        has an option `errors`, it gets that instead. For a statistic that runs on either device,
        `record_device=True` adds the coordinate `device`.
        """
        from camels_lake.query.sweeps.sweep import sweep

        statistic = as_statistic(f, template, version, missing, needs)
        options, settings = split_options(statistic, options)
        settings |= {"template": template, "missing": missing, "needs": checked_needs(needs)}
        return sweep(self._selection, self._cache, statistic, options, **settings)

    def estimate(
        self,
        f: Callable[..., Any],
        version: int | str | None = None,
        *,
        template: object = None,
        missing: Missing = "raise",
        needs: str | Sequence[str] = (),
        **options: Any,
    ) -> "Estimate":
        """What `apply(f, **options)` would read, write and hold, and how much of it is cached.

        If `f` declares its `inputs`, as `cl.stats.maps` does, this reads no particles. Any other
        function is computed for one box, to see which fields it reads.
        """
        from camels_lake.query.sweeps.estimate import estimate

        statistic = as_statistic(f, template, version, missing, needs)
        options, products = split_options(statistic, options)[0], checked_needs(needs)
        return estimate(
            self._selection, self._cache, statistic, options, missing, products, template
        )
