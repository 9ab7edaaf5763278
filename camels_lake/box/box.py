"""`Box`: what a statistic sees."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import xarray as xr

from camels_lake.box.apertures import Place, apertures_of, given
from camels_lake.box.catalog import Catalog
from camels_lake.box.cuts import Cut
from camels_lake.box.particles import Fields, Particles, names_of
from camels_lake.box.sfr import sfr_log
from camels_lake.box.snapshot import FRAME, NO_TWIN, PARAMETERS, Snapshot
from camels_lake.box.tracing import StepCache
from camels_lake.box.trees import Trees
from camels_lake.devices import Device
from camels_lake.errors import MissingDataError
from camels_lake.schema.fields import QUANTITIES, Units
from camels_lake.schema.suites import describe_suite, is_nbody
from camels_lake.store.units import redshift_of

if TYPE_CHECKING:
    from camels_lake.box.cutouts import Cutout
    from camels_lake.box.visits import Visits
    from camels_lake.kernels.reach import Surroundings


def cutout_of(
    particles: Particles, fields: Fields, place: Place, units: Units, recenter: bool
) -> "Cutout | None":
    """None for a whole species, which needs no compiled code and so is spared its import."""
    if not given(place) and not recenter:
        return None
    from camels_lake.box.cutouts import Cutout

    return Cutout(particles, fields, place, units, recenter)


class Box:
    """One run at one snapshot, as a statistic sees it. Small and picklable.

    Its properties read no particles. Its methods read at once, and give plain xarray objects.
    """

    def __init__(self, stored: Snapshot, twin: Snapshot | None, steps: StepCache) -> None:
        self.stored = stored
        self._twin = twin
        self._steps = steps

    def __repr__(self) -> str:
        return f"<Box {self.stored.label}, z = {self.redshift:.2f}, {self.size:g} Mpc/h>"

    @property
    def run(self) -> str:
        """The run's name, such as `SB35_17`."""
        return self.stored.run.name

    @property
    def snapshot(self) -> int:
        """The output's number: from 0 to 90 in the release's volumes."""
        return self.stored.number

    @property
    def size(self) -> float:
        """The side of the box in comoving Mpc/h."""
        return self.stored.size

    @property
    def a(self) -> float:
        """The scale factor in the snapshot's header, or without one in the catalog's."""
        return self.stored.a

    @property
    def redshift(self) -> float:
        """That of `a`."""
        return float(redshift_of(self.a))

    @property
    def h(self) -> float:
        """The Hubble constant in 100 km/s/Mpc: the snapshots', else the table's or catalogs'."""
        return self.stored.run.simulated("HubbleParam")

    @property
    def parameters(self) -> dict[str, float]:
        """The run's parameters and seed. Those that no table or header gave are NaN."""
        self.stored.note(PARAMETERS)
        names = [*describe_suite(self.stored.run.suite).parameters, "seed"]
        return dict.fromkeys(names, float("nan")) | self.stored.run.parameters

    @property
    def source_attributes(self) -> dict[str, dict[str, Any]]:
        """The attributes of each group of the source's first file, as stored."""
        groups = self.stored.manifest.attributes.items()
        return {group: {key: item.value for key, item in attrs.items()} for group, attrs in groups}

    @property
    def source_header(self) -> dict[str, Any]:
        """The source's `Header`, as stored."""
        return self.source_attributes["Header"]

    @property
    def nbody(self) -> "Box":
        """The N-body twin at the same snapshot. An N-body box is its own."""
        if is_nbody(self.stored.run.suite):
            return self
        if self._twin is None:
            self.stored.reads[NO_TWIN] = ""
            raise MissingDataError(f"The N-body twin of {self.stored.label} was not ingested.")
        self._twin.note(FRAME)
        return Box(self._twin, None, self._steps)

    def count(self, species: str) -> int:
        """How many particles of a species the box has. Reads none of them."""
        return sum(count for _, _, count in Particles(self.stored, species).blocks())

    def particles(
        self,
        species: str,
        fields: Fields = None,
        *,
        units: Units = "comoving",
        recenter: bool = False,
        **place: Unpack[Place],
    ) -> xr.Dataset:
        """Read a species, or a cutout of it, into a Dataset over `particle`.

        The options are those of `Lake.particles`: by default, comoving Mpc/h, Msun/h and km/s.
        """
        particles = Particles(self.stored, species)
        if cutout := cutout_of(particles, fields, place, units, recenter):
            return cutout.load(cutout.rows)
        return particles.load(particles.open(fields, units), 0, particles.stored_rows)

    def blocks(
        self,
        species: str,
        fields: Fields = None,
        *,
        units: Units = "comoving",
        recenter: bool = False,
        **place: Unpack[Place],
    ) -> Iterator[xr.Dataset]:
        """The same as `particles`, in one or more blocks of about a million rows."""
        particles = Particles(self.stored, species)
        if cutout := cutout_of(particles, fields, place, units, recenter):
            return map(cutout.load, cutout.blocks())
        opened = particles.open(fields, units)
        return particles.stream(opened)

    def cutouts(
        self,
        species: str,
        fields: Fields = None,
        *,
        units: Units = "comoving",
        recenter: bool = False,
        **places: Unpack[Place],
    ) -> Iterator[tuple[int, xr.Dataset]]:
        """Read many cutouts in one pass, and yield each with its position in the request.

        The words are those of `particles`, with many values: `center` over (cutout, xyz), or
        `halo` or `subhalo` as IDs or a catalog. Cutouts come in the order of the pass, along x.
        """
        from camels_lake.box.cutouts import each_cutout

        return each_cutout(Particles(self.stored, species), fields, places, units, recenter)

    def visit(
        self,
        species: str,
        fields: Fields = (),
        *,
        units: Units = "comoving",
        **places: Unpack[Place],
    ) -> "Visits":
        """The same pass on plain arrays, in pieces, for sums over cutouts of any size.

        `visit(...).map(work)` calls `work(piece)` on all cores. A piece has the `number` of its
        cutout, `offsets` from the centre and the `values` of the fields.
        """
        from camels_lake.box.visits import Visits

        particles = Particles(self.stored, species)
        opened = [particles.field(name, units) for name in names_of(fields or ())]
        return Visits(particles, apertures_of(self.stored, places, units), opened)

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
        catalog = Catalog(self.stored, kind, units)
        return catalog.dataset(fields, Cut.of(where, top, by).rows(catalog))

    def trees(self, kind: str) -> Trees:
        """The run's merger trees, as `Lake.trees` describes. IDs are those of this snapshot."""
        stored, run = self.stored, self.stored.run
        runs, numbers = {run.name: run}, [stored.number]
        held = lambda _: stored if stored.has(kind) else None  # noqa: E731
        return Trees(kind, run.suite, run.volume, runs, held, lambda: numbers)

    def sfr_log(self, *, units: Units = "comoving", repeats: bool = False) -> xr.Dataset:
        """Read the run's `sfr.txt` into a Dataset over `row`, a time step each, with `a` and `z`.

        Rates are in Msun/yr, and masses in Msun/h, Msun or 1e10 Msun/h by `units`. Steps that a
        restart went over again appear once, as last run, unless `repeats` asks for every line.
        """
        return sfr_log(self.stored, units, repeats)

    def radii(
        self, species: str, *, units: Units = "comoving", device: Device = "auto"
    ) -> xr.DataArray:
        """The distance from each particle to the 32nd nearest of its type, counting itself.

        Exact and periodic, in the order of `particles`, and cached. Stars and winds are one type.
        Over `particle`, in comoving Mpc/h by default. Reads the positions, unless it is cached.
        """
        particles = Particles(self.stored, species)
        positions = particles.field("Coordinates", units)
        scale = QUANTITIES["length"].scale(units, particles.header.frame)
        radii = self.stored_radii(particles.kind, device)[
            particles.members(0, particles.stored_rows)
        ]
        attrs = {"long_name": "smoothing radius", "units": positions.attrs["units"]}
        return xr.DataArray(radii * np.float32(scale), dims="particle", name="radius", attrs=attrs)

    def stored_radii(
        self, kind: str, device: Device, near: "Surroundings | None" = None
    ) -> np.ndarray:
        """The same for every stored row of a particle type, in the file's length unit.

        With `near`, the radii of spheres that cannot reach it may be 0.

        :meta private:
        """
        from camels_lake.box.radii import stored_radii  # it imports Numba

        return stored_radii(self, kind, device, near)
