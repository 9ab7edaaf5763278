"""The drawing of progress bars, in a terminal or a notebook and nowhere else."""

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

QUIET_SECONDS = 0.5  # work that ends sooner shows no bar
REDRAW_SECONDS = 0.2

Draw = Callable[[int, str], None]  # takes the count done and the text beside the bar
Canvas = Callable[[str, int], AbstractContextManager[Draw]]  # opens a bar with a label and a total

# A terminal has room for one live display, so concurrent jobs are rows of the same one.
_terminal_display: "Progress | None" = None
_terminal_lock = threading.Lock()


class ProgressCount(NamedTuple):
    """What a bar shows: its label, and how many of the `total` items are `done`."""

    label: str
    done: int
    total: int


def is_progress_visible() -> bool:
    """Return whether bars are shown: in a notebook or terminal, unless they are switched off."""
    return _choose_canvas() is not None


class ProgressBar:
    """A progress bar that starts when it is created, and is redrawn by a thread until closed.

    The thread calls `measure()` at intervals for the counts to show, or None to skip that redraw.
    Nothing appears for the first `QUIET_SECONDS`. Outside a terminal or notebook, or with
    CAMELS_LAKE_PROGRESS=0, there is no thread and `measure` is never called. A `with` block only
    closes the bar at its end.
    """

    def __init__(self, measure: Callable[[], ProgressCount | None]) -> None:
        """Start the thread that draws the bar from `measure()`, unless no bar would be seen."""
        self._closed = threading.Event()
        self._thread = None
        if canvas := _choose_canvas():
            arguments = canvas, measure, self._closed
            self._thread = threading.Thread(target=_animate, args=arguments, daemon=True)
            self._thread.start()

    def close(self) -> None:
        """Tell the thread to stop and erase the bar, and wait up to a second for it to do so.

        `measure` itself may call this, in which case it does not wait.
        """
        self._closed.set()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(timeout=1)  # it may be waiting for a scheduler that no longer answers

    def __enter__(self) -> None:
        """Do nothing, and return None: the bar has been running since it was created."""
        pass

    def __exit__(self, *exception: object) -> None:
        """Close the bar, without suppressing any exception."""
        self.close()


def _animate(
    canvas: Canvas, measure: Callable[[], ProgressCount | None], closed: threading.Event
) -> None:
    """Redraw a bar on `canvas` from `measure()` at intervals, until `closed` is set.

    The bar opens at the first count after `QUIET_SECONDS`, whose label and total it keeps, and is
    erased at the end. A slow `measure` is called less often.
    """
    start = time.monotonic()
    pause = QUIET_SECONDS
    draw = None
    with ExitStack() as stack:
        while not closed.wait(pause):
            before_measuring = time.monotonic()
            progress = measure()
            now = time.monotonic()
            # Counting a huge graph is slow, and must not take much of a scheduler's time.
            pause = min(max(REDRAW_SECONDS, 10 * (now - before_measuring)), 2)
            if progress and not closed.is_set():
                if draw is None:
                    draw = stack.enter_context(canvas(progress.label, progress.total))
                draw(progress.done, _caption(progress.done, progress.total, now - start))


def _caption(count: int, total: int, elapsed: float) -> str:
    """Return the text beside a bar: the counts, the time elapsed and the estimated time left."""
    caption = f"{count:,}/{total:,} in {timedelta(seconds=int(elapsed))}"
    if 0 < count < total:
        caption += f", {timedelta(seconds=round(elapsed * (total - count) / count))} left"
    return caption


def _choose_canvas() -> Canvas | None:
    """Return the function that opens a bar here, or None if no bar should be shown."""
    if os.environ.get("CAMELS_LAKE_PROGRESS") == "0":
        return None
    if "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel"):
        return _notebook_bar
    return _terminal_bar if sys.stderr and sys.stderr.isatty() else None


@contextmanager
def _terminal_bar(label: str, total: int) -> Iterator[Draw]:
    """Add a bar to the terminal's display for the block, and yield the function that updates it."""
    global _terminal_display
    with _terminal_lock:
        if _terminal_display is None:
            _terminal_display = _start_terminal_display()
        live = _terminal_display
        row = live.add_task(label, total=total, caption="")
    try:
        yield lambda count, caption: live.update(
            row, completed=count, caption=caption, refresh=True
        )
    finally:
        with _terminal_lock:
            live.remove_task(row)
            if not live.tasks:
                live.stop()
                _terminal_display = None


def _start_terminal_display() -> "Progress":
    """Start and return rich's live display on stderr, with no bars yet."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    live = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[caption]}"),
        console=Console(stderr=True, soft_wrap=True),
        auto_refresh=False,
        transient=True,
        # Printed lines go above the bar, unless they are bound for a pipe or a file.
        redirect_stdout=sys.stdout.isatty(),
    )
    live.start()
    return live


@contextmanager
def _notebook_bar(label: str, total: int) -> Iterator[Draw]:
    """Show a bar in the cell's output for the block, and yield the function that updates it.

    The bar is plain HTML that is updated in place, since rich's live display needs ipywidgets.
    """
    from IPython.display import display

    blank = {"text/plain": "", "text/html": ""}
    handle = display(blank, raw=True, display_id=True)

    def draw(count: int, caption: str) -> None:
        """Replace the cell's bar by one with this count and caption."""
        bar = f'<progress value="{count}" max="{total}"></progress>'
        mime_bundle = {
            "text/plain": f"{label} {caption}",
            "text/html": f"{html.escape(label)} {bar} {caption}",
        }
        handle.update(mime_bundle, raw=True)

    try:
        yield draw
    finally:
        handle.update(blank, raw=True)
