"""The table that maps each device to its back end: its kernels, and the memory that they need.

Statistics call a `Backend`, and never test which device they run on. To add a device, write a
subclass of `Backend`, add it to `BACKENDS`, and name it in `camels_lake.runtime.devices`.

A back end imports its kernels inside its methods. So this package needs neither Numba nor CuPy, and
a client without a GPU can plan work for one.
"""

from camels_lake.errors import check_choice
from camels_lake.kernels.backends.cpu import CpuBackend
from camels_lake.kernels.backends.gpu import GpuBackend
from camels_lake.kernels.backends.interface import Backend
from camels_lake.runtime.devices import DEVICES, Device

BACKENDS: dict[Device, Backend] = {"cpu": CpuBackend(), "gpu": GpuBackend()}


def backend_of(device: Device) -> Backend:
    """Return the back end of a device.

    "auto" gives the CPU's. A statistic sees "auto" only while a query is planned, since the worker
    that computes a box resolves the device first.
    """
    check_choice("device", device, DEVICES)
    return BACKENDS["cpu" if device == "auto" else device]
