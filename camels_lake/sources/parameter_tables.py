"""Parse the tables that list each run's parameters (`CosmoAstroSeed_*.txt`).

Users save these tables from editors and spreadsheets, so many dialects are accepted.
"""

import csv
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from camels_lake import limits
from camels_lake.errors import SourceError, UnfinishedError, listing
from camels_lake.schema.parameters import KNOWN_NAMES, canonical_name
from camels_lake.schema.suites import (
    RELEASE,
    RUN_NAME,
    RunTable,
    describe_suite,
    fiducial_names,
    is_fiducial,
    release_spelling,
    suite_parameters,
    unnamed_columns,
)
from camels_lake.sources.filesystem import DISK, FileSystem
from camels_lake.sources.formats.small_text import (
    ROWS_TO_COMPARE,
    describe_first_line,
    detect_separator,
    ends_in_cut_number,
    is_number_text,
    read_lines,
    read_numbers,
    split_tokens,
)
from camels_lake.sources.parameter_files import FILE_PREFIX

ParameterRow = dict[str, float]

_NAME_COLUMN = "name"
_NUMBER_COLUMN = "row number"  # It stands for the names in a table that has none.
_COLUMN_ALIASES = {
    **dict.fromkeys(["name", "sim_name", "sim", "simulation", "run"], _NAME_COLUMN),
    "seed": "seed",
}
_ZOOM_COLUMNS = {
    name.lower(): name for name in (RELEASE.paired_set.mass_column, RELEASE.paired_set.base_column)
}
# What spreadsheets, pandas and people call a first column that numbers the rows.
_NUMBER_HEADINGS = {"index", "id", "row", "n", "no", "no.", "nr", "number"}
_PANDAS_HEADING = re.compile(r"Unnamed: \d+")  # what pandas makes of an empty heading
# Parameters become coordinates and names in `where=`, so they must not take these names.
_RESERVED_NAMES = {"set", "snapshot", "redshift", "z", "a", "id", "row", "k", "modes", "species"}


class _Heading(NamedTuple):
    """A table's heading line: its column names, its separator, and its file and line number."""

    columns: list[str]  # An unnamed column is "".
    separator: str | None
    location: str
    is_open: bool = False  # whether it ends in a separator, so that more columns may follow

    def split(self, line: str) -> list[str]:
        """Split a line of values into cells, with this heading's separator.

        If the separator is a tab and the cells do not fit the columns, any whitespace is used
        instead.
        """
        cells = _split_cells(line, self.separator)
        if self.separator == "\t" and not self.fits(cells):
            return _split_cells(line, None)  # It was aligned by hand, with tabs and spaces.
        return cells

    def fits(self, cells: list[str]) -> bool:
        """Return whether there is a cell for each column, and any further cells are empty."""
        return len(cells) >= len(self.columns) and not any(cells[len(self.columns) :])

    def readings(self, line: str) -> list["_Heading"]:
        """Return the variants of this heading under which a line identifies its run, best last.

        A whole number in an unnamed column, or in a first column that lacks a heading or has one
        such as "index", is the row's number. In a table without names, it is that of the run.
        """
        cells, has_names = self.split(line), _NAME_COLUMN in self.columns
        numbers = "" if has_names else _NUMBER_COLUMN
        readings = [self.columns] if has_names else []
        if "".join(cells[:1]).isdecimal() and not self.is_open:
            readings.insert(0, [numbers, *self.columns])
        columns = [*self.columns, ""] if self.is_open else self.columns
        for index, (name, cell) in reversed(list(enumerate(zip(columns, cells, strict=False)))):
            counts_rows = not name or (index == 0 and name.lower() in _NUMBER_HEADINGS)
            if counts_rows and cell.isdecimal() and (not has_names or name in _RESERVED_NAMES):
                readings.append([*columns[:index], numbers, *self.columns[index + 1 :]])
        return [self._replace(columns=columns) for columns in readings]

    @property
    def known_column_count(self) -> int:
        """How many columns are known parameters, the run's name or its seed."""
        return sum(name in KNOWN_NAMES or name in (_NAME_COLUMN, "seed") for name in self.columns)


