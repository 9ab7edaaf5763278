"""Choosing whether a task runs on the CPU or on a GPU. CuPy is imported only to look for a GPU."""

from functools import cache
from typing import Literal, get_args

from camels_lake.errors import ResourceError, check_choice

Device = Literal["auto", "cpu", "gpu"]
DEVICES = get_args(Device)


@cache
def why_no_gpu() -> str | None:
    """Return the reason why this process cannot compute on a GPU, or None if it can."""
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
        f"CUDA finds no GPU ({cause}): use a machine with an NVIDIA GPU and a driver for CUDA 13, "
        "and check CUDA_VISIBLE_DEVICES"
    )


def gpu_count() -> int:
    """Return the number of GPUs that this process can compute on."""
    if why_no_gpu():
        return 0
    import cupy

    return cupy.cuda.runtime.getDeviceCount()


def resolve_device(device: Device) -> Device:
    """Return "cpu" or "gpu": the device that a request means in this process.

    "auto" becomes the GPU if there is one. Asking for "gpu" without one raises a ResourceError.
    """
    check_choice("device", device, DEVICES)
    if device == "cpu":
        return "cpu"
    cause = why_no_gpu()
    if cause is None:
        return "gpu"
    if device == "gpu":
        raise ResourceError(f'A GPU was asked for, but {cause}. Or use device="cpu".')
    return "cpu"
