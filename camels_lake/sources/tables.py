"""The release's parameter tables: where they lie, and what they say."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

from camels_lake.errors import SourceError, listing
from camels_lake.schema.parameters import PARAMETERS, canonical_name
from camels_lake.schema.suites import (
    RUN_NAME,
    Suite,
    describe_suite,
    fiducial_names,
    hydro_name,
    is_fiducial,
    is_release_volume,
    suite_of_folder,
)

Row = dict[str, float]

_FILE_NAME = re.compile(r"CosmoAstroSeed_(?P<suite>.+)_(?P<volume>L\d+n\d+)_\w+\.txt")
_NAME = "name"
_OWN_COLUMNS = {"name": _NAME, "sim_name": _NAME, "run": _NAME, "seed": "seed"}


def table_paths(folder: Path, suite: str, volume: str, set_name: str) -> Iterator[Path]:
    """Where the table of a run in `folder` may be, nearest first. Twins use their suite's."""
    hydro = hydro_name(suite)
    name = f"CosmoAstroSeed_{hydro}_{volume}_{set_name}.txt"
    for above in (folder, *folder.parents[:5]):
        for place in ("", f"{hydro}/{volume}/{set_name}", f"{hydro}/{set_name}", "Parameters"):
            yield above / place / name
        for place in (f"Parameters/{hydro}", f"Sims/{hydro}/{volume}/{set_name}"):
            yield above / place / name


def may_describe(path: Path, suite: str, volume: str) -> bool:
    """False for the release's table of another suite or volume, whose runs have the same names."""
    named = _FILE_NAME.fullmatch(path.name)
    if named is None:
        return True
    other_suite = suite_of_folder(suite) and hydro_name(named["suite"]) != hydro_name(suite)
    return not other_suite and not (is_release_volume(volume) and named["volume"] != volume)


def find_row(table: dict[str, Row], run: str) -> Row:
    """A run's values, or none. The fiducial run goes by many names."""
    names = [run, *(fiducial_names(table) if is_fiducial(run) else [])]
    return next((table[name] for name in names if name in table), {})


def read_table(path: Path, suite: str) -> dict[str, Row]:
    """Each run's parameters and seed, under the parameters' own names."""
    rules, lines = describe_suite(suite), list(_lines(path, suite))
    if not lines:
        raise SourceError(f"{path} is not a parameter table: no row has a run name and numbers.")
    # Any other column holds remarks, or the name.
    numeric = {name for _, cells in lines for name, word in cells.items() if _is_number(word)}
    numeric |= {*PARAMETERS, *rules.amplitudes, "seed"}
    rows: dict[str, Row] = {}
    for where, cells in lines:
        run = cells.pop(_NAME)
        if not RUN_NAME.fullmatch(run):
            raise SourceError(f"{where}: {run!r} is not a run name such as CV_0.")
        row = {name: _number(word, name, where) for name, word in cells.items() if name in numeric}
        row = corrected(row, run, rules)
        if rows.setdefault(run, row) != row:
            raise SourceError(f"{where}: {run} is listed twice, with different values.")
    return rows


def _lines(path: Path, suite: str) -> Iterator[tuple[str, dict[str, str]]]:
    """Each line of values, as its place in the file and its words by column."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise SourceError(f"Cannot read the parameter table {path}: {cause}.") from error
    columns: list[str] = []
    separator = None
    for number, line in enumerate(text.splitlines(), 1):
        where, is_comment = f"{path}, line {number}", line.lstrip().startswith("#")
        if not columns:
            separator = next((mark for mark in ";," if mark in line), None)
        words = _words(line, separator)
        if _is_heading(words):
            columns = _columns(words, where)
            continue
        has_numbers, has_run = any(map(_is_number, words)), words and RUN_NAME.fullmatch(words[0])
        if is_comment or not (has_numbers or has_run):
            continue
        if not columns:
            if not (has_run and has_numbers) or len(words) < 4:
                continue  # a title
            columns = _default_columns(len(words), describe_suite(suite), where)
        if len(words) < len(columns) or any(words[len(columns) :]):
            raise SourceError(f"{where}: {len(words)} columns, but the table has {len(columns)}.")
        yield where, {name: word for name, word in zip(columns, words, strict=False) if name}


def _words(line: str, separator: str | None) -> list[str]:
    return [
        word.strip().strip('"').lstrip("#") for word in line.strip().lstrip("#").split(separator)
    ]


def _is_number(word: str) -> bool:
    try:
        return "_" not in word and math.isfinite(float(word))
    except ValueError:
        return False


def _number(word: str, column: str, where: str) -> float:
    if not _is_number(word):
        raise SourceError(f"{where}: {column} is {word!r}, not a number.")
    return float(word)


def _is_heading(words: list[str]) -> bool:
    known = any(canonical_name(word) in PARAMETERS for word in words)
    return known and any(_OWN_COLUMNS.get(word.lower()) == _NAME for word in words)


def _columns(words: list[str], where: str) -> list[str]:
    columns = [_OWN_COLUMNS.get(word.lower(), canonical_name(word)) for word in words]
    if repeated := sorted({name for name in columns if name and columns.count(name) > 1}):
        raise SourceError(f"{where}: these columns appear twice: {listing(repeated)}.")
    while not columns[-1]:
        columns.pop()
    return columns


def _default_columns(count: int, rules: Suite, where: str) -> list[str]:
    # Six values could be parameters or multiples of them, which only a heading can tell.
    if not rules.catalogued_parameters or count - 2 not in (28, len(PARAMETERS)):
        raise SourceError(
            f"{where}: the table has {count} columns and no heading. Start it with a line such as "
            "`#Name Omega0 sigma8 ... seed`."
        )
    return [_NAME, *list(PARAMETERS)[: count - 2], "seed"]


def corrected(row: Row, run: str, rules: Suite) -> Row:
    amplitudes = {name.lower(): name for name in rules.amplitudes}
    row = {amplitudes.get(name.lower(), name): value for name, value in row.items()}
    for amplitude, name in rules.amplitudes.items():
        if amplitude in row:
            row.setdefault(name, row[amplitude] * PARAMETERS[name].fiducial)
    for erratum in rules.errata:
        if run.partition("_")[0] in erratum.sets and row.get(erratum.parameter) == erratum.listed:
            row[erratum.parameter] = erratum.actual
    return row
