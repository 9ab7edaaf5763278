"""A Dask preload that makes a cluster's dashboard private and adds our page to it.

Give `--preload camels_lake.dashboard` to the scheduler, and to the workers to close their pages.
"""

from distributed import Scheduler, Worker

from camels_lake.execution.dashboard_auth import close_pages, guard


def dask_setup(server: Scheduler | Worker) -> None:
    if isinstance(server, Worker):
        close_pages(server)
        return
    guard(server)  # first, since Dask carries on after a preload has failed

    from camels_lake.dashboard.page import add_page

    add_page(server)
