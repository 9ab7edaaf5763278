"""Runs a command on a pretend host: `python isolated.py COMMAND...`.

The host has only loopback, an empty /srv and users of its own, so the files of deploy/ run as they
are. Its processes end with the command, and the real machine is unchanged. Where Linux namespaces
are not to be had, the command runs plainly, and the tests that need servers skip.
"""

import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import platformdirs

MARK = "CAMELS_LAKE_PRETEND_HOST"
ROOT = Path(__file__).resolve().parents[2]
SITE = Path("/srv/camels")
USERS = {"camels": 61000, "alice": 61001, "bob": 61002, "carol": 61003}
MEMBERS = ["alice", "bob"]
PASSWORD = "for-tests-only"
UNSHARE = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]


def run(*command):
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE).stdout


def empty(folder, *keep):
    """Cover a folder with an empty one, in which only the paths `keep` show through."""
    handles = {path: os.open(path, os.O_PATH) for path in keep}
    run("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", folder)
    for path, handle in handles.items():
        source = Path(f"/proc/{os.getpid()}/fd/{handle}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.mkdir(exist_ok=True) if source.is_dir() else path.touch()
        run("mount", "--no-canonicalize", "--bind", source, path)


def make_folders():
    """An empty /srv, and a Python that every user can run, even if it lives in root's home."""
    kernels = platformdirs.user_cache_path("camels_lake", ensure_exists=True)
    needed = [Path(sys.base_prefix).resolve(), Path(sys.prefix), kernels, *ROOT.iterdir()]
    above = {up for path in needed for up in path.parents}
    closed = {up for up in above if not up.stat().st_mode & stat.S_IXOTH} | {SITE.parent}
    for folder in (up for up in closed if closed.isdisjoint(up.parents)):
        empty(folder, *(path for path in needed if path.is_relative_to(folder) and path.exists()))
    os.chdir(ROOT)
    SITE.mkdir()
    (SITE / "venv").symlink_to(sys.prefix)


def make_users():
    hashed = run("openssl", "passwd", "-6", PASSWORD).strip()
    tables = {
        "passwd": [f"{name}:x:{n}:{n}::/srv/home/{name}:/bin/sh" for name, n in USERS.items()],
        "group": [f"{name}:x:{n}:" for name, n in USERS.items()],
        "shadow": [f"{name}:{hashed}:20000::::::" for name in USERS],
    }
    tables["passwd"].append("root:x:0:0::/root:/bin/sh")
    tables["group"] += ["root:x:0:", f"camels-users:x:61100:{','.join(MEMBERS)}"]
    for name, lines in tables.items():
        (table := SITE.parent / name).write_text("\n".join(lines) + "\n")
        run("mount", "--bind", table, f"/etc/{name}")
    for name, number in USERS.items():
        (home := Path("/srv/home", name)).mkdir(mode=0o700, parents=True)
        os.chown(home, number, number)


def possible():
    return (
        os.geteuid() == 0
        and all(map(shutil.which, ["unshare", "mount", "ip", "openssl"]))
        and subprocess.run([*UNSHARE, "true"]).returncode == 0
    )


def main(command):
    if command[0] == "--inside" and os.getpid() == 1:
        os.umask(0o022)
        run("ip", "link", "set", "lo", "up")
        run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")  # or Slurm's look-ups fail
        make_folders()
        make_users()
        child = os.spawnvpe(os.P_NOWAIT, command[1], command[1:], os.environ | {MARK: "1"})
        while (ended := os.wait())[0] != child:  # the first process must bury the orphans
            pass
        sys.exit(os.waitstatus_to_exitcode(ended[1]))
    if possible():
        command = [*UNSHARE, sys.executable, __file__, "--inside", *command]
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(sys.argv[1:])
