"""Radial profiles of many halos, in spherical shells and in projected rings."""

import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import xarray as xr

from camels_lake.box import Box, ParticleField, scan_bytes, split_product
from camels_lake.docstrings import fill_docstring
from camels_lake.errors import (
    MissingDataError,
    UncorrectedError,
    UsageError,
    check_choice,
    check_flags,
    check_units,
    check_unused,
    is_positive,
    unknown_name,
)
from camels_lake.results import SelectionContext, statistic
from camels_lake.schema.choices import as_list
from camels_lake.schema.fields import Units, description_of
from camels_lake.schema.products import ROW
from camels_lake.stats.bins import Bins, bin_edges, bin_labels
from camels_lake.stats.halos.emission import (
    BREMSSTRAHLUNG,
    Y_FACTOR,
    Y_PRODUCT,
    Bremsstrahlung,
    Emissivity,
    PlasmaEmissivity,
    UserEmissivity,
    checked_band,
)
from camels_lake.stats.halos.plasma_tables import KNOWN_FILES, PlasmaTable, read_plasma_table
from camels_lake.stats.halos.samples import HALO_PRODUCTS, R200C, HaloSample, HaloStatistic, Length
from camels_lake.stats.halos.shells import Shells, condition_field, density_peaks
from camels_lake.stats.imaging.channels import SUM
from camels_lake.stats.imaging.regions import AXES
from camels_lake.stats.species import (
    NOT_STAR_FORMING,
    StarForming,
    check_star_forming,
    check_summable,
    open_components,
)

SPHERE = "sphere"  # the `depth` with which rings hold only the particles of the outermost sphere
# What a telescope sees. These profiles are always in rings, and can also weight a mean.
SIGNALS = "y", BREMSSTRAHLUNG, "xray"

_PER_AREA = "area"  # the weight of a profile that is summed in rings and divided by their area
_DEFAULT_LIMITS = 0.01, 2.5  # in units of `scale`
_DEFAULT_DEPTH = 4  # in units of the outermost radius
_SUBHALO_RADIUS = "SubhaloHalfmassRad"
_KPC_PER_MPC = 1e3


class _ProfileDefinition(NamedTuple):
    """The field that a profile shows, and how it is weighted."""

    field: str
    weight: str  # a field for a weighted mean, SUM for a density, or _PER_AREA
    long_name: str

    @property
    def channels(self) -> list[str]:
        """The products of fields to sum in each bin: a mean also needs the sum of its weight."""
        if self.weight in (SUM, _PER_AREA):
            return [self.field]
        return [f"{self.weight}*{self.field}", self.weight]


_NAMED_PROFILES = {
    "density": _ProfileDefinition("Masses", SUM, "density"),
    "temperature": _ProfileDefinition("Temperature", "Masses", "temperature"),
    "metallicity": _ProfileDefinition("MetalFraction", "Masses", "metallicity"),
    "pressure": _ProfileDefinition("Pressure", "Volume", "thermal pressure"),
    "y": _ProfileDefinition("y", _PER_AREA, "Compton y"),
    BREMSSTRAHLUNG: _ProfileDefinition(BREMSSTRAHLUNG, _PER_AREA, "surface brightness"),
    "xray": _ProfileDefinition("xray", _PER_AREA, "X-ray surface brightness"),
}


def is_table(emissivity: object) -> bool:
    """Return whether a value of the option `emissivity` is meant to give a table."""
    return emissivity != BREMSSTRAHLUNG if isinstance(emissivity, str) else emissivity is not None


