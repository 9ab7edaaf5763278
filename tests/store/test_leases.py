"""Leases and turns to fetch, among threads, processes and machines."""

import gc
import os
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from camels_lake.errors import StorageError
from camels_lake.store import claims
from camels_lake.store.leases import Lease, excluding_leases, fetch_turn, last_uses
from camels_lake.store.storage import Folder

RUN = "IllustrisTNG", "L25n20", "CV_0"


@pytest.fixture
def storage(tmp_path):
    return Folder(tmp_path)


def can_free(storage, snapshot=61):
    with excluding_leases(storage, RUN, snapshot, 0) as is_unused:
        return is_unused


def test_a_box_is_free_once_every_lease_has_ended(storage, without_flock):
    first, second = (Lease(storage, RUN, 61, task=task) for task in (True, False))
    assert not can_free(storage)
    assert can_free(storage, 62)
    first.release()
    first.release()
    assert not can_free(storage)
    del second
    gc.collect()
    assert can_free(storage)
    assert not list(storage.entries(""))


def test_a_new_lease_waits_until_the_box_has_been_freed(storage):
    with ThreadPoolExecutor() as pool:
        with excluding_leases(storage, RUN, 61, 0):
            lease = pool.submit(Lease, storage, RUN, 61, task=True)
            while not claims.list_claims(storage, "task"):
                time.sleep(0.01)
            with pytest.raises(TimeoutError):
                lease.result(0.1)
        lease.result(30).release()


def test_the_lease_of_a_killed_process_ends_at_once(storage):
    script = (
        "import sys; from pathlib import Path; from camels_lake.store import leases, storage\n"
        f"lease = leases.Lease(storage.Folder(Path(sys.argv[1])), {RUN}, 61, task=False)\n"
        "print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, storage.root], **pipes) as process:
        process.stdout.readline()
        assert not can_free(storage)
        process.kill()
    assert can_free(storage)


@pytest.mark.parametrize("clock_error", [0, 3600, -3600])
def test_another_machines_lease_lasts_while_it_is_renewed(storage, monkeypatch, clock_error):
    with Lease(storage, RUN, 61, task=True):
        (claim,) = claims.list_claims(storage)
        foreign = storage.root / claim.key.replace(claim.thread, "abc-999999999-1")
        foreign.touch()
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now + clock_error)
    assert not can_free(storage)
    os.utime(foreign, (now - 400, now - 400))
    assert can_free(storage)


def test_claims_are_renewed(storage, monkeypatch):
    monkeypatch.setattr(claims, "_process", claims._ProcessClaims())
    monkeypatch.setattr(claims, "_RENEW_SECONDS", 0.01)
    with Lease(storage, RUN, 61, task=False):
        path = storage.root / claims.list_claims(storage)[0].key
        os.utime(path, (0, 0))
        deadline = time.monotonic() + 30
        while not path.stat().st_mtime:
            assert time.monotonic() < deadline
            time.sleep(0.01)


def test_threads_take_turns_to_fetch(storage):
    inside, counts = [], []

    def fetch(_):
        with fetch_turn(storage, RUN, "subfind", 61):
            inside.append(threading.get_ident())
            with fetch_turn(storage, RUN, "subfind", 62):
                counts.append(len(inside))
            inside.pop()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(fetch, range(16)))
    assert counts == [1] * 16
    assert not list(storage.entries(""))


def test_a_lake_that_cannot_be_written_can_still_be_read(storage, monkeypatch):
    def refuse(*_):
        raise StorageError("Read-only file system.")

    for name in ("write", "replace", "remove"):
        monkeypatch.setattr(Folder, name, refuse)
    with Lease(storage, RUN, 61, task=True), fetch_turn(storage, RUN, "snapshot", 61):
        assert not claims.list_claims(storage)
    assert not last_uses(storage)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")
def test_two_users_share_a_lake_that_their_group_may_write():
    def as_user(user, action):
        os.seteuid(user)
        try:
            return action()
        finally:
            os.seteuid(0)

    def fetch():
        with fetch_turn(storage, RUN, "snapshot", 61):
            return Lease(storage, RUN, 61, task=False)

    umask = os.umask(0o002)
    try:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder).chmod(0o2775)
            storage = Folder(Path(folder))
            first = as_user(1001, fetch)
            assert not as_user(1002, lambda: can_free(storage))
            as_user(1001, first.release)
            (used,) = storage.root.glob("leases/used/*")
            os.utime(used, (0, 0))
            as_user(1002, lambda: Lease(storage, RUN, 61, task=True).release())
            assert used.stat().st_mtime > 0 and as_user(1002, lambda: can_free(storage))
    finally:
        os.umask(umask)
