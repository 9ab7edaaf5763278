"""Requests to one folder tree on a web server, which stay inside the tree and reveal no secret.

Failed requests are retried, within a rate limit, by the session in `http_session.py`.
"""

import email.utils
import math
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.client import responses
from pathlib import Path, PosixPath
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import quote, unquote, urljoin, urlsplit

from camels_lake.errors import LakeError, UsageError
from camels_lake.runtime.host_queues import HostBusyError, HostLimits

if TYPE_CHECKING:
    from requests import Response

T = TypeVar("T")

_TIMEOUTS = 20, 120  # seconds to connect, and between bytes
_MOST_REDIRECTS = 5
_DEFAULT_PORTS = {"http": 80, "https": 443}


class WebPath(PosixPath):
    """A URL as a path with its names decoded, so that code for local paths can take it apart."""

    def __str__(self) -> str:
        """Return the URL with the `//` after its scheme, which a path would reduce to `/`."""
        return super().__str__().replace(":/", "://", 1)

    @property
    def host(self) -> "WebPath":
        """The URL's scheme, host and port."""
        return WebPath(*self.parts[:2])


class RetryableError(Exception):
    """The body of a response broke off or fell short, so the download is worth another attempt."""


def without_secrets(text: str) -> str:
    """Return `text` without the environment's AWS keys or any URL's user, password or query."""
    for name in ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_ACCESS_KEY_ID"):
        if secret := os.environ.get(name):
            text = text.replace(secret, name)
    without_logins = re.sub(r"(?<=://)\S*@", "", text)
    return re.sub(r"(://[^\s?]*)\?\S*", r"\1", without_logins)


def is_web_url(location: object) -> bool:
    """Return whether `location` is a string that starts with `http://` or `https://`."""
    return isinstance(location, str) and location.lower().startswith(("http://", "https://"))


def web_path_of(url: str) -> WebPath | None:
    """Return a URL as a `WebPath`, without its login or query.

    Returns None if it is no web URL, or has a name, such as `..`, that could leave its folder.
    """
    try:
        split = urlsplit(url)
        port = "" if split.port in (None, _DEFAULT_PORTS[split.scheme]) else f":{split.port}"
    except (ValueError, KeyError):
        return None
    names = [unquote(name) for name in split.path.split("/") if name]
    if not split.hostname or any(re.search(r"^\.\.?$|[/\\\x00-\x1f]", name) for name in names):
        return None
    host = f"[{split.hostname}]" if ":" in split.hostname else split.hostname
    return WebPath(f"{split.scheme}:", host + port, *names)


def url_of(path: Path) -> str:
    """Return the URL of a `WebPath`, with its names percent-encoded."""
    return "/".join([f"{path.parts[0]}/", path.parts[1], *map(quote, path.parts[2:])])


