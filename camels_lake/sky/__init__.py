"""Ready-made maps and stamps as a telescope sees them. Each function is lazy if its input is."""

from camels_lake.sky.apertures import photometry
from camels_lake.sky.beams import apply_beam

__all__ = ["apply_beam", "photometry"]
