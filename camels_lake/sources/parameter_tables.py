"""The release's parameter tables: where they lie, and what they say."""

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
from camels_lake.sources.formats.small_text import (
    describe_first_line,
    detect_separator,
    is_number_text,
    read_lines,
)

ParameterRow = dict[str, float]

_PREFIX = "CosmoAstroSeed"
_NAME = "name"
_OWN_COLUMNS = {
    **dict.fromkeys(["name", "sim_name", "sim", "simulation", "run"], _NAME),
    **{word.lower(): canonical_name(word) for word in ("seed", *SIX_PARAMETER_LABELS)},
}
# Parameters become coordinates and names in `where=`, where they would replace these.
_LABELS = {"set", "snapshot", "redshift", "z", "a", "id", "row", "k", "modes", "species"}


class _Heading(NamedTuple):
    columns: list[str]  # an unnamed one is ""
    separator: str | None
    where: str

    def cells(self, line: str) -> list[str]:
        cells = _cells(line, self.separator)
        by_hand = self.separator == "\t" and not self.holds(cells)  # lined up with tabs and blanks
        return _cells(line, None) if by_hand else cells

    def holds(self, cells: list[str]) -> bool:
        return len(cells) >= len(self.columns) and not any(cells[len(self.columns) :])

    @property
    def known(self) -> int:
        return sum(name in PARAMETERS or name in _OWN_COLUMNS.values() for name in self.columns)


def candidate_table_paths(folder: Path, suite: str, volume: str, set_name: str) -> Iterator[Path]:
    """Where the table of a run in `folder` may be, nearest first. Twins use their suite's."""
    hydro = hydro_name(suite)
    spelt = hydro.replace("-", "")  # as in SwiftEAGLE
    endings = [f"{hydro}_{volume}_{set_name}", f"{spelt}_{volume}_{set_name}"]
    if volume == RELEASE.default_volume:  # from before the release had another
        endings += [f"{spelt}_{set_name}", spelt]
    for ending in dict.fromkeys(endings):
        for above in (folder, *folder.parents[:5]):
            yield from _places(above, hydro, volume, set_name, f"{_PREFIX}_{ending}.txt")


@functools.lru_cache(maxsize=256, typed=True)  # a set's thousand runs have the same folders above
def _places(above: Path, suite: str, volume: str, set_name: str, name: str) -> list[Path]:
    in_layout = f"{suite}/{volume}/{set_name}"
    places = ["", in_layout, f"{suite}/{set_name}", "Parameters", f"Parameters/{suite}"]
    return [above / place / name for place in (*places, f"Sims/{in_layout}", f"Sims/{suite}")]


def table_may_describe(path: Path, suite: str, volume: str) -> bool:
    """False for the release's table of another suite or volume, whose runs have the same names."""
    named = re.match(rf"{_PREFIX}_(?:params_)?([A-Za-z0-9-]+)(?:\w*?_(L\d+n\d+))?", path.name)
    if named is None or not (named[2] or suite_of_folder(named[1])):
        return True
    if suite_of_folder(suite) and named[1] != hydro_name(suite):
        return False
    return not is_release_volume(volume) or volume == (named[2] or volume)


def find_parameter_row(table: dict[str, ParameterRow], run: str) -> ParameterRow:
    """A run's values, or none. The fiducial run goes by many names."""
    names = [run, *(fiducial_names(table) if is_fiducial(run) else [])]
    return next((table[name] for name in names if name in table), {})


def read_parameter_table(path: Path, suite: str) -> dict[str, ParameterRow]:
    """Each run's parameters and seed, under the parameters' own names."""
    rules, text = describe_suite(suite), read_lines(path, limits.TABLE.most)
    if not (lines := list(_lines(path, text, rules))):
        raise SourceError(
            f"{path} is not a parameter table: no row has a run name and numbers. "
            f"{describe_first_line(text)}."
        )
    _check_ending(path, text)
    # Any other column holds remarks.
    numeric = {name for _, cells in lines for name, word in cells.items() if _is_finite(word)}
    if taken := sorted(name for name in numeric if name in _LABELS or "/" in name):
        raise SourceError(
            f"{path}: {taken[0]!r} cannot name a parameter, since results use that name or "
            "cannot be saved with it. Rename the column, or remove it."
        )
    numeric |= {*PARAMETERS, *rules.amplitudes, "seed"}
    rows: dict[str, ParameterRow] = {}
    for where, cells in lines:
        run = release_spelling(cells.pop(_NAME))
        if not RUN_NAME.fullmatch(run):
            raise SourceError(f"{where}: {run[:40]!r} is not a run name such as CV_0.")
        row = {name: _number(word, name, where) for name, word in cells.items() if name in numeric}
        row = apply_suite_corrections(row, run, rules)
        if rows.setdefault(run, row) != row:
            raise SourceError(f"{where}: {run} is listed twice, with different values.")
    return rows


