"""Connections to S3, made once for each process, with the credentials that AWS's own tools find."""

import functools
import os
import re
import threading
from datetime import UTC, datetime, timedelta
from typing import Any

from camels_lake.errors import StorageError, UsageError

# obstore's default of 30 s for a whole request is too short for a slow line. A download may last
# as long as bytes keep arriving. An upload gets no reply until it ends, so it has only a total.
_READ_TIMEOUTS = {"timeout": "1h", "read_timeout": "30s"}
_WRITE_TIMEOUTS = {"timeout": "15m"}
# If one variable of each set is defined, obstore needs nothing more and botocore is not imported.
_IDENTITY_VARIABLES = {"AWS_ACCESS_KEY_ID", "AWS_SKIP_SIGNATURE"}
_ENDPOINT_VARIABLES = {"AWS_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"}
# botocore renews keys while they have at least 10 minutes left, so any keys that it gives last this
# long. obstore asks for keys again 5 minutes before they expire.
_KEY_LIFETIME = timedelta(minutes=9)

_connect_lock = threading.Lock()
_owner_pid: int | None = None  # the process that started obstore's threads

Environment = frozenset[tuple[str, str | None]]


def s3_connection(url: str, region: str | None, *, writing: bool) -> Any:
    """Return obstore's cached store for an S3 URL, so that all tasks share its open sockets.

    `writing` selects the timeouts for uploads. Raises `UsageError` in a process that was forked
    after its parent had used S3, where obstore would hang.
    """
    global _owner_pid
    if _owner_pid is None:
        _owner_pid = os.getpid()
    if _owner_pid != os.getpid():
        raise UsageError(
            f"{url} cannot be reached from a process that was forked after its parent used S3. "
            'Start processes with "spawn" or "forkserver", or use cl.cluster().'
        )
    environment = frozenset((n, os.environ.get(n)) for n in os.environ if n.startswith("AWS_"))
    with _connect_lock:
        return _connect(url, region, writing, environment)


def forget_connections() -> None:
    """Discard the cached connections, so that the next request looks for credentials again."""
    _connect.cache_clear()
    _options_from_botocore.cache_clear()


@functools.lru_cache(32)
def _connect(url: str, region: str | None, writing: bool, environment: Environment) -> Any:
    """Create and cache obstore's store for a URL, with timeouts for reading or for writing.

    `environment` is the `AWS_*` variables and their values. Unless those give both the credentials
    and the endpoint, botocore looks for the rest.
    """
    from obstore.store import S3Store

    names = {name for name, _ in environment}
    timeouts = (_WRITE_TIMEOUTS if writing else _READ_TIMEOUTS).items()
    options: dict[str, Any] = {k: v for k, v in timeouts if f"AWS_{k.upper()}" not in names}
    if not (names & _IDENTITY_VARIABLES and names & _ENDPOINT_VARIABLES):
        options |= _options_from_botocore(environment)
    if region:
        options["region"] = region
    bucket, _, prefix = url.partition("://")[2].partition("/")
    # Passed as `client_options`, the timeouts would replace the environment's client settings,
    # such as AWS_ALLOW_HTTP.
    return S3Store(bucket, prefix=prefix or None, **options)


@functools.lru_cache(1)
def _options_from_botocore(environment: Environment) -> dict[str, Any]:
    """Return obstore's options for the credentials, endpoint and region that botocore finds.

    Credentials come from ~/.aws, single sign-on or the machine's role; without any, requests are
    anonymous. obstore itself reads no files, and without keys it insists on EC2's metadata service.
    Raises `StorageError` if credentials cannot be loaded, as when a login has expired.
    """
    import botocore.exceptions
    import botocore.session

    names, session = {name for name, _ in environment}, botocore.session.get_session()
    try:
        profile, options = session.get_scoped_config(), dict[str, Any]()
        if not names & _IDENTITY_VARIABLES and (credentials := session.get_credentials()):
            _current_keys(credentials)  # fail now, with a clear message, if the login has expired
            options["credential_provider"] = lambda: _current_keys(credentials)
        elif not names & _IDENTITY_VARIABLES:
            options["skip_signature"] = True
    except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError) as error:
        raise StorageError(f"Cannot load AWS credentials: {error}") from None
    if "endpoint_url" in profile and not names & _ENDPOINT_VARIABLES:
        options["endpoint"] = profile["endpoint_url"]
    if "region" in profile and not names & {"AWS_REGION", "AWS_DEFAULT_REGION"}:
        options["region"] = profile["region"]
    return options


def _current_keys(credentials: Any) -> dict[str, Any]:
    """Return the current keys of botocore's credentials, in the form that obstore asks for.

    They are marked to expire in nine minutes, so that obstore asks again.
    """
    key, secret, token, *_ = credentials.get_frozen_credentials()
    expiry = datetime.now(UTC) + _KEY_LIFETIME
    return {"access_key_id": key, "secret_access_key": secret, "token": token, "expires_at": expiry}


def region_from_error(cause: str) -> str | None:
    """Return the bucket's region if an error's text shows that the wrong one was used, or None.

    obstore does not follow S3's redirect to another region. If the text does not name the region,
    one HEAD request to the failed URL asks for it.
    """
    if expected := re.search(r"<Region>([\w-]+)</Region>", cause):
        return expected[1]
    redirected = re.search(r"Error performing \w+ (https?://\S+).*redirect without LOCATION", cause)
    if not redirected:
        return None
    import requests

    try:
        # The `auth` that does nothing keeps requests from sending a login from ~/.netrc.
        response = requests.head(redirected[1], auth=lambda request: request, timeout=20)
    except requests.RequestException:
        return None
    return response.headers.get("x-amz-bucket-region")
