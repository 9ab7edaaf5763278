"""Read-only storage for a lake on a static web server that supports range requests."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NoReturn

from camels_lake.errors import StorageError
from camels_lake.runtime.http import WebTree, parse_content_range
from camels_lake.store.backends.remote import FileEntry, RemoteStorage

_ABSENT = 404, 410
_BEYOND_THE_END = 416


class Website(RemoteStorage):
    """A lake's files under an `http://` or `https://` URL. Every method that writes raises."""

    def __init__(self, url: str) -> None:
        """Parse the URL of the lake's root. Makes no request."""
        self._tree = WebTree.from_url(url, StorageError)
        self.location = str(self._tree.root)
        self._supports_ranges = False

    def read(self, key: str) -> bytes | None:
        """Return a whole file, or None if it is absent.

        Raises `StorageError` if the server does not support range requests.
        """
        # Ask for a range first, so that a server without ranges is refused when the lake is opened.
        if not self._supports_ranges and not self.touch(key):
            return None
        return self._get(key, None)

    def _read_span(self, key: str, start: int, stop: int) -> bytes | None:
        """Return bytes `start` to `stop` of a file in one request, or None if it is absent."""
        return self._get(key, (start, stop))

    def _get(self, key: str, span: tuple[int, int] | None) -> bytes | None:
        """Return a span of a file (all of it without one), or None if the file is absent.

        A download that breaks is tried again.
        """
        path = self._tree.root / key
        return self._tree.with_retries(path, partial(self._get_once, key, span))

    def _get_once(self, key: str, span: tuple[int, int] | None) -> bytes | None:
        """Download a file or a span of it once. Return None if the file is absent.

        A span beyond the end gives no bytes. Raises `StorageError` if the server ignores the range,
        and otherwise remembers that it supports ranges.
        """
        if span:
            headers = {"Range": f"bytes={span[0]}-{span[1] - 1}"}
        else:
            # A proxy that remembered where the commit log ended would hide later ingestions.
            headers = {"Cache-Control": "no-cache"}
        accepted = *_ABSENT, _BEYOND_THE_END
        with self._tree.request(self._tree.root / key, headers=headers, also=accepted) as response:
            if response.status_code in accepted:
                return None if response.status_code in _ABSENT else b""
            if span is None:
                return response.content
            # Some servers answer a range that covers the whole file as if none was asked for.
            length = response.headers.get("Content-Length", "")
            is_whole_file = span[0] == 0 and length.isdecimal() and int(length) <= span[1]
            content_range = parse_content_range(response)
            is_requested_range = content_range is not None and content_range[0] == span[0]
            if not (is_whole_file or is_requested_range):
                raise StorageError(
                    f"The server of {self.location} ignores requests for ranges of bytes, which a "
                    "lake needs. Serve it with nginx, Apache or Caddy, not `python -m http.server`."
                )
            self._supports_ranges = True
            return response.content

    def entries(self, prefix: str) -> Iterator[FileEntry]:
        """Yield no files, since a web server need not list them."""
        return iter(())

    @property
    def refusal(self) -> str:
        """The message for any attempt to write to this lake."""
        return (
            f"The lake at {self.location} is served over HTTP, so it can only be read. Write to "
            "the folder or bucket behind it."
        )

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        """Raise a `StorageError` that says that the lake can only be read."""
        raise StorageError(self.refusal)

    write = folders = durable = create = replace = delete = remove = _refuse
