"""The release's parameter tables: where they lie, and what they say."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

from camels_lake.errors import SourceError, listing
from camels_lake.schema.parameters import PARAMETERS, canonical_name
from camels_lake.schema.suites import (
    Suite,
    describe_suite,
    fiducial_names,
    hydro_name,
    is_fiducial,
)

Row = dict[str, float]

_RUN_NAME = re.compile(r"(?P<set>[A-Za-z0-9]+)_[\w.+-]+")


def table_paths(folder: Path, suite: str, volume: str, set_name: str) -> Iterator[Path]:
    """Where the table of a run in `folder` may be, nearest first. Twins use their suite's."""
    hydro = hydro_name(suite)
    name = f"CosmoAstroSeed_{hydro}_{volume}_{set_name}.txt"
    for above in (folder, *folder.parents[:5]):
        for place in ("", f"{hydro}/{volume}/{set_name}", f"{hydro}/{set_name}", "Parameters"):
            yield above / place / name
        yield above / "Parameters" / hydro / name


def find_row(table: dict[str, Row], run: str) -> Row:
    """A run's values, or none. The fiducial run goes by many names."""
    names = [run, *(fiducial_names(table) if is_fiducial(run) else [])]
    return next((table[name] for name in names if name in table), {})


def read_table(path: Path, suite: str) -> dict[str, Row]:
    """Each run's parameters and seed, under the parameters' own names."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise SourceError(f"Cannot read the parameter table {path} as UTF-8: {error}.") from error
    rules = describe_suite(suite)
    columns: list[str] | None = None
    unnamed = False
    rows: dict[str, Row] = {}
    for number, line in enumerate(text.splitlines(), 1):
        words = _words(line)
        where = f"{path}, line {number}"
        if _is_heading(words):
            columns = _columns(words, where)
        elif not words or line.lstrip().startswith("#"):
            continue
        elif run := next(filter(_RUN_NAME.fullmatch, words), None):
            if columns is None:
                if not any(map(_is_number, words)) or len(words) < 4:
                    continue  # a title
                columns, unnamed = _default_columns(len(words), rules, where), True
            row = _corrected(_row(words, columns, where, unnamed), run, rules)
            if rows.setdefault(run, row) != row:
                raise SourceError(f"{where}: {run} is listed twice, with different values.")
        elif columns and any(map(_is_number, words)):
            raise SourceError(f"{where}: the row has no run name such as CV_0.")
    if not rows:
        raise SourceError(f"{path} is not a parameter table: no row has a run name and numbers.")
    return rows


def _words(line: str) -> list[str]:
    line = line.strip().lstrip("#")
    separator = next((mark for mark in ";," if mark in line), None)
    words = [word.strip().strip('"').lstrip("#") for word in line.split(separator)]
    while words and not words[-1]:
        words.pop()
    return words


def _is_number(word: str) -> bool:
    try:
        return math.isfinite(float(word))
    except ValueError:
        return False


def _is_heading(words: list[str]) -> bool:
    known = any(canonical_name(word) in PARAMETERS for word in words)
    return known and any(word.lower() in ("name", "sim_name", "run") for word in words)


def _columns(words: list[str], where: str) -> list[str]:
    own = {"name": "", "sim_name": "", "run": "", "seed": "seed"}
    columns = [own.get(word.lower(), canonical_name(word)) for word in words]
    if repeated := sorted({name for name in columns if columns.count(name) > 1}):
        raise SourceError(f"{where}: these columns appear twice: {listing(repeated)}.")
    return columns


def _default_columns(count: int, rules: Suite, where: str) -> list[str]:
    # Six values could be parameters or multiples of them, which only a heading can tell.
    if not rules.catalogued_parameters or count - 2 not in (28, len(PARAMETERS)):
        raise SourceError(
            f"{where}: the table has {count} columns and no heading. Start it with a line such as "
            "`#Name Omega0 sigma8 ... seed`."
        )
    return ["", *list(PARAMETERS)[: count - 2], "seed"]


def _row(words: list[str], columns: list[str], where: str, unnamed: bool) -> Row:
    if len(words) != len(columns):
        model = "first row" if unnamed else "heading"
        raise SourceError(f"{where}: {len(words)} columns, but the {model} has {len(columns)}.")
    row = {name: word for name, word in zip(columns, words, strict=True) if name}
    for name, word in row.items():
        if not _is_number(word):
            raise SourceError(f"{where}: {name} is {word!r}, not a number.")
    return {name: float(word) for name, word in row.items()}


def _corrected(row: Row, run: str, rules: Suite) -> Row:
    amplitudes = {name.lower(): name for name in rules.amplitudes}
    row = {amplitudes.get(name.lower(), name): value for name, value in row.items()}
    for amplitude, name in rules.amplitudes.items():
        if amplitude in row:
            row.setdefault(name, row[amplitude] * PARAMETERS[name].fiducial)
    for erratum in rules.errata:
        if run.partition("_")[0] in erratum.sets and row.get(erratum.parameter) == erratum.listed:
            row[erratum.parameter] = erratum.actual
    return row
