"""HTTP sessions that retry failed requests and limit the rate of requests to each host.

urllib3's `Retry` decides which failures are retried, how often and after what pause. This module
adds what urllib3 lacks: a rate limit and a `Retry-After` that hold for all threads of a process.

Importing `requests` is slow, so `http.py` imports this module only when it makes a request.
"""

import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from typing import Any, Self

import requests
from urllib3 import BaseHTTPResponse, Retry
from urllib3.exceptions import InvalidHeader, SSLError

RETRIES = 4
BACKOFF_FACTOR = 0.5  # which gives pauses of 0, 1, 2 and 4 seconds
TEMPORARY_STATUSES = 408, 429, 500, 502, 503, 504
_LONGEST_WAIT = 600  # seconds

_turn_lock = threading.Lock()
_next_turn: dict[str, float] = {}  # when each host may next be asked, on the monotonic clock


class HostBusyError(Exception):
    """A host has asked for a longer pause than is worth waiting for."""


@dataclass(frozen=True)
class RateLimit:
    """A limit on the requests to one host, which all threads of the process share."""

    host: str
    per_second: float

    def wait_for_turn(self) -> None:
        """Book the next free time for a request to the host, and sleep until then.

        Raises `HostBusyError` instead if that is more than ten minutes away.
        """
        with _turn_lock:
            now = time.monotonic()
            turn = max(_next_turn.get(self.host, 0), now)
            if turn - now > _LONGEST_WAIT:
                raise HostBusyError(
                    f"{self.host} asks for no more requests for {turn - now:,.0f} s. Try later."
                )
            _next_turn[self.host] = turn + 1 / self.per_second
        time.sleep(turn - now)

    def postpone(self, seconds: float) -> None:
        """Keep every thread from sending a request to the host for this long."""
        with _turn_lock:
            _next_turn[self.host] = max(_next_turn.get(self.host, 0), time.monotonic() + seconds)


class _RateLimitedRetry(Retry):
    """urllib3's retry policy, with each retry subject to the host's rate limit."""

    rate_limit: RateLimit

    def new(self, **changes: Any) -> Self:
        """Return a changed copy with the same rate limit. urllib3 makes one for each retry."""
        retry = super().new(**changes)
        retry.rate_limit = self.rate_limit
        return retry

    def increment(  # type: ignore[override]
        self,
        method: str | None = None,
        url: str | None = None,
        response: BaseHTTPResponse | None = None,
        error: Exception | None = None,
        **details: Any,
    ) -> Self:
        """Count a failure, and return the policy for the next attempt.

        The response's `Retry-After` delays every thread's requests to the host. An SSL error is
        raised at once, and `MaxRetryError` when no retries are left.
        """
        if isinstance(error, SSLError):  # a bad certificate does not get better
            raise error
        if response is not None:
            with suppress(InvalidHeader):
                self.rate_limit.postpone(self.get_retry_after(response) or 0)
        return super().increment(method, url, response, error, **details)

    def sleep(self, response: BaseHTTPResponse | None = None) -> None:
        """Pause before a retry: for urllib3's backoff, then until the rate limit allows it."""
        time.sleep(self.get_backoff_time())
        self.rate_limit.wait_for_turn()


def retry_policy(rate_limit: RateLimit) -> Retry:
    """Return the policy for retrying failed connections and temporary statuses."""
    retry = _RateLimitedRetry(
        total=RETRIES,
        backoff_factor=BACKOFF_FACTOR,
        status_forcelist=TEMPORARY_STATUSES,
        raise_on_status=False,  # return the last response, whose status the message gives
        respect_retry_after_header=False,  # `increment` does, for all threads
    )
    retry.rate_limit = rate_limit
    return retry


@cache
def session_for(rate_limit: RateLimit, pid: int) -> requests.Session:
    """Return the cached session for a host and rate limit, which retries by `retry_policy`.

    The process ID is part of the key, since a forked child must not use its parent's connections.
    """
    session = requests.Session()
    session.headers["User-Agent"] = f"camels-lake/{version('camels-lake')}"
    session.headers["Accept-Encoding"] = "identity"  # lengths and ranges count the file's bytes
    adapter = requests.adapters.HTTPAdapter(
        pool_maxsize=64, pool_block=True, max_retries=retry_policy(rate_limit)
    )
    session.mount("http://", adapter)
    session.mount("https://", adapter)
    return session
