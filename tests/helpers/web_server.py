"""A static web server on loopback, which records its requests and can be made to misbehave."""

import re
import threading
from contextlib import contextmanager, suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import quote, unquote

from camels_lake.runtime import host_queues, http, http_session

PREFIX = "/~camels/"


class SeenRequest(NamedTuple):
    """One request that the server received."""

    method: str
    path: str  # below PREFIX
    headers: dict


def _apache(url, names):
    """Return an index page like Apache's, with sorting links, a parent link and shortened names."""
    links = ["?C=N;O=D", "?C=M;O=A", url.rstrip("/").rpartition("/")[0] + "/", *names]
    return "<table>" + "".join(f'<tr><td><A HREF="{n}">{n[:9]}..&gt;</A></td></tr>' for n in links)


# Functions that make a folder's index page from its URL and the names in it.
STYLES = {
    "apache": _apache,
    "nginx": lambda url, names: "\r\n".join(f'<a href="{n}">{n}</a> -' for n in ["../", *names]),
    "absolute": lambda url, names: "".join(
        f"<li><a href='{url.replace('~', '%7E')}{n.replace('_', '%5F')}'>.</a>" for n in names
    ),
}


class Handler(BaseHTTPRequestHandler):
    """The handler that serves the files and index pages below the server's `root`."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        """Log nothing."""
        pass

    def handle(self):
        """Serve one connection, which the client may drop at any time."""
        with suppress(ConnectionError):
            super().handle()

    def answer(self, status, body=b"", headers=(), cut=None):
        """Send a response. With `cut`, send only so many bytes of the body, and disconnect."""
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.close_connection = cut is not None
        if self.command == "GET":
            self.server.sent.append((unquote(self.path).removeprefix(PREFIX), len(body[:cut])))
            self.wfile.write(body[:cut])

    def do_GET(self):
        """Record the request, and answer it unless the server's `meddle` function has."""
        server, name = self.server, unquote(self.path).removeprefix(PREFIX)
        server.seen.append(seen := SeenRequest(self.command, name, dict(self.headers)))
        if server.meddle(self, seen):
            return
        path = server.root / name
        if name.startswith("/") or not path.exists():
            self.answer(404)
        elif path.is_dir():
            names = [quote(p.name) + ("/" if p.is_dir() else "") for p in sorted(path.iterdir())]
            page = STYLES[server.style](f"{server.host}{PREFIX}{name}", names + server.links)
            self.answer(200, page.encode())
        else:
            self.send_file(path)

    do_HEAD = do_GET

    def send_file(self, path, cut=None):
        """Send a file, or the requested ranges of it if the server supports ranges."""
        data = path.read_bytes()
        headers = {"Last-Modified": formatdate(path.stat().st_mtime, usegmt=True)}
        requested = re.findall(r"(\d+)-(\d+)", self.headers.get("Range", ""))
        spans = [(int(first), min(int(last) + 1, len(data))) for first, last in requested]
        several = self.server.several_ranges if len(spans) > 1 else "first"
        if not (spans and self.server.ranges) or several == "whole":
            self.answer(200, data, headers, cut)
        elif spans[0][0] >= len(data) or several == "refused":
            self.answer(416)
        elif several == "first":
            start, stop = spans[0]
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
            self.answer(206, data[start:stop], headers, cut)
        else:
            headers["Content-Type"] = "multipart/byteranges; boundary=01"
            parts = (
                b"\r\n--01\r\nContent-range: bytes %d-%d/%d\r\n\r\n%b"
                % (start, stop - 1, len(data), data[start:stop])
                for start, stop in (spans[::-1] if several == "reversed" else spans)
            )
            self.answer(206, b"".join(parts) + b"\r\n--01--\r\n", headers, cut)


@contextmanager
def serve_folder(root, handler=Handler):
    """Serve the folder `root` on loopback for the block, and yield the server.

    The server's `url` is the folder's URL, and `seen` lists the requests so far. A test may set
    `style` (a key of `STYLES`), `ranges` (whether ranges are supported), `links` (extra links for
    index pages) and `meddle`. That is called with the handler and each `SeenRequest`, and returns
    true if it has answered the request itself. `several_ranges` is the answer to a request for
    several: "all", all "reversed", the "first", the "whole" file, or "refused". `sent` lists the
    path and the length of each body.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.root, server.seen, server.links = root, [], []
        server.style, server.ranges, server.meddle = "apache", True, lambda handler, seen: False
        server.sent, server.several_ranges = [], "all"
        server.host = f"http://127.0.0.1:{server.server_port}"
        server.url = server.host + PREFIX
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


class FakeClock(list):
    """A substitute for the `time` module that lists each pause, and advances only by pauses."""

    sleep = list.append

    def monotonic(self):
        """Return the sum of the pauses so far."""
        return sum(self)


def use_fake_clock(monkeypatch):
    """Make the HTTP client pause on a new `FakeClock` and use no proxy, and return that clock."""
    clock = FakeClock()
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(host_queues, "_by_process", {})
    monkeypatch.setattr(host_queues, "time", clock)
    monkeypatch.setattr(http_session, "time", clock)
    monkeypatch.setattr(http, "time", clock)
    return clock
