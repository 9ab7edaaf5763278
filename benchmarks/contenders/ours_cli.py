"""The `camels-lake` command, from its start until its output is saved."""

import sys
from collections.abc import Callable

from clock import OUTPUT, compete, store_summary

from camels_lake.__main__ import run

SAVED = OUTPUT / "answer.nc"


def _command(*words: object) -> None:
    """This process is new, and runs what the installed command runs."""
    sys.argv[1:] = map(str, words)
    try:
        run()
    except SystemExit as ending:
        if ending.code:
            raise


def _saved(names: list[str], *words: object) -> Callable[[], dict]:
    OUTPUT.mkdir()
    _command(*words, "-o", SAVED)

    def answer() -> dict:
        import xarray as xr

        saved = xr.load_dataset(SAVED).squeeze()
        return {name: saved[name].values for name in names}

    return answer


def conversion(source: str) -> Callable:
    _command("ingest", source, OUTPUT)
    return lambda: store_summary(OUTPUT, leave_out=("source_row", "cell_offsets"))


def spectrum(lake: str, mesh: int) -> Callable:
    return _saved(["power", "modes"], "spectra", lake, "--mesh", mesh, "--no-cache")


def maps(lake: str, fields: list[str], pixels: int, slabs: int) -> Callable:
    shape = "--pixels", pixels, "--slabs", slabs
    return _saved(fields, "maps", lake, "--fields", ",".join(fields), *shape, "--no-cache")


def cut(lake: str, fields: list[str], runs: int, least: float) -> Callable:
    choice = "--run", f"SB35_0:SB35_{runs - 1}", "--where", f"{fields[0]} > {least}"
    return _saved([*fields, "id"], "catalog", lake, "--fields", ",".join(fields), *choice)


compete(globals())
