"""The drawing of progress bars, in a terminal or a notebook and nowhere else."""

import html
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING

from camels_lake.execution.tally import Progress, duration

if TYPE_CHECKING:
    from rich.progress import Progress as Display

QUIET_SECONDS = 0.5  # work that ends sooner shows no bar
REDRAW_SECONDS = 0.2

Draw = Callable[[float, str], None]  # takes the fraction done and the text beside the bar
Canvas = Callable[[str], AbstractContextManager[Draw]]  # opens a bar with a label

# A terminal has room for one live display, so concurrent jobs are rows of the same one.
_terminal_display: "Display | None" = None
_terminal_lock = threading.Lock()
lazy_bars_wanted = threading.Event()  # set once this process has a lazy result with a bar
_open_bars: set["ProgressBar"] = set()


def is_any_bar_open() -> bool:
    """Return whether this process is showing a bar, or is about to."""
    return bool(_open_bars)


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

    def __init__(self, measure: Callable[[], Progress | None]) -> None:
        """Start the thread that draws the bar from `measure()`, unless no bar would be seen."""
        self._closed = threading.Event()
        self._thread = None
        if canvas := _choose_canvas():
            arguments = canvas, measure, self._closed
            self._thread = threading.Thread(target=_animate, args=arguments, daemon=True)
            self._thread.start()
            _open_bars.add(self)

    def close(self) -> None:
        """Tell the thread to stop and erase the bar, and wait up to a second for it to do so.

        `measure` itself may call this, in which case it does not wait.
        """
        self._closed.set()
        _open_bars.discard(self)
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(timeout=1)  # it may be waiting for a scheduler that no longer answers

    def __enter__(self) -> None:
        """Do nothing, and return None: the bar has been running since it was created."""
        pass

    def __exit__(self, *exception: object) -> None:
        """Close the bar, without suppressing any exception."""
        self.close()


def _animate(
    canvas: Canvas, measure: Callable[[], Progress | None], closed: threading.Event
) -> None:
    """Redraw a bar on `canvas` from `measure()` at intervals, until `closed` is set.

    The bar opens at the first count after `QUIET_SECONDS`, whose label it keeps, and is
    erased at the end. A slow `measure` is called less often.
    """
    pause = QUIET_SECONDS
    draw = None
    with ExitStack() as stack:
        while not closed.wait(pause):
            before_measuring = time.monotonic()
            progress = measure()
            now = time.monotonic()
            # A busy scheduler answers slowly, and must not be asked all the time.
            pause = min(max(REDRAW_SECONDS, 10 * (now - before_measuring)), 2)
            if progress and not closed.is_set():
                if draw is None:
                    draw = stack.enter_context(canvas(progress.label))
                draw(progress.fraction, _caption(progress))


def _caption(progress: Progress) -> str:
    """Return the text beside a bar: the counts, time elapsed, bytes, rate and time left."""
    elapsed = duration(progress.elapsed)
    parts = [
        f"{progress.done:,}/{progress.total:,} in {elapsed}" if progress.total else elapsed,
        progress.bytes_text,
        progress.rate_text,
        "" if progress.left is None else f"{duration(progress.left)} left",
    ]
    return ", ".join(filter(None, parts))


def _choose_canvas() -> Canvas | None:
    """Return the function that opens a bar here, or None if no bar should be shown."""
    if os.environ.get("CAMELS_LAKE_PROGRESS") == "0":
        return None
    if "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel"):
        return _notebook_bar
    return _terminal_bar if sys.stderr and sys.stderr.isatty() else None


@contextmanager
def _terminal_bar(label: str) -> Iterator[Draw]:
    """Add a bar to the terminal's display for the block, and yield the function that updates it."""
    global _terminal_display
    with _terminal_lock:
        if _terminal_display is None:
            _terminal_display = _start_terminal_display()
        live = _terminal_display
        row = live.add_task(label, total=1, caption="")
    try:
        yield lambda fraction, caption: live.update(
            row, completed=fraction, caption=caption, refresh=True
        )
    finally:
        with _terminal_lock:
            live.remove_task(row)
            if not live.tasks:
                live.stop()
                _terminal_display = None


def _start_terminal_display() -> "Display":
    """Start and return rich's live display on stderr, with no bars yet."""
    from rich.console import Console
    from rich.progress import BarColumn, TextColumn
    from rich.progress import Progress as Display

    live = Display(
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
def _notebook_bar(label: str) -> Iterator[Draw]:
    """Show a bar in the cell's output for the block, and yield the function that updates it.

    The bar is plain HTML that is updated in place, since rich's live display needs ipywidgets.
    """
    from IPython.display import display

    blank = {"text/plain": "", "text/html": ""}
    handle = display(blank, raw=True, display_id=True)

    def draw(fraction: float, caption: str) -> None:
        """Replace the cell's bar by one with this fraction and caption."""
        bar = f'<progress value="{fraction:.4f}"></progress>'
        mime_bundle = {
            "text/plain": f"{label} {caption}",
            "text/html": f"{html.escape(label)} {bar} {caption}",
        }
        handle.update(mime_bundle, raw=True)

    try:
        yield draw
    finally:
        handle.update(blank, raw=True)
