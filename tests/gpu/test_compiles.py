"""Every kernel compiles for the A100 and the H100, with the types that real queries give it."""

import pytest
from cuda.core import Program, ProgramOptions
from cuda.pathfinder import find_nvidia_header_directory

from camels_lake.kernels.gpu.translation import GpuKernel
from tests.gpu.cupy_internals import INCLUDE_FOLDERS, PRELUDE
from tests.gpu.simulated_cupy import gpu_modules


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_every_kernel_compiles(lake, simulated_gpu, launcher, architecture):
    for box in (lake, lake.nbody):
        box.power_spectrum(mesh=4).compute()
        box.maps("Mtot", pixels=2).compute()
        box.maps("Mstar" if box is lake else "Mtot", pixels=1, kernel="tracers").compute()
        box.grids("Mtot", pixels=2).compute()
    members = (item for m in gpu_modules() for item in vars(m).values())
    kernels = {item.function.__name__ for item in members if isinstance(item, GpuKernel)}
    assert {result.func_name for result in launcher.translations.values()} >= kernels
    folders = [*INCLUDE_FOLDERS, find_nvidia_header_directory("cudart")]
    options = ProgramOptions(
        arch=architecture,
        std="c++17",
        include_path=folders,
        define_macro="CUPY_JIT_MODE",
        device_as_default_execution_space=True,
        ftz=True,
    )
    for result in launcher.translations.values():
        code = result.code
        if architecture == "sm_90":  # with the 64-bit indices that arrays of over 2 GB get
            code = code.replace("true, true>", "true, false>")
        cubin = Program(PRELUDE + code, "c++", options).compile("cubin")
        assert result.func_name.encode() in cubin.code
