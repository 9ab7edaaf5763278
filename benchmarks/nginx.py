"""nginx on loopback, behind a link of limited speed. Needs `nginx` with its Lua module.

nginx delays each request, and its access log counts requests and bytes. Its own `limit_rate` is for
each connection, so a relay in this process shares one rate among all of them.
"""

import os
import socket
import socketserver
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

_MODULES = Path(os.environ.get("NGINX_MODULES", "/usr/lib/nginx/modules"))
_RELAYED_BYTES = 64 << 10
_CATCH_UP_SECONDS = 0.01  # A relay that wakes late may make up for so much.
_CONFIGURATION = """
load_module {modules}/ndk_http_module.so;
load_module {modules}/ngx_http_lua_module.so;
{user}
daemon off;
pid nginx.pid;
error_log error.log;
events {{}}
http {{
    log_format counts '$request_method $status $bytes_sent $request_uri';
    access_log access.log counts;
    client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    lua_shared_dict counts 1m;
    server {{
        listen 127.0.0.1:{port} sndbuf=64k;
        root "{root}";
        autoindex on;
        absolute_redirect off;
        access_by_lua_block {{
            ngx.sleep({delay})
            local number = ngx.shared.counts:incr("requests", 1, 0)
            if {every_429} > 0 and number % {every_429} == 0 then
                ngx.header["Retry-After"] = "1"
                ngx.exit(429)
            elseif {every_503} > 0 and number % {every_503} == 0 then
                ngx.exit(503)
            end
        }}
    }}
}}
"""


class Faults(NamedTuple):
    """After how many requests, or bytes, each fault recurs. Zero means never."""

    every_429: int = 0
    every_503: int = 0
    bytes_between_drops: int = 0


NO_FAULTS = Faults()


class Request(NamedTuple):
    """One line of the access log. The bytes include the headers."""

    method: str
    status: int
    bytes: int
    path: str


@dataclass
class Nginx:
    url: str
    log: Path

    def take_requests(self) -> list[Request]:
        """The requests since the last call."""
        time.sleep(0.2)  # nginx logs a request after it has answered
        lines = [line.split() for line in self.log.read_text().splitlines()]
        self.log.write_text("")
        return [Request(method, int(status), int(n), path) for method, status, n, path in lines]


class _Link(socketserver.ThreadingTCPServer):
    """A relay to a port on loopback, whose answers share one rate."""

    daemon_threads = True

    def __init__(self, port: int, rate: float, bytes_between_drops: int) -> None:
        super().__init__(("127.0.0.1", 0), _Relay)
        self.port, self.rate, self.bytes_between_drops = port, rate, bytes_between_drops
        self._lock, self._free_at, self._since_drop = threading.Lock(), 0.0, 0

    def carry(self, size: int) -> bool:
        """Wait until so many bytes have crossed the link. False means that the connection drops."""
        with self._lock:
            start = max(self._free_at, time.monotonic() - _CATCH_UP_SECONDS)
            self._free_at = arrival = start + size / self.rate
            self._since_drop += size
            if drops := 0 < self.bytes_between_drops <= self._since_drop:
                self._since_drop = 0
        time.sleep(max(arrival - time.monotonic(), 0))
        return not drops


class _Relay(socketserver.BaseRequestHandler):
    server: _Link

    def handle(self) -> None:
        with socket.create_connection(("127.0.0.1", self.server.port)) as nginx:
            for end in (nginx, self.request):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._pass_requests, args=[nginx], daemon=True).start()
            with suppress(OSError):
                while (data := nginx.recv(_RELAYED_BYTES)) and self.server.carry(len(data)):
                    self.request.sendall(data)
            with suppress(OSError):
                self.request.shutdown(socket.SHUT_RDWR)

    def _pass_requests(self, nginx: socket.socket) -> None:
        with suppress(OSError):
            while data := self.request.recv(_RELAYED_BYTES):
                nginx.sendall(data)
            nginx.shutdown(socket.SHUT_RDWR)


@contextmanager
def serving(
    root: Path, *, delay: float = 0.05, rate: float = 20e6, faults: Faults = NO_FAULTS
) -> Iterator[Nginx]:
    """Serve a folder with `delay` seconds for each request, and `rate` bytes a second in all."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    with tempfile.TemporaryDirectory() as prefix:
        user = "user root;" if os.getuid() == 0 else ""  # or its workers could not read the files
        values = {"modules": _MODULES, "user": user, "port": port, "root": root.absolute()}
        text = _CONFIGURATION.format(**values, delay=delay, **faults._asdict())
        Path(prefix, "nginx.conf").write_text(text)
        with (
            subprocess.Popen(["nginx", "-p", prefix, "-c", "nginx.conf"]) as nginx,
            _Link(port, rate, faults.bytes_between_drops) as link,
        ):
            threading.Thread(target=link.serve_forever, args=[0.05], daemon=True).start()
            try:
                while not _is_listening(port):
                    if nginx.poll() is not None:
                        raise RuntimeError("nginx did not start. Is its Lua module installed?")
                    time.sleep(0.05)
                url = f"http://127.0.0.1:{link.server_address[1]}/"
                yield Nginx(url, Path(prefix, "access.log"))
            finally:
                link.shutdown()
                nginx.terminate()


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
