"""HTTP sessions that retry failed requests and limit the rate of requests to each host.

urllib3's `Retry` decides which failures are retried, how often and after what pause. This module
makes its retries keep to the limits of `host_queues.py`, and a `Retry-After` hold for everybody.

Importing `requests` is slow, so `http.py` imports this module only when it makes a request.
"""

import time
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from typing import Any, Self

import requests
from urllib3 import BaseHTTPResponse, Retry
from urllib3.exceptions import InvalidHeader, SSLError

from camels_lake.runtime.host_queues import HostLimits

RETRIES = 4
BACKOFF_FACTOR = 0.5  # which gives pauses of 0, 1, 2 and 4 seconds
TEMPORARY_STATUSES = 408, 429, 500, 502, 503, 504


class _RateLimitedRetry(Retry):
    """urllib3's retry policy, with each retry subject to the host's rate limit."""

    limits: HostLimits

    def new(self, **changes: Any) -> Self:
        """Return a changed copy with the same limits. urllib3 makes one for each retry."""
        retry = super().new(**changes)
        retry.limits = self.limits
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
                self.limits.postpone(self.get_retry_after(response) or 0)
        return super().increment(method, url, response, error, **details)

    def sleep(self, response: BaseHTTPResponse | None = None) -> None:
        """Pause before a retry: for urllib3's backoff, then until the rate limit allows it."""
        time.sleep(self.get_backoff_time())
        self.limits.wait_to_send()


def retry_policy(limits: HostLimits) -> Retry:
    """Return the policy for retrying failed connections and temporary statuses."""
    retry = _RateLimitedRetry(
        total=RETRIES,
        backoff_factor=BACKOFF_FACTOR,
        status_forcelist=TEMPORARY_STATUSES,
        raise_on_status=False,  # return the last response, whose status the message gives
        respect_retry_after_header=False,  # `increment` does, for all threads
    )
    retry.limits = limits
    return retry


@cache
def session_for(limits: HostLimits, pid: int) -> requests.Session:
    """Return the cached session for a host and its limits, which retries by `retry_policy`.

    The process ID is part of the key, since a forked child must not use its parent's connections.
    """
    session = requests.Session()
    session.headers["User-Agent"] = f"camels-lake/{version('camels-lake')}"
    session.headers["Accept-Encoding"] = "identity"  # lengths and ranges count the file's bytes
    adapter = requests.adapters.HTTPAdapter(
        pool_maxsize=64, pool_block=True, max_retries=retry_policy(limits)
    )
    session.mount("http://", adapter)
    session.mount("https://", adapter)
    return session
