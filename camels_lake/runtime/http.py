"""One folder tree on a web server: requests that stay inside it, keep a pace and tell no secret."""

import email.utils
import math
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from http.client import responses
from importlib.metadata import version
from pathlib import Path, PosixPath
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import quote, unquote, urljoin, urlsplit

from camels_lake.errors import LakeError, UsageError

if TYPE_CHECKING:
    from requests import Response, Session

T = TypeVar("T")

TRIES = 5
FIRST_PAUSE = 0.5  # seconds, doubled with each try
_LONGEST_RETRY_AFTER = 600
_TIMEOUTS = 20, 120  # to connect, and between bytes
_MOST_REDIRECTS = 5
_PASSING = 408, 429, 500, 502, 503, 504
_PORTS = {"http": 80, "https": 443}

_turns = threading.Lock()
_next_turn: dict[Path, float] = {}  # by host, on the monotonic clock


class WebPath(PosixPath):
    """A URL with its names decoded. Its folders say which run a file is of, as a path's do."""

    def __str__(self) -> str:
        return super().__str__().replace(":/", "://", 1)

    @property
    def host(self) -> "WebPath":
        return WebPath(*self.parts[:2])


class RetryableError(Exception):
    """A fault that is worth another try, after `seconds` if the server said so."""

    def __init__(self, cause: str, seconds: float = 0) -> None:
        super().__init__(cause)
        self.seconds = seconds


def without_secrets(text: str) -> str:
    """Text without the keys of the environment, and without any URL's user, password or query."""
    for name in ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_ACCESS_KEY_ID"):
        text = text.replace(secret, name) if (secret := os.environ.get(name)) else text
    return re.sub(r"(://[^\s?]*)\?\S*", r"\1", re.sub(r"(?<=://)\S*@", "", text))


def is_web_url(location: object) -> bool:
    return isinstance(location, str) and location.lower().startswith(("http://", "https://"))


def web_path_of(url: str) -> WebPath | None:
    """None if it is no web address, or has a name that could lead out of its folder."""
    try:
        split = urlsplit(url)
        port = "" if split.port in (None, _PORTS[split.scheme]) else f":{split.port}"
    except (ValueError, KeyError):
        return None
    names = [unquote(name) for name in split.path.split("/") if name]
    if not split.hostname or any(re.search(r"^\.\.?$|[/\\\x00-\x1f]", name) for name in names):
        return None
    host = f"[{split.hostname}]" if ":" in split.hostname else split.hostname
    return WebPath(f"{split.scheme}:", host + port, *names)


def url_of(path: Path) -> str:
    return "/".join([f"{path.parts[0]}/", path.parts[1], *map(quote, path.parts[2:])])


@cache
def _session(pid: int) -> "Session":
    """One for each process, since a forked child must not share its parent's connections."""
    import requests

    session = requests.Session()
    session.headers["User-Agent"] = f"camels-lake/{version('camels-lake')}"
    session.headers["Accept-Encoding"] = "identity"  # lengths and ranges count the file's bytes
    for scheme in _PORTS:
        adapter = requests.adapters.HTTPAdapter(pool_maxsize=64, pool_block=True)
        session.mount(f"{scheme}://", adapter)
    return session


