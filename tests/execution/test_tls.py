"""A broken connection of a private cluster leaves the others alone."""

import socket
import ssl
from contextlib import suppress

import pytest

from camels_lake.execution.tls import ClusterSecurity


def connected(keys):
    one, other = socket.socketpair()
    one.setblocking(False)
    other.setblocking(False)
    later = {"do_handshake_on_connect": False}
    server = keys.get_listen_args("scheduler")["ssl_context"].wrap_socket(one, True, **later)
    client = keys.get_connection_args("worker")["ssl_context"].wrap_socket(other, **later)
    for end in (client, server) * 3:
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
    return server, client


def test_a_broken_pipe_is_not_reported_on_a_sound_connection():
    keys = ClusterSecurity.temporary()
    (broken, gone), (sound, peer) = connected(keys), connected(keys)
    with broken, sound, peer:
        gone.close()
        with pytest.raises(OSError):
            broken.send(b"anyone?")
        with pytest.raises(ssl.SSLWantReadError):
            sound.recv(5)
        peer.send(b"hello")
        assert sound.recv(5) == b"hello"
