"""The class `Box`, through which a statistic reads one run at one output."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from camels_lake.box.catalogs.catalog import Catalog
from camels_lake.box.catalogs.cuts import Cut
from camels_lake.box.catalogs.photometry import band_names
from camels_lake.box.field_names import Fields, field_list
from camels_lake.box.particles.apertures import (
    Apertures,
    ChosenHalos,
    CutoutOptions,
    given_options,
    make_apertures,
)
from camels_lake.box.particles.by_id import Duplicates, ParticlesById, id_request
from camels_lake.box.particles.cell_grid import grid_shape
from camels_lake.box.particles.fields import check_read_fits
from camels_lake.box.particles.species import Particles
from camels_lake.box.particles.streams import FieldStream
from camels_lake.box.reader import FRAME, LABELS, NO_TWIN, PARAMETERS, ZOOM, BoxReader
from camels_lake.box.star_formation_log import StarFormationLog, sfr_log
from camels_lake.box.supply import AbsentError
from camels_lake.box.tracing import TracedBox, with_supplier
from camels_lake.box.trees.trees import Trees
from camels_lake.docstrings import fill_docstring
from camels_lake.errors import MissingDataError, check_choice, refusing_unknown_options
from camels_lake.runtime.devices import Device
from camels_lake.schema.choices import Missing
from camels_lake.schema.fields import QUANTITIES, Units
from camels_lake.schema.header import Header, particles_per_side
from camels_lake.schema.maps import MapField
from camels_lake.schema.products import SNAPSHOT, STORED_PRODUCTS
from camels_lake.schema.saved_names import with_saved_names
from camels_lake.schema.suites import is_nbody, suite_parameters
from camels_lake.store.stored_products import Run, redshift_of

if TYPE_CHECKING:
    from camels_lake.box.particles.aperture_scan import ApertureScan
    from camels_lake.box.particles.cutouts import Cutout
    from camels_lake.box.published import GridFiles, MapFiles, SpectrumFiles
    from camels_lake.kernels.gpu.radii import ResidentSpecies
    from camels_lake.kernels.spatial.reach import TargetRegions


def open_cutout(
    particles: Particles, fields: Fields, region: CutoutOptions, units: Units, recenter: bool
) -> "Cutout | None":
    """Return the cutout that the options describe, or None if they ask for the whole species.

    Making a cutout reads positions or membership to find its rows. A whole species needs no
    compiled code, so the module of cutouts is imported only on demand.
    """
    if not given_options(region) and not recenter:
        return None
    from camels_lake.box.particles.cutouts import Cutout

    return Cutout(particles, fields, region, units, recenter)


class Box(TracedBox):
    """One run at one output: the argument that every statistic receives.

    `Lake.apply` passes a box to your function, and `Lake.box` returns one to try things on. A box
    is small and can be pickled. It records what is read through it, so that a cached result is
    served only while those inputs are unchanged.

    Its properties read no particles. `Box.particles`, `Box.blocks`, `Box.catalog` and the like
    read at once, into xarray objects. `Box.species`, `Box.stream`, `Box.visit` and
    `Box.catalog_columns` open the same data as plain arrays, as the built-in statistics do.

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
    >>> box.run, box.snapshot, box.size
    ('CV_0', 90, 25.0)
    >>> box.particles("gas", "Temperature").Temperature.units
    'K'
    """

    def __repr__(self) -> str:
        """Return the box's label, redshift and side in comoving Mpc/h."""
        if self._reader.supplier and math.isnan(self._reader.a):
            return f"<Box {self.label}, not fetched yet>"
        return f"<Box {self._reader.label}, z = {self.redshift:.2f}, {self.size:g} Mpc/h>"

    def cache_identity(self) -> object:
        """Return what distinguishes this box in the cache key of a function that refers to it.

        :meta private:
        """
        return self._reader, self._twin

    @property
    def _dated(self) -> BoxReader:
        """The box's reader, once the lake has a header that gives its time, size and cosmology."""
        self._reader.supply_any_header()
        return self._reader

    @property
    def local(self) -> "Box":
        """The same box, limited to what its lake stores: it fetches nothing from a source."""
        return with_supplier(self, None) if self._reader.supplier else self

    @property
    def label(self) -> str:
        """The box's name in messages, with its suite, volume, run and snapshot."""
        return self._reader.label

    @property
    def suite(self) -> str:
        """The suite, such as `IllustrisTNG` or `IllustrisTNG_DM`."""
        return self._reader.run.suite

    @property
    def volume(self) -> str:
        """The volume, such as `L50n512`."""
        return self._reader.run.volume

    @property
    def is_nbody(self) -> bool:
        """Whether the run has only dark matter."""
        return is_nbody(self.suite)

    @property
    def is_zoom(self) -> bool:
        """Whether the run is a zoom: one region at high resolution, in a box of coarse matter."""
        self._dated.record_dependency(ZOOM)
        return self._reader.is_zoom()

    @property
    def run(self) -> str:
        """The run's name, such as `SB35_17`."""
        return self._reader.run.name

    @property
    def snapshot(self) -> int:
        """The output's number: from 0 to 90 in the release, or to 99 in CAMELS-SAM."""
        return self._reader.snapshot

    @property
    def size(self) -> float:
        """The side of the box in comoving Mpc/h."""
        return self._dated.size

    @property
    def a(self) -> float:
        """The scale factor, from the snapshot's header or, without a snapshot, the catalog's."""
        return self._dated.a

    @property
    def redshift(self) -> float:
        """The redshift, computed from the scale factor `a`."""
        return float(redshift_of(self.a))

    @property
    def h(self) -> float:
        """The Hubble constant in units of 100 km/s/Mpc.

        It comes from the snapshots' headers, or else from the parameter table or the catalogs.
        """
        return self._dated.run.precise_parameter("HubbleParam")

    @property
    def parameters(self) -> dict[str, float]:
        """The run's parameters and `seed`, by name. A value that no table or header gave is NaN."""
        names = [*suite_parameters(self._reader.run.suite), "seed"]
        return dict.fromkeys(names, float("nan")) | self._dated.parameters

    def cosmology(self, name: str) -> float:
        """Return a cosmological parameter with all the digits that the run used.

        `Box.parameters` has the parameter table's values, which are rounded. Reads no data.

        Parameters
        ----------
        name
            One of "Omega0", "OmegaBaryon", "OmegaLambda" and "HubbleParam". "OmegaLambda" is
            1 - Omega0 unless a header states otherwise.

        Returns
        -------
        float
            The dimensionless value, or NaN if no header or table states it.

        Examples
        --------
        >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
        >>> round(box.cosmology("Omega0"), 2)
        0.3
        """
        known = "Omega0", "OmegaBaryon", "OmegaLambda", "HubbleParam"
        check_choice("cosmological parameter", name, known)
        return self._dated.cosmology(name)

    def has(self, product: str) -> bool:
        """Return whether a product was ingested for this box.

        Reads only the lake's index. If the lake has a source, the product's header is fetched.

        Parameters
        ----------
        product
            The name of a product, such as "snapshot", "subfind" or "sublink".

        Returns
        -------
        bool
            True if the product was ingested, even if its data has since been dropped.

        Examples
        --------
        >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
        >>> box.has("subfind"), box.has("cmd")
        (True, False)
        """
        check_choice("product", product, STORED_PRODUCTS)
        return self._reader.has(product)

    @refusing_unknown_options
    def row_counts(self, product: str = SNAPSHOT) -> tuple[int, ...]:
        """Return the number of rows in each table of a product.

        Reads only the lake's index.

        Parameters
        ----------
        product
            The name of a product. The default, "snapshot", has a table for each particle type.

        Returns
        -------
        tuple of int
            The length of each table: for a snapshot, of the particle types 0 to 5. It is -1 for
            a table that the source lacks, such as one of Rockstar's.

        Examples
        --------
        >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
        >>> box.row_counts()[1] == 48**3
        True
        """
        check_choice("product", product, STORED_PRODUCTS)
        return self._reader.row_counts(product)

    @property
    def particles_per_side(self) -> int:
        """The number of particles along each side of the initial lattice."""
        return particles_per_side(self.row_counts())

    @property
    def header(self) -> Header:
        """The snapshot's header: `box_size` and `mass_table` in code units, and their `frame`."""
        return self._reader.header

    @property
    def slab_count(self) -> int | None:
        """The number of slabs along x in which particles are stored; None without positions."""
        shape = grid_shape(self._reader.manifest)
        return shape[0] if shape else None

    @property
    def source_attributes(self) -> dict[str, dict[str, Any]]:
        """The HDF5 attributes of the snapshot's first source file, unchanged, by group and name."""
        groups = self._reader.manifest.attributes.items()
        return {group: {key: item.value for key, item in attrs.items()} for group, attrs in groups}

    @property
    def source_header(self) -> dict[str, Any]:
        """The attributes of the `Header` group of the source snapshot, unchanged, by name."""
        return self.source_attributes["Header"]

    @property
    def nbody(self) -> "Box":
        """The box of the N-body twin at the same output. An N-body box returns itself.

        Raises `cl.MissingDataError` if the twin was not ingested.
        """
        if self.is_nbody:
            return self
        if self._twin is None:
            self._reader.dependencies[NO_TWIN] = ""
            if self._reader.supplier:
                raise AbsentError(f"The source has no N-body twin of {self.label}.")
            raise MissingDataError(f"The N-body twin of {self._reader.label} was not ingested.")
        self._twin.record_dependency(FRAME)
        self._twin.record_dependency(LABELS)
        return Box(self._twin, None, self._steps)

    @fill_docstring
    def count(self, species: str) -> int:
        """Return the number of particles of a species.

        Reads no particles.

        Parameters
        ----------
        {particles.SPECIES}

        Returns
        -------
        int
            The number of particles in the whole box.

        Examples
        --------
        >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
        >>> box.count("dm")
        110592
        """
        return sum(count for _, _, count in self.species(species).block_ranges())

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
        """Read the particles of a species, or a cutout of them, into memory.

        Reads at once. `Lake.particles` takes the same arguments, and is lazy.

        Parameters
        ----------
        {particles.SPECIES}
        {particles.FIELDS}
        {particles.UNITS}
        {particles.RECENTER}
        {particles.BY_ID}
        {particles.REGION}

        Returns
        -------
        xarray.Dataset
            A variable for each field, over `particle` and any components, with its unit in the
            attribute `units`. Without `ids`, rows are in spatial order. The coordinate `source_row`
            gives each particle's row in the source.

        Raises
        ------
        ResourceError
            If the fields would not fit in the memory budget. This is checked before they are read.

        See Also
        --------
        Box.blocks : Read the same particles a block at a time.
        Box.cutouts : Read many cutouts in one pass.

        Examples
        --------
        >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
        >>> gas = box.particles("gas", ["Coordinates", "Masses"], halo=0, recenter=True)
        >>> gas.Coordinates.dims, gas.Masses.units
        (('particle', 'xyz'), 'Msun/h')
        """
        request = id_request(
            self._reader, species, ids, units, missing, duplicates, region, recenter
        )
        if request:
            return ParticlesById(self._reader, request, fields, ids).read_dataset()
        particles = self.species(species)
        purpose = f"Reading the {particles.name} of {self.label}"
        if cutout := open_cutout(particles, fields, region, units, recenter):
            check_read_fits(cutout.fields.values(), len(cutout.rows), purpose)
            return cutout.read_dataset(cutout.rows)
        opened = particles.open_fields(fields, units)
        check_read_fits(opened.values(), particles.stored_rows, purpose)
        return particles.read_dataset(opened, 0, particles.stored_rows)

    @fill_docstring
    def blocks(
        self,
        species: str,
        fields: Fields = None,
        *,
        units: Units = "comoving",
        recenter: bool = False,
        **region: Unpack[CutoutOptions],
    ) -> Iterator[xr.Dataset]:
        """Read the particles of a species, or a cutout of them, a block at a time.

        Blocks are read as the loop advances, so the whole species need not fit in memory.

        Parameters
        ----------
        {particles.SPECIES}
        {particles.FIELDS}
        {particles.UNITS}
        {particles.RECENTER}
        {particles.REGION}

        Returns
        -------
        iterator of xarray.Dataset
            One or more blocks of up to about a million particles, each like the result of
            `Box.particles`.

        Examples
        --------
        >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
        >>> sum(block.sizes["particle"] for block in box.blocks("dm", "Velocities"))
        110592
        """
        particles = self.species(species)
        if cutout := open_cutout(particles, fields, region, units, recenter):
            return map(cutout.read_dataset, cutout.row_blocks())
        opened = particles.open_fields(fields, units)
        return particles.read_blocks(opened)

    @fill_docstring
    def cutouts(
        self,
        species: str,
        fields: Fields = None,
        *,
        units: Units = "comoving",
        recenter: bool = False,
        **regions: Unpack[CutoutOptions],
    ) -> Iterator[tuple[int, xr.Dataset]]:
        """Read many cutouts of a species in one pass through the box.

        Particles are read as the loop advances, and each stored chunk is decoded about once.

        Parameters
        ----------
        {particles.SPECIES}
        {particles.FIELDS}
        {particles.UNITS}
        {particles.RECENTER}
        {particles.REGIONS}

        Returns
        -------
        iterator of (int, xarray.Dataset)
            Each cutout's index in the request, and its particles as `Box.particles` gives them.
            Cutouts come in the order in which the pass along x finishes them.

        See Also
        --------
        Box.visit : Sum over cutouts, faster and without keeping any of them whole in memory.

        Examples
        --------
        >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
        >>> halos = box.catalog("halos", [], top=3, by="Group_M_Crit200")
        >>> sorted(index for index, gas in box.cutouts("gas", "Masses", halo=halos))
        [0, 1, 2]
        """
        from camels_lake.box.particles.cutouts import read_cutouts

        return read_cutouts(self.species(species), fields, regions, units, recenter)

    @fill_docstring
    def visit(
        self,
        species: str,
        fields: Fields = (),
        *,
        units: Units = "comoving",
        **regions: Unpack[CutoutOptions],
    ) -> "ApertureScan":
        """Open a pass over many cutouts that hands out their particles in pieces, as plain arrays.

        This suits sums over cutouts of any size, such as profiles and images. Particles are read
        when you call `map(work)` on the result, which calls `work(piece)` on all cores.

        Parameters
        ----------
        {particles.SPECIES}
        fields
            The name of a field, or a list of names, for each piece's `values`. By default, none.
        {particles.UNITS}
        {particles.REGIONS}

        Returns
        -------
        cl.box.ApertureScan
            The pass. Each of its pieces has the `number` of its cutout, the `offsets` of its
            particles from the centre over (particle, xyz), and the `values` of the fields.

        Examples
        --------
        >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
        >>> scan, masses = box.visit("gas", "Masses", halo=[0, 1], radius=2), np.zeros(2)
        >>> for index, mass in scan.map(lambda piece: piece.values[0].sum()):
        ...     masses[index] += mass
        >>> masses > 0
        array([ True,  True])
        """
        from camels_lake.box.particles.aperture_scan import ApertureScan

        particles = self.species(species)
        opened = [particles.field(name, units) for name in field_list(fields or ())]
        return ApertureScan(particles, self.apertures(units=units, **regions), opened)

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
    ) -> xr.Dataset:
        """Read a halo catalog, or some of its rows, into memory.

        Reads at once. `Lake.catalog` takes the same arguments for many boxes, and is lazy.

        Parameters
        ----------
        {halo_catalogs.KIND}
        fields
            The name of a field, or a list of names. By default, all the catalog's. A name may be a
            component, such as "SubhaloMassType[stars]"; a `Group*` field of a subhalo's host; a
            `Subhalo*` field of a halo's central; "is_central"; a zoom's "is_target" or
            "contamination"; or a parameter of the run.
        {halo_catalogs.CUT}
        {particles.UNITS}

        Returns
        -------
        xarray.Dataset
            A variable for each field, over `row` and any components, with its unit in the
            attribute `units`. The coordinate `id` identifies each row to cutouts and trees.

        Examples
        --------
        >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
        >>> halos = box.catalog("halos", ["GroupPos"], top=3, by="Group_M_Crit200")
        >>> halos.GroupPos.shape, halos.GroupPos.units
        ((3, 3), 'cMpc/h')
        """
        catalog = self.catalog_columns(kind, units=units)
        rows = Cut.from_options(where, top, by).rows(catalog)
        return with_saved_names(catalog.read_dataset(fields, rows))

    @refusing_unknown_options
    def trees(self, kind: str, *, parameters: bool = True) -> Trees:
        """Open the merger trees of this box's run.

        Reads nothing until you call a method of the result.

        Parameters
        ----------
        kind
            One of "sublink", "sublink_gal" and "consistent_trees".
        parameters
            Whether results have all the run's parameters as coordinates. Without them, a cached
            statistic stays valid when parameters that it does not use change.

        Returns
        -------
        Trees
            The trees over all outputs. IDs that are given as a start refer to this box's output.

        Examples
        --------
        >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
        >>> box.trees("sublink").main_branch(0).Mass.dims
        ('row', 'snapshot')
        """
        reader, run = self._reader, self._reader.run
        # The run's name, set and parameters become coordinates of the results.
        reader.record_dependency(LABELS)
        if parameters:
            reader.record_dependency(PARAMETERS)
        else:
            run = Run(*run.key, run.set, cosmology={})
        reader_of = partial(_reader_with_trees, reader, kind)
        outputs = partial(list[int], [reader.snapshot])  # Unlike closures, these can be pickled.
        return Trees(kind, run.suite, run.volume, {run.name: run}, reader_of, outputs)

    @refusing_unknown_options
    def sfr_log(self, *, units: Units = "comoving", repeats: bool = False) -> xr.Dataset:
        """Read the run's log of star formation, `sfr.txt`, into memory.

        Parameters
        ----------
        units
            The unit of masses: "comoving" for Msun/h, "physical" for Msun, or "code" for
            1e10 Msun/h. Rates are always in Msun/yr.
        repeats
            Whether to keep every line of the log. By default, a step that was run again after a
            restart appears once, with the values of its last run.

        Returns
        -------
        xarray.Dataset
            The log's columns over `row`, one row for each time step, with the coordinates `a`, `z`
            and `source_row`. `sfr` is the star-formation rate of the whole box.

        Examples
        --------
        >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
        >>> log = box.sfr_log()
        >>> log.sfr.dims, log.sfr.units
        (('row',), 'Msun/yr')
        """
        return sfr_log(self._reader, units, repeats)

    @fill_docstring
    @refusing_unknown_options
    def radii(
        self, species: str, *, units: Units = "comoving", device: Device = "auto"
    ) -> xr.DataArray:
        """Return each particle's smoothing radius: the distance to its 32nd nearest neighbour.

        The search is exact and periodic. Neighbours are of the same particle type, in which stars
        and winds count together, and a particle is its own first neighbour. Reads the positions,
        unless the radii are cached.

        Parameters
        ----------
        {particles.SPECIES}
        {particles.UNITS}
        device
            Where to compute: "cpu", "gpu", or "auto" for a GPU if one is usable.

        Returns
        -------
        xarray.DataArray
            The radii over `particle`, in the order of `Box.particles`; by default in comoving
            Mpc/h.

        Examples
        --------
        >>> box = cl.open_lake("demo/lake", cache=False).sel(run="CV_0", z=0).box()
        >>> radii = box.radii("stars")
        >>> radii.dims, radii.units
        (('particle',), 'cMpc/h')
        """
        particles = self.species(species)
        positions = particles.field("Coordinates", units)
        scale = QUANTITIES["length"].scale(units, particles.header.frame)
        radii = self.stored_radii(particles.particle_type, device)
        radii = radii[particles.species_rows(0, particles.stored_rows)]
        attrs = {"long_name": "smoothing radius", "units": positions.attrs["units"]}
        return xr.DataArray(radii * np.float32(scale), dims="particle", name="radius", attrs=attrs)

    def species(self, name: str) -> Particles:
        """Open the particles of a species, to read them as plain arrays.

        Reads no particles.

        Parameters
        ----------
        name
            A species, such as "gas", or a whole particle type, such as "PartType4".

        Returns
        -------
        cl.box.Particles
            The reader of the species' fields.

        Examples
        --------
        >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
        >>> box.species("dm").field("Coordinates", "comoving").read(0, 10).shape
        (10, 3)
        """
        return Particles(self._reader, name)

    @fill_docstring
    @refusing_unknown_options
    def stream(
        self,
        species: str,
        fields: str | Sequence[str],
        *,
        vectors: Sequence[str] = (),
        where: str | None = None,
        units: Units = "comoving",
    ) -> FieldStream:
        """Open fields for a sum over a whole species, on all cores and in little memory.

        Reads no particles until you call `total` on the result.

        Parameters
        ----------
        {particles.SPECIES}
        fields
            The name of a field with one number for each particle, or a list of names. A name may
            be a product, such as "Masses*Density".
        vectors
            The names of fields with several components, such as "Coordinates". Their values are
            passed after those of `fields`.
        where
            A condition on fields, in `units`, that particles must meet. By default, all count.
        {particles.UNITS}

        Returns
        -------
        cl.box.FieldStream
            The opened fields, whose `total` method adds them up.

        Examples
        --------
        >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
        >>> def add(total, masses):
        ...     total += len(masses)
        >>> int(box.stream("dm", "Masses").total(add, ()))
        110592
        """
        names = [fields] if isinstance(fields, str) else fields
        return FieldStream(self.species(species), names, vectors, where, units)

    @fill_docstring
    @refusing_unknown_options
    def catalog_columns(self, kind: str, *, units: Units = "comoving") -> Catalog:
        """Open a halo catalog, to read its columns as plain arrays.

        Reads no rows.

        Parameters
        ----------
        {halo_catalogs.KIND}
        {particles.UNITS}

        Returns
        -------
        cl.box.Catalog
            The reader of the catalog's columns.

        Examples
        --------
        >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
        >>> box.catalog_columns("halos").read("GroupPos", slice(0, 2)).shape
        (2, 3)
        """
        return Catalog(self._reader, kind, units)

    @fill_docstring
    @refusing_unknown_options
    def halos(self, kind: str, ids: Any, *, units: Units = "comoving") -> ChosenHalos:
        """Open some Subfind halos or subhalos, to read their positions and radii.

        Their lengths are converted exactly as the particles' positions are, so that the two can be
        compared. Reads no rows of the catalog.

        Parameters
        ----------
        kind
            Either "halos" or "subhalos".
        ids
            One ID, a list of IDs, or a result of `Box.catalog` for this box.
        {particles.UNITS}

        Returns
        -------
        cl.box.ChosenHalos
            The reader of those objects' lengths.

        Examples
        --------
        >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
        >>> box.halos("halos", [0, 1]).lengths("GroupPos").shape
        (2, 3)
        """
        check_choice("kind of catalog", kind, ("halos", "subhalos"))
        return ChosenHalos(self._reader, kind.removesuffix("s"), ids, units)

    @fill_docstring
    def apertures(
        self, *, units: Units = "comoving", **regions: Unpack[CutoutOptions]
    ) -> Apertures:
        """Return the centres and sizes of many cutouts, checked and as arrays.

        Reads no particles, and reads the catalog if halos or subhalos are named.

        Parameters
        ----------
        {particles.UNITS}
        {particles.REGIONS}

        Returns
        -------
        cl.box.Apertures
            The spheres, cuboids or halos, with lengths in `units`, for a `cl.box.ApertureScan`.

        Examples
        --------
        >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
        >>> box.apertures(center=[[1, 2, 3], [4, 5, 6]], radius=2).radii
        array([2., 2.])
        """
        return make_apertures(self._reader, regions, units)

    @refusing_unknown_options
    def stored_radii(
        self, kind: str, device: Device = "auto", near: "TargetRegions | None" = None
    ) -> np.ndarray:
        """Return the smoothing radii of `Box.radii` for a whole particle type, as a plain array.

        Reads the positions, unless the radii are cached.

        Parameters
        ----------
        kind
            A particle type, such as "PartType0".
        device
            Where to compute: "cpu", "gpu", or "auto" for a GPU if one is usable.
        near
            Regions outside which radii are not needed, to save time: the radius of a particle
            whose sphere cannot reach them may then be 0. By default, all radii are computed.

        Returns
        -------
        numpy.ndarray
            The radius of each stored row, in the snapshot's code unit of length (ckpc/h in CAMELS).

        Examples
        --------
        >>> box = cl.open_lake("demo/lake", cache=False).sel(run="CV_0", z=0).box()
        >>> len(box.stored_radii("PartType4")) == box.species("PartType4").stored_rows
        True
        """
        from camels_lake.box.particles.radii import stored_radii  # Numba is slow to import

        return stored_radii(self, kind, device, near)

    def resident_radii(self, kind: str) -> "ResidentSpecies | np.ndarray":
        """Return the radii of `Box.stored_radii` to a statistic that is running on the GPU.

        Reads the positions, unless the radii are cached. Radii that have to be computed need a
        GPU, and stay on it, together with the positions, if it has enough memory.

        Parameters
        ----------
        kind
            A particle type, such as "PartType0".

        Returns
        -------
        object
            The radii and positions on the GPU, or else a NumPy array with the radius of each
            stored row. Lengths are in the snapshot's code unit.

        Examples
        --------
        >>> def radii_of_gas(box, on_gpu):
        ...     return box.resident_radii("PartType0") if on_gpu else box.stored_radii("PartType0")
        """
        from camels_lake.box.particles.radii import resident_radii

        return resident_radii(self, kind)

    def map_field(self, name: str) -> MapField | None:
        """Return the definition of a named map, such as `Mgas`.

        Reads no data. The result of the statistic then depends on the definition.

        Parameters
        ----------
        name
            The name of a map in the CAMELS Multifield Dataset, or any other text.

        Returns
        -------
        MapField or None
            The species and the fields that the map sums, or None if no map has this name.

        Examples
        --------
        >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
        >>> box.map_field("Mgas").species, box.map_field("Density")
        ('gas', None)
        """
        return self._reader.map_field(name)

    def sfr_columns(self) -> StarFormationLog:
        """Open the run's log of star formation, `sfr.txt`, to read it as plain arrays.

        Reads no rows.

        Returns
        -------
        cl.box.StarFormationLog
            The reader of the log.

        Examples
        --------
        >>> box = cl.open_lake("demo/lake").sel(run="CV_0", z=0).box()
        >>> a, rate = box.sfr_columns().rates()
        >>> a.shape == rate.shape
        True
        """
        return StarFormationLog(self._reader)

    def spectrum_files(self) -> "SpectrumFiles":
        """Open the power spectra that the release publishes for this box.

        Reads only the lake's index.

        Returns
        -------
        cl.box.SpectrumFiles
            The description of the spectra, to pass to `cl.box.read_spectra`.

        Examples
        --------
        >>> _ = cl.ingest("CAMELS", "pk-lake", run="CV_0", z=0, products="pk", progress=False)
        >>> box = cl.open_lake("pk-lake").box()
        >>> "m" in box.spectrum_files().letters
        True
        """
        from camels_lake.box.published import SpectrumFiles

        return SpectrumFiles(self._reader)

    def map_files(self) -> "MapFiles":
        """Open this box's maps from the CAMELS Multifield Dataset, to read them as plain arrays.

        Reads no pixels.

        Returns
        -------
        cl.box.MapFiles
            The reader of the maps.

        Examples
        --------
        >>> _ = cl.ingest("CAMELS", "cmd-lake", run="CV_0", z=0, products="cmd", progress=False)
        >>> box = cl.open_lake("cmd-lake").box()
        >>> "Mgas" in box.map_files().names
        True
        """
        from camels_lake.box.published import MapFiles

        return MapFiles(self._reader)

    def grid_files(self) -> "GridFiles":
        """Open this box's 3D grids from the CAMELS Multifield Dataset, to read as plain arrays.

        Reads no voxels.

        Returns
        -------
        cl.box.GridFiles
            The reader of the grids.

        Examples
        --------
        >>> _ = cl.ingest("CAMELS", "grid-lake", run="CV_0", products="cmd_grids", progress=False)
        >>> box = cl.open_lake("grid-lake").sel(z=0).box()
        >>> len(box.grid_files().sides)
        1
        """
        from camels_lake.box.published import GridFiles

        return GridFiles(self._reader)

    def photometry_bands(self) -> list[str]:
        """Return the names of the subhalos' columns of published photometry.

        Reads no rows.

        Returns
        -------
        list of str
            Names that `Box.catalog` takes for subhalos, each of a stellar population model, a
            luminosity or flux, without or with dust, in one filter.

        Examples
        --------
        >>> products = ["subfind", "photometry"]
        >>> _ = cl.ingest("CAMELS", "light", run="CV_0", z=0, products=products, progress=False)
        >>> bands = cl.open_lake("light").box().photometry_bands()
        >>> "BC03_luminosity_attenuated_SLOAN_SDSS_g" in bands
        True
        """
        return band_names(self._reader)


