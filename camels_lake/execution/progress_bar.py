"""Draws a progress bar in a terminal or a notebook, and nowhere else."""

import html
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from rich.progress import Progress

QUIET_SECONDS = 0.5
REDRAW_SECONDS = 0.2

Draw = Callable[[int, str], None]  # takes the count done and the text beside the bar
Canvas = Callable[[str, int], AbstractContextManager[Draw]]

# A terminal has room for one live display, so concurrent jobs are rows of the same one.
_rows: "Progress | None" = None
_rows_lock = threading.Lock()


class ProgressCount(NamedTuple):
    """How far a job has come."""

    label: str
    done: int
    total: int


def is_progress_visible() -> bool:
    """Whether a bar would be seen."""
    return _canvas() is not None


@contextmanager
def show_progress(measure: Callable[[], ProgressCount | None]) -> Iterator[None]:
    """Draw what `measure` reads while the block runs. It is called from another thread."""
    canvas = _canvas()
    if canvas is None:
        yield
        return
    over = threading.Event()
    painter = threading.Thread(target=_animate, args=(canvas, measure, over), daemon=True)
    painter.start()
    try:
        yield
    finally:
        over.set()
        painter.join(timeout=1)  # it may be waiting for a scheduler that no longer answers


def _animate(
    canvas: Canvas, measure: Callable[[], ProgressCount | None], over: threading.Event
) -> None:
    start = time.monotonic()
    pause = QUIET_SECONDS
    draw = None
    with ExitStack() as stack:
        while not over.wait(pause):
            asked = time.monotonic()
            reading = measure()
            now = time.monotonic()
            # Counting a huge graph is slow, and must not take much of a scheduler's time.
            pause = min(max(REDRAW_SECONDS, 10 * (now - asked)), 2)
            if reading and not over.is_set():
                draw = draw or stack.enter_context(canvas(reading.label, reading.total))
                draw(reading.done, _caption(reading.done, reading.total, now - start))


def _caption(count: int, total: int, elapsed: float) -> str:
    caption = f"{count:,}/{total:,} in {timedelta(seconds=int(elapsed))}"
    if 0 < count < total:
        caption += f", {timedelta(seconds=round(elapsed * (total - count) / count))} left"
    return caption


def _canvas() -> Canvas | None:
    if os.environ.get("CAMELS_LAKE_PROGRESS") == "0":
        return None
    if "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel"):
        return _in_notebook
    return _in_terminal if sys.stderr and sys.stderr.isatty() else None


@contextmanager
def _in_terminal(describe: str, total: int) -> Iterator[Draw]:
    global _rows
    with _rows_lock:
        rows = _rows = _rows or _start_rows()
        row = rows.add_task(describe, total=total, caption="")
    try:
        yield lambda count, caption: rows.update(
            row, completed=count, caption=caption, refresh=True
        )
    finally:
        with _rows_lock:
            rows.remove_task(row)
            if not rows.tasks:
                rows.stop()
                _rows = None


def _start_rows() -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    rows = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[caption]}"),
        console=Console(stderr=True, soft_wrap=True),
        auto_refresh=False,
        transient=True,
        # Printed lines go above the bar, unless they are bound for a pipe or a file.
        redirect_stdout=sys.stdout.isatty(),
    )
    rows.start()
    return rows


@contextmanager
def _in_notebook(describe: str, total: int) -> Iterator[Draw]:
    """Plain HTML that is updated in place, since rich's live display needs ipywidgets."""
    from IPython.display import display

    blank = {"text/plain": "", "text/html": ""}
    handle = display(blank, raw=True, display_id=True)

    def draw(count: int, caption: str) -> None:
        bar = f'<progress value="{count}" max="{total}"></progress>'
        forms = {
            "text/plain": f"{describe} {caption}",
            "text/html": f"{html.escape(describe)} {bar} {caption}",
        }
        handle.update(forms, raw=True)

    try:
        yield draw
    finally:
        handle.update(blank, raw=True)
