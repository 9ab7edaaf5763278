"""The Dask client or worker at hand, found without importing `distributed` where there is none."""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from distributed import Client, Worker


def active_client() -> "Client | None":
    """The client that Dask itself would compute on."""
    if "distributed" not in sys.modules:
        return None
    from dask.base import get_scheduler
    from distributed import Client

    owner = getattr(get_scheduler(), "__self__", None)
    return owner if isinstance(owner, Client) else None


def active_worker() -> "Worker | None":
    """The worker that runs this thread."""
    if "distributed" not in sys.modules:
        return None
    from distributed import get_worker

    try:
        return get_worker()
    except ValueError:
        return None