def find_parameter_row(table: dict[str, ParameterRow], run: str) -> ParameterRow:
    """Return a run's row, or an empty one. The fiducial 1P run is found under any of its names.

    In a table that only numbers its runs, the run's number decides, whatever its set.
    """
    names = [run, *(fiducial_names(table) if is_fiducial(run) else []), run.partition("_")[2]]
    return next((table[name] for name in names if name in table), {})


def read_parameter_table(
    path: Path, suite: str, filesystem: FileSystem = DISK
) -> dict[str, ParameterRow]:
    """Return each run's parameters and seed, by run name and canonical parameter name.

    A table that numbers its runs has keys such as "7". The suite's errata are corrected, and the
    parameters that its amplitudes (such as `A_SN1`) scale are added. Unknown columns without any
    number are ignored. A malformed table raises `SourceError`.
    """
    if (run_table := describe_suite(suite).run_table) and path.name == run_table.name:
        return _read_run_table(path, run_table, filesystem)
    text = read_lines(path, limits.TABLE.most, filesystem)
    lines = list(_parse_value_lines(path, text, suite))
    if not lines:
        raise SourceError(
            f"{path} is not a parameter table: no row has a run name and numbers. "
            f"{describe_first_line(text)}."
        )
    _check_last_number_complete(path, text)
    _check_counts_from_zero(path, [cells.get(_NUMBER_COLUMN) for _, cells in lines])
    runs = [_pop_run(cells, location) for location, cells in lines]
    # A column without any number is taken for remarks, and ignored.
    numeric_columns = {
        name for _, cells in lines for name, token in cells.items() if _is_finite_number(token)
    }
    reserved = sorted(name for name in numeric_columns if name in _RESERVED_NAMES or "/" in name)
    if reserved:
        raise SourceError(
            f"{path}: {reserved[0]!r} cannot name a parameter, since results use that name or "
            "cannot be saved with it. Rename the column, or remove it."
        )
    numeric_columns |= {*KNOWN_NAMES, "seed"}
    rows: dict[str, ParameterRow] = {}
    for run, (location, cells) in zip(runs, lines, strict=True):
        row = {
            name: _parse_number(token, name, location)
            for name, token in cells.items()
            if name in numeric_columns and not _marks_base_run(name, token)
        }
        row = apply_suite_corrections(row, run, suite)
        if rows.setdefault(run, row) != row:
            raise SourceError(f"{location}: {run} is listed twice, with different values.")
    return rows


def _read_run_table(path: Path, table: RunTable, filesystem: FileSystem) -> dict[str, ParameterRow]:
    """Return the one row of a run's own file of parameters, under the name of the file's folder."""
    values, _ = read_numbers(path, titled=True, filesystem=filesystem)
    numbers, count = values.ravel().tolist(), len(table.columns)
    if len(numbers) != count + 1 or not all(map(math.isfinite, numbers)):
        raise SourceError(
            f"{path} should hold the {count + 1} numbers of one run, but has {listing(numbers)}. "
            "Download it again."
        )
    if not RUN_NAME.fullmatch(path.parent.name):
        raise SourceError(f"{path} does not name its run. Keep it in a folder such as LH_0.")
    row = {
        column.parameter: round((number - column.offset) / column.factor, 12)
        for column, number in zip(table.columns, numbers, strict=False)
    }
    return {path.parent.name: row}


def _pop_run(cells: dict[str, str], location: str) -> str:
    """Remove the cell that identifies a row's run, and return the run's name or number."""
    run = release_spelling(cells.pop(_NAME_COLUMN if _NAME_COLUMN in cells else _NUMBER_COLUMN))
    if re.fullmatch(r"\d{1,9}", run):
        return str(int(run))
    if not RUN_NAME.fullmatch(run):
        raise SourceError(f"{location}: {run[:40]!r} is not a run name such as CV_0.")
    return run


def _check_counts_from_zero(path: Path, row_numbers: list[str | None]) -> None:
    """Raise `SourceError` if a table has no names, and its rows are numbered 1, 2, and so on.

    R and people count rows from 1 but runs count from 0, so each could get its neighbour's row.
    """
    if row_numbers == [str(number) for number in range(1, len(row_numbers) + 1)]:
        raise SourceError(
            f"{path} names no runs, and numbers its rows from 1, although runs count from 0. If "
            "these are the runs' own numbers, call that column `run`. If not, add a column `Name`."
        )


