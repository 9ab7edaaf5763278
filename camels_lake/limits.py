"""The allowed range of each size that a user or a file can state, as in `docs/limits.md`."""

from itertools import islice
from typing import Any, NamedTuple

from camels_lake.errors import UsageError, check_count


class Limit(NamedTuple):
    """The allowed range of the size that `what` describes, from `least` to `most` inclusive."""

    what: str
    most: int
    least: int = 1

    def check(self, option: str, value: Any) -> None:
        """Raise a UsageError that names `option` unless `value` is a whole number in the range."""
        check_count(option, value, self.least, self.most)

    def check_length(self, option: str, values: Any) -> None:
        """Raise a UsageError if a string, list, tuple, range or array has more than `most` items.

        Any other value passes. `option` names it in the message.
        """
        if isinstance(values, range):  # whose length may be too great for `len`
            values = values[: self.most + 1]
        sized = isinstance(values, str | list | tuple | range) or getattr(values, "ndim", 0) > 0
        if sized and len(values) > self.most:
            raise UsageError(f"{option} is too long. {self.what}: at most {self.most:,}.")

    def listed(self, option: str, values: Any) -> list[Any]:
        """Return an iterable's items as a list, or raise a UsageError if they exceed `most`.

        An endless iterable is safe, since at most `most + 1` items are taken.
        """
        self.check_length(option, items := list(islice(values, self.most + 1)))
        return items


# Files
PARTICLES = Limit("Particles of one type in a snapshot", 2**32 - 1, 0)
PIECES = Limit("Files of one snapshot or catalog", 1 << 16)
LINE = Limit("Characters in a line of a text catalog", (1 << 16) - 1, 0)
TABLE = Limit("Bytes of a parameter table", 20_000_000, 0)
TEXT = Limit("Bytes of a star-formation log, published spectrum or label file", 10**9, 0)
JOB_FILE = Limit("Bytes of a job file", 1 << 20, 0)
LISTING = Limit("Bytes of a web server's listing or table", 64 << 20, 0)

# Choosing
LIST = Limit("Names or numbers in a list", 10_000)
SNAPSHOT = Limit("Number of a snapshot outside the release's volumes", 2**31 - 1, 0)
BOXES = Limit("Runs times snapshots, where a list names them", 10**6)
EXPRESSION = Limit("Characters of an expression or product of fields", 2000)
NESTING = Limit("Operations within one another in an expression", 100, 0)
TOP = Limit("Largest rows to keep of each box", 10**9)
OBJECTS = Limit("Cutouts, or starts of trees, in one call", 10**7, 0)
PARTICLE_IDS = Limit("IDs of particles in one call", 10**9, 0)

# Statistics
MESH = Limit("Nodes along a side of a spectrum's mesh", 4096, 2)
SHELLS = Limit("Shells of a bispectrum", 128)
SHELL_REACH = Limit("Outer edge of a bispectrum's shell, in fundamental frequencies", 512, 0)
TRIANGLES = Limit("Combinations of k1, k2 and mu in a bispectrum", 100_000)
SPECTRUM_PIXELS = Limit("Pixels along a side of a map whose spectrum is taken", 16_384, 2)
MAP_PIXELS = Limit("Pixels along a side of a map", 16_384)
SLABS = Limit("Slabs along an axis", 4096)
GRID_PIXELS = Limit("Voxels along a side of a grid", 2048)
STAMP_PIXELS = Limit("Pixels along a side of a stamp", 4096)
ZOOM = Limit("Side of the box over that of a region, stamp or profile", 10**6)
# Past these, a pixel's share of a large sphere would be lost in the rounding of the whole.
PIXEL_ZOOM = Limit("Pixels to a mean particle spacing, with spheres or splines", 100_000, 0)
VOXEL_ZOOM = Limit("Voxels to a mean particle spacing, with spheres or splines", 1000, 0)
APERTURES = Limit("Radii of aperture photometry", 100)
BEAMS = Limit("Largest radius of aperture photometry over the width of its beam", 200, 0)
BINS = Limit("Bins along one axis", 1000)
VELOCITY_PIXELS = Limit("Pixels of a Lyman-alpha spectrum", 1 << 17, 2)
PERCENTILES = Limit("Percentiles of a relation", 101)
REDSHIFTS = Limit("Redshifts of a star-formation history", 100_000)
NEIGHBOURS = Limit("Rank of a nearest neighbour", 1000)
QUERIES = Limit("Query points of a kNN-CDF", 10**9)
EMISSIVITIES = Limit("Nodes along an axis of a table of emissivities", 1 << 20, 2)
RAYS = Limit("Rays through one box", 10**7)
RAY_STEPS = Limit("Steps along a ray", 100_000)
SEED = Limit("Seed of rotations, splits and loaders", 2**63 - 1, 0)

# Learning
MODEL_SEED = Limit("Seed of a baseline or of a synthetic archive", 2**31 - 1, 0)
LINKS = Limit("Edges of one graph", 10**8, 0)
DRAWS = Limit("Draws from posteriors, of all samples together", 10**8)


# Machines and synthetic data
THREADS = Limit("Threads or workers", 4096)
SYNTHETIC_SIDE = Limit("Particles along a side of a synthetic box", 1024, 4)
SYNTHETIC_SIZE = Limit("Side of a synthetic box in Mpc/h", 10_000)
