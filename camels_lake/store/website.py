"""A lake on any static web server that answers requests for ranges. It is only read."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NoReturn

from camels_lake.errors import StorageError
from camels_lake.web import Site, span_of

_ABSENT = 404, 410
_BEYOND_THE_END = 416
_GAP = 256 << 10  # spans that are closer than this share a request


class Website:
    def __init__(self, url: str) -> None:
        self._site = Site.at(url, StorageError)
        self.location = str(self._site.root)
        self._has_ranges = False

    def read(self, key: str) -> bytes | None:
        if not self._has_ranges and not self.touch(key):  # better to say so on opening than later
            return None
        return self._get(key, None)

    def read_spans(self, key: str, spans: list[tuple[int, int]]) -> Sequence[memoryview] | None:
        joined: list[list[int]] = []
        for start, stop in sorted(spans):
            if joined and start - joined[-1][1] < _GAP:
                joined[-1][1] = max(joined[-1][1], stop)
            else:
                joined.append([start, stop])
        parts = {}
        for first, last in joined:
            if (data := self._get(key, (first, max(last, first + 1)))) is None:
                return None
            for start, stop in (span for span in spans if first <= span[0] <= last):
                parts[start, stop] = memoryview(data)[start - first : stop - first]
        return [parts[start, stop] for start, stop in spans]

    def _get(self, key: str, span: tuple[int, int] | None) -> bytes | None:
        path = self._site.root / key
        return self._site.patiently(path, partial(self._try, key, span))

    def _try(self, key: str, span: tuple[int, int] | None) -> bytes | None:
        # A proxy's memory of where the log ended would hide what was ingested since.
        asked = (
            {"Range": f"bytes={span[0]}-{span[1] - 1}"} if span else {"Cache-Control": "no-cache"}
        )
        also = *_ABSENT, _BEYOND_THE_END
        with self._site.opened(self._site.root / key, headers=asked, also=also) as response:
            if response.status_code in also:
                return None if response.status_code in _ABSENT else b""
            if span is None:
                return response.content
            # Some servers answer a range that covers the whole file as if none was asked for.
            length = response.headers.get("Content-Length", "")
            whole = span[0] == 0 and length.isdecimal() and int(length) <= span[1]
            if not whole and (span_of(response) or (None,))[0] != span[0]:
                raise StorageError(
                    f"The server of {self.location} ignores requests for ranges of bytes, which a "
                    "lake needs. Serve it with nginx, Apache or Caddy, not `python -m http.server`."
                )
            self._has_ranges = True
            return response.content

    def touch(self, key: str) -> bool:
        return self._get(key, (0, 1)) is not None

    def entries(self, prefix: str) -> Iterator[Any]:
        """Nothing: a web server need not list its files."""
        return iter(())

    def free_bytes(self) -> float:
        return math.inf

    @property
    def refusal(self) -> str:
        return (
            f"The lake at {self.location} is served over HTTP, so it can only be read. Write to "
            "the folder or bucket behind it."
        )

    def _refuse(self, *arguments: Any) -> NoReturn:
        raise StorageError(self.refusal)

    write = durable = create = replace = delete = remove = flush = _refuse