@fill_docstring
@dataclass(frozen=True)
class Profiles(HaloStatistic):
    """Compute radial profiles of the gas, or of any species, around each chosen halo.

    All particles count, whether or not they belong to the halo. Each is a point, so bins that are
    smaller than the gas cells are noisy. Reads the Subfind catalog, and only the parts of the
    snapshot that the outermost bins touch.

    Parameters
    ----------
    {statistics.BOX}
    fields
        One name or several. By default, all named profiles whose inputs the box has; the attribute
        ``left_out`` says what the others lack. The named profiles of the gas are:

        - "density": the mass in a shell over its volume. Other species have only this one.
        - "temperature" in K, and "metallicity" as a mass fraction: means by mass in a shell.
        - "pressure": the mean thermal pressure by volume in a shell.
        - "y": the mean Compton y in a ring.
        - "xray": the luminosity in a ring over its area, in erg/s per physical kpc^2. It needs
          `emissivity`.
        - "bremsstrahlung": the same without lines, which is far too faint for groups. It stands in
          for "xray" among the default profiles if there is no `emissivity`.

        Any other name is a particle field of `species`, and needs a `weight`.
    {statistics.HALO_CHOICE}
    bins
        The edges of the bins in units of `scale`, or a number of logarithmic bins from 0.01 to 2.5.
    scale
        The unit of radius: a multiple of a length of the catalog, or a number. With 1, radii are in
        the length unit of `units`.
    center
        "peak" centres a profile on the densest gas cell near the halo, and "position" on the
        catalog's position. Without gas there, as in an N-body run, the position is used.
    peak_within
        How far from the catalog's position the peak is sought, in units of R200c. For a subhalo it
        is at most its half-mass radius.
    projected
        Whether all profiles are in rings, and not only "y" and the X-rays. A density then becomes
        a surface density.
    axis
        The line of sight of the rings: "x", "y" or "z".
    depth
        The full length along `axis` of the cylinder that is projected into rings, given like
        `scale`. By default it is twice the cylinder's diameter, which makes 10 R200c with the
        default bins, or the side of the box if that is less. With "sphere", rings hold only the
        particles of the outermost sphere, so the last few fall steeply.
    star_forming
        How to treat star-forming cells. With "neutral" they add nothing to "y" and the X-rays, and
        count in the other profiles. "excluded" leaves them out of all, and "stored" uses their
        effective temperature and ionisation in all.
    emissivity
        The table for "xray". It is the path of yt's apec_emissivity_v3.h5 or
        cloudy_emissivity_v2.h5, or of either file of a pair such as apec_v3.1.3_coco.fits and
        apec_v3.1.3_line.fits, which pyXSIM uses. Or it is a DataArray of the power per volume and
        per n_e n_H, in erg cm^3/s, over ``temperature`` in K and, optionally, ``metallicity`` as a
        mass fraction. The default, "bremsstrahlung", means that there is no table.
    band
        The lowest and highest rest-frame photon energy of the X-rays, in keV. The default is
        0.5 to 2. A DataArray has a band of its own.
    solar_metallicity
        The mass fraction of metals that counts as solar in a file of `emissivity`. By default it
        is 0.01295 for yt's files, and 0.0207 for pyXSIM's.
    weight
        How to weight a particle field: another field, such as "Volume", for a weighted mean, or
        "sum" for a density. "xray", "bremsstrahlung" and "y" weight a mean by that signal. Named
        profiles have their own weighting.
    species
        The particles: "gas", "dm", "stars", "bh", "wind" or "matter".
    units
        The units of the profiles, the lengths and `where`: "comoving" (Msun/h and comoving Mpc/h)
        or "physical" (Msun and Mpc). "y" and the X-rays are the same in both.

    Returns
    -------
    xarray.Dataset
        A variable over (row, r) for each profile, with its unit in the attribute ``units``. An
        empty bin is 0 in a density, "y" or the X-rays, and NaN in a mean. ``r`` has the bins'
        centres and ``r_low`` and ``r_high`` their edges, in units of `scale`. ``center`` has the
        position that each profile is centred on. A profile in rings has the attribute ``depth``.
        {statistics.HALO_ROWS}

    See Also
    --------
    cl.plot.profiles : Draws the median profile and its scatter.

    Examples
    --------
    >>> box = cl.open_lake("demo/lake").sel(run="SB35_0", z=0).box()
    >>> table = cl.stats.profiles(box, ["density", "y"], top=3, by="Group_M_Crit200", bins=10)
    >>> dict(table.density.sizes), table.density.units, table.r.units
    ({'row': 3, 'r': 10}, '(Msun/h)/(cMpc/h)^3', 'R200c')
    """

    fields: str | Sequence[str] | None = None
    _: KW_ONLY
    bins: Bins = 40
    scale: Length = R200C
    center: Literal["peak", "position"] = "peak"
    peak_within: float = 0.1
    projected: bool = False
    axis: str = "z"
    depth: Length | None = None
    star_forming: StarForming = "neutral"
    emissivity: str | os.PathLike[str] | xr.DataArray | PlasmaTable | None = BREMSSTRAHLUNG
    band: Sequence[float] | None = None
    solar_metallicity: float | None = None
    weight: str | None = None
    species: str = "gas"
    units: Units = "comoving"

    REVISION: ClassVar[int] = 2

    def is_revised(self) -> bool:
        """Return whether these options once gave another result, which must not be served.

        Rings then held only the outermost sphere by default, and bremsstrahlung was called "xray".
        """
        signals = self.signals
        return BREMSSTRAHLUNG in signals or (bool(signals) and self.depth is None)

    @property
    def has_table(self) -> bool:
        """Whether `emissivity` gives a table."""
        return is_table(self.emissivity)

    @property
    def names(self) -> list[str]:
        """The names in `fields`, or those of the default profiles."""
        if self.fields is not None:
            return as_list("fields", self.fields, str, "a name")
        if self.species != "gas":
            return ["density"]
        unused = BREMSSTRAHLUNG if self.has_table else "xray"
        return [name for name in _NAMED_PROFILES if name != unused]

    @property
    def signals(self) -> list[str]:
        """Those of the `SIGNALS` that are a profile or its weight."""
        return [name for name in SIGNALS if name in [*self.names, self.weight]]

    def settle(self, scope: SelectionContext) -> dict[str, Any]:
        """Return the options to replace, among them a file of `emissivity` by its values.

        Raises a UsageError for "xray" without a table.
        """
        changes = super().settle(scope)
        if self.emissivity is None:
            changes["emissivity"] = BREMSSTRAHLUNG
        if "xray" in self.signals and not self.has_table:
            raise UsageError(
                f'"xray" needs a table with the lines of metals: set emissivity= to {KNOWN_FILES}. '
                f'For free-free emission alone, which is far fainter, ask for "{BREMSSTRAHLUNG}".'
            )
        if "xray" in self.signals and isinstance(self.emissivity, str | os.PathLike):
            changes["emissivity"] = read_plasma_table(self.emissivity, checked_band(self.band))
        return changes

    def template(self, box: Box) -> xr.Dataset:
        """Return a table that has all its labels, and no rows."""
        return ProfilePlan(box, self, empty=True).table()

    def memory(self, box: Box) -> int:
        """Return the bytes of the particles that are read at once, and of the sums."""
        return ProfilePlan(box, self).bytes_needed

    def compute(self, box: Box) -> xr.Dataset:
        """Read the particles around the chosen halos, and return the table of profiles."""
        return ProfilePlan(box, self).table()


