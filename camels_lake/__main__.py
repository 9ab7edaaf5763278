"""The entry point of the `camels-lake` command and of `python -m camels_lake`."""

import gc

from camels_lake.cli import main


def run() -> None:
    """Run the command line, with Python's garbage collector tuned for a short-lived process."""
    # Imports make a million lasting objects, which the collector would search again and again.
    gc.set_threshold(200_000)
    try:
        main(prog_name="camels-lake")
    finally:
        gc.freeze()  # spares the collector's last search as Python exits


if __name__ == "__main__":
    run()
