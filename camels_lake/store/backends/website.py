"""A lake on any static web server that answers requests for ranges. It is only read."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NoReturn

from camels_lake.errors import StorageError
from camels_lake.runtime.http import WebTree, parse_content_range
from camels_lake.store.backends.remote import FileEntry, RemoteStorage

_ABSENT = 404, 410
_BEYOND_THE_END = 416


class Website(RemoteStorage):
    def __init__(self, url: str) -> None:
        self._site = WebTree.from_url(url, StorageError)
        self.location = str(self._site.root)
        self._has_ranges = False

    def read(self, key: str) -> bytes | None:
        if not self._has_ranges and not self.touch(key):  # better to say so on opening than later
            return None
        return self._get(key, None)

    def _read_span(self, key: str, start: int, stop: int) -> bytes | None:
        return self._get(key, (start, stop))

    def _get(self, key: str, span: tuple[int, int] | None) -> bytes | None:
        path = self._site.root / key
        return self._site.with_retries(path, partial(self._try, key, span))

    def _try(self, key: str, span: tuple[int, int] | None) -> bytes | None:
        # A proxy's memory of where the log ended would hide what was ingested since.
        asked = (
            {"Range": f"bytes={span[0]}-{span[1] - 1}"} if span else {"Cache-Control": "no-cache"}
        )
        also = *_ABSENT, _BEYOND_THE_END
        with self._site.request(self._site.root / key, headers=asked, also=also) as response:
            if response.status_code in also:
                return None if response.status_code in _ABSENT else b""
            if span is None:
                return response.content
            # Some servers answer a range that covers the whole file as if none was asked for.
            length = response.headers.get("Content-Length", "")
            whole = span[0] == 0 and length.isdecimal() and int(length) <= span[1]
            if not whole and (parse_content_range(response) or (None,))[0] != span[0]:
                raise StorageError(
                    f"The server of {self.location} ignores requests for ranges of bytes, which a "
                    "lake needs. Serve it with nginx, Apache or Caddy, not `python -m http.server`."
                )
            self._has_ranges = True
            return response.content

    def entries(self, prefix: str) -> Iterator[FileEntry]:
        """Nothing: a web server need not list its files."""
        return iter(())

    @property
    def refusal(self) -> str:
        return (
            f"The lake at {self.location} is served over HTTP, so it can only be read. Write to "
            "the folder or bucket behind it."
        )

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise StorageError(self.refusal)

    write = folders = durable = create = replace = delete = remove = _refuse
