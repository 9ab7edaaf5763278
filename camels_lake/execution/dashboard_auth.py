"""Keeps a cluster's web pages from everyone who lacks the secret in their link."""

import os
import secrets
from typing import Any

from distributed import Client, Scheduler, Worker
from distributed.comm import get_address_host
from distributed.utils import format_dashboard_link
from tornado.httputil import HTTPMessageDelegate, HTTPServerRequest
from tornado.web import RedirectHandler, RequestHandler

from camels_lake.errors import UsageError

LOOPBACK = "127.0.0.1"
PRELOAD = "camels_lake.dashboard"
_ASK = "camels_lake_dashboard"


class _Refusal(RequestHandler):
    def prepare(self) -> None:
        self.set_status(403)
        self.set_header("Content-Type", "text/plain")
        self.finish("This dashboard is private. Its owner has the link: cl.dashboard_link(client)")


def guard(scheduler: Scheduler) -> None:
    """Move every route below a secret path, which only the scheduler's clients are told.

    A cookie would not do: browsers send it to every port of a host, whoever listens there.
    """
    if _ASK in scheduler.handlers:
        return
    secret = secrets.token_hex(16)
    application, server = scheduler.http_application, scheduler.http_server
    find_unguarded = application.find_handler

    def find_handler(request: HTTPServerRequest, **options: Any) -> HTTPMessageDelegate:
        offered, slash, page = request.path[1:].partition("/")
        if not secrets.compare_digest(offered.encode(), secret.encode()):
            return application.get_handler_delegate(request, _Refusal)
        if not page:
            home = {"url": "status" if slash else f"{secret}/status", "permanent": False}
            return application.get_handler_delegate(request, RedirectHandler, home)
        # Dask's pages use relative links, so they need not know where they are.
        request.path = f"/{page}"
        request.uri = request.path + (f"?{request.query}" if request.query else "")
        return find_unguarded(request, **options)

    application.find_handler = find_handler
    scheduler.handlers[_ASK] = lambda: (server.address, server.port, secret)


def close_pages(worker: Worker) -> None:
    """Stop the HTTP server that Dask always starts. The scheduler shows a worker's logs too."""
    worker.services.pop("dashboard", None)
    worker.http_server.stop()


def dashboard_link(client: Client) -> str:
    """The private link to the dashboard of a client's cluster. Its tab "Lake" is ours.

    Under JupyterHub the link leads through the user's own server, with jupyter-server-proxy.
    A cluster not made by `cl.cluster` needs `camels_lake.dashboard` as its scheduler's preload.
    """
    if not client.run_on_scheduler(_is_guarded):
        raise UsageError(
            f"The scheduler at {client.scheduler.address} has no private dashboard. Start it with "
            f"`--preload {PRELOAD}`, or with the scheduler option preload=[{PRELOAD!r}]."
        )
    host, port, secret = client.sync(getattr(client.scheduler, _ASK))
    if host in ("0.0.0.0", "::"):
        host = get_address_host(client.scheduler.address)
    root = format_dashboard_link(host, port).removesuffix("status").rstrip("/")
    server = os.environ.get("JUPYTERHUB_PUBLIC_URL") or os.environ.get("JUPYTERHUB_SERVICE_PREFIX")
    if server and root == f"http://{host}:{port}":  # otherwise the site has set a link of its own
        root = f"{server}proxy/{port if host == LOOPBACK else f'{host}:{port}'}"
    return f"{root}/{secret}/status"


def _is_guarded(dask_scheduler: Scheduler) -> bool:
    return _ASK in dask_scheduler.handlers
