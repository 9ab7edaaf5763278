"""Radial profiles of many halos."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import xarray as xr

from camels_lake.box import Box, ParticleField, scan_bytes
from camels_lake.errors import MissingDataError, UsageError, check_choice, is_positive, unknown_name
from camels_lake.results import statistic
from camels_lake.schema.choices import as_list
from camels_lake.schema.fields import Units, description_of
from camels_lake.schema.products import ROW
from camels_lake.stats.bins import Bins, bin_edges, bin_labels
from camels_lake.stats.halos.aperture_sums import parts_of
from camels_lake.stats.halos.emission import BREMSSTRAHLUNG, Y_FACTOR, Y_PRODUCT, Emissivity
from camels_lake.stats.halos.samples import HALO_PRODUCTS, R200C, HaloSample, HaloStatistic, Length
from camels_lake.stats.halos.shells import Shells, condition, density_peaks
from camels_lake.stats.imaging.channels import SUM
from camels_lake.stats.imaging.regions import AXES
from camels_lake.stats.species import NOT_FORMING, StarForming, check_star_forming


class _Profile(NamedTuple):
    field: str
    weight: str  # a field, SUM for a density, or _AREA
    long_name: str


_AREA = "area"
_NAMED = {
    "density": _Profile("Masses", SUM, "density"),
    "temperature": _Profile("Temperature", "Masses", "temperature"),
    "metallicity": _Profile("MetalFraction", "Masses", "metallicity"),
    "pressure": _Profile("Pressure", "Volume", "thermal pressure"),
    "y": _Profile("y", _AREA, "Compton y"),
    "xray": _Profile("xray", _AREA, "X-ray surface brightness"),
}
_LIMITS = 0.01, 2.5
_OWN_RADIUS = "SubhaloHalfmassRad"
_KILOPARSECS = 1e3  # in a megaparsec


class ProfilePlan:
    """The options of `profiles`, checked against one box. Making it reads no particles."""

    def __init__(self, box: Box, options: "Profiles", *, empty: bool = False) -> None:
        self.options, self.sample = options, HaloSample(box, options, options.units, empty=empty)
        check_choice("center", options.center, ("peak", "position"))
        check_choice("axis", options.axis, AXES)
        self.star_forming = options.star_forming
        check_star_forming(self.star_forming)
        self.edges = bin_edges("bins", options.bins, _LIMITS)
        if self.edges[0] < 0 or not is_positive(options.peak_within):
            raise UsageError("bins= start at 0 or above, and peak_within= is a positive number.")
        self.emissivity = Emissivity(options.emissivity, options.band)
        self.parts = parts_of(box, options.species)
        self.gas = next((part for part in self.parts if part.name == "gas"), None)
        self.channels: dict[str, list[ParticleField]] = {}  # what is summed, for each of the parts
        self.profiles: dict[str, _Profile] = {}
        self.left_out: dict[str, MissingDataError] = {}
        for name, profile in self._requested().items():
            try:
                self.channels |= {word: self._open(word) for word in _channels(profile)}
                self.profiles[name] = profile
            except MissingDataError as error:
                if options.fields is not None or name == "density":
                    raise
                self.left_out[name] = error
        has_peak = options.center == "peak" and not box.is_nbody
        self.density = self._peak_density() if has_peak else None

    def _requested(self) -> dict[str, _Profile]:
        fields, weight, of_gas = self.options.fields, self.options.weight, self.options.species
        named = _NAMED if of_gas == "gas" else {"density": _NAMED["density"]}
        names = list(named) if fields is None else as_list("fields", fields, str, "a name")
        own = [name for name in names if name not in named]
        if own and (weight is None or own[0] in _NAMED):
            raise UsageError(
                f"{unknown_name(f'profile of {of_gas}', own[0], named)} For a particle field, state its "
                f'weighting: weight="Masses" or another field for a mean, or "{SUM}" for a density.'
            )
        if weight is not None and (not own or weight == _AREA):
            raise UsageError(
                f'weight= is a field or "{SUM}", for a particle field such as Temperature. '
                "A named profile has its own weighting."
            )
        return {n: named.get(n) or _Profile(n, str(weight), description_of(n)) for n in names}

    def _open(self, channel: str) -> list[ParticleField]:
        if channel not in ("y", "xray"):
            known = self.channels.get(channel)
            return known or [p.field_product(channel, units=self.sample.units) for p in self.parts]
        [gas] = self.parts
        if channel == "y":
            signal = gas.field_product(Y_PRODUCT, units="physical")
        else:
            signal = self.emissivity.luminosity(gas)
        if self.star_forming != "neutral":
            return [signal]
        return [
            ParticleField.computed(
                np.multiply, [signal, condition(gas, NOT_FORMING, self.sample)], {}
            )
        ]

    def _peak_density(self) -> ParticleField:
        try:
            return self.sample.box.species("gas").field("Density", "code")
        except MissingDataError as error:
            raise MissingDataError(f'{error} Or do without it: center="position".') from error

    @property
    def bytes(self) -> int:
        passing = max(scan_bytes(part, len(self.channels) + 4) for part in self.parts)
        return passing + 3 * 8 * len(self.channels) * len(self.sample) * len(self.edges)

    def _shells(self) -> Shells:
        sample, options = self.sample, self.options
        scales = sample.lengths("scale", options.scale, 0.5 / self.edges[-1])
        depths = None if options.depth is None else sample.lengths("depth", options.depth)
        centers = sample.centers
        if self.density and len(sample):
            radii = options.peak_within * sample.lengths("R200c", R200C)
            if sample.kind == "subhalos":  # R200c is the host's, and reaches other galaxies
                radii = np.minimum(radii, sample.lengths("radius", _OWN_RADIUS))
            centers = density_peaks(sample, self.density, radii)
        return Shells(sample, centers, scales, self.edges, AXES.index(options.axis), depths)

    def _sums(self, shells: Shells) -> dict[str, np.ndarray]:
        flat = [p.field for p in self.profiles.values() if p.weight == _AREA]
        groups = [word for word in self.channels if word not in flat], flat
        total: Any = 0
        for number, part in enumerate(self.parts):
            drops = self.star_forming == "excluded" and part is self.gas
            kept = condition(part, NOT_FORMING, self.sample) if drops else None
            fields = ([self.channels[word][number] for word in group] for group in groups)
            total += shells.sums(part, *fields, kept=kept)
        return dict(zip(groups[0] + flat, total, strict=True))

    def _finished(
        self, profile: _Profile, sums: dict[str, np.ndarray], shells: Shells
    ) -> tuple[np.ndarray, dict[str, Any]]:
        total, *weights = (sums[word] for word in _channels(profile))
        about: dict[str, Any] = {"long_name": profile.long_name}
        if profile.weight == _AREA:
            per_area = total / (shells.areas * self.sample.megaparsecs**2)
            depth, axis = self.options.depth, self.options.axis
            about |= {"axis": axis, "depth": "the outermost sphere" if depth is None else depth}
            if profile.field == "y":
                return per_area * Y_FACTOR, about | {"units": "1"}
            about |= self.emissivity.attrs | {"units": "erg/s/kpc^2"}
            return per_area / _KILOPARSECS**2, about
        units = self._open(profile.field)[0].attrs["units"]
        about |= {"field": profile.field, "weight": profile.weight}
        if profile.weight == SUM:
            volume = f"({self.sample.unit})^3" if "/" in self.sample.unit else "Mpc^3"
            units = units if units.isalnum() else f"({units})"
            return total / shells.volumes, about | {"units": f"{units}/{volume}"}
        return total / np.where(weights[0] == 0, np.nan, weights[0]), about | {"units": units}

    def table(self) -> xr.Dataset:
        sample, options, shells = self.sample, self.options, self._shells()
        sums = self._sums(shells)
        variables = {
            name: ((ROW, "r"), *self._finished(profile, sums, shells))
            for name, profile in self.profiles.items()
        }
        scale = options.scale
        unit = "R200c" if scale == R200C else sample.unit if scale == 1 else str(scale)
        coords = bin_labels("r", self.edges, {"long_name": "radius", "units": unit})
        attrs = {"species": options.species, "star_forming": options.star_forming}
        attrs["centered_on"] = "the catalog's position"
        if self.density:
            attrs["centered_on"] = f"the densest gas cell within {options.peak_within:g} R200c"
            attrs["centered_on"] += f" and {_OWN_RADIUS}" * (sample.kind == "subhalos")
        if self.left_out:
            attrs["left_out"] = " ".join(f"{name}: {why}" for name, why in self.left_out.items())
        return sample.table(variables, coords | sample.center_labels(shells.centers), attrs)


def _channels(profile: _Profile) -> list[str]:
    field, weight, _ = profile
    return [field] if weight in (SUM, _AREA) else [f"{weight}*{field}", weight]


@dataclass(frozen=True)
class Profiles(HaloStatistic):
    """Profiles over (row, r) of all gas around each halo, chosen as for `aperture_sum`.

    - `fields`: density, temperature, metallicity and pressure in shells, in `units`; y, and xray in
      erg/s per physical kpc^2, in rings. By default, all whose inputs the box has. Any other name
      is a particle field of `species`, with a `weight` as in `maps`. A mean of nothing is NaN.
    - `bins`: edges in units of `scale`, or a number of logarithmic bins from 0.01 to 2.5 of it.
    - `center`: the densest gas cell within `peak_within` R200c, or the catalog's "position".
    - `axis`, `depth`: rings hold the gas of the outermost sphere, or of this full depth.
    - `star_forming`: such cells are "neutral" (they add nothing to y and xray), "excluded" from
      all profiles, or taken as "stored".
    - `emissivity`: a table in erg cm^3/s over `temperature` and perhaps `metallicity`, in place
      of bremsstrahlung in a rest-frame `band` (default 0.5 to 2 keV).

    Reads the cells that the spheres touch.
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
        return ProfilePlan(box, self, empty=True).table()

    def memory(self, box: Box) -> int:
        return ProfilePlan(box, self).bytes

    def compute(self, box: Box) -> xr.Dataset:
        return ProfilePlan(box, self).table()


profiles = statistic(Profiles, id="profiles", version=1, needs=HALO_PRODUCTS)
