"""A broken connection of a private cluster leaves the others alone."""

import socket
import ssl
from contextlib import suppress

import pytest

from camels_lake.execution.tls import ClusterSecurity


def connected_pair(security):
    """Return the server's and the client's end of a new TLS connection."""
    one, other = socket.socketpair()
    one.setblocking(False)
    other.setblocking(False)
    deferred_handshake = {"do_handshake_on_connect": False}
    server = security.get_listen_args("scheduler")["ssl_context"].wrap_socket(
        one, True, **deferred_handshake
    )
    client = security.get_connection_args("worker")["ssl_context"].wrap_socket(
        other, **deferred_handshake
    )
    for end in (client, server) * 3:
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
    return server, client


def test_a_broken_pipe_is_not_reported_on_a_healthy_connection():
    security = ClusterSecurity.temporary()
    (broken, gone), (healthy, peer) = connected_pair(security), connected_pair(security)
    with broken, healthy, peer:
        gone.close()
        with pytest.raises(OSError):
            broken.send(b"anyone?")
        with pytest.raises(ssl.SSLWantReadError):
            healthy.recv(5)
        peer.send(b"hello")
        assert healthy.recv(5) == b"hello"
