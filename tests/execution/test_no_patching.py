"""Importing and using camels_lake replaces no class, function or method of another package.

The check runs in a new process, with this file as its script, so that it sees the other packages
before camels_lake is imported.
"""

import importlib
import inspect
import os
import pkgutil
import pty
import subprocess
import sys
from contextlib import suppress

import pytest

pytestmark = [pytest.mark.server, pytest.mark.slow]

# The modules that are imported first. Every loaded module of their packages is watched.
WATCHED = [
    *("dask.array", "dask.threaded", "distributed.dashboard.scheduler", "tornado.web", "bokeh"),
    *("ssl", "requests", "urllib3", "rich.progress", "xarray", "numpy", "numba", "h5py", "msgspec"),
]


def code_attributes():
    """Return every function and class of the watched packages, and every method of those."""
    packages = {name.partition(".")[0] for name in WATCHED}
    attributes = {}
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] not in packages:
            continue
        for name, value in list(vars(module).items()):
            if issubclass(type(value), type):
                attributes |= {
                    (module_name, name, member_name): member
                    for member_name, member in vars(value).items()
                    if is_code(member)
                }
            if is_code(value):
                attributes[module_name, name] = value
    return attributes


def is_code(value):
    """Return whether a value is a class, function, method or property."""
    is_descriptor = issubclass(type(value), (type, property, classmethod, staticmethod))
    return is_descriptor or inspect.isfunction(value) or inspect.isbuiltin(value)


def home_module(value):
    """Return the name of the module that has a value's code, which `functools.wraps` keeps."""
    function = getattr(value, "__func__", None) or getattr(value, "fget", None) or value
    if inspect.isfunction(function):
        return function.__globals__.get("__name__", "")
    return getattr(function, "__module__", None) or ""


def use_the_package(folder):
    """Import every module, then ingest and compute on threads and on both kinds of cluster."""
    from distributed import LocalCluster

    import camels_lake as cl
    from camels_lake.execution.progress_bar import lazy_bars_wanted

    for module in pkgutil.walk_packages(cl.__path__, "camels_lake."):
        if not module.name.endswith("__main__"):
            with suppress(ImportError):  # an extra that is not installed
                importlib.import_module(module.name)
    cl.synthetic.write_archive(f"{folder}/release", runs=["CV_0"], snapshots=[90], particles=8)
    cl.ingest(f"{folder}/release", f"{folder}/lake", products="snapshot", fields="mass")
    lazy = cl.open_lake(f"{folder}/lake", cache=False).apply(lambda box: box.a, template=0.0)
    assert lazy_bars_wanted.is_set(), (
        "Progress bars must be on, since their hooks are what is checked."
    )
    lazy.compute()
    with cl.cluster(workers=1, device="cpu"):
        lazy.compute()
    preload = {"preload": ["camels_lake.dashboard"]}
    addresses = dict.fromkeys(["dashboard_address", "worker_dashboard_address"], "127.0.0.1:0")
    options = {"host": "127.0.0.1", "protocol": "tcp", "scheduler_kwargs": preload}
    with (
        LocalCluster(n_workers=1, processes=False, **options, **addresses, **preload) as cluster,
        cluster.get_client() as client,
    ):
        lazy.compute()
        cl.dashboard_link(client)
        scheduler = cluster.scheduler
        for instance in (client, scheduler, scheduler.http_application, scheduler.http_server):
            methods = [name for name in vars(instance) if is_code(getattr(type(instance), name, 0))]
            assert not [n for n in methods if is_ours(vars(instance)[n])], (instance, methods)


def is_ours(value):
    """Return whether a class or function is defined in camels_lake."""
    return home_module(value).startswith("camels_lake")


def main(folder):
    """Print each attribute of another package that is replaced, or added from camels_lake."""
    for name in WATCHED:
        importlib.import_module(name)
    before = code_attributes()
    use_the_package(folder)
    after = code_attributes()
    replaced = [name for name, value in before.items() if after.get(name) is not value]
    added = [name for name, value in after.items() if is_ours(value)]
    print(sorted({*replaced, *added}))


def test_other_packages_are_left_unchanged(tmp_path):
    screen, terminal = pty.openpty()  # bars are shown only if stderr is a terminal
    environment = {k: v for k, v in os.environ.items() if k != "CAMELS_LAKE_PROGRESS"}
    command = [sys.executable, "-P", __file__, tmp_path]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=terminal, env=environment, text=True
    ) as process:
        os.close(terminal)
        errors = b""
        with os.fdopen(screen, "rb", buffering=0) as file, suppress(OSError):
            while piece := file.read(4096):
                errors += piece
        assert process.stdout.read() == "[]\n", errors.decode()


if __name__ == "__main__":
    main(sys.argv[1])
