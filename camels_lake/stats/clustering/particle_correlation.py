"""The correlation function of particles, which are too many to pair, from a mesh."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from camels_lake import limits
from camels_lake.box import Box
from camels_lake.errors import UsageError, check_choice, check_unused
from camels_lake.kernels.spectra.correlation import (
    RESOLVED_CELLS,
    correlation_layout,
    measure_correlation,
)
from camels_lake.kernels.spectra.spectrum import SpectrumLayout
from camels_lake.runtime.memory import memory
from camels_lake.schema.halos import HALO_KINDS
from camels_lake.stats.clustering.painted_points import PaintedPoints
from camels_lake.stats.clustering.pair_statistic import PairStatistic
from camels_lake.stats.species import MASSIVE_SPECIES
from camels_lake.where import parse

_ROUNDING = 1e-6  # of an edge that was meant to lie at the least resolved separation


@dataclass(frozen=True)
class ParticleCorrelation:
    """How `correlation_function` measures a species of particles, alone or with a second sample."""

    options: PairStatistic
    points: PaintedPoints
    mesh: int | None

    @classmethod
    def from_options(
        cls, options: PairStatistic, mesh: int | None, wind: bool
    ) -> "ParticleCorrelation | None":
        """Return the estimator for a statistic's options, or None if all its samples are catalogs.

        Raises a UsageError if an option is invalid, or has no effect on particles.
        """
        cut: dict[str, Any] = {}
        for sample, prefix in zip(options.samples, ("", "cross_"), strict=False):
            check_choice("catalog or species", sample.kind, [*HALO_KINDS, *MASSIVE_SPECIES])
            if sample.kind in HALO_KINDS:
                cut = {"where": sample.where, "top": sample.top, "by": sample.by}
                _ = sample.cut, parse(sample.weight)  # parsing them is the check
            else:
                check_unused(options, f"{prefix}where {prefix}top {prefix}by", "on particles")
        if all(sample.kind in HALO_KINDS for sample in options.samples):
            return None
        if mesh is not None:
            limits.MESH.check("mesh", mesh)
        points = PaintedPoints(
            options.kind,
            options.weight,
            redshift_space=options.redshift_space,
            wind=wind,
            cross=options.cross,
            cross_weight=options.cross_weight,
            **cut,
        )
        return cls(options, points, mesh)

    def inputs(self, box: Box) -> int:
        """Open the fields that will be read, and return the bytes that are cached on the way: 0."""
        self.points.open_fields(box)
        return 0

    def attrs(self, box: Box) -> dict[str, Any]:
        """Return the attributes that the mesh adds. Raises a UsageError if no bin is resolved."""
        self._resolved_bins(box)
        attrs: dict[str, Any] = {"mesh": self._mesh(box), "r_resolved": self._least_edge(box)}
        first, second = self.points.pairs[0]
        attrs |= {"weight": first.weight, "wind": self.points.attrs["wind"]}
        if self.points.cross:
            attrs["cross_weight"] = second.weight
        return attrs

    def memory(self, box: Box) -> int:
        """Return the bytes for the threads and the mesh, or for as much of it as one pass keeps."""
        return self._layout(box).bytes

    def compute(self, box: Box) -> np.ndarray:
        """Read the box, and return xi or its multipoles, with NaN in the unresolved bins."""
        self.options.check_box(box)
        is_resolved, [pair] = self._resolved_bins(box), self.points.pairs
        streams, noise = self.points.streams(box, pair, "cpu")
        mesh, multipoles = self._mesh(box), self.options.has_multipoles
        edges = self.options.edges * mesh / box.size
        xi = measure_correlation(streams, mesh, multipoles, self._layout(box), edges, noise)
        xi[:, ~is_resolved] = np.nan
        xi[1:, edges[:-1] == 0] = np.nan  # the mesh loses the directions of the closest pairs
        return xi if multipoles else xi[0]

    def _mesh(self, box: Box) -> int:
        """Return the number of nodes along a side of the mesh."""
        return self.points.default_mesh(box) if self.mesh is None else int(self.mesh)

    def _least_edge(self, box: Box) -> float:
        """Return the least separation that the mesh resolves, in comoving Mpc/h."""
        return RESOLVED_CELLS * box.size / self._mesh(box)

    def _resolved_bins(self, box: Box) -> np.ndarray:
        """Return whether the mesh resolves each bin, or raise a UsageError if it resolves none.

        An edge at 0 needs no resolving, since no pair can be blurred across it.
        """
        edges, least = self.options.edges, self._least_edge(box)
        is_sharp = (edges == 0) | (edges >= least * (1 - _ROUNDING))
        is_resolved = is_sharp[:-1] & is_sharp[1:]
        if not is_resolved.any():
            raise UsageError(
                f"A mesh of {self._mesh(box)} resolves separations in {box.label} from "
                f"{RESOLVED_CELLS} cells, or {least:.3g} Mpc/h, but no bin lies above that. "
                "Choose a finer mesh=, or bins= at larger separations."
            )
        return is_resolved

    def _layout(self, box: Box) -> SpectrumLayout:
        """Return the passes and threads with which the mesh fits the memory budget."""
        streams, slabs = len(set(self.points.pairs[0])), self.points.slab_count(box)
        return correlation_layout(self._mesh(box), streams, slabs, memory.budget)
