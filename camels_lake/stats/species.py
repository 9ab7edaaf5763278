"""What a star-forming cell counts as, since it is stored on an effective equation of state."""

from typing import Literal, get_args

from camels_lake.errors import check_choice

# Gas without ions or free electrons; no gas at all; or gas in the state that is stored.
StarForming = Literal["neutral", "excluded", "stored"]

NOT_FORMING = "StarFormationRate <= 0"


def check_star_forming(treatment: str) -> None:
    check_choice("treatment of star-forming cells", treatment, get_args(StarForming))
