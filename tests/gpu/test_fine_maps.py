"""Splines, and spheres of very many pixels, get the CPU's numbers on the GPU."""

import numpy as np
import pytest

pytestmark = pytest.mark.usefixtures("any_gpu")


@pytest.mark.parametrize(
    ("query", "options"),
    [
        ("maps", {"fields": ["Mtot", "T"], "kernel": "spline", "slabs": 2}),
        ("maps", {"fields": "Mtot", "kernel": "spline", "pixels": 151, "axis": "x"}),
        (
            "maps",
            {"fields": "T", "kernel": "spline", "center": (0, 4.9, 1), "width": 1, "pixels": 37},
        ),
        (
            "maps",
            {"fields": "Mgas", "center": (0, 4.9, 1), "width": 0.02, "depth": 5, "pixels": 12},
        ),
        (
            "grids",
            {"fields": "Mgas", "kernel": "spline", "center": (0, 5, 1), "width": 0.5, "pixels": 9},
        ),
    ],
    ids=["coarse", "prime", "region", "huge spheres", "grid"],
)
def test_both_devices_agree(lake, query, options):
    gpu, cpu = (getattr(lake, query)(device=name, **options).compute() for name in ("gpu", "cpu"))
    for name in cpu:
        assert (cpu[name] > 0).all()
        np.testing.assert_allclose(gpu[name], cpu[name], rtol=2e-5, err_msg=name)
