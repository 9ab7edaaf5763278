"""Choosing between the processor and the GPU, where a task runs."""

from functools import cache
from typing import Literal, get_args

from camels_lake.errors import ResourceError, check_choice

Device = Literal["auto", "cpu", "gpu"]
DEVICES = get_args(Device)


@cache
def why_no_gpu() -> str | None:
    """What this process lacks to compute on a GPU, or None if it can."""
    try:
        import cupy
    except ImportError:
        return "CuPy is not installed: from a clone, run `pip install '.[gpu]'`"
    try:
        if cupy.cuda.runtime.getDeviceCount():
            return None
        cause = "no devices"
    except RuntimeError as error:
        cause = str(error)
    return (
        f"CUDA finds no GPU ({cause}): use a machine with an NVIDIA card and a driver for CUDA 13, "
        "and check CUDA_VISIBLE_DEVICES"
    )


def gpu_count() -> int:
    """The GPUs that this process could compute on."""
    if why_no_gpu():
        return 0
    import cupy

    return cupy.cuda.runtime.getDeviceCount()


def resolve_device(device: Device) -> Device:
    """Settle "auto" for this process, and refuse a GPU that is not there."""
    check_choice("device", device, DEVICES)
    if device == "cpu" or (cause := why_no_gpu()) is None:
        return "cpu" if device == "cpu" else "gpu"
    if device == "gpu":
        raise ResourceError(f'A GPU was asked for, but {cause}. Or use device="cpu".')
    return "cpu"
