"""Settings from the user's environment: the cache folder and environment variables."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import platformdirs

from camels_lake.errors import UsageError


def cache_folder() -> Path:
    """Return the user's folder for cached results, compiled kernels and scratch files.

    It is created for the user alone, since it holds results of private lakes and code that is run.
    """
    folder = platformdirs.user_cache_path("camels_lake")
    with suppress(OSError):  # it exists, or the caller's first write will report the error
        folder.mkdir(mode=0o700, parents=True)
    return folder


def positive_setting(name: str, parse: Callable[[str], int]) -> int | None:
    """Return an environment variable as parsed by `parse`, or None if it is unset or empty.

    Raises a UsageError unless the value is a positive amount.
    """
    if not (text := os.environ.get(name)):
        return None
    with suppress(ValueError, OverflowError):
        if parse(text) > 0:
            return parse(text)
    raise UsageError(f"The environment variable {name} is {text!r}, not a positive amount.")