profiles = statistic(
    Profiles,
    id="profiles",
    version=1,
    needs=HALO_PRODUCTS,
    added_options={"projected": False, "solar_metallicity": None},
)


class ProfilePlan:
    """The steps that compute one box's radial profiles. Making it reads no particles."""

    def __init__(self, box: Box, options: Profiles, *, empty: bool = False) -> None:
        """Check the options, choose the halos, and open the fields that the profiles need.

        A missing field raises a MissingDataError, except that a default profile other than the
        density is skipped and recorded in `left_out`. It is not skipped if it lacks only the fields
        that correct an ingested one. With `empty`, no halos are chosen.
        """
        self.options, self.sample = options, HaloSample(box, options, options.units, empty=empty)
        check_choice("center", options.center, ("peak", "position"))
        check_choice("axis", options.axis, AXES)
        check_star_forming(options.star_forming)
        self._radius_unit = self.sample.radius_unit(options.scale)
        check_units("bins", options.bins, self._radius_unit)
        self.edges = bin_edges("bins", options.bins, _DEFAULT_LIMITS)
        if self.edges[0] < 0 or not is_positive(options.peak_within):
            raise UsageError("bins= start at 0 or above, and peak_within= is a positive number.")
        check_flags(vars(options), "projected")
        requested = self._requested_profiles()
        self.emissivities = self._emissivities()
        self.components = open_components(box, options.species)
        # For each product of fields that is summed, its field in each of the components.
        self.channels: dict[str, list[ParticleField]] = {}
        self.profiles: dict[str, _ProfileDefinition] = {}
        self.left_out: dict[str, MissingDataError] = {}  # default profiles that lack an input
        for name, profile in requested.items():
            try:
                self.channels |= {each: self._open_channel(each) for each in profile.channels}
                self.profiles[name] = profile
            except MissingDataError as error:
                # "y" and the X-rays need the temperature too, so it decides for them.
                is_uncorrected = name == "temperature" and isinstance(error, UncorrectedError)
                if options.fields is not None or name == "density" or is_uncorrected:
                    raise
                self.left_out[name] = error
        seeks_peak = options.center == "peak" and not box.is_nbody
        self.peak_density = self._open_gas_density() if seeks_peak else None

    def _requested_profiles(self) -> dict[str, _ProfileDefinition]:
        """Check the options `fields` and `weight`, and return the definition of each profile."""
        names, weight, species = self.options.names, self.options.weight, self.options.species
        named = _NAMED_PROFILES if species == "gas" else {"density": _NAMED_PROFILES["density"]}
        particle_fields = [name for name in names if name not in named]
        if particle_fields and (weight is None or particle_fields[0] in _NAMED_PROFILES):
            raise UsageError(
                f"{unknown_name(f'profile of {species}', particle_fields[0], named)} For a "
                'particle field, state its weighting: weight="Masses" or another field for a mean, '
                f'or "{SUM}" for a density.'
            )
        if weight is not None and (not particle_fields or weight == _PER_AREA):
            raise UsageError(
                f'weight= is a field or "{SUM}", for a particle field such as Temperature. '
                "A named profile has its own weighting."
            )
        for product in (*particle_fields, str(weight)):
            if len(factors := split_product(product)) > 1 and set(factors) & set(SIGNALS):
                raise UsageError(
                    f'"y" and the X-rays cannot be part of a product, as in {product!r}. Each is a '
                    "profile, or the whole weight of a mean."
                )
        if weight in SIGNALS and species != "gas":
            raise UsageError(f'weight="{weight}" is for the gas, and not for {species}.')
        for name in particle_fields if weight not in SIGNALS else []:
            check_summable(name if weight == SUM else str(weight), species)
        self._check_options_have_effect(names)
        return {
            name: named.get(name) or _ProfileDefinition(name, str(weight), description_of(name))
            for name in names
        }

    def _check_options_have_effect(self, names: list[str]) -> None:
        """Raise a UsageError for an option that none of the named profiles uses."""
        options = self.options
        if set(SIGNALS).isdisjoint(names) and not options.projected:
            check_unused(options, "depth axis", "on profiles in shells, without projected=True")
        if "xray" not in options.signals:
            check_unused(options, "emissivity", 'without the profile "xray"')
        if not isinstance(options.emissivity, PlasmaTable):
            check_unused(options, "solar_metallicity", "without a file as emissivity=")
            if BREMSSTRAHLUNG not in options.signals:
                reason = (
                    "on a DataArray, which has its own" if options.has_table else "without X-rays"
                )
                check_unused(options, "band", reason)
        if options.center != "peak":
            check_unused(options, "peak_within", 'without center="peak"')
        if options.species not in ("gas", "matter"):
            check_unused(options, "star_forming", f"on {options.species}")

    def _emissivities(self) -> dict[str, Emissivity]:
        """Return the model of each kind of X-rays that the profiles need, by its name."""
        options = self.options
        models: dict[str, Emissivity] = {}
        if BREMSSTRAHLUNG in options.signals:
            models[BREMSSTRAHLUNG] = Bremsstrahlung(options.band)
        if isinstance(table := options.emissivity, PlasmaTable):
            models["xray"] = PlasmaEmissivity(table, options.band, options.solar_metallicity)
        elif options.has_table:
            models["xray"] = UserEmissivity(table)
        return models

    def _open_channel(self, channel: str) -> list[ParticleField]:
        """Return the field to sum for `channel`, in a list with one for each particle type.

        `channel` is a product of fields, whose first may be one of the `SIGNALS`.
        """
        if channel in self.channels:
            return self.channels[channel]
        first, _, rest = channel.partition("*")
        if first not in SIGNALS:
            units = self.sample.units
            return [particles.field_product(channel, units=units) for particles in self.components]
        if not rest:
            return [self._open_signal(first)]
        factors = [*self._open_channel(first), *self._open_channel(rest)]
        return [ParticleField.computed(np.multiply, factors, {})]

    def _open_signal(self, name: str) -> ParticleField:
        """Open the gas's "y" (mass times electron abundance times T), or an X-ray luminosity.

        With `star_forming="neutral"`, it is 0 in star-forming cells.
        """
        [gas] = self.components
        if name == "y":
            signal = gas.field_product(Y_PRODUCT, units="physical")
        else:
            signal = self.emissivities[name].luminosity(gas)
        if self.options.star_forming != "neutral" or not gas.marks_star_formation:
            return signal
        is_ionised = condition_field(gas, NOT_STAR_FORMING, self.sample.units)
        return ParticleField.computed(np.multiply, [signal, is_ionised], {})

    def _open_gas_density(self) -> ParticleField:
        """Open the gas density, whose peak is the centre of a profile.

        If the box lacks it, the MissingDataError suggests center="position".
        """
        try:
            return self.sample.box.species("gas").field("Density", "code")
        except MissingDataError as error:
            raise MissingDataError(f'{error} Or do without it: center="position".') from error

    @property
    def bytes_needed(self) -> int:
        """The bytes of the particles that are read at once, and of the sums with their copies."""
        channels = len(self.channels)
        scanning = max(scan_bytes(particles, channels + 4) for particles in self.components)
        return scanning + 3 * 8 * channels * len(self.sample) * len(self.edges)

    @property
    def _projects_sphere(self) -> bool:
        """Whether rings hold only the particles of the outermost sphere."""
        return isinstance(self.options.depth, str) and self.options.depth == SPHERE

    def _is_in_rings(self, profile: _ProfileDefinition) -> bool:
        """Return whether a profile is projected, or else in spherical shells."""
        return self.options.projected or profile.weight == _PER_AREA

    def _centered_shells(self) -> Shells:
        """Return the bins around each halo. Reads gas if they are centred on its density peak."""
        sample, options = self.sample, self.options
        scales = sample.lengths("scale", options.scale, 0.5 / self.edges[-1])
        depths = None
        if options.depth is None:
            depths = np.minimum(_DEFAULT_DEPTH * self.edges[-1] * scales, sample.box_size)
        elif not self._projects_sphere:
            depths = sample.lengths("depth", options.depth)
        centers = sample.centers
        if self.peak_density is not None and len(sample):
            radii = options.peak_within * sample.lengths("R200c", R200C)
            if sample.kind == "subhalos":  # R200c is the host's, and reaches other galaxies
                radii = np.minimum(radii, sample.lengths("radius", _SUBHALO_RADIUS))
            centers = density_peaks(sample, self.peak_density, radii)
        return Shells(sample, centers, scales, self.edges, AXES.index(options.axis), depths)

    def _channel_sums(self, shells: Shells) -> dict[tuple[str, bool], np.ndarray]:
        """Read the particles, and return sums over (halo, bin), by channel and whether in rings.

        With `star_forming="excluded"`, star-forming cells are left out.
        """
        keys = {(c, self._is_in_rings(p)): None for p in self.profiles.values() for c in p.channels}
        in_shells, in_rings = ([key for key in keys if key[1] == side] for side in (False, True))
        total: Any = 0
        for number, particles in enumerate(self.components):
            mask = None
            excludes = self.options.star_forming == "excluded" and particles.name == "gas"
            if excludes and particles.marks_star_formation:
                mask = condition_field(particles, NOT_STAR_FORMING, self.sample.units)
            shell_fields = [self.channels[channel][number] for channel, _ in in_shells]
            ring_fields = [self.channels[channel][number] for channel, _ in in_rings]
            total += shells.sums(particles, shell_fields, ring_fields, mask=mask)
        return dict(zip(in_shells + in_rings, total, strict=True))

    def _values_and_attrs(
        self, profile: _ProfileDefinition, sums: dict[tuple[str, bool], np.ndarray], shells: Shells
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Return one profile's values over (halo, bin), and its attributes, such as `units`.

        The values are its `sums` divided by the ring's area, by the shell's volume, or by the
        summed weight, in which case an empty bin is NaN.
        """
        in_rings = self._is_in_rings(profile)
        total, *weights = (sums[channel, in_rings] for channel in profile.channels)
        attrs: dict[str, Any] = {"long_name": profile.long_name}
        attrs |= self._projection_attrs if in_rings else {}
        if profile.weight == _PER_AREA:
            per_mpc2 = total / (shells.areas * self.sample.to_physical_mpc**2)
            if profile.field == "y":
                return per_mpc2 * Y_FACTOR, attrs | {"units": "1"}
            attrs |= self.emissivities[profile.field].attrs | {"units": "erg/s/kpc^2"}
            return per_mpc2 / _KPC_PER_MPC**2, attrs
        if model := self.emissivities.get(profile.weight):
            attrs = model.attrs | attrs
        if in_rings:
            attrs["long_name"] = f"projected {profile.long_name}"
        units = self._open_channel(profile.field)[0].attrs["units"]
        attrs |= {"field": profile.field, "weight": profile.weight}
        if profile.weight == SUM:
            sizes, power = (shells.areas, 2) if in_rings else (shells.volumes, 3)
            length = self.sample.length_unit
            length, units = (unit if unit.isalnum() else f"({unit})" for unit in (length, units))
            return total / sizes, attrs | {"units": f"{units}/{length}^{power}"}
        return total / np.where(weights[0] == 0, np.nan, weights[0]), attrs | {"units": units}

    @property
    def _projection_attrs(self) -> dict[str, Any]:
        """The attributes that state the line of sight and the depth of a profile in rings."""
        options = self.options
        if options.depth is not None:
            return {"axis": options.axis, "depth": options.depth}
        multiple, scale = _DEFAULT_DEPTH * float(self.edges[-1]), options.scale
        depth = f"{multiple:.12g} * {scale}" if isinstance(scale, str) else multiple * scale
        return {"axis": options.axis, "depth": depth, "depth_limit": "the side of the box"}

    def table(self) -> xr.Dataset:
        """Read the particles around the sample's halos, and return the labelled profiles."""
        shells = self._centered_shells()
        sums = self._channel_sums(shells)
        variables = {
            name: ((ROW, "r"), *self._values_and_attrs(profile, sums, shells))
            for name, profile in self.profiles.items()
        }
        coords = bin_labels("r", self.edges, {"long_name": "radius", "units": self._radius_unit})
        coords |= self.sample.center_coords(shells.centers)
        return self.sample.table(variables, coords, self._attrs)

    @property
    def _attrs(self) -> dict[str, str]:
        """The attributes that record which particles count, the centring, and what was left out."""
        options = self.options
        centered_on = "the catalog's position"
        if self.peak_density is not None:
            centered_on = f"the densest gas cell within {options.peak_within:g} R200c"
            if self.sample.kind == "subhalos":
                centered_on += f" and {_SUBHALO_RADIUS}"
        attrs = {
            "species": options.species,
            "star_forming": options.star_forming,
            "centered_on": centered_on,
        }
        if self.left_out:
            attrs["left_out"] = " ".join(f"{name}: {why}" for name, why in self.left_out.items())
        return attrs
