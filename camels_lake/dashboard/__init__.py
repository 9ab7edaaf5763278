"""A Dask preload that makes a cluster's dashboard private and adds the Lake tab to it.

Give `--preload camels_lake.dashboard` to the scheduler, and to the workers to close their pages.
"""

from distributed import Scheduler, Worker

from camels_lake.execution.dashboard_auth import require_secret
from camels_lake.execution.dask_internals import stop_worker_http_server


def dask_setup(server: Scheduler | Worker) -> None:
    """Make a scheduler's dashboard private and add the Lake tab, or stop a worker's web pages.

    Dask calls this when it starts a scheduler or worker that has this preload.
    """
    if isinstance(server, Worker):
        stop_worker_http_server(server)
        return
    require_secret(server)  # first, since Dask carries on after a preload has failed

    from camels_lake.dashboard.page import add_page

    add_page(server)
