"""Every use of a Dask or Tornado interface that those packages do not document.

Each function says why no supported hook does its job. None replaces a class, function or method of
another package. tests/execution/test_dask_internals.py fails if one of these interfaces changes.
"""

import pickle
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import dask.threaded
from dask.task_spec import Task

if TYPE_CHECKING:
    from distributed import Client, Nanny, Scheduler, Worker, WorkerPlugin
    from tornado.routing import Router
    from tornado.web import Application


def forget_thread_pools() -> None:
    """Make Dask's threaded scheduler start new thread pools. Call this in a forked child.

    The child has none of its parent's threads, so Dask would wait for them for ever. Dask has no
    call that resets its pools, and its `pool` setting would override the user's `num_workers`.
    """
    dask.threaded.default_pool = None
    dask.threaded.pools.clear()


def task_functions(task: object) -> Iterator[object]:
    """Yield the function of a task, or of each original task that Dask has fused into it.

    Fusion keeps the originals only as the fused task's first argument.
    """
    if not isinstance(task, Task):
        return
    if task.has_subgraph():
        for original in task.args[0].values():
            yield from task_functions(original)
    else:
        yield task.func


def with_function(task: Task, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> Task:
    """Return a task like `task`, whose function is `wrap(function)`."""
    return Task(task.key, wrap(task.func), *task.args, **task.kwargs)


def add_scheduler_request(scheduler: "Scheduler", name: str, handler: Callable[..., Any]) -> None:
    """Make a scheduler answer the request `name` of `ask_scheduler` with `handler(**arguments)`.

    Dask's own extensions add their requests in this way.
    """
    scheduler.handlers[name] = handler


def ask_scheduler(worker: "Worker", name: str, /, **arguments: Any) -> Any:
    """Send a request from a task to its worker's scheduler, and wait for the answer.

    The documented way needs a client, which would become the default one of the worker's process.
    """
    from distributed.utils import sync

    loop: Any = worker.loop
    return sync(loop, getattr(worker.scheduler, name), **arguments)


def run_on_scheduler_of(worker: "Worker", function: Callable[["Scheduler"], None]) -> None:
    """Do from a task what `Client.run_on_scheduler(function)` does, without a client."""
    ask_scheduler(worker, "run_function", function=pickle.dumps(function))


def existing_clients() -> list["Client"]:
    """Return every client of this process. Dask's public functions give only the default one."""
    from distributed import Client

    return list(Client._instances)


def is_waiting_for_a_client() -> bool:
    """Return whether a thread is in `Client.get`, as every call that waits for a lazy result is.

    A scheduler cannot tell such a call from `client.compute` or `persist`, which return at once,
    and a client has no hook for it. So this looks at the threads' call stacks.
    """
    from distributed import Client

    stacks = map(traceback.walk_stack, sys._current_frames().values())
    return any(frame.f_code is Client.get.__code__ for stack in stacks for frame, _ in stack)


def wrap_dashboard(scheduler: "Scheduler", wrapper: Callable[["Application"], "Router"]) -> None:
    """Send every HTTP request of a scheduler to the router `wrapper(application)`.

    Dask's route settings and Tornado's `add_handlers` can only add pages. Neither can come before
    Dask's site map, and the settings do not cover Bokeh's pages or websockets. If the server is not
    built as expected, it is stopped and `RuntimeError` is raised.
    """
    server = scheduler.http_server
    is_as_expected = getattr(server, "request_callback", None) is scheduler.http_application
    if not is_as_expected:
        server.stop()  # no dashboard is better than one that anybody can read
        raise RuntimeError(
            "The dashboard was stopped, because camels_lake cannot make it private with these "
            "versions of Dask and Tornado. Upgrade camels_lake."
        )
    server.request_callback = wrapper(scheduler.http_application)


def dashboard_address(scheduler: "Scheduler") -> tuple[str, int]:
    """Return the host and port of a scheduler's dashboard. Dask publishes only the port."""
    return scheduler.http_server.address, scheduler.http_server.port


def add_dashboard_tab(scheduler: "Scheduler", name: str) -> list[str]:
    """Insert the tab `name` second in the bar of Dask's dashboard, and return all tabs' names.

    Dask has a setting for extra pages, but none for the tabs that lead to them.
    """
    from distributed.dashboard.scheduler import template_variables

    tabs = template_variables(scheduler)["pages"]  # cached, so Dask's pages use this same list
    tabs.insert(1, name)
    return tabs


def stop_worker_http_server(worker: "Worker") -> None:
    """Stop a worker's HTTP server. Dask always starts one, and it serves at least a site map."""
    worker.services.pop("dashboard", None)
    worker.http_server.stop()


def worker_memory_limit(worker: "Worker") -> int | None:
    """Return a worker's memory limit in bytes, or None. Only its memory manager has that."""
    return worker.memory_manager.memory_limit or None


def add_worker_plugin(worker: "Worker", plugin: "WorkerPlugin", name: str) -> None:
    """Add a plugin to a worker from one of its tasks, unless it has one of that name.

    The documented way needs a client, which a task would have to connect for this alone.
    """
    if name not in worker.plugins:
        worker.loop.add_callback(worker.plugin_add, plugin, name)


def set_worker_variable(nanny: "Nanny", name: str, value: str) -> None:
    """Set an environment variable for the worker of a nanny that has not started yet.

    Dask-CUDA creates its nannies itself, and takes no environment for them.
    """
    nanny.env[name] = value


def running_worker() -> "Worker | None":
    """Return a worker of this process, if any. `get_worker` fails on threads that a task starts."""
    from distributed import Status, Worker

    at_work = Status.running, Status.paused, Status.closing_gracefully
    return next((worker for worker in list(Worker._instances) if worker.status in at_work), None)


def add_scheduler_handler(scheduler: "Scheduler", name: str, handler: Callable[..., Any]) -> None:
    """Make a scheduler answer `call_scheduler(..., name)` with `handler`, unless it already does.

    Dask's own semaphores are not served in order, and keep a dead worker's lease for 30 s.
    """
    scheduler.handlers.setdefault(name, handler)


def call_scheduler(
    member: "Client | Worker", handler: str | Callable[..., None], **arguments: Any
) -> Any:
    """Return the answer of one of the scheduler's handlers, or run a function on the scheduler.

    `Client.run_on_scheduler` logs every call, and a worker would have to start a client for it.
    """
    from distributed.utils import sync

    if callable(handler):
        call = {"function": pickle.dumps(handler), "args": pickle.dumps(())}
        return call_scheduler(member, "run_function", **call, kwargs=pickle.dumps(arguments))
    if member.scheduler is None or member.loop is None:
        raise ConnectionError("The Dask client has been closed.")
    return sync(member.loop, getattr(member.scheduler, handler), **arguments)
