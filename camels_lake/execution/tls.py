"""Dask's TLS, such that one broken connection does not take another with it.

Recent Pythons leave a broken pipe in OpenSSL's queue of errors, and report it again on whichever
connection the thread reads next. Dask would then lose a sound worker.
"""

import functools
import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from distributed import Security


def _leaving_no_error(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*arguments: Any, **options: Any) -> Any:
        try:
            return method(*arguments, **options)
        except ConnectionError:
            with suppress(ssl.SSLError):  # failing at this is Python's one way to empty the queue
                ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("none at all")
            raise

    return call


class _Socket(ssl.SSLSocket):
    read = _leaving_no_error(ssl.SSLSocket.read)
    send = _leaving_no_error(ssl.SSLSocket.send)
    do_handshake = _leaving_no_error(ssl.SSLSocket.do_handshake)


def _with_our_sockets(arguments: dict[str, Any]) -> dict[str, Any]:
    arguments["ssl_context"].sslsocket_class = _Socket
    return arguments


class ClusterSecurity(Security):
    """The certificate and key of a private cluster."""

    def get_connection_args(self, role: str) -> dict[str, Any]:
        return _with_our_sockets(super().get_connection_args(role))

    def get_listen_args(self, role: str) -> dict[str, Any]:
        return _with_our_sockets(super().get_listen_args(role))
