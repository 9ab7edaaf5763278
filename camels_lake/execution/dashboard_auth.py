"""Access control for a cluster's dashboard: every page is moved below a secret path.

A cookie would not do, because browsers send it to every port of a host, whoever listens there.
"""

import os
import secrets
from functools import partial
from typing import Any

from distributed import Client, Scheduler, SchedulerPlugin
from distributed.comm import get_address_host
from distributed.utils import format_dashboard_link
from tornado.httputil import HTTPMessageDelegate, HTTPServerRequest
from tornado.routing import Router
from tornado.web import Application, RedirectHandler, RequestHandler

from camels_lake.errors import UsageError
from camels_lake.execution.dask_internals import dashboard_address, wrap_dashboard

LOOPBACK = "127.0.0.1"
PRELOAD = "camels_lake.dashboard"


class _ForbiddenHandler(RequestHandler):
    """The handler for every request that lacks the secret."""

    def prepare(self) -> None:
        """Answer with status 403, whatever the request's method."""
        self.set_status(403)
        self.set_header("Content-Type", "text/plain")
        self.finish("This dashboard is private. Its owner has the link: cl.dashboard_link(client)")


class _SecretPathRouter(Router):
    """A Tornado router that serves `application` below `/secret/`, and refuses other paths."""

    def __init__(self, secret: str, application: Application) -> None:
        self._secret, self._application = secret, application

    def find_handler(self, request: HTTPServerRequest, **options: Any) -> HTTPMessageDelegate:
        """Return the handler for a request, after checking and removing the secret in its path.

        A request without the secret gets status 403. One with only the secret is redirected to
        `status`.
        """
        application = self._application
        offered, slash, page = request.path[1:].partition("/")
        if not secrets.compare_digest(offered.encode(), self._secret.encode()):
            return application.get_handler_delegate(request, _ForbiddenHandler)
        if not page:
            redirect = {"url": "status" if slash else f"{self._secret}/status", "permanent": False}
            return application.get_handler_delegate(request, RedirectHandler, redirect)
        # Dask's pages use relative links, so they need not know that they have moved.
        request.path = f"/{page}"
        request.uri = request.path + (f"?{request.query}" if request.query else "")
        return application.find_handler(request, **options)


class _DashboardSecret(SchedulerPlugin):
    """A scheduler plugin that only keeps the secret, where the scheduler's clients can get it."""

    name = "camels-lake-dashboard-secret"

    def __init__(self, secret: str) -> None:
        self.secret = secret


def require_secret(scheduler: Scheduler) -> None:
    """Move all of a scheduler's pages below a new secret path, unless that is already done."""
    if _DashboardSecret.name in scheduler.plugins:
        return
    secret = secrets.token_hex(16)
    wrap_dashboard(scheduler, partial(_SecretPathRouter, secret))
    scheduler.add_plugin(_DashboardSecret(secret))


def _address_and_secret(dask_scheduler: Scheduler) -> tuple[str, int, str] | None:
    """Return the dashboard's host, port and secret, or None if it has no secret.

    `Client.run_on_scheduler` runs this.
    """
    plugin = dask_scheduler.plugins.get(_DashboardSecret.name)
    if not isinstance(plugin, _DashboardSecret):
        return None
    return *dashboard_address(dask_scheduler), plugin.secret


def dashboard_link(client: Client) -> str:
    """Return the private link to the dashboard of a client's cluster.

    This is Dask's dashboard with one more tab, "Lake", which shows progress, failures and the
    lake's coverage. Whoever has the link can read the cluster's pages and logs, and any request
    without its secret is refused. The call asks the scheduler, and reads no data.

    Under JupyterHub the link leads through your own server, which needs jupyter-server-proxy. A
    link that is set in Dask's ``distributed.dashboard.link`` is kept, with the secret added.

    Parameters
    ----------
    client
        A client from `cl.cluster`, or one whose scheduler was started with the preload
        ``camels_lake.dashboard``.

    Returns
    -------
    str
        A URL that ends in ``/SECRET/status``. It works until the cluster ends.

    Raises
    ------
    UsageError
        If the scheduler was started without the preload.

    See Also
    --------
    cluster : Start a private cluster on this machine.

    Examples
    --------
    >>> with cl.cluster(workers=1, device="cpu") as client:
    ...     link = cl.dashboard_link(client)
    >>> link.endswith("/status")
    True
    """
    access = client.run_on_scheduler(_address_and_secret)
    if access is None:
        raise UsageError(
            f"The scheduler at {client.scheduler.address} has no private dashboard. Start it with "
            f"`--preload {PRELOAD}`, or with the scheduler option preload=[{PRELOAD!r}]."
        )
    host, port, secret = access
    if host in ("0.0.0.0", "::"):
        host = get_address_host(client.scheduler.address)
    root = format_dashboard_link(host, port).removesuffix("status").rstrip("/")
    hub = os.environ.get("JUPYTERHUB_PUBLIC_URL") or os.environ.get("JUPYTERHUB_SERVICE_PREFIX")
    if hub and root == f"http://{host}:{port}":  # otherwise the site has set a link of its own
        root = f"{hub}proxy/{port if host == LOOPBACK else f'{host}:{port}'}"
    return f"{root}/{secret}/status"
