"""TLS for a private cluster, with sockets that keep one broken connection from breaking another.

Recent Pythons leave a broken pipe in OpenSSL's error queue, and report it again on whichever
connection the thread reads next. Dask would then lose a healthy worker. The remedy uses the
documented `SSLContext.sslsocket_class`, on contexts that are made for this cluster alone.
"""

import functools
import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from distributed import Security


def _clearing_error_queue(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a socket method so that it empties OpenSSL's error queue when the connection fails."""

    @functools.wraps(method)
    def call(*arguments: Any, **options: Any) -> Any:
        """Call the method, and after a `ConnectionError` empty the queue before raising it."""
        try:
            return method(*arguments, **options)
        except ConnectionError:
            # A failing call such as this one is Python's only way to empty the queue.
            with suppress(ssl.SSLError):
                ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("none at all")
            raise

    return call


class _ErrorClearingSocket(ssl.SSLSocket):
    """A TLS socket that leaves no error behind in OpenSSL's queue when its connection breaks."""

    read = _clearing_error_queue(ssl.SSLSocket.read)
    send = _clearing_error_queue(ssl.SSLSocket.send)
    do_handshake = _clearing_error_queue(ssl.SSLSocket.do_handshake)


def _with_error_clearing(arguments: dict[str, Any]) -> dict[str, Any]:
    """Set the TLS context in `arguments` to use `_ErrorClearingSocket`, and return that dict."""
    arguments["ssl_context"].sslsocket_class = _ErrorClearingSocket
    return arguments


class ClusterSecurity(Security):
    """The certificate and key of a private cluster, whose sockets clear OpenSSL's errors."""

    def get_connection_args(self, role: str) -> dict[str, Any]:
        """Return Dask's arguments for connecting in this role, such as "client" or "worker"."""
        return _with_error_clearing(super().get_connection_args(role))

    def get_listen_args(self, role: str) -> dict[str, Any]:
        """Return Dask's arguments for listening in this role, such as "scheduler" or "worker"."""
        return _with_error_clearing(super().get_listen_args(role))