@fill_docstring
def joined_catalog(boxes: Sequence[Box], kind: str, *, units: Units = "comoving") -> Catalog:
    """Open the halo catalogs of several boxes as one table, end to end.

    Use it in a statistic's `compute_many`. If the boxes differ in the type or units of a column
    that is then read, `compute_many` is interrupted, and called again for each stretch of boxes
    that are alike. Reads no rows.

    Parameters
    ----------
    boxes
        The boxes, in the order in which their rows are to come.
    {halo_catalogs.KIND}
    {particles.UNITS}

    Returns
    -------
    cl.box.Catalog
        The reader of the joined columns.

    Examples
    --------
    >>> today = cl.open_lake("demo/lake").sel(z=0)
    >>> boxes = [today.sel(run=run).box() for run in ("CV_0", "CV_1")]
    >>> joined = cl.box.joined_catalog(boxes, "halos")
    >>> joined.rows == sum(box.catalog_columns("halos").rows for box in boxes)
    True
    """
    return Catalog([box._reader for box in boxes], kind, units)


class BoxList(Sequence[Box]):
    """The boxes of a sweep, as a statistic's `labels` function receives them.

    It is a sequence of `Box` objects, each made only when it is asked for. A sweep can have
    100,000 boxes, so `indexed` is far quicker than a loop over them.

    Examples
    --------
    >>> def scale_factors(boxes: cl.box.BoxList) -> np.ndarray:
    ...     return boxes.indexed("snapshot", "a")
    """

    @abstractmethod
    def indexed(self, product: str, field: str) -> np.ndarray:
        """Return what the lake's index records about a product, for every box.

        Reads no data.

        Parameters
        ----------
        product
            The name of a product, such as "snapshot".
        field
            A column of the index, such as "a", "box_size" (comoving Mpc/h) or "rows".

        Returns
        -------
        numpy.ndarray
            One row for each box, which is zero if the box lacks the product.

        Examples
        --------
        >>> def largest_side(boxes: cl.box.BoxList) -> float:
        ...     return boxes.indexed("snapshot", "box_size").max()
        """


def _reader_with_trees(reader: BoxReader, kind: str, run_name: str) -> BoxReader | None:
    """Return a box's reader, whatever the run's name, or None if it lacks these trees."""
    return reader if reader.has(kind) else None