def _marks_base_run(column: str, token: str) -> bool:
    """Return whether a cell is the blank by which the zooms' table shows that a run is a base."""
    return column == RELEASE.paired_set.base_column and token.lower() in ("", "nan", "na")


def _parse_value_lines(
    path: Path, text: list[str], suite: str
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield each line of values as its location ("file, line N") and its cells by column name.

    Titles and comments are skipped. The columns are named by the heading above that fits best, or
    else are taken in the release's order. A line that does not fit its heading raises
    `SourceError`.
    """
    heading: _Heading | None = None
    # A remark can look like a heading, so collect all of them since the last line of values.
    candidates: list[_Heading] = []
    for number, written in enumerate(text, 1):
        line = _PANDAS_HEADING.sub("", written)
        location = f"{path}, line {number}"
        if len(line) >= csv.field_size_limit():
            raise SourceError(
                f"{location} has {len(line):,} characters, so this is not a parameter table."
            )
        tokens = re.findall(r'[^\s,;"#]+', line)
        has_numbers = any(map(_is_finite_number, tokens))
        if not has_numbers and any(canonical_name(token) in KNOWN_NAMES for token in tokens):
            candidates.append(_parse_heading(line, location))
            continue
        starts_with_run = bool(tokens and RUN_NAME.fullmatch(tokens[0]))
        if line.lstrip(' \t"').startswith("#") or not (has_numbers or starts_with_run):
            continue
        readings = [reading for candidate in candidates for reading in candidate.readings(line)]
        if fitting := [reading for reading in readings if reading.fits(reading.split(line))]:
            heading = max(reversed(fitting), key=lambda reading: reading.known_column_count)
        elif heading is None:
            is_row = any(map(RUN_NAME.fullmatch, tokens)) or all(map(is_number_text, tokens))
            if readings and is_row:
                heading = readings[-1]
            elif starts_with_run and has_numbers and len(tokens) > 3:
                heading = _default_heading(line, location, candidates, suite, [_NAME_COLUMN])
            elif _is_numbered_row(tokens):
                heading = _default_heading(line, location, candidates, suite, ["", _NAME_COLUMN])
            else:
                continue  # This line is a title.
        _check_distinct_columns(heading)
        candidates, cells = [], heading.split(line)
        if not heading.fits(cells):
            raise SourceError(
                f"{location}: {len(cells)} columns, but the table has {len(heading.columns)}."
            )
        named_cells = zip(heading.columns, cells, strict=False)
        yield location, {name: cell for name, cell in named_cells if name}


def _split_cells(line: str, separator: str | None) -> list[str]:
    """Split a line at `separator` (None: whitespace), and strip quotes and leading `#` marks."""
    if separator is None:
        cells = re.sub(r"\s#.*", "", line.lstrip().lstrip("#")).split()
    else:
        [cells] = csv.reader([line], delimiter=separator, skipinitialspace=True)
    return [cell.strip().strip('"').lstrip("# ") for cell in cells]


def _parse_heading(line: str, location: str) -> _Heading:
    """Parse a heading line, with the separator that gives the most known column names."""

    def split_at(separator: str | None) -> _Heading:
        """Return the heading that this separator gives."""
        cells = _split_cells(line.rstrip(" \t,;"), separator)
        columns = [_COLUMN_ALIASES.get(cell.lower(), canonical_name(cell)) for cell in cells]
        if _ZOOM_COLUMNS.keys() <= set(map(str.lower, columns)):
            columns = [_ZOOM_COLUMNS.get(name.lower(), name) for name in columns]
        is_open = separator is not None and line.rstrip(" ").endswith(separator)
        return _Heading(columns, separator, location, is_open)

    separators: list[str | None] = []
    if punctuation := detect_separator(line):
        separators.append(punctuation)
    # Repeated tabs only align a table. Single tabs separate cells that may be empty or have spaces.
    if "\t" in line and "\t\t" not in line.rstrip():
        separators.append("\t")
    separators.append(None)
    return max(map(split_at, separators), key=lambda heading: heading.known_column_count)


def _is_numbered_row(tokens: list[str]) -> bool:
    """Return whether a line has a row number, a run's name, and then three or more numbers."""
    is_labelled = len(tokens) > 4 and tokens[0].isdecimal() and RUN_NAME.fullmatch(tokens[1])
    return bool(is_labelled) and all(map(is_number_text, tokens[2:]))


def _default_heading(
    line: str, location: str, candidates: list[_Heading], suite: str, labels: list[str]
) -> _Heading:
    """Return the release's column order for a table without a heading, given its first row.

    `labels` are the columns before the parameters. Raises `SourceError` if the row's width does not
    identify the columns, or if one of the `candidates` is evidently the heading but has no column
    of run names.
    """
    separator, example = detect_separator(line), "a line such as `#Name Omega0 sigma8 ... seed`"
    count = len(_split_cells(line.rstrip(" \t,;"), separator))
    for heading in candidates:
        if 2 * heading.known_column_count > len(heading.columns):
            raise SourceError(
                f"{heading.location}: no column is called Name. The heading must be {example}."
            )
    # Six values of IllustrisTNG could be parameters or amplitudes, which only a heading can tell.
    if not (parameters := unnamed_columns(suite, count - len(labels) - 1)):
        raise SourceError(
            f"{location}: the table has {count} columns and no heading. Start it with {example}."
        )
    return _Heading([*labels, *parameters, "seed"], separator, location)


def _check_distinct_columns(heading: _Heading) -> None:
    """Raise `SourceError` if a heading names a column twice."""
    counts = Counter(filter(None, heading.columns))
    if repeated := sorted(name for name, count in counts.items() if count > 1):
        raise SourceError(f"{heading.location}: these columns appear twice: {listing(repeated)}.")


def _check_last_number_complete(path: Path, text: list[str]) -> None:
    """Raise `UnfinishedError` if the rows above show that the file stops within its last number.

    A missing line end alone does not, since editors and spreadsheets leave it out.
    """
    if not text[-1][-1:].isalnum() and not text[-1].endswith("."):
        return
    rows = [tokens for line in text[-ROWS_TO_COMPARE:] if (tokens := split_tokens(line))]
    rows = [tokens for tokens in rows if any(map(is_number_text, tokens))]
    # The release's tables are likelier to have been downloaded, so less evidence is needed.
    least = 1 if path.name.startswith(FILE_PREFIX) else 3
    is_row = rows and "#" not in text[-1] and rows[-1] == split_tokens(text[-1])
    if is_row and (ends_in_cut_number(rows) or _ends_in_cut_seed(rows, least)):
        raise UnfinishedError(
            f"{path} has no line end after its last number, {rows[-1][-1]}, which may be "
            "incomplete, judging by those above. Download it again or, if it is complete, end the "
            "line."
        )


def _ends_in_cut_seed(rows: list[list[str]], least: int) -> bool:
    """Return whether the last row's seed was cut short, such as 100 after 1001, 1002 and 1003.

    The expected seed continues the even steps of the last cells in up to three rows above. With
    fewer than `least` such rows, the answer is False.
    """
    *above, last = (row[-1] for row in rows[-4:])
    if len(above) < least or not all(re.fullmatch(r"\d{1,20}", cell) for cell in above):
        return False
    steps = {int(later) - int(earlier) for earlier, later in itertools.pairwise(above)}
    expected = {str(int(above[-1]) + step) for step in steps or (0, 1)}
    return len(steps) < 2 and any(seed != last and seed.startswith(last) for seed in expected)


def _is_finite_number(token: str) -> bool:
    """Return whether a token is a number other than NaN or infinity."""
    return is_number_text(token) and math.isfinite(float(token))


def _parse_number(token: str, column: str, location: str) -> float:
    """Return a cell as a finite float, or raise `SourceError` with its column and location."""
    if not _is_finite_number(token):
        raise SourceError(f"{location}: {column} is {token[:40]!r}, not a number.")
    return float(token)


def apply_suite_corrections(row: ParameterRow, run: str, suite: str) -> ParameterRow:
    """Return a copy of a row with its suite's known errata corrected and its amplitudes expanded.

    An amplitude, such as `A_SN1`, is a multiple of a parameter's fiducial value. That parameter is
    added to the row.
    """
    row, rules = dict(row), describe_suite(suite)
    for amplitude, name in rules.amplitudes.items():
        if amplitude in row:
            row.setdefault(name, row[amplitude] * suite_parameters(suite)[name].fiducial)
    for erratum in rules.errata:
        if run.partition("_")[0] in erratum.sets and row.get(erratum.parameter) == erratum.listed:
            row[erratum.parameter] = erratum.actual
    return row
