"""`open_lake` and `Lake`: a selection of runs and snapshots, and the queries that it answers.

The methods that build lazy results import their modules themselves, so that opening a lake and
looking at its index import neither Dask nor Numba.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Unpack

import xarray as xr
from numpy.typing import ArrayLike

from camels_lake import stats
from camels_lake.box.box import Box
from camels_lake.box.catalogs.cuts import Cut
from camels_lake.box.field_names import Fields, field_list
from camels_lake.box.particles.apertures import CutoutOptions
from camels_lake.box.particles.by_id import Duplicates, checked_ids, id_request
from camels_lake.box.tracing import reader_of
from camels_lake.box.trees.trees import Trees
from camels_lake.docstrings import fill_docstring
from camels_lake.errors import (
    MissingDataError,
    UsageError,
    check_choice,
    check_flags,
    counted,
    refusing_unknown_options,
)
from camels_lake.query.index import index_of
from camels_lake.query.provenance.recording import particles_provenance
from camels_lake.query.selections.boxes import boxes_of
from camels_lake.query.selections.selection import Selection
from camels_lake.query.selections.selection_list import SelectionList
from camels_lake.query.selections.subsets import restrict_to_products, subsample
from camels_lake.query.sql import require_sql
from camels_lake.query.summary import as_html, as_text
from camels_lake.query.sweeps.arguments import (
    SweepSettings,
    parse_arguments,
)
from camels_lake.results.caching.cache import Cache
from camels_lake.results.provenance_attributes import with_provenance
from camels_lake.results.statistics.statistic import Statistic, checked_needs
from camels_lake.runtime.devices import Device
from camels_lake.schema.choices import Errors, Missing, NameChoice, NumberChoice
from camels_lake.schema.fields import Units
from camels_lake.schema.products import SNAPSHOT
from camels_lake.schema.selector import Selector
from camels_lake.store.states import At, open_state
from camels_lake.store.storage import Location, open_storage

if TYPE_CHECKING:
    import duckdb
    import polars

    from camels_lake.query.sweeps.estimate import Estimate


@fill_docstring
@refusing_unknown_options
def open_lake(
    path_or_url: Location,
    *,
    at: At = None,
    source: Location | None = None,
    suite: NameChoice = None,
    volume: NameChoice = None,
    cache: Location | bool | None = True,
    cache_size: float | None = None,
    abundances: Literal["corrected", "stored"] = "corrected",
    max_size: float | str | None = None,
    max_fetch: float | str = "50GB",
    refresh: bool = False,
    parameters: Location | Iterable[Location] = (),
    length_unit: str | None = None,
    scratch: Location | None = None,
) -> "Lake":
    """Open a suite and volume of a lake for querying, or a list of them.

    Reads only the commit log. The result shows the lake as it is now; open it again to see later
    ingestions.

    With a `source`, the lake is created if need be, and fills itself: selections cover all that the
    source has, and a query fetches the columns that it reads. Opening then also reads the source's
    parameter tables and a few listings.

    Parameters
    ----------
    path_or_url
        The lake's folder, or its URL in an object store or on a web server.
    at
        The name of a tag, or a commit number, at which to open the lake as it was then. Only a tag
        keeps data that has since been replaced or dropped. It cannot be combined with `source`.
    source
        The release's root, or a folder below it, on disk or at an `https://` URL. It is only read.
    suite
        The suite to open, such as "IllustrisTNG". Needed only if the lake contains several. A hydro
        suite comes with its N-body twins. A list of suites gives results the dimension `suite`.
    volume
        The volume to open, such as "L25n256". Needed only if the lake contains several. A list of
        volumes gives results the dimension `volume`.
    cache
        The folder or URL in which to cache computed results. With True or None, that is the lake
        if it is writable, and otherwise your cache folder. With False, everything that can be
        computed is computed, and nothing is stored.
    cache_size
        The most bytes of large results to keep in the cache, beyond which the least recently used
        are evicted. By default 200 GB, or 5 GB in your cache folder.
    abundances
        SIMBA stores `ElectronAbundance` and `NeutralHydrogenAbundance` in two conventions. With
        "corrected" they are derived from its `Grackle*` fields. "stored" takes them as they are,
        like the CAMELS library. Other suites are not affected.
    max_size
        The most bytes of fetched particles, with their radii, to keep on disk, as a number or as
        text such as "30GB". Beyond it the least recently used are freed, and their results stay.
        By default, nothing is freed.
    max_fetch
        The most bytes that one query may fetch. A larger query stops before it starts.
    refresh
        Whether to list a source on a web server again. By default, the lake goes by the listings
        that it remembers. A source on disk is always listed again.
    parameters
        Paths of parameter tables to prefer to those in the source.
    {selector.LENGTH_UNIT}
    {selector.SCRATCH}

    Returns
    -------
    Lake
        All the runs and snapshots of those suites and volumes.

    Raises
    ------
    MissingDataError
        If there is no lake at that location, it is empty, or it has no such tag or commit.
    SourceError
        If the source cannot be reached, or has none of the suite and volume.
    UsageError
        If `suite` or `volume` is needed, or names what is not there. The message lists the choices.

    Examples
    --------
    >>> lake = cl.open_lake("demo/lake")
    >>> lake.index.suite.item(), dict(lake.index.sizes)
    ('IllustrisTNG', {'run': 16, 'snapshot': 5})
    >>> today = cl.open_lake("filled", source="CAMELS", max_size="1GB").sel(run="CV_0", z=0)
    >>> today.power_spectrum(mesh=8).compute().dims, bool(today.index.present)
    (('k',), True)
    """
    check_choice("value of abundances", abundances, ("corrected", "stored"))
    check_flags({"refresh": refresh}, "refresh")
    cache = True if cache is None else cache
    names = Selector(suite, volume)  # which checks them, and turns an iterator into a list
    suite, volume = names.suite, names.volume
    if source is None:
        of_source = {
            "max_size": max_size,
            "refresh": refresh or None,
            "parameters": parameters or None,
            "length_unit": length_unit,
            "scratch": scratch,
        }
        if given := [name for name, value in of_source.items() if value is not None]:
            raise UsageError(
                f"{given[0]}= has no effect without source=. Name one, or leave it out."
            )
        log, lake_source = open_state(open_storage(path_or_url), at), None
        result_cache = Cache.of(log, cache, cache_size)
    elif at is not None:
        raise UsageError(
            "at= opens a fixed state of the lake, to which nothing can be fetched. Leave out "
            "source=, or leave out at= to fetch into the present state."
        )
    else:
        from camels_lake.query.fetching.opening import limited_source, open_offer, parse_size

        size = None if max_size is None else parse_size("max_size", max_size)
        most = parse_size("max_fetch", max_fetch)
        offer = open_offer(
            path_or_url,
            source,
            suite,
            volume,
            parameters=parameters,
            length_unit=length_unit,
            refresh=refresh,
        )
        log = offer.latest_log()
        result_cache = Cache.of(log, cache, cache_size)
        lake_source = limited_source(offer, result_cache, size, most, scratch)
    listed = SelectionList.everything(log, suite, volume, lake_source)
    return Lake(listed.changed(stored_abundances=abundances == "stored"), result_cache)


class Lake:
    """A selection of runs and snapshots from one or more suites and volumes of a lake.

    `cl.open_lake` makes one, and `Lake.sel` narrows it. Its other methods return particles,
    catalogs and statistics of the selected boxes, mostly as lazy xarray objects. A box is one run
    at one snapshot. Printing a `Lake` shows what it contains. That never changes, except that
    one with a source sees what has been fetched.

    Examples
    --------
    >>> today = cl.open_lake("demo/lake").sel(set="CV", z=0)
    >>> suppression = today.power_spectrum(mesh=16) / today.nbody.power_spectrum(mesh=16)
    >>> suppression.dims
    ('run', 'k')
    """

    def __init__(self, selection: Selection | SelectionList, cache: Cache) -> None:
        self._latest = (
            SelectionList.of(selection) if isinstance(selection, Selection) else selection
        )
        self._cache, offer = cache, self._latest.parts[0].offer
        self._revision = offer and offer.revision

    @property
    def _listed(self) -> SelectionList:
        """What is selected, with all that has been fetched and listed if the lake has a source."""
        parts = self._latest.parts
        if offer := parts[0].offer:
            log, revision = offer.latest_log(), offer.revision
            if any(part.log is not log for part in parts) or revision != self._revision:
                self._latest = self._latest.with_parts(part.up_to_date() for part in parts)
                self._revision = revision
        return self._latest

    @property
    def _selections(self) -> tuple[Selection, ...]:
        """The selection of each suite and volume that has any of the selected runs."""
        return self._listed.parts

    @property
    def _selection(self) -> Selection:
        """The selection of the one suite and volume. Raises `UsageError` if there are several."""
        return self._listed.only

    def __repr__(self) -> str:
        """Return a summary of the selection as a text table."""
        return as_text(self._listed)

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle the lake with a copy of the user's derived fields, made now if it has none."""
        return Lake, (self._listed.with_user_fields(), self._cache)

    def cache_identity(self) -> object:
        """Return what identifies this selection in the cache key of a function that refers to it.

        :meta private:
        """
        return self._listed.with_user_fields().identity

    def _repr_html_(self) -> str:
        """Return the summary table that a notebook shows."""
        return as_html(self._listed)

    @property
    def index(self) -> xr.Dataset:
        """A Dataset over (run, snapshot) of what is stored for each box. Reads no data.

        For the particles, it has the flags `present`, `all_fields`, `dropped` and `nbody_present`,
        and counts such as `n_gas`. For other products, it has flags such as `has_subfind`, and the
        counts `n_halos` and `n_subhalos`. `box_size` is in comoving Mpc/h, and `bytes` is the
        stored size. The coordinates include `set`, `redshift` and the runs' parameters. A list of
        suites or volumes adds that dimension.

        With a source, `in_source` and `subfind_in_source` say which boxes can be fetched. Counts
        and redshifts are NaN until they have been, and `nominal_redshift` gives the planned ones.
        """
        return index_of(self._listed)

    def sel(
        self,
        /,
        *,
        suite: NameChoice = None,
        volume: NameChoice = None,
        set: NameChoice = None,
        run: NameChoice = None,
        snapshot: NumberChoice = None,
        z: NumberChoice = None,
        **parameters: NumberChoice,
    ) -> "Lake":
        """Select runs and snapshots by name, number, redshift or parameter value.

        Reads no data. Each option takes a scalar, a list, or a slice that includes both ends; None
        selects everything. A scalar drops that dimension from results, except for `set`.

        Parameters
        ----------
        suite, volume
            The suites and the volumes, among those that were opened.
        set
            The sets of runs, such as "CV" or ["CV", "1P"].
        run
            The runs, such as "CV_0" or `slice("SB35_2", "SB35_10")`. A list keeps its own order.
        snapshot
            The snapshot numbers, which run from 0 (z = 15) to 90 (z = 0) in the release, or to 99
            in CAMELS-SAM.
        z
            The redshifts, as an alternative to `snapshot`. Each picks the nearest output that
            all the selected sets have, whether or not that was ingested, and picks again if a later
            `sel` leaves fewer sets. In your own suites and volumes, it picks the nearest stored
            snapshot within 5% in scale factor. Two redshifts that give one output are refused.
        **parameters
            Values or ranges of the runs' parameters, such as `Omega0=slice(0.2, 0.4)`. Runs for
            which the parameter is unknown are left out.

        Returns
        -------
        Lake
            The narrower selection.

        Raises
        ------
        MissingDataError
            If a named set or run is not in the selection, or nothing matches.

        See Also
        --------
        Lake.vary : Selects the 1P runs that vary one parameter.
        Lake.having : Selects the boxes that have a product.
        Lake.thin : Selects a small sample, for a quick look.

        Examples
        --------
        >>> lake = cl.open_lake("demo/lake")
        >>> dict(lake.sel(set="CV", z=[0, 1]).index.sizes)
        {'run': 3, 'snapshot': 2}
        >>> lake.sel(set="1P", Omega0=slice(0.4, 0.6)).index.run.values.tolist()
        ['1P_p1_2']
        """
        choices: dict[str, Any] = {"suite": suite, "volume": volume, "set": set, "run": run}
        choices |= {"snapshot": snapshot, "z": z, **parameters}
        return Lake(self._listed.narrow(**choices), self._cache)

    def split(self) -> list["Lake"]:
        """Return a selection for each suite and volume that has any of the selected runs.

        Reads no data. Use it for results whose bins differ, and which therefore cannot be stacked.

        Returns
        -------
        list of Lake
            The selections, suite by suite. Each has a scalar `suite` and `volume`.

        Examples
        --------
        >>> lake = cl.open_lake("demo/lake", suite=["IllustrisTNG"])
        >>> [part.index.suite.item() for part in lake.split()]
        ['IllustrisTNG']
        """
        return [Lake(selection, self._cache) for selection in self._selections]

    def vary(self, parameter: str) -> "Lake":
        """Select the 1P runs that vary one parameter, and their fiducial run.

        Reads no data.

        Parameters
        ----------
        parameter
            The parameter's name, as in `Lake.sel`, or its number, such as "p4".

        Returns
        -------
        Lake
            Those runs, in order of the parameter's value.

        Examples
        --------
        >>> cl.open_lake("demo/lake").vary("Omega0").index.Omega0.values.tolist()
        [0.1, 0.3, 0.5]
        """
        return Lake(self._listed.varying(parameter), self._cache)

    def has(self, product: str) -> bool:
        """Return whether any selected box has a product.

        Reads no data.

        Parameters
        ----------
        product
            The product's name, such as "snapshot", "subfind" or "pk".

        Returns
        -------
        bool
            True if it was ingested for at least one box, or the lake's source has it.

        Examples
        --------
        >>> lake = cl.open_lake("demo/lake")
        >>> lake.sel(set="CV").has("sublink"), lake.sel(set="SB35").has("sublink")
        (True, False)
        """
        return self._listed.has_any(*checked_needs(product))

    @refusing_unknown_options
    def having(self, *products: str, twins: bool = False) -> "Lake":
        """Select the runs and snapshots at which some box has all of these products.

        Reads no data. The result is still every kept run at every kept snapshot, so it may have
        gaps.

        Parameters
        ----------
        *products
            The products' names, such as "snapshot" and "subfind".
        twins
            Whether the box's N-body twin must have them too.

        Returns
        -------
        Lake
            The narrower selection.

        Raises
        ------
        MissingDataError
            If no box has all the products.

        Examples
        --------
        >>> cl.open_lake("demo/lake").having("sublink").index.run.values.tolist()
        ['CV_0', 'CV_1', 'CV_2']
        """
        restricted = restrict_to_products(self._listed, checked_needs(products), twins)
        return Lake(restricted, self._cache)

    @refusing_unknown_options
    def thin(self, *, runs: int | None = None, snapshots: int | None = None) -> "Lake":
        """Select a small sample of the runs and snapshots, for a quick look.

        Reads no data.

        Parameters
        ----------
        runs
            How many runs to keep from the start of each set. By default, all.
        snapshots
            How many snapshots to keep, evenly spaced and ending with the last. By default, all.

        Returns
        -------
        Lake
            The narrower selection.

        Examples
        --------
        >>> index = cl.open_lake("demo/lake").thin(runs=1, snapshots=2).index
        >>> index.set.values.tolist(), index.snapshot.values.tolist()
        (['1P', 'CV', 'SB35'], [24, 90])
        """
        return Lake(subsample(self._listed, runs, snapshots), self._cache)

    @property
    def nbody(self) -> "Lake":
        """The N-body twins of the selected runs, as a `Lake`. Reads no data.

        Their results carry the hydro runs' names and coordinates, so that ratios align.
        """
        return Lake(self._listed.changed(of_twins=True), self._cache)

    def __len__(self) -> int:
        """Return the number of selected boxes, not counting gaps."""
        return sum(int(selection.grid.present.sum()) for selection in self._selections)

    def __iter__(self) -> Iterator[Box]:
        """Yield each selected box, run by run, and pass over gaps."""
        for selection in self._selections:
            distinct, indices = boxes_of(selection, self._cache)
            yield from (distinct[index] for index in indices[selection.grid.present].tolist())

    @property
    def runs(self) -> list[str]:
        """The names of the selected runs, in the order that results have.

        Examples
        --------
        >>> cl.open_lake("demo/lake").sel(set="CV").runs[:2]
        ['CV_0', 'CV_1']
        """
        return list(dict.fromkeys(self._listed.runs))

    @property
    def parameters(self) -> xr.Dataset:
        """A Dataset over `run` of the seed and each parameter, which is NaN where it is unknown.

        Examples
        --------
        >>> parameters = cl.open_lake("demo/lake").sel(set="CV").parameters
        >>> parameters.Omega0.dims, float(parameters.A_SN1[0])
        (('run',), 1.0)
        """
        index = self.index
        names = dict.fromkeys(name for each in self._selections for name in each.parameters)
        labels = (name for name in ("suite", "volume", "run", "set") if name in index.coords)
        coords = {name: index[name].variable for name in labels}
        return xr.Dataset({name: index[name].variable for name in names}, coords, index.attrs)

    @refusing_unknown_options
    def fields(self, species: str, *, units: Units = "comoving") -> dict[str, str]:
        """Return the fields that can be read of a species or catalog, with the unit of each.

        One box of the latest selected output is looked at, and no particles are read. Of several
        suites or volumes, only the fields that all of them have in the same unit are listed.

        Parameters
        ----------
        species
            A species, such as "gas", or a kind of catalog, such as "halos".
        units
            The unit system: "comoving", "physical" or "code".

        Returns
        -------
        dict of str to str
            The unit of each field, by name. Stored fields come first, and then derived ones.

        Examples
        --------
        >>> fields = cl.open_lake("demo/lake").fields("gas")
        >>> fields["Masses"], fields["Temperature"]
        ('Msun/h', 'K')
        """
        from camels_lake.query.field_lists import fields_of

        first, *others = (fields_of(each, self._cache, species, units) for each in self._selections)
        return {
            name: unit for name, unit in first.items() if all(o.get(name) == unit for o in others)
        }

    def box(self) -> Box:
        """Return the one selected box, as a statistic receives it.

        Reads no data until the box's methods are called, which then read at once.

        Returns
        -------
        Box
            The selected run at the selected snapshot.

        Raises
        ------
        UsageError
            If the selection has more than one run or snapshot.
        MissingDataError
            If that box was never ingested.

        Examples
        --------
        >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
        >>> box.run, box.snapshot, box.size
        ('CV_0', 90, 25.0)
        """
        return self._single_box(())

    def _single_box(self, needs: tuple[str, ...]) -> Box:
        """Return the one selected box. Raise if there are several, or it lacks its `needs`."""
        selection = self._selection.requiring(needs).confirmed()
        runs, snapshots = selection.grid.present.shape
        if runs * snapshots != 1:
            raise UsageError(
                f"This takes one box, but the selection has {counted(runs, 'run')} and "
                f"{counted(snapshots, 'snapshot')}. Narrow it with sel(run=..., snapshot=...), or "
                "use apply."
            )
        if not selection.grid.present.all():
            raise MissingDataError(selection.describe_gaps())
        return boxes_of(selection, self._cache).distinct[0]

    @fill_docstring
    def particles(
        self,
        species: str,
        fields: Fields = None,
        *,
        units: Units = "comoving",
        recenter: bool = False,
        ids: ArrayLike | None = None,
        missing: Missing = "raise",
        duplicates: Duplicates = "raise",
        **region: Unpack[CutoutOptions],
    ) -> xr.Dataset:
        """Return the particles of one species in the one selected box, or in a cutout of it.

        The fields are read only when they are computed. A cutout's rows are found at once, since
        xarray needs their number.

        Parameters
        ----------
        {particles.SPECIES}
        fields
            The name of a field, or a list of names. By default, all that were ingested. A name may
            be a derived field, such as "Temperature", or "GroupID", "SubhaloID" or a Subfind field.
        {particles.UNITS}
        recenter
            Whether to give a cutout's positions relative to its centre.
        {particles.BY_ID}
        **region
            Options that choose a cutout. `halo=` or `subhalo=` alone gives that object's members.
            With `radius=` or `width=`, in `units`, either of them or `center=` gives all the
            particles in a periodic sphere or cuboid.

        Returns
        -------
        xarray.Dataset
            A lazy variable over `particle` for each field, with its unit in the attribute `units`.
            Without `ids`, rows are in spatial order. The coordinate `source_row` gives each
            particle's row among those of its type in the source.

        Raises
        ------
        UsageError
            If the selection has more than one box.

        See Also
        --------
        Box.particles : Read the same at once, inside a statistic.

        Examples
        --------
        >>> one = cl.open_lake("demo/lake").sel(run="CV_0", z=0)
        >>> gas = one.particles("gas", ["Coordinates", "Temperature"], halo=0)
        >>> gas.Coordinates.dims, gas.Coordinates.units, gas.Temperature.units
        (('particle', 'xyz'), 'cMpc/h', 'K')
        """
        from camels_lake.query.products.particles import lazy_particles, lazy_particles_by_id
        from camels_lake.query.sweeps.tokens import selection_token

        frozen = Lake(self._selection.with_user_fields(), self._cache)
        box, token = frozen._single_box((SNAPSHOT,)), selection_token(frozen._selection)
        if not isinstance(fields, str | None):  # which the provenance must be able to read again
            fields = field_list(fields)
        options: dict[str, Any] = {"species": species, "fields": fields, "units": units}
        options["recenter"] = recenter
        choice = ids, units, missing, duplicates, region, recenter
        if request := id_request(reader_of(box), species, *choice):
            options |= {"ids": checked_ids(ids), "missing": missing, "duplicates": duplicates}
            particles = lazy_particles_by_id(box, token, request, fields, options["ids"])
        else:
            particles = lazy_particles(box, token, species, fields, units, region, recenter)
        record = particles_provenance(frozen._selection.requiring((SNAPSHOT,)), options | region)
        return with_provenance(particles, record)

    @fill_docstring
    @refusing_unknown_options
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
        parameters: bool = False,
    ) -> xr.Dataset:
        """Return the halos or subhalos of all the selected boxes as one table.

        The columns that `where` and `by` use are read at once, since xarray needs the table's
        length. The others are read only when they are computed.

        Parameters
        ----------
        kind
            The catalog: "halos" (friends-of-friends groups), "subhalos" or "rockstar".
        fields
            The name of a field, or a list of names. By default, all the catalog's. A name may
            be a component, such as "SubhaloMassType[stars]", or a parameter of the run. Subhalos
            also have their host's `Group*` fields, and halos their central's `Subhalo*` fields.
        where
            A condition on any such fields that rows must meet, such as "Group_M_Crit200 > 1e13", in
            the chosen `units`. By default, all rows pass.
        top
            The number of rows to keep in each box, largest first. By default, all.
        by
            The field or expression by which `top` ranks the rows.
        {particles.UNITS}
        {sweeps.MISSING}
        parameters
            Whether to give each row the seed and all the parameters of its run, as coordinates.

        Returns
        -------
        xarray.Dataset
            A lazy variable over `row` for each field, with its unit in the attribute `units`. The
            coordinates `run`, `snapshot`, `set`, `redshift` and `id` identify each row.

        See Also
        --------
        Box.catalog : Read the same at once, inside a statistic.
        cl.ensemble.per_run : Count or average the rows of each run.

        Examples
        --------
        >>> today = cl.open_lake("demo/lake").sel(set="CV", z=0)
        >>> largest = today.catalog("halos", "GroupMass", top=1, by="GroupMass")
        >>> largest.run.values.tolist(), largest.GroupMass.units
        (['CV_0', 'CV_1', 'CV_2'], 'Msun/h')
        """
        from camels_lake.query.products.catalogs import lazy_catalog

        cut = Cut.from_options(where, top, by)
        check_flags({"parameters": parameters}, "parameters")
        return lazy_catalog(self._listed, kind, fields, cut, units, missing, parameters=parameters)

    @refusing_unknown_options
    @fill_docstring
    def sql(
        self,
        query: str,
        *,
        tables: Mapping[str, Any] | None = None,
        units: Units = "comoving",
        missing: Missing = "raise",
    ) -> "duckdb.DuckDBPyRelation":
        """Query the runs and catalogs of the selected boxes in SQL, with DuckDB.

        Reads no rows until the result is fetched, and then only the columns and chunks that the
        query needs. This needs the extra `sql`.

        Parameters
        ----------
        query
            One SELECT statement. The table `runs` has each run's parameters. The tables `halos`,
            `subhalos` and `rockstar` have the columns `suite`, `volume`, `run`, `set`, `snapshot`,
            `redshift` and `id`, and the fields of `Lake.catalog`. Each component is a column, such
            as `GroupPos_x`. NaN is NULL.
        tables
            Your own pandas, Polars or Arrow tables, by the names that the query gives them.
        {particles.UNITS}
        {sweeps.MISSING}

        Returns
        -------
        duckdb.DuckDBPyRelation
            A lazy relation, which runs the query each time that you call a method such as `df`.

        Raises
        ------
        UsageError
            If the query has a mistake.

        See Also
        --------
        Lake.scan : The same tables, for Polars.

        Examples
        --------
        >>> today = cl.open_lake("demo/lake").sel(set="CV", z=0)
        >>> query = "select run, max(GroupMass) as largest from halos group by run order by run"
        >>> today.sql(query).df().run.tolist()
        ['CV_0', 'CV_1', 'CV_2']
        """
        require_sql()
        from camels_lake.query.sql.duckdb_query import SqlQuery

        return SqlQuery(self._listed, query, tables, units, missing).relation()

    @refusing_unknown_options
    @fill_docstring
    def scan(
        self,
        kind: str,
        *,
        extra_fields: Fields = None,
        units: Units = "comoving",
        missing: Missing = "raise",
    ) -> "polars.LazyFrame":
        """Return the halos or subhalos of all the selected boxes as a Polars LazyFrame.

        Reads no rows until the frame is collected, and then only the columns and chunks that are
        needed. This needs the extra `sql`.

        Parameters
        ----------
        kind
            The table: "halos", "subhalos", "rockstar", or "runs" for the runs' parameters.
        extra_fields
            Any names that `Lake.catalog` takes besides the catalog's own fields, such as
            "is_central", a parameter, or a `Group*` field of each subhalo's host.
        {particles.UNITS}
        {sweeps.MISSING}

        Returns
        -------
        polars.LazyFrame
            The table of that name in `Lake.sql`, with the same columns. NaN is null.

        Examples
        --------
        >>> import polars as pl
        >>> halos = cl.open_lake("demo/lake").sel(set="CV", z=0).scan("halos")
        >>> halos.filter(pl.col("id") == 0).select("run", "GroupPos_x").collect().shape
        (3, 2)
        """
        require_sql()
        from camels_lake.query.sql.polars_scan import lazy_frame

        extra = [] if extra_fields is None else field_list(extra_fields)
        return lazy_frame(self._listed, kind, extra, units, missing)

    def trees(self, kind: str) -> Trees:
        """Open the merger trees of the selected runs, over all their outputs.

        Reads no data until the methods of the result are called.

        Parameters
        ----------
        kind
            The trees: "sublink", "sublink_gal" or "consistent_trees".

        Returns
        -------
        Trees
            The trees, to ask for `Trees.main_branch`, `Trees.descendants`, `Trees.subtree` or
            `Trees.mergers`.

        Examples
        --------
        >>> one = cl.open_lake("demo/lake").sel(run="CV_0", z=0)
        >>> one.trees("sublink").main_branch(0).Mass.units
        'Msun/h'
        """
        from camels_lake.query.products.trees import trees_of

        return trees_of(self._listed, self._cache, kind)

    @fill_docstring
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
        """Return the power spectrum P(k) of every selected box.

        Reads particles only when the result is computed, and caches each box's spectrum. The
        default is the CAMELS estimator: CIC with its window removed, no interlacing, shot noise
        left in, and winds counted as stars.

        Parameters
        ----------
        {statistics.POWER_SPECTRUM}
        {sweeps.RECORD_DEVICE}
        published
            Whether to read the release's own spectra instead, which needs no particles. Options
            that those files cannot honour are then refused.
        {sweeps.MISSING}
        {sweeps.ERRORS}

        Returns
        -------
        xarray.DataArray
            The lazy power in comoving (Mpc/h)^3, over (run, snapshot, k), with k in h/Mpc. A list
            of species adds the dimension `species`, and `multipoles` adds `ell`. A species without
            particles gives NaN.

        See Also
        --------
        cl.stats.power_spectrum : The same statistic, for one box.

        Examples
        --------
        >>> power = cl.open_lake("demo/lake").sel(set="CV", z=0).power_spectrum("gas", mesh=16)
        >>> power.dims, power.units, power.k.units
        (('run', 'k'), '(Mpc/h)^3', 'h/Mpc')
        """
        options = {"species": species, "mesh": mesh, "window": window, "interlaced": interlaced}
        options |= {"weight": weight, "cross": cross, "cross_weight": cross_weight, "where": where}
        options |= {"redshift_space": redshift_space, "multipoles": multipoles, "wind": wind}
        options |= {"remove_shot_noise": remove_shot_noise, "device": device}
        return self._sweep_built_in(
            stats.power_spectrum, options, published, missing, errors, record_device
        )

    @fill_docstring
    @refusing_unknown_options
    def suppression(
        self,
        species: str = "matter",
        mesh: int | None = None,
        *,
        window: str = "cic",
        interlaced: bool = False,
        remove_shot_noise: bool = False,
        redshift_space: bool = False,
        device: Device = "auto",
        published: bool = False,
        missing: Missing = "raise",
        errors: Errors = "raise",
    ) -> xr.DataArray:
        """Return the matter power spectrum of every selected box over that of its N-body twin.

        Reads particles only when the result is computed. The two spectra are those of
        `Lake.power_spectrum`, and share its cache. A box without a twin is a gap.

        Parameters
        ----------
        {suppression.OPTIONS}
        {sweeps.MISSING}
        {sweeps.ERRORS}

        Returns
        -------
        xarray.DataArray
            The lazy, dimensionless ratio over (run, snapshot, k), with k in comoving h/Mpc. It is
            below 1 where baryons suppress the power.

        See Also
        --------
        cl.stats.suppression : The same statistic, for one box.

        Examples
        --------
        >>> ratio = cl.open_lake("demo/lake").sel(set="CV", z=0).suppression(mesh=16)
        >>> ratio.dims, ratio.units, ratio.long_name
        (('run', 'k'), '1', 'baryonic suppression')
        """
        options = {"species": species, "mesh": mesh, "window": window, "interlaced": interlaced}
        options |= {"remove_shot_noise": remove_shot_noise, "redshift_space": redshift_space}
        options |= {"device": device, "published": published}
        return self._sweep_built_in(stats.suppression, options, False, missing, errors, False)

    @fill_docstring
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
        """Return projected maps of every selected box.

        Reads particles only when the result is computed, and caches each field of each box. A
        `kernel` of None means "sphere" or, with `published`, the kernel of the published maps.

        Parameters
        ----------
        {statistics.MAPS}
        {sweeps.RECORD_DEVICE}
        published
            Whether to read the maps of the CAMELS Multifield Dataset (CMD) instead, which needs no
            particles. Options that those files cannot honour are then refused.
        {sweeps.MISSING}
        {sweeps.ERRORS}

        Returns
        -------
        xarray.Dataset
            A lazy variable for each field, over (run, snapshot, axis, slab, u, v), with u and v in
            comoving Mpc/h. CMD's fields have CMD's units, which the attribute `units` gives.

        See Also
        --------
        cl.stats.maps : The same statistic, for one box.

        Examples
        --------
        >>> maps = cl.open_lake("demo/lake").sel(set="CV", z=0).maps(["Mgas", "T"], pixels=32)
        >>> dict(maps.T.sizes), maps.T.units
        ({'run': 3, 'axis': 3, 'slab': 5, 'u': 32, 'v': 32}, 'K')
        """
        options: dict[str, Any] = {"fields": fields, "pixels": pixels, "slabs": slabs, "axis": axis}
        options |= {"center": center, "width": width, "depth": depth, "device": device}
        options |= {"weight": weight, "species": species, "wind": wind}
        if kernel is not None:  # the default differs between computed and published maps
            options["kernel"] = kernel
        return self._sweep_built_in(stats.maps, options, published, missing, errors, record_device)

    @fill_docstring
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
        published: bool = False,
        missing: Missing = "raise",
        errors: Errors = "raise",
    ) -> xr.Dataset:
        """Return the fields of `Lake.maps` on a 3D grid, for every selected box.

        Reads particles only when the result is computed, and caches each field of each box.

        Parameters
        ----------
        {statistics.GRIDS}
        {sweeps.RECORD_DEVICE}
        published
            If True, read the grids of the CAMELS Multifield Dataset, and compute nothing. Only
            `fields` and `pixels` can then be chosen.
        {sweeps.MISSING}
        {sweeps.ERRORS}

        Returns
        -------
        xarray.Dataset
            A lazy variable for each field, over (run, snapshot, x, y, z), with x, y and z in
            comoving Mpc/h. Each has its unit in the attribute `units`.

        See Also
        --------
        cl.stats.grids : The same statistic, for one box.

        Examples
        --------
        >>> grids = cl.open_lake("demo/lake").sel(set="CV", z=0).grids("Mgas", pixels=16)
        >>> dict(grids.Mgas.sizes)
        {'run': 3, 'x': 16, 'y': 16, 'z': 16}
        """
        options: dict[str, Any] = {"fields": fields, "pixels": pixels, "kernel": kernel}
        options |= {"center": center, "width": width, "device": device}
        options |= {"weight": weight, "species": species, "wind": wind}
        return self._sweep_built_in(stats.grids, options, published, missing, errors, record_device)

    def _sweep_built_in(
        self,
        statistic: Statistic,
        options: dict[str, Any],
        published: bool,
        missing: Missing,
        errors: Errors,
        record_device: bool,
    ) -> Any:
        """Return the lazy sweep of a built-in statistic, or of its `published` counterpart."""
        from camels_lake.query.sweeps.sweep import sweep

        check_flags({"published": published}, "published")
        if published:
            from camels_lake.stats.published import published_counterpart

            statistic, options = published_counterpart(
                statistic, options, allow_absent=missing == "nan"
            )
            record_device = False  # nothing is computed
        settings = SweepSettings(missing=missing, errors=errors, record_device=record_device)
        return sweep(self._listed, self._cache, statistic, options, settings)

    @fill_docstring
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
        """Call a function on each selected box, and combine the results along run and snapshot.

        The result is lazy, with two exceptions. Without a template, one box is computed at once to
        find the shape. And if `f` returns a table, every box is computed at once to find its
        length.

        `f` is copied at once, with its options and with your own code and variables that it uses,
        so later changes to those do not affect the result.

        Parameters
        ----------
        {sweeps.FUNCTION}
        {sweeps.TEMPLATE}
        {sweeps.VERSION}
        {sweeps.MISSING}
        {sweeps.NEEDS}
        **options
            The keyword arguments of `f`. Three more are for the sweep, unless `f` has an option of
            the same name. With `errors="nan"`, a box that fails is a gap, with a warning; by
            default its error is raised once the other boxes are done. For a statistic that can run
            on a GPU, `record_device=True` adds the coordinate `device`. `parameters=True` gives the
            rows of a table the seeds and parameters of their runs, which other results always have.

        Returns
        -------
        xarray.DataArray or xarray.Dataset
            Numbers and arrays are stacked over (run, snapshot, ...), with the labels and units that
            `f` gave them. Tables (DataFrames, or Datasets over `row`) are concatenated into one
            Dataset over `row`, whose coordinates give each row's box.

        Raises
        ------
        UsageError
            If the boxes' results differ in shape, labels or units. For a lazy result, this is
            raised when it is computed.
        MissingDataError
            If a selected box is a gap, and `missing` is "raise".

        See Also
        --------
        cl.statistic : Declare a function's template, products and memory.
        Lake.estimate : Find what the same call would cost.

        Examples
        --------
        >>> def particle_count(box, species):
        ...     return box.count(species)
        >>> today = cl.open_lake("demo/lake").sel(set="CV", z=0)
        >>> today.apply(particle_count, species="dm").values.tolist()
        [110592, 110592, 110592]
        """
        from camels_lake.query.sweeps.sweep import sweep

        statistic, options, settings = parse_arguments(
            f, template, version, missing, needs, options
        )
        return sweep(self._listed, self._cache, statistic, options, settings)

    @fill_docstring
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
        """Return what `Lake.apply` would read, write and hold in memory, and how much is cached.

        If `f` declares its `inputs` and has a template, as `cl.stats.maps` does, this reads no
        particles. Any other function is computed at once for one box, to see which fields it reads.

        Parameters
        ----------
        {sweeps.FUNCTION}
        {sweeps.VERSION}
        {sweeps.TEMPLATE}
        {sweeps.MISSING}
        {sweeps.NEEDS}
        **options
            The keyword arguments of `f`, as for `Lake.apply`.

        Returns
        -------
        Estimate
            The numbers of boxes, and the sizes in bytes. It prints as one sentence.

        Examples
        --------
        >>> today = cl.open_lake("demo/lake", cache=False).sel(set="CV", z=0)
        >>> today.estimate(cl.stats.maps, fields="T", pixels=64)
        maps of 3 boxes, 0 of them cached: reads up to ...
        """
        from camels_lake.query.sweeps.estimate import estimate

        statistic, options, settings = parse_arguments(
            f, template, version, missing, needs, options
        )
        return estimate(self._listed, self._cache, statistic, options, settings)
