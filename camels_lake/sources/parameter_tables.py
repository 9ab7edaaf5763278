"""Find and parse the tables that list each run's parameters (`CosmoAstroSeed_*.txt`).

Users save these tables from editors and spreadsheets, so many dialects are accepted.
"""

import csv
import functools
import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from camels_lake import limits
from camels_lake.errors import SourceError, UnfinishedError, listing
from camels_lake.schema.maps import SIX_PARAMETER_LABELS
from camels_lake.schema.parameters import PARAMETERS, canonical_name
from camels_lake.schema.suites import (
    RELEASE,
    RUN_NAME,
    Suite,
    describe_suite,
    fiducial_names,
    hydro_name,
    is_fiducial,
    is_release_volume,
    release_spelling,
    suite_of_folder,
)
from camels_lake.sources.filesystem import DISK, FileSystem
from camels_lake.sources.formats.small_text import (
    describe_first_line,
    detect_separator,
    is_number_text,
    read_lines,
)

ParameterRow = dict[str, float]

_FILE_PREFIX = "CosmoAstroSeed"
_NAME_COLUMN = "name"
_COLUMN_ALIASES = {
    **dict.fromkeys(["name", "sim_name", "sim", "simulation", "run"], _NAME_COLUMN),
    **{token.lower(): canonical_name(token) for token in ("seed", *SIX_PARAMETER_LABELS)},
}
# Parameters become coordinates and names in `where=`, so they must not take these names.
_RESERVED_NAMES = {"set", "snapshot", "redshift", "z", "a", "id", "row", "k", "modes", "species"}


class _Heading(NamedTuple):
    """A table's heading line: its column names, its separator, and its file and line number."""

    columns: list[str]  # An unnamed column is "".
    separator: str | None
    location: str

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

    @property
    def known_column_count(self) -> int:
        """How many columns are known parameters, the run's name or its seed."""
        return sum(name in PARAMETERS or name in _COLUMN_ALIASES.values() for name in self.columns)


def candidate_table_paths(folder: Path, suite: str, volume: str, set_name: str) -> Iterator[Path]:
    """Yield the paths where the parameter table of a run in `folder` may be, the likeliest first.

    The paths need not exist. An N-body twin uses the table of its hydro suite.
    """
    hydro = hydro_name(suite)
    unhyphenated = hydro.replace("-", "")  # The release writes Swift-EAGLE as SwiftEAGLE.
    endings = [f"{hydro}_{volume}_{set_name}", f"{unhyphenated}_{volume}_{set_name}"]
    # These names date from when the release had only one volume.
    if volume == RELEASE.default_volume:
        endings += [f"{unhyphenated}_{set_name}", unhyphenated]
    for ending in dict.fromkeys(endings):
        for ancestor in (folder, *folder.parents[:5]):
            yield from _paths_below(
                ancestor, hydro, volume, set_name, f"{_FILE_PREFIX}_{ending}.txt"
            )


@functools.lru_cache(maxsize=256, typed=True)  # A set's thousand runs have the same ancestors.
def _paths_below(ancestor: Path, suite: str, volume: str, set_name: str, name: str) -> list[Path]:
    """Return the paths below `ancestor` at which the release's layouts keep the file `name`."""
    in_layout = f"{suite}/{volume}/{set_name}"
    folders = ["", in_layout, f"{suite}/{set_name}", "Parameters", f"Parameters/{suite}"]
    return [ancestor / folder / name for folder in (*folders, f"Sims/{in_layout}", f"Sims/{suite}")]


def table_may_describe(path: Path, suite: str, volume: str) -> bool:
    """Return False if a table's file name shows that it is for another suite or volume.

    Runs have the same names in every suite and volume, so the rows cannot tell.
    """
    match = re.match(rf"{_FILE_PREFIX}_(?:params_)?([A-Za-z0-9-]+)(?:\w*?_(L\d+n\d+))?", path.name)
    if match is None or not (match[2] or suite_of_folder(match[1])):
        return True
    if suite_of_folder(suite) and match[1] != hydro_name(suite):
        return False
    return not is_release_volume(volume) or volume == (match[2] or volume)


def find_parameter_row(table: dict[str, ParameterRow], run: str) -> ParameterRow:
    """Return a run's row, or an empty one. The fiducial 1P run is found under any of its names."""
    names = [run, *(fiducial_names(table) if is_fiducial(run) else [])]
    return next((table[name] for name in names if name in table), {})


def read_parameter_table(
    path: Path, suite: str, filesystem: FileSystem = DISK
) -> dict[str, ParameterRow]:
    """Return each run's parameters and seed, by run name and canonical parameter name.

    The suite's errata are corrected, and the parameters that its amplitudes (such as `A_SN1`) scale
    are added. Unknown columns without any number are ignored. A malformed table raises
    `SourceError`.
    """
    rules, text = describe_suite(suite), read_lines(path, limits.TABLE.most, filesystem)
    lines = list(_parse_value_lines(path, text, rules))
    if not lines:
        raise SourceError(
            f"{path} is not a parameter table: no row has a run name and numbers. "
            f"{describe_first_line(text)}."
        )
    _check_last_number_complete(path, text)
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
    numeric_columns |= {*PARAMETERS, *rules.amplitudes, "seed"}
    rows: dict[str, ParameterRow] = {}
    for location, cells in lines:
        run = release_spelling(cells.pop(_NAME_COLUMN))
        if not RUN_NAME.fullmatch(run):
            raise SourceError(f"{location}: {run[:40]!r} is not a run name such as CV_0.")
        row = {
            name: _parse_number(token, name, location)
            for name, token in cells.items()
            if name in numeric_columns
        }
        row = apply_suite_corrections(row, run, rules)
        if rows.setdefault(run, row) != row:
            raise SourceError(f"{location}: {run} is listed twice, with different values.")
    return rows