@dataclass(frozen=True)
class WebTree:
    root: WebPath
    error: type[LakeError]
    per_second: float
    login: tuple[str, str] | None = field(repr=False)

    @classmethod
    def from_url(cls, url: str, error: type[LakeError], per_second: float = math.inf) -> "WebTree":
        root = web_path_of(url)
        if root is None or re.search(r"[?#]|://[^/]*/.*@", url):
            raise UsageError(
                "Expected a URL such as https://host/folder/, with no query and no `..`. A user "
                "and password belong in ~/.netrc, or in the URL with their signs percent-encoded."
            )
        split = urlsplit(url)
        login = unquote(split.username or ""), unquote(split.password or "")
        return cls(root, error, per_second, login if any(login) else None)

    def with_retries(self, path: Path, attempt: Callable[[], T]) -> T:
        """Try again after each Hiccup, with longer and longer pauses."""
        for number in range(TRIES):
            try:
                return attempt()
            except RetryableError as hiccup:
                cause, asked = str(hiccup), hiccup.seconds
            self._hold(asked)
            time.sleep(FIRST_PAUSE * 2**number * (number + 1 < TRIES))
        raise self.error(f"Cannot read {path}: {cause}.", outlook="passing")

    def _hold(self, seconds: float) -> None:
        """Keep every thread of this process away from the host."""
        with _turns:
            host = self.root.host
            _next_turn[host] = max(_next_turn.get(host, 0), time.monotonic() + seconds)

    def _wait_for_turn(self) -> None:
        with _turns:
            host, now = self.root.host, time.monotonic()
            turn = max(_next_turn.get(host, 0), now)
            if turn - now > _LONGEST_RETRY_AFTER:
                raise self.error(
                    f"{host} asks to be left alone for {turn - now:,.0f} s.", outlook="passing"
                )
            _next_turn[host] = turn + 1 / self.per_second
        time.sleep(turn - now)

    @contextmanager
    def request(
        self,
        path: Path,
        *,
        method: str = "GET",
        headers: dict[str, str] | None = None,
        folder: bool = False,
        also: tuple[int, ...] = (),
    ) -> Iterator["Response"]:
        """One try, for `patiently`. The status is 200, 206 or one of `also`; the body is unread."""
        import requests
        import urllib3

        url = url_of(path) + "/" * folder
        try:
            for _ in range(_MOST_REDIRECTS):
                with self._send(method, url, headers) as response:
                    if not response.is_redirect:
                        self._check_status(path, response, also)
                        yield response
                        return
                    url = urljoin(url, response.headers["Location"])
        # The libraries' own messages are left out: they can hold a proxy's password.
        except requests.exceptions.SSLError:
            raise self.error(
                f"Cannot read {path}: no secure connection could be made. If the server's "
                "certificate is a private one, name it in REQUESTS_CA_BUNDLE."
            ) from None
        except (requests.RequestException, urllib3.exceptions.HTTPError, ValueError) as error:
            raise RetryableError(f"the connection failed ({type(error).__name__})") from None
        raise self.error(f"Cannot read {path}: the server redirects it in a circle.")

    def _send(self, method: str, url: str, headers: dict[str, str] | None) -> "Response":
        target = web_path_of(url)
        if target is None or not target.is_relative_to(self.root):
            raise self.error(
                f"The server leads from {self.root} to {target or 'a malformed address'}, which is "
                "outside it and is not followed. If that is the right place, give its URL instead."
            )
        self._wait_for_turn()
        query = urlsplit(url).query
        return _session(os.getpid()).request(
            method,
            url_of(target) + "/" * urlsplit(url).path.endswith("/") + f"?{query}" * bool(query),
            headers=headers,
            auth=self.login and (self.login[0].encode(), self.login[1].encode()),  # type: ignore[arg-type]
            stream=True,
            allow_redirects=False,
            timeout=_TIMEOUTS,
        )

    def _check_status(self, path: Path, response: "Response", also: tuple[int, ...]) -> None:
        status = response.status_code
        if response.request.method == "HEAD":
            response.raw.drain_conn()  # or the connection would be closed, not used again
        if status in (200, 206, *also):
            return
        cause = f"the server answers {status} {responses.get(status, '')}".strip()
        if status in _PASSING:
            raise RetryableError(cause, _retry_after(response.headers.get("Retry-After", "")))
        advice = " A user and password belong in ~/.netrc." * (status == 401)
        raise self.error(f"Cannot read {path}: {cause}.{advice}")


def parse_http_date(date: str) -> int | None:
    """The seconds since 1970 of a date in a header."""
    parsed = email.utils.parsedate_tz(date)
    return parsed and email.utils.mktime_tz(parsed)


def _retry_after(text: str) -> float:
    return float(text) if text.isdecimal() else max(0, (parse_http_date(text) or 0) - time.time())


def parse_content_range(response: "Response") -> tuple[int, int] | None:
    """The first byte of a partial answer, and the length of the whole file."""
    stated = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", ""))
    return (int(stated[1]), int(stated[2])) if stated and response.status_code == 206 else None
