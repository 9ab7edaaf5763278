"""The Dask client or worker in use, found without the slow import of `distributed` if none is."""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from distributed import Client, Worker


def active_client() -> "Client | None":
    """Return the client that Dask would compute on, or None if it would use this process."""
    if "distributed" not in sys.modules:
        return None
    from dask.base import get_scheduler
    from distributed import Client

    owner = getattr(get_scheduler(), "__self__", None)
    return owner if isinstance(owner, Client) else None


def active_worker() -> "Worker | None":
    """Return the Dask worker that runs this thread, or None outside a worker's task."""
    if "distributed" not in sys.modules:
        return None
    from distributed import get_worker

    try:
        return get_worker()
    except ValueError:
        return None
