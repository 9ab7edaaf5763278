"""Connections to S3, made once for each process, with the credentials that AWS's own tools find."""

import functools
import os
import re
import threading
from datetime import UTC, datetime, timedelta
from typing import Any

from camels_lake.errors import StorageError, UsageError

# obstore gives a whole request 30 s, which a slow line cannot meet. So a download may last while
# bytes arrive. An upload hears nothing until it is over.
_READING = {"timeout": "1h", "read_timeout": "30s"}
_WRITING = {"timeout": "15m"}
# Given one of each, obstore knows who we are and where to go, and botocore need not be imported.
_IDENTITIES = {"AWS_ACCESS_KEY_ID", "AWS_SKIP_SIGNATURE"}
_ENDPOINTS = {"AWS_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"}
# botocore renews keys with 10 minutes left or more, and obstore asks again 5 before this ends.
_KEYS_LAST = timedelta(minutes=9)

_connecting = threading.Lock()
_owner: int | None = None  # the process that started obstore's threads

Environment = frozenset[tuple[str, str | None]]


def s3_connection(url: str, region: str | None, *, writing: bool) -> Any:
    """obstore's store for a URL. Tasks share it, and so its open sockets."""
    global _owner
    if (_owner := _owner or os.getpid()) != os.getpid():
        raise UsageError(
            f"{url} cannot be reached from a process that was forked after its parent used S3. "
            'Start processes with "spawn" or "forkserver", or use cl.cluster().'
        )
    environment = frozenset((n, os.environ.get(n)) for n in os.environ if n.startswith("AWS_"))
    with _connecting:
        return _connect(url, region, writing, environment)


def forget_connections() -> None:
    """So that credentials are looked for again."""
    _connect.cache_clear()
    _account.cache_clear()


@functools.lru_cache(32)
def _connect(url: str, region: str | None, writing: bool, environment: Environment) -> Any:
    from obstore.store import S3Store

    names = {name for name, _ in environment}
    limits = (_WRITING if writing else _READING).items()
    options: dict[str, Any] = {k: v for k, v in limits if f"AWS_{k.upper()}" not in names}
    if not (names & _IDENTITIES and names & _ENDPOINTS):
        options |= _account(environment)
    # Not as client_options, which would replace those of the environment, such as AWS_ALLOW_HTTP.
    options |= {"region": region} if region else {}
    bucket, _, prefix = url.partition("://")[2].partition("/")
    return S3Store(bucket, prefix=prefix or None, **options)


@functools.lru_cache(1)
def _account(environment: Environment) -> dict[str, Any]:
    """From ~/.aws, single sign-on or the machine's role; failing those, anonymous.

    obstore reads no files, and without keys it insists on EC2's metadata service.
    """
    import botocore.exceptions
    import botocore.session

    names, session = {name for name, _ in environment}, botocore.session.get_session()
    try:
        profile, found = session.get_scoped_config(), dict[str, Any]()
        if not names & _IDENTITIES and (credentials := session.get_credentials()):
            _keys(credentials)  # so that an expired login is reported as that
            found["credential_provider"] = lambda: _keys(credentials)
        elif not names & _IDENTITIES:
            found["skip_signature"] = True
    except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError) as error:
        raise StorageError(f"Cannot load AWS credentials: {error}") from None
    if "endpoint_url" in profile and not names & _ENDPOINTS:
        found["endpoint"] = profile["endpoint_url"]
    if "region" in profile and not names & {"AWS_REGION", "AWS_DEFAULT_REGION"}:
        found["region"] = profile["region"]
    return found


def _keys(credentials: Any) -> dict[str, Any]:
    key, secret, token, *_ = credentials.get_frozen_credentials()
    expiry = datetime.now(UTC) + _KEYS_LAST
    return {"access_key_id": key, "secret_access_key": secret, "token": token, "expires_at": expiry}


def region_from_error(cause: str) -> str | None:
    """The bucket's true region, if that is why a request failed. obstore does not follow it."""
    if expected := re.search(r"<Region>([\w-]+)</Region>", cause):
        return expected[1]
    asked = re.search(r"Error performing \w+ (https?://\S+).*redirect without LOCATION", cause)
    if not asked:
        return None
    import requests

    try:
        answer = requests.head(asked[1], auth=lambda request: request, timeout=20)  # no ~/.netrc
    except requests.RequestException:
        return None
    return answer.headers.get("x-amz-bucket-region")