def _lines(path: Path, text: list[str], rules: Suite) -> Iterator[tuple[str, dict[str, str]]]:
    """Each line of values, as its place in the file and its words by column."""
    heading: _Heading | None = None
    offered: list[_Heading] = []  # since the last values; a remark can look like a heading
    for number, line in enumerate(text, 1):
        where = f"{path}, line {number}"
        if len(line) >= csv.field_size_limit():
            raise SourceError(f"{where} has {len(line):,} characters, so this is no table.")
        words = re.findall(r'[^\s,;"#]+', line)
        has_numbers = any(map(_is_finite, words))
        if not has_numbers and any(canonical_name(word) in PARAMETERS for word in words):
            offered.append(_heading(line, where))
            continue
        starts_with_run = bool(words and RUN_NAME.fullmatch(words[0]))
        if line.lstrip(' \t"').startswith("#") or not (has_numbers or starts_with_run):
            continue
        named = [each for each in offered if _NAME in each.columns]
        if fitting := [each for each in named if each.holds(each.cells(line))]:
            heading = max(reversed(fitting), key=lambda each: each.known)
        elif heading is None:
            has_run = any(map(RUN_NAME.fullmatch, words))
            if not (has_run if named else starts_with_run and has_numbers and len(words) > 3):
                continue  # a title
            heading = named[-1] if named else _usual_heading(line, where, offered, rules)
        _check_distinct(heading)
        offered, cells = [], heading.cells(line)
        if not heading.holds(cells):
            raise SourceError(
                f"{where}: {len(cells)} columns, but the table has {len(heading.columns)}."
            )
        yield (
            where,
            {name: word for name, word in zip(heading.columns, cells, strict=False) if name},
        )


def _cells(line: str, separator: str | None) -> list[str]:
    if separator is None:
        cells = re.sub(r"\s#.*", "", line.lstrip().lstrip("#")).split()
    else:
        [cells] = csv.reader([line], delimiter=separator, skipinitialspace=True)
    return [cell.strip().strip('"').lstrip("# ") for cell in cells]


def _heading(line: str, where: str) -> _Heading:
    """With whichever separator makes the most sense of the line."""

    def parted(separator: str | None) -> _Heading:
        cells = _cells(line.rstrip(" \t,;"), separator)
        columns = [_OWN_COLUMNS.get(cell.lower(), canonical_name(cell)) for cell in cells]
        return _Heading(columns, separator, where)

    # Tabs side by side line a table up. Single ones part cells, which may be empty or have blanks.
    tabs = ["\t"] if "\t" in line and "\t\t" not in line.rstrip() else []
    return max(
        map(parted, [*filter(None, [detect_separator(line)]), *tabs, None]), key=lambda h: h.known
    )


def _usual_heading(line: str, where: str, offered: list[_Heading], rules: Suite) -> _Heading:
    separator, example = detect_separator(line), "a line such as `#Name Omega0 sigma8 ... seed`"
    count = len(_cells(line.rstrip(" \t,;"), separator))
    for heading in (each for each in offered if 2 * each.known > len(each.columns)):
        raise SourceError(f"{heading.where}: no column is called Name. The heading is {example}.")
    # Six values could be parameters or multiples of them, which only a heading can tell.
    if not rules.catalogued_parameters or count - 2 not in (28, len(PARAMETERS)):
        raise SourceError(
            f"{where}: the table has {count} columns and no heading. Start it with {example}."
        )
    return _Heading([_NAME, *list(PARAMETERS)[: count - 2], "seed"], separator, where)


def _check_distinct(heading: _Heading) -> None:
    counts = Counter(filter(None, heading.columns))
    if repeated := sorted(name for name, count in counts.items() if count > 1):
        raise SourceError(f"{heading.where}: these columns appear twice: {listing(repeated)}.")


def _check_ending(path: Path, text: list[str]) -> None:
    """A download can stop within a row's last number. Editors leave other files so."""
    before, last = (["", *line.split()][-1] for line in ["", *text][-2:])
    doubtful = text[-1][-1:].strip() and (len(last) < len(before) or not is_number_text(before))
    if doubtful and is_number_text(last) and path.name.startswith(_PREFIX):
        raise UnfinishedError(
            f"{path} has no line end after its last number, {last}, which may be incomplete. "
            "Download it again or, if it is whole, end the line."
        )


def _is_finite(word: str) -> bool:
    return is_number_text(word) and math.isfinite(float(word))


def _number(word: str, column: str, where: str) -> float:
    if not _is_finite(word):
        raise SourceError(f"{where}: {column} is {word[:40]!r}, not a number.")
    return float(word)


def apply_suite_corrections(row: ParameterRow, run: str, rules: Suite) -> ParameterRow:
    row = dict(row)
    for amplitude, name in rules.amplitudes.items():
        if amplitude in row:
            row.setdefault(name, row[amplitude] * PARAMETERS[name].fiducial)
    for erratum in rules.errata:
        if run.partition("_")[0] in erratum.sets and row.get(erratum.parameter) == erratum.listed:
            row[erratum.parameter] = erratum.actual
    return row
