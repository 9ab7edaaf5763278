"""`Box`: what a statistic sees."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import xarray as xr

from camels_lake.box.catalogs.catalog import Catalog
from camels_lake.box.catalogs.cuts import Cut
from camels_lake.box.field_names import Fields, field_list
from camels_lake.box.particles.apertures import (
    Apertures,
    ChosenHalos,
    CutoutOptions,
    given_options,
    make_apertures,
)
from camels_lake.box.particles.fields import check_read_fits
from camels_lake.box.particles.species import Particles
from camels_lake.box.particles.streams import FieldStream
from camels_lake.box.reader import FRAME, LABELS, NO_TWIN, PARAMETERS, BoxReader
from camels_lake.box.star_formation_log import StarFormationLog, sfr_log
from camels_lake.box.tracing import StepCache
from camels_lake.box.trees.trees import Trees
from camels_lake.errors import MissingDataError, check_choice
from camels_lake.runtime.devices import Device
from camels_lake.schema.fields import QUANTITIES, Units
from camels_lake.schema.header import Header, particles_per_side
from camels_lake.schema.maps import MapField
from camels_lake.schema.products import SNAPSHOT, STORED_PRODUCTS
from camels_lake.schema.suites import describe_suite, is_nbody
from camels_lake.store.stored_products import redshift_of

if TYPE_CHECKING:
    from camels_lake.box.particles.aperture_scan import ApertureScan
    from camels_lake.box.particles.cutouts import Cutout
    from camels_lake.box.published import MapFiles, SpectrumFiles
    from camels_lake.kernels.gpu.radii import ResidentSpecies
    from camels_lake.kernels.spatial.reach import TargetRegions


def open_cutout(
    particles: Particles, fields: Fields, place: CutoutOptions, units: Units, recenter: bool
) -> "Cutout | None":
    """None for a whole species, which needs no compiled code and so is spared its import."""
    if not given_options(place) and not recenter:
        return None
    from camels_lake.box.particles.cutouts import Cutout

    return Cutout(particles, fields, place, units, recenter)


class Box:
    """One run at one snapshot, as a statistic sees it. Small and picklable.

    It is the only way that a statistic reads, and it records what was read, so that a stored result
    is served only while that is unchanged. Its properties read no particles. `particles`, `blocks`,
    `catalog` and the like read at once, into xarray objects. `species`, `stream`, `visit` and
    `catalog_columns` open the same data as plain arrays, as the built-in statistics do.
    """

    def __init__(self, stored: BoxReader, twin: BoxReader | None, steps: StepCache) -> None:
        self._reader = stored
        self._twin = twin
        self._steps = steps

    def __repr__(self) -> str:
        return f"<Box {self._reader.label}, z = {self.redshift:.2f}, {self.size:g} Mpc/h>"

    def cache_identity(self) -> object:
        """Return what tells this box from others when a user's function refers to it.

        :meta private:
        """
        return self._reader, self._twin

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
    def run(self) -> str:
        """The run's name, such as `SB35_17`."""
        return self._reader.run.name

    @property
    def snapshot(self) -> int:
        """The output's number: from 0 to 90 in the release's volumes."""
        return self._reader.snapshot

    @property
    def size(self) -> float:
        """The side of the box in comoving Mpc/h."""
        return self._reader.size

    @property
    def a(self) -> float:
        """The scale factor in the snapshot's header, or without one in the catalog's."""
        return self._reader.a

    @property
    def redshift(self) -> float:
        """The redshift, computed from the scale factor `a`."""
        return float(redshift_of(self.a))

    @property
    def h(self) -> float:
        """The Hubble constant in 100 km/s/Mpc: the snapshots', else the table's or catalogs'."""
        return self._reader.run.precise_parameter("HubbleParam")

    @property
    def parameters(self) -> dict[str, float]:
        """The run's parameters and seed. Those that no table or header gave are NaN."""
        names = [*describe_suite(self._reader.run.suite).parameters, "seed"]
        return dict.fromkeys(names, float("nan")) | self._reader.parameters

    def cosmology(self, name: str) -> float:
        """Return Omega0, OmegaBaryon or HubbleParam with all the digits that the run used.

        `parameters` has the table's values, which are rounded. NaN if nothing states it.
        """
        check_choice("cosmological parameter", name, ("Omega0", "OmegaBaryon", "HubbleParam"))
        return self._reader.cosmology(name)

    def has(self, product: str) -> bool:
        """Return whether a product, such as "subfind", was ingested. It may have been dropped."""
        check_choice("product", product, STORED_PRODUCTS)
        return self._reader.has(product)

    def row_counts(self, product: str = SNAPSHOT) -> tuple[int, ...]:
        """Return the rows of each particle type, or of each table of another product."""
        check_choice("product", product, STORED_PRODUCTS)
        return self._reader.row_counts(product)

    @property
    def particles_per_side(self) -> int:
        """The side of the initial lattice of particles."""
        return particles_per_side(self.row_counts())

    @property
    def header(self) -> Header:
        """The snapshot's `box_size` and `mass_table` in code units, and the `frame` of those."""
        return self._reader.manifest.header

    @property
    def slab_count(self) -> int | None:
        """The number of slabs along x that particles are stored in; None without positions."""
        tables = self._reader.manifest.tables.values()
        return next((table.cells.shape[0] for table in tables if table.cells), None)

    @property
    def source_attributes(self) -> dict[str, dict[str, Any]]:
        """The attributes of each group of the source's first file, as stored."""
        groups = self._reader.manifest.attributes.items()
        return {group: {key: item.value for key, item in attrs.items()} for group, attrs in groups}

    @property
    def source_header(self) -> dict[str, Any]:
        """The source's `Header`, as stored."""
        return self.source_attributes["Header"]

    @property
    def nbody(self) -> "Box":
        """The N-body twin at the same snapshot. An N-body box is its own."""
        if self.is_nbody:
            return self
        if self._twin is None:
            self._reader.dependencies[NO_TWIN] = ""
            raise MissingDataError(f"The N-body twin of {self._reader.label} was not ingested.")
        self._twin.record_dependency(FRAME)
        self._twin.record_dependency(LABELS)
        return Box(self._twin, None, self._steps)

    def count(self, species: str) -> int:
        """How many particles of a species the box has. Reads none of them."""
        return sum(count for _, _, count in self.species(species).block_ranges())

    def particles(
        self,
        species: str,
        fields: Fields = None,
        *,
        units: Units = "comoving",
        recenter: bool = False,
        **place: Unpack[CutoutOptions],
    ) -> xr.Dataset:
        """Read a species, or a cutout of it, into a Dataset over `particle`.

        The options are those of `Lake.particles`: by default, comoving Mpc/h, Msun/h and km/s.
        What would not fit in the memory budget is refused before it is read.
        """
        particles = self.species(species)
        purpose = f"Reading the {particles.name} of {self.label}"
        if cutout := open_cutout(particles, fields, place, units, recenter):
            check_read_fits(cutout.fields.values(), len(cutout.rows), purpose)
            return cutout.read_dataset(cutout.rows)
        opened = particles.open_fields(fields, units)
        check_read_fits(opened.values(), particles.stored_rows, purpose)
        return particles.read_dataset(opened, 0, particles.stored_rows)

    def blocks(
        self,
        species: str,
        fields: Fields = None,
        *,
        units: Units = "comoving",
        recenter: bool = False,
        **place: Unpack[CutoutOptions],
    ) -> Iterator[xr.Dataset]:
        """The same as `particles`, in one or more blocks of about a million rows."""
        particles = self.species(species)
        if cutout := open_cutout(particles, fields, place, units, recenter):
            return map(cutout.read_dataset, cutout.row_blocks())
        opened = particles.open_fields(fields, units)
        return particles.read_blocks(opened)

    def cutouts(
        self,
        species: str,
        fields: Fields = None,
        *,
        units: Units = "comoving",
        recenter: bool = False,
        **places: Unpack[CutoutOptions],
    ) -> Iterator[tuple[int, xr.Dataset]]:
        """Read many cutouts in one pass, and yield each with its position in the request.

        The words are those of `particles`, with many values: `center` over (cutout, xyz), or
        `halo` or `subhalo` as IDs or a catalog. Cutouts come in the order of the pass, along x.
        """
        from camels_lake.box.particles.cutouts import read_cutouts

        return read_cutouts(self.species(species), fields, places, units, recenter)

    def visit(
        self,
        species: str,
        fields: Fields = (),
        *,
        units: Units = "comoving",
        **places: Unpack[CutoutOptions],
    ) -> "ApertureScan":
        """The same pass on plain arrays, in pieces, for sums over cutouts of any size.

        `visit(...).map(work)` calls `work(piece)` on all cores. A piece has the `number` of its
        cutout, `offsets` from the centre and the `values` of the fields.
        """
        from camels_lake.box.particles.aperture_scan import ApertureScan

        particles = self.species(species)
        opened = [particles.field(name, units) for name in field_list(fields or ())]
        return ApertureScan(particles, self.apertures(units=units, **places), opened)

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
        """Read a halo catalog into a Dataset over `row`, as `Lake.catalog` describes."""
        catalog = self.catalog_columns(kind, units=units)
        return catalog.read_dataset(fields, Cut.from_options(where, top, by).rows(catalog))

    def trees(self, kind: str) -> Trees:
        """The run's merger trees, as `Lake.trees` describes. IDs are those of this snapshot."""
        stored, run = self._reader, self._reader.run
        stored.record_dependency(LABELS)  # which label the results, with the parameters
        stored.record_dependency(PARAMETERS)
        runs, numbers = {run.name: run}, [stored.snapshot]
        held = lambda _: stored if stored.has(kind) else None  # noqa: E731
        return Trees(kind, run.suite, run.volume, runs, held, lambda: numbers)

    def sfr_log(self, *, units: Units = "comoving", repeats: bool = False) -> xr.Dataset:
        """Read the run's `sfr.txt` into a Dataset over `row`, a time step each, with `a` and `z`.

        Rates are in Msun/yr, and masses in Msun/h, Msun or 1e10 Msun/h by `units`. Steps that a
        restart went over again appear once, as last run, unless `repeats` asks for every line.
        """
        return sfr_log(self._reader, units, repeats)

    def radii(
        self, species: str, *, units: Units = "comoving", device: Device = "auto"
    ) -> xr.DataArray:
        """The distance from each particle to the 32nd nearest of its type, counting itself.

        Exact and periodic, in the order of `particles`, and cached. Stars and winds are one type.
        Over `particle`, in comoving Mpc/h by default. Reads the positions, unless it is cached.
        """
        particles = self.species(species)
        positions = particles.field("Coordinates", units)
        scale = QUANTITIES["length"].scale(units, particles.header.frame)
        radii = self.stored_radii(particles.particle_type, device)[
            particles.species_rows(0, particles.stored_rows)
        ]
        attrs = {"long_name": "smoothing radius", "units": positions.attrs["units"]}
        return xr.DataArray(radii * np.float32(scale), dims="particle", name="radius", attrs=attrs)

    def species(self, name: str) -> Particles:
        """Open a species, or a whole particle type such as `PartType4`, as plain arrays."""
        return Particles(self._reader, name)

    def stream(
        self,
        species: str,
        fields: str | Sequence[str],
        *,
        vectors: Sequence[str] = (),
        where: str | None = None,
        units: Units = "comoving",
    ) -> FieldStream:
        """Open fields for sums over a whole species, on all cores and in little memory.

        `fields` have one number for each particle, and may be products such as `Masses*Density`.
        `vectors`, such as `Coordinates`, come after them. `where` is a condition on fields.
        """
        names = [fields] if isinstance(fields, str) else fields
        return FieldStream(self.species(species), names, vectors, where, units)

    def catalog_columns(self, kind: str, *, units: Units = "comoving") -> Catalog:
        """Open a halo catalog as plain arrays."""
        return Catalog(self._reader, kind, units)

    def halos(self, kind: str, ids: Any, *, units: Units = "comoving") -> ChosenHalos:
        """Open some of the "halos" or "subhalos", for their lengths in the particles' units."""
        check_choice("kind of catalog", kind, ("halos", "subhalos"))
        return ChosenHalos(self._reader, kind.removesuffix("s"), ids, units)

    def apertures(self, *, units: Units = "comoving", **places: Unpack[CutoutOptions]) -> Apertures:
        """Return the spheres, boxes or halos that the options of `cutouts` describe."""
        return make_apertures(self._reader, places, units)

    def stored_radii(
        self, kind: str, device: Device = "auto", near: "TargetRegions | None" = None
    ) -> np.ndarray:
        """Return `radii` for every stored row of a particle type, in the file's length unit.

        With `near`, the radii of spheres that cannot reach it may be 0.
        """
        from camels_lake.box.particles.radii import stored_radii  # it imports Numba

        return stored_radii(self, kind, device, near)

    def resident_radii(self, kind: str) -> "ResidentSpecies | np.ndarray":
        """Return `stored_radii` within a statistic that runs on the GPU.

        If there is room, they stay there, together with the positions.
        """
        from camels_lake.box.particles.radii import resident_radii

        return resident_radii(self, kind)

    def map_field(self, name: str) -> MapField | None:
        """Return the definition of a named map, such as `Mgas`; None for any other name."""
        return self._reader.map_field(name)

    def sfr_columns(self) -> StarFormationLog:
        """Open the run's `sfr.txt` as plain arrays."""
        return StarFormationLog(self._reader)

    def spectrum_files(self) -> "SpectrumFiles":
        """Open the published spectra as plain arrays."""
        from camels_lake.box.published import SpectrumFiles

        return SpectrumFiles(self._reader)

    def map_files(self) -> "MapFiles":
        """Open the published maps as plain arrays."""
        from camels_lake.box.published import MapFiles

        return MapFiles(self._reader)


def joined_catalog(boxes: Sequence[Box], kind: str, *, units: Units = "comoving") -> Catalog:
    """Open the catalogs of several boxes end to end, in a statistic's `compute_many`.

    If the boxes differ in the type or units of a column that is then read, `compute_many` is
    interrupted, and called again for each stretch of like boxes.
    """
    return Catalog([box._reader for box in boxes], kind, units)


class BoxList(Sequence[Box]):
    """A sequence of boxes, each of which is made only when it is asked for.

    A sweep can have 100,000 boxes, so `indexed` is far quicker than a loop over them.
    """

    @abstractmethod
    def indexed(self, product: str, field: str) -> np.ndarray:
        """Return what the lake's index says of a product, with one row for each box.

        `field` is an attribute of `Unit`. Its value is zero for a box that lacks the product.
        """