def _parse_value_lines(
    path: Path, text: list[str], rules: Suite
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield each line of values as its location ("file, line N") and its cells by column name.

    Titles and comments are skipped. The columns are named by the heading above that fits best, or
    else are taken in the release's order. A line that does not fit its heading raises
    `SourceError`.
    """
    heading: _Heading | None = None
    # A remark can look like a heading, so collect all of them since the last line of values.
    candidates: list[_Heading] = []
    for number, line in enumerate(text, 1):
        location = f"{path}, line {number}"
        if len(line) >= csv.field_size_limit():
            raise SourceError(
                f"{location} has {len(line):,} characters, so this is not a parameter table."
            )
        tokens = re.findall(r'[^\s,;"#]+', line)
        has_numbers = any(map(_is_finite_number, tokens))
        if not has_numbers and any(canonical_name(token) in PARAMETERS for token in tokens):
            candidates.append(_parse_heading(line, location))
            continue
        starts_with_run = bool(tokens and RUN_NAME.fullmatch(tokens[0]))
        if line.lstrip(' \t"').startswith("#") or not (has_numbers or starts_with_run):
            continue
        with_names = [candidate for candidate in candidates if _NAME_COLUMN in candidate.columns]
        if fitting := [
            candidate for candidate in with_names if candidate.fits(candidate.split(line))
        ]:
            heading = max(reversed(fitting), key=lambda candidate: candidate.known_column_count)
        elif heading is None:
            if with_names and any(map(RUN_NAME.fullmatch, tokens)):
                heading = with_names[-1]
            elif starts_with_run and has_numbers and len(tokens) > 3:
                heading = _default_heading(line, location, candidates, rules)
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
        return _Heading(columns, separator, location)

    separators: list[str | None] = []
    if punctuation := detect_separator(line):
        separators.append(punctuation)
    # Repeated tabs only align a table. Single tabs separate cells that may be empty or have spaces.
    if "\t" in line and "\t\t" not in line.rstrip():
        separators.append("\t")
    separators.append(None)
    return max(map(split_at, separators), key=lambda heading: heading.known_column_count)


def _default_heading(
    line: str, location: str, candidates: list[_Heading], rules: Suite
) -> _Heading:
    """Return the release's column order for a table without a heading, given its first row.

    Raises `SourceError` if the row's width does not identify the columns, or if one of the
    `candidates` is evidently the heading but has no column of run names.
    """
    separator, example = detect_separator(line), "a line such as `#Name Omega0 sigma8 ... seed`"
    count = len(_split_cells(line.rstrip(" \t,;"), separator))
    for heading in candidates:
        if 2 * heading.known_column_count > len(heading.columns):
            raise SourceError(
                f"{heading.location}: no column is called Name. The heading must be {example}."
            )
    # Six values could be parameters or multiples of them, which only a heading can tell.
    if not rules.catalogued_parameters or count - 2 not in (28, len(PARAMETERS)):
        raise SourceError(
            f"{location}: the table has {count} columns and no heading. Start it with {example}."
        )
    return _Heading([_NAME_COLUMN, *list(PARAMETERS)[: count - 2], "seed"], separator, location)


def _check_distinct_columns(heading: _Heading) -> None:
    """Raise `SourceError` if a heading names a column twice."""
    counts = Counter(filter(None, heading.columns))
    if repeated := sorted(name for name, count in counts.items() if count > 1):
        raise SourceError(f"{heading.location}: these columns appear twice: {listing(repeated)}.")


def _check_last_number_complete(path: Path, text: list[str]) -> None:
    """Raise `UnfinishedError` if a download seems to have stopped within the last number.

    Editors also leave out the last line end, so only files with the release's names are checked.
    """
    ends_in_token = bool(text[-1][-1:].strip())
    if not ends_in_token or not path.name.startswith(_FILE_PREFIX):
        return
    last = text[-1].split()[-1]
    tokens_above = text[-2].split() if len(text) > 1 else []
    above = tokens_above[-1] if tokens_above else ""
    if is_number_text(last) and (len(last) < len(above) or not is_number_text(above)):
        raise UnfinishedError(
            f"{path} has no line end after its last number, {last}, which may be incomplete. "
            "Download it again or, if it is complete, end the line."
        )


def _is_finite_number(token: str) -> bool:
    """Return whether a token is a number other than NaN or infinity."""
    return is_number_text(token) and math.isfinite(float(token))


def _parse_number(token: str, column: str, location: str) -> float:
    """Return a cell as a finite float, or raise `SourceError` with its column and location."""
    if not _is_finite_number(token):
        raise SourceError(f"{location}: {column} is {token[:40]!r}, not a number.")
    return float(token)


def apply_suite_corrections(row: ParameterRow, run: str, rules: Suite) -> ParameterRow:
    """Return a copy of a row with its suite's known errata corrected and its amplitudes expanded.

    An amplitude, such as `A_SN1`, is a multiple of a parameter's fiducial value. That parameter is
    added to the row.
    """
    row = dict(row)
    for amplitude, name in rules.amplitudes.items():
        if amplitude in row:
            row.setdefault(name, row[amplitude] * PARAMETERS[name].fiducial)
    for erratum in rules.errata:
        if run.partition("_")[0] in erratum.sets and row.get(erratum.parameter) == erratum.listed:
            row[erratum.parameter] = erratum.actual
    return row