@dataclass(frozen=True)
class WebTree:
    """A folder on a web server and everything below it. No request is sent outside it.

    Attributes
    ----------
    root
        The folder's URL.
    error
        The class of the errors that failed requests raise.
    limits
        The limits on requests to the host.
    login
        The user and password that the URL had, if any.
    """

    root: WebPath
    error: type[LakeError]
    limits: HostLimits
    login: tuple[str, str] | None = field(repr=False)

    @classmethod
    def from_url(
        cls, url: str, error: type[LakeError], per_second: float = math.inf, **limits: Any
    ) -> "WebTree":
        """Return the tree whose root is `url`, after checking the URL. No request is sent.

        A user and password in the URL become `login`. A malformed URL, or one with a query or `..`,
        raises `UsageError`. `per_second` and `limits` are those of `HostLimits`.
        """
        root = web_path_of(url)
        if root is None or re.search(r"[?#]|://[^/]*/.*@", url):
            raise UsageError(
                "Expected a URL such as https://host/folder/, with no query and no `..`. A user "
                "and password belong in ~/.netrc, or in the URL with their signs percent-encoded."
            )
        split = urlsplit(url)
        login = unquote(split.username or ""), unquote(split.password or "")
        host_limits = HostLimits(str(root.host), per_second, **limits)
        return cls(root, error, host_limits, login if any(login) else None)

    def with_retries(self, path: Path, attempt: Callable[[], T]) -> T:
        """Return `attempt()`, which downloads `path`, calling it again after a `RetryableError`.

        urllib3 retries a request only until its headers have arrived. This applies the same policy
        to a body that breaks off, which only the caller knows how to resume. When the retries are
        used up, `self.error` is raised with the outlook "passing".
        """
        from urllib3.exceptions import MaxRetryError

        from camels_lake.runtime.http_session import retry_policy

        retry = retry_policy(self.limits)
        while True:
            try:
                return attempt()
            except RetryableError as error:
                try:
                    retry = retry.increment(error=error)
                except MaxRetryError:
                    raise self.error(f"Cannot read {path}: {error}.", outlook="passing") from None
            time.sleep(retry.get_backoff_time())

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
        """Request `path`, and yield the response with its body unread.

        The status is 200, 206 or one of `also`; any other raises `self.error`. With `folder`, the
        URL gets a final slash. If the connection fails while the block reads the body,
        `RetryableError` is raised, so call this within `with_retries`. The block has one of the
        allowed connections, so it must not send another request.
        """
        import requests
        import urllib3

        has_response = False
        try:
            with (
                self.limits.connection(),
                self._follow_redirects(path, method, headers, folder) as response,
            ):
                self._check_status(path, response, also)
                has_response = True
                yield response
        except HostBusyError as error:
            raise self.error(str(error), outlook="passing") from None
        # The libraries' own messages are left out, since they can contain a proxy's password.
        except requests.exceptions.SSLError:
            raise self.error(
                f"Cannot read {path}: no secure connection could be made. If the server's "
                "certificate is a private one, name it in REQUESTS_CA_BUNDLE."
            ) from None
        except (requests.RequestException, urllib3.exceptions.HTTPError, ValueError) as error:
            cause = f"the connection failed ({type(error).__name__})"
            if has_response:
                raise RetryableError(cause) from None
            # The session has already used up its retries.
            raise self.error(f"Cannot read {path}: {cause}.", outlook="passing") from None

    def _follow_redirects(
        self, path: Path, method: str, headers: dict[str, str] | None, folder: bool
    ) -> "Response":
        """Request `path`, and return the first response that is not a redirect.

        `requests` would follow a redirect to anywhere, so each is followed here and checked. One
        that leaves the tree, or a sixth in a row, raises `self.error`.
        """
        url = f"{url_of(path)}/" if folder else url_of(path)
        for _ in range(_MOST_REDIRECTS + 1):
            response = self._send(method, url, headers)
            if not response.is_redirect:
                return response
            response.close()
            url = urljoin(url, response.headers["Location"])
        raise self.error(f"Cannot read {path}: the server redirects it in a circle, or too often.")

    def _send(self, method: str, url: str, headers: dict[str, str] | None) -> "Response":
        """Send one request when the rate limit allows, and return the response, still unread.

        Redirects are not followed. A `url` outside the tree raises `self.error`.
        """
        from camels_lake.runtime.http_session import session_for

        target = web_path_of(url)
        if target is None or not target.is_relative_to(self.root):
            raise self.error(
                f"The server leads from {self.root} to {target or 'a malformed address'}, which is "
                "outside it and is not followed. If that is the right place, give its URL instead."
            )
        # The URL is rebuilt from the path that was checked, so that nothing else can be requested.
        checked_url, split = url_of(target), urlsplit(url)
        if split.path.endswith("/"):
            checked_url += "/"
        if split.query:
            checked_url += f"?{split.query}"
        login = (self.login[0].encode(), self.login[1].encode()) if self.login else None
        session = session_for(self.limits, os.getpid())
        self.limits.wait_to_send()
        return session.request(
            method,
            checked_url,
            headers=headers,
            auth=login,  # type: ignore[arg-type]
            stream=True,
            allow_redirects=False,
            timeout=_TIMEOUTS,
        )

    def _check_status(self, path: Path, response: "Response", also: tuple[int, ...]) -> None:
        """Raise `self.error` unless the response's status is 200, 206 or one of `also`.

        The response to a HEAD request is also drained, so that its connection can be reused.
        """
        from camels_lake.runtime.http_session import TEMPORARY_STATUSES

        status = response.status_code
        if response.request.method == "HEAD":
            response.raw.drain_conn()  # otherwise the connection would be closed, not reused
        if status in (200, 206, *also):
            return
        cause = f"the server answers {status} {responses.get(status, '')}".strip()
        message = f"Cannot read {path}: {cause}."
        if status in TEMPORARY_STATUSES:  # the session has already used up its retries
            raise self.error(message, outlook="passing")
        if status == 401:
            message += " A user and password belong in ~/.netrc."
        raise self.error(message)


def parse_http_date(date: str) -> int | None:
    """Return the date in an HTTP header as Unix time, or None if the text is not a date."""
    parsed = email.utils.parsedate_tz(date)
    return None if parsed is None else email.utils.mktime_tz(parsed)


def parse_content_range(response: "Response") -> tuple[int, int] | None:
    """Return a partial response's first byte and the whole file's length, or None for any other."""
    match = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", ""))
    return (int(match[1]), int(match[2])) if match and response.status_code == 206 else None
