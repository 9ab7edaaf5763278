"""How each simulation code spreads its gas through space: in cells, or with a kernel."""

import numpy as np

from camels_lake.box import Box, ParticleField
from camels_lake.errors import UsageError, check_choice
from camels_lake.kernels.sightlines.sph_kernels import SPH_KERNELS, TOP_HAT
from camels_lake.schema.codes import CODES
from camels_lake.stats.rays.cubes import CUBE_RADIUS

VORONOI, CUBE = CELL_SHAPES = "voronoi", "amr"  # in which the gas is uniform

_RADIUS = "SmoothingLength"  # of the kernel's support, in Gadget, MP-Gadget and Gizmo
_SWIFT_LENGTH = "SmoothingLengths"  # which is smaller than that
_SUITE_KERNELS = {"Astrid": "quintic", "Magneticum": "wendland_c6"}  # whose files name none


def _stated_kernel(box: Box) -> str | None:
    """Return the kernel that SWIFT's or Gadget-4's snapshot names, or else None."""
    groups = box.source_attributes
    swift_name = str(groups.get("HydroScheme", {}).get("Kernel function", ""))
    text = " ".join([swift_name.replace(" ", "_"), *groups.get("Config", {})]).lower()
    return next((name for name in SPH_KERNELS if name in text), None)


def open_kernel(box: Box, kernel: str | None) -> tuple[str, ParticleField | None]:
    """Return the name of the gas's kernel, and a field of its radii in sides of the box.

    `kernel` is a user's choice, or None for the code's own. Voronoi cells have no radii, and a
    cube's contains its face. Raises a UsageError for an SPH kernel if the snapshot has no smoothing
    lengths.
    """
    if kernel is not None:
        check_choice("kernel", kernel, [*CELL_SHAPES, *SPH_KERNELS])
    if kernel == VORONOI:
        return VORONOI, None
    gas = box.species("gas")
    if kernel is None and any(map(gas.source_has, sorted(CODES["Ramses"].marker_fields))):
        kernel = CUBE
    if kernel in (CUBE, TOP_HAT):
        volume = gas.field("Volume", "comoving")
        factor = (CUBE_RADIUS if kernel == CUBE else 1) / box.size
        return kernel, ParticleField.computed(
            lambda v: np.cbrt(v, dtype=float) * factor, [volume], {}
        )
    stored = next(filter(gas.source_has, (_RADIUS, _SWIFT_LENGTH)), None)
    if kernel is None and stored is None:
        return VORONOI, None
    if stored is None:
        raise UsageError(
            f"The gas of {box.label} has no {_RADIUS}, which kernel={kernel!r} needs. Leave out "
            "kernel= to use its cells."
        )
    own = _stated_kernel(box) or _SUITE_KERNELS.get(box.suite, "cubic")
    scale = (SPH_KERNELS[own].support if stored == _SWIFT_LENGTH else 1) / box.header.box_size

    def in_box_sides(lengths: np.ndarray) -> np.ndarray:
        """Return the radii of the kernels as float64 fractions of the box's side."""
        return np.multiply(lengths, scale, dtype=float)

    return kernel or own, ParticleField.computed(in_box_sides, [gas.field(stored, "code")], {})
