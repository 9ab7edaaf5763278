"""A static web server on loopback, which records what it is asked and can be made to misbehave."""

import re
import threading
from contextlib import contextmanager, suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import quote, unquote

PREFIX = "/~camels/"


class SeenRequest(NamedTuple):
    method: str
    path: str  # below PREFIX
    headers: dict


def _apache(url, names):
    links = ["?C=N;O=D", "?C=M;O=A", url.rstrip("/").rpartition("/")[0] + "/", *names]
    return "<table>" + "".join(f'<tr><td><A HREF="{n}">{n[:9]}..&gt;</A></td></tr>' for n in links)


STYLES = {
    "apache": _apache,
    "nginx": lambda url, names: "\r\n".join(f'<a href="{n}">{n}</a> -' for n in ["../", *names]),
    "absolute": lambda url, names: "".join(
        f"<li><a href='{url.replace('~', '%7E')}{n.replace('_', '%5F')}'>.</a>" for n in names
    ),
}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def answer(self, status, body=b"", headers=(), cut=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.close_connection = cut is not None
        if self.command == "GET":
            self.wfile.write(body[:cut])

    def do_GET(self):
        server, name = self.server, unquote(self.path).removeprefix(PREFIX)
        server.seen.append(seen := SeenRequest(self.command, name, dict(self.headers)))
        if server.meddle(self, seen):
            return
        path = server.root / name
        if name.startswith("/") or not path.exists():
            self.answer(404)
        elif path.is_dir():
            names = [quote(p.name) + "/" * p.is_dir() for p in sorted(path.iterdir())]
            page = STYLES[server.style](f"{server.host}{PREFIX}{name}", names + server.links)
            self.answer(200, page.encode())
        else:
            self.send_file(path)

    do_HEAD = do_GET

    def send_file(self, path, cut=None):
        data = path.read_bytes()
        headers = {"Last-Modified": formatdate(path.stat().st_mtime, usegmt=True)}
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not (asked and self.server.ranges):
            self.answer(200, data, headers, cut)
        elif (start := int(asked[1])) >= len(data):
            self.answer(416)
        else:
            part = data[start : int(asked[2]) + 1]
            headers["Content-Range"] = f"bytes {start}-{start + len(part) - 1}/{len(data)}"
            self.answer(206, part, headers, cut)


@contextmanager
def serve_folder(root, handler=Handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.root, server.seen, server.links = root, [], []
        server.style, server.ranges, server.meddle = "apache", True, lambda handler, seen: False
        server.host = f"http://127.0.0.1:{server.server_port}"
        server.url = server.host + PREFIX
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
