"""Radial profiles of many halos, in spherical shells and in projected rings."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import xarray as xr

from camels_lake.box import Box, ParticleField, scan_bytes
from camels_lake.docstrings import fill_docstring
from camels_lake.errors import (
    MissingDataError,
    UncorrectedError,
    UsageError,
    check_choice,
    check_units,
    check_unused,
    is_positive,
    unknown_name,
)
from camels_lake.results import statistic
from camels_lake.schema.choices import as_list
from camels_lake.schema.fields import Units, description_of
from camels_lake.schema.products import ROW
from camels_lake.stats.bins import Bins, bin_edges, bin_labels
from camels_lake.stats.halos.emission import BREMSSTRAHLUNG, Y_FACTOR, Y_PRODUCT, Emissivity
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

_PER_AREA = "area"  # the weight of a profile that is summed in rings and divided by their area
_DEFAULT_LIMITS = 0.01, 2.5  # in units of `scale`
_SUBHALO_RADIUS = "SubhaloHalfmassRad"
_KPC_PER_MPC = 1e3


class _ProfileDefinition(NamedTuple):
    """The field that a profile shows, and how it is weighted."""

    field: str
    weight: str  # a field for a weighted mean, SUM for a density in shells, or _PER_AREA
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
    "xray": _ProfileDefinition("xray", _PER_AREA, "X-ray surface brightness"),
}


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
        - "xray": the luminosity in a ring over its area, in erg/s per physical kpc^2.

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
    axis
        The line of sight of "y" and "xray": "x", "y" or "z".
    depth
        The full length along `axis` of the cylinder whose gas is projected into rings, given like
        `scale`. By default rings contain the gas of the outermost sphere, so the last few fall
        steeply.
    star_forming
        How to treat star-forming cells. With "neutral" they add nothing to "y" and "xray", and
        count in the other profiles. "excluded" leaves them out of all, and "stored" uses their
        effective temperature and ionisation in all.
    emissivity
        "bremsstrahlung", which has no metal lines and is too faint for groups; or a table of the
        power per volume and per n_e n_H, in erg cm^3/s. A table is a DataArray over
        ``temperature`` in K and, optionally, ``metallicity`` as a mass fraction.
    band
        The lowest and highest rest-frame photon energy of bremsstrahlung, in keV. The default is
        0.5 to 2. It cannot be used with a table.
    weight
        How to weight a particle field: another field, such as "Volume", for a weighted mean, or
        "sum" for a density. Named profiles have their own weighting.
    species
        The particles: "gas", "dm", "stars", "bh", "wind" or "matter".
    units
        The units of the profiles, the lengths and `where`: "comoving" (Msun/h and comoving Mpc/h)
        or "physical" (Msun and Mpc). "y" and "xray" are the same in both.

    Returns
    -------
    xarray.Dataset
        A variable over (row, r) for each profile, with its unit in the attribute ``units``. An
        empty bin is 0 in a density, "y" or "xray", and NaN in a mean. ``r`` has the bins' centres
        and ``r_low`` and ``r_high`` their edges, in units of `scale`. ``center`` has the position
        that each profile is centred on.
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
    axis: str = "z"
    depth: Length | None = None
    star_forming: StarForming = "neutral"
    emissivity: str | xr.DataArray = BREMSSTRAHLUNG
    band: Sequence[float] | None = None
    weight: str | None = None
    species: str = "gas"
    units: Units = "comoving"

    def template(self, box: Box) -> xr.Dataset:
        """Return a table that has all its labels, and no rows."""
        return ProfilePlan(box, self, empty=True).table()

    def memory(self, box: Box) -> int:
        """Return the bytes of the particles that are read at once, and of the sums."""
        return ProfilePlan(box, self).bytes_needed

    def compute(self, box: Box) -> xr.Dataset:
        """Read the particles around the chosen halos, and return the table of profiles."""
        return ProfilePlan(box, self).table()


profiles = statistic(Profiles, id="profiles", version=1, needs=HALO_PRODUCTS)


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
        check_units("bins", options.bins, self._radius_unit)
        self.edges = bin_edges("bins", options.bins, _DEFAULT_LIMITS)
        if self.edges[0] < 0 or not is_positive(options.peak_within):
            raise UsageError("bins= start at 0 or above, and peak_within= is a positive number.")
        self.emissivity = Emissivity(options.emissivity, options.band)
        self.components = open_components(box, options.species)
        # For each product of fields that is summed, its field in each of the components.
        self.channels: dict[str, list[ParticleField]] = {}
        self.profiles: dict[str, _ProfileDefinition] = {}
        self.left_out: dict[str, MissingDataError] = {}  # default profiles that lack an input
        for name, profile in self._requested_profiles().items():
            try:
                self.channels |= {each: self._open_channel(each) for each in profile.channels}
                self.profiles[name] = profile
            except MissingDataError as error:
                # "y" and "xray" need the temperature too, so it decides for them.
                is_uncorrected = name == "temperature" and isinstance(error, UncorrectedError)
                if options.fields is not None or name == "density" or is_uncorrected:
                    raise
                self.left_out[name] = error
        seeks_peak = options.center == "peak" and not box.is_nbody
        self.peak_density = self._open_gas_density() if seeks_peak else None

    def _requested_profiles(self) -> dict[str, _ProfileDefinition]:
        """Check the options `fields` and `weight`, and return the definition of each profile."""
        fields, weight, species = self.options.fields, self.options.weight, self.options.species
        named = _NAMED_PROFILES if species == "gas" else {"density": _NAMED_PROFILES["density"]}
        names = list(named) if fields is None else as_list("fields", fields, str, "a name")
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
        for name in particle_fields:
            check_summable(name if weight == SUM else str(weight), species)
        self._check_options_have_effect(names)
        return {
            name: named.get(name) or _ProfileDefinition(name, str(weight), description_of(name))
            for name in names
        }

    def _check_options_have_effect(self, names: list[str]) -> None:
        """Raise a UsageError for an option that none of the named profiles uses."""
        options = self.options
        if {"y", "xray"}.isdisjoint(names):
            check_unused(options, "depth axis", 'on profiles in shells, only on "y" and "xray"')
        if "xray" not in names:
            check_unused(options, "emissivity band", 'without the profile "xray"')
        if options.center != "peak":
            check_unused(options, "peak_within", 'without center="peak"')
        if options.species not in ("gas", "matter"):
            check_unused(options, "star_forming", f"on {options.species}")

    def _open_channel(self, channel: str) -> list[ParticleField]:
        """Return the field to sum for `channel`, in a list with one for each particle type.

        `channel` is a product of fields, "y" (mass times electron abundance times T) or "xray" (the
        luminosity). With `star_forming="neutral"`, the last two are 0 in star-forming cells.
        """
        units = self.sample.units
        if channel not in ("y", "xray"):
            if channel in self.channels:
                return self.channels[channel]
            return [particles.field_product(channel, units=units) for particles in self.components]
        [gas] = self.components
        if channel == "y":
            signal = gas.field_product(Y_PRODUCT, units="physical")
        else:
            signal = self.emissivity.luminosity(gas)
        if self.options.star_forming != "neutral" or not gas.marks_star_formation:
            return [signal]
        is_ionised = condition_field(gas, NOT_STAR_FORMING, units)
        return [ParticleField.computed(np.multiply, [signal, is_ionised], {})]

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

    def _centered_shells(self) -> Shells:
        """Return the bins around each halo. Reads gas if they are centred on its density peak."""
        sample, options = self.sample, self.options
        scales = sample.lengths("scale", options.scale, 0.5 / self.edges[-1])
        depths = None if options.depth is None else sample.lengths("depth", options.depth)
        centers = sample.centers
        if self.peak_density is not None and len(sample):
            radii = options.peak_within * sample.lengths("R200c", R200C)
            if sample.kind == "subhalos":  # R200c is the host's, and reaches other galaxies
                radii = np.minimum(radii, sample.lengths("radius", _SUBHALO_RADIUS))
            centers = density_peaks(sample, self.peak_density, radii)
        return Shells(sample, centers, scales, self.edges, AXES.index(options.axis), depths)

    def _channel_sums(self, shells: Shells) -> dict[str, np.ndarray]:
        """Read the particles, and return the sums over (halo, bin) of each channel, by name.

        "y" and "xray" are summed in projected rings, and the others in spherical shells. With
        `star_forming="excluded"`, star-forming cells are left out.
        """
        in_rings = [p.field for p in self.profiles.values() if p.weight == _PER_AREA]
        in_shells = [channel for channel in self.channels if channel not in in_rings]
        total: Any = 0
        for number, particles in enumerate(self.components):
            mask = None
            excludes = self.options.star_forming == "excluded" and particles.name == "gas"
            if excludes and particles.marks_star_formation:
                mask = condition_field(particles, NOT_STAR_FORMING, self.sample.units)
            shell_fields = [self.channels[channel][number] for channel in in_shells]
            ring_fields = [self.channels[channel][number] for channel in in_rings]
            total += shells.sums(particles, shell_fields, ring_fields, mask=mask)
        return dict(zip(in_shells + in_rings, total, strict=True))

    def _values_and_attrs(
        self, profile: _ProfileDefinition, sums: dict[str, np.ndarray], shells: Shells
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Return one profile's values over (halo, bin), and its attributes, such as `units`.

        The values are its `sums` divided by the ring's area, by the shell's volume, or by the
        summed weight, in which case an empty bin is NaN.
        """
        total, *weights = (sums[channel] for channel in profile.channels)
        attrs: dict[str, Any] = {"long_name": profile.long_name}
        if profile.weight == _PER_AREA:
            per_mpc2 = total / (shells.areas * self.sample.to_physical_mpc**2)
            depth, axis = self.options.depth, self.options.axis
            attrs |= {"axis": axis, "depth": "the outermost sphere" if depth is None else depth}
            if profile.field == "y":
                return per_mpc2 * Y_FACTOR, attrs | {"units": "1"}
            attrs |= self.emissivity.attrs | {"units": "erg/s/kpc^2"}
            return per_mpc2 / _KPC_PER_MPC**2, attrs
        units = self._open_channel(profile.field)[0].attrs["units"]
        attrs |= {"field": profile.field, "weight": profile.weight}
        if profile.weight == SUM:
            length = self.sample.length_unit
            volume = f"({length})^3" if "/" in length else "Mpc^3"
            units = units if units.isalnum() else f"({units})"
            return total / shells.volumes, attrs | {"units": f"{units}/{volume}"}
        return total / np.where(weights[0] == 0, np.nan, weights[0]), attrs | {"units": units}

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
    def _radius_unit(self) -> str:
        """The label of the unit of `r`, which is the option `scale`."""
        if self.options.scale == R200C:
            return "R200c"
        if self.options.scale == 1:
            return self.sample.length_unit
        return str(self.options.scale)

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
