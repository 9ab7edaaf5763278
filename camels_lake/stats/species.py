"""Which particles a statistic counts: the types that make up a species, and star-forming cells."""

from typing import Literal, get_args

from camels_lake.box import Box, Particles, split_product
from camels_lake.errors import UsageError, check_choice
from camels_lake.schema.codes import COMMON_NAMES
from camels_lake.schema.fields import FIELDS, PARTICLE_TYPES, SPECIES

MASSIVE_SPECIES = ("matter", "gas", "dm", "stars", "bh")

# A star-forming cell is stored on an effective equation of state. It can count as gas without ions
# or free electrons, as no gas at all, or as gas in the state that is stored.
StarForming = Literal["neutral", "excluded", "stored"]

NOT_STAR_FORMING = "StarFormationRate <= 0"

_DENSITY_QUANTITIES = {"density", "number_density", "pressure", "electron_pressure"}


def component_names(species: str, wind: bool) -> list[str]:
    """Return the names by which `Box.species` opens the particle types that make up a species.

    Wind particles always count as matter, and count as stars only with `wind`.
    """
    if species == "matter":
        return list(PARTICLE_TYPES)
    if species == "stars" and not wind:
        return ["stars"]  # the stellar particle type without its winds
    return [SPECIES[species]]


def open_components(box: Box, species: str) -> list[Particles]:
    """Open those particle types of a species that have mass in this box. Stars exclude winds.

    If none has, the result is one type without rows, which can still give the units of a field. An
    unknown species raises a UsageError.
    """
    check_choice("species", species, (*MASSIVE_SPECIES, "wind"))
    components = [box.species(name) for name in component_names(species, wind=False)]
    return [particles for particles in components if particles.is_matter] or components[:1]


def check_star_forming(treatment: str) -> None:
    """Raise a UsageError unless the option `star_forming` has one of its three values."""
    check_choice("treatment of star-forming cells", treatment, get_args(StarForming))


def check_summable(product: str, species: str = "gas") -> None:
    """Raise a UsageError if a product of gas fields is a density that no mass or volume multiplies.

    Cells differ in size a billionfold, so a sum of their densities has no physical meaning.
    """
    factors = [COMMON_NAMES.get(name, name) for name in split_product(product)]
    quantities = {FIELDS[name].quantity if name in FIELDS else None for name in factors}
    is_density = quantities & _DENSITY_QUANTITIES or "Overdensity" in factors
    if species == "gas" and is_density and not quantities & {"mass", "volume", None}:
        raise UsageError(
            f"{product} would be summed over cells, but it is a density, which would count small "
            f'cells as much as large ones. Pass "{product}*Volume".'
        )
