"""An S3 bucket on loopback, in a process of its own."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from unittest import mock

_SERVE = """
import logging, sys, urllib.request
from moto.server import ThreadedMotoServer

logging.disable(logging.INFO)
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
url = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
urllib.request.urlopen(urllib.request.Request(f"{url}/lakes", method="PUT")).close()
print(url, flush=True)
sys.stdin.read()
"""
_SETTINGS = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_ALLOW_HTTP": "true",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}


def dummy_environment() -> AbstractContextManager[object]:
    """While it lasts, the environment knows of no real endpoint, key or proxy."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("AWS_") and not name.lower().endswith("_proxy")
    }
    return mock.patch.dict(os.environ, kept | _SETTINGS, clear=True)


@contextmanager
def moto_bucket() -> Iterator[str]:
    """Gives the bucket's URL. Meanwhile the environment knows of no other endpoint or key."""
    command, pipe = [sys.executable, "-c", _SERVE], subprocess.PIPE
    with (
        dummy_environment(),
        subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as server,
    ):
        try:
            assert server.stdout is not None
            os.environ["AWS_ENDPOINT_URL"] = server.stdout.readline().strip()
            assert os.environ["AWS_ENDPOINT_URL"].startswith("http://127.0.0.1:")
            yield "s3://lakes"
        finally:
            server.kill()
