"""Parse the text files of Rockstar and Consistent-Trees: out lists, hlists and tree files."""

import math
import re
from collections.abc import Container
from pathlib import Path

import numpy as np

from camels_lake.errors import SourceError, UnfinishedError
from camels_lake.schema.halos import ROCKSTAR_FIELDS, rockstar_name
from camels_lake.schema.header import Attribute, Attributes, TableHeader, curved_cosmology
from camels_lake.sources.cosmology_limits import check_cosmology
from camels_lake.sources.filesystem import DISK, FileSystem
from camels_lake.sources.formats.large_text import TextHead, read_body, read_head
from camels_lake.sources.reader_output import TableFields

WHOLE_NUMBER = re.compile(r"[0-9]{1,19}")
_NUMBER = r"\s*([-+.\deE]+)"
_SCALE_FACTOR_PATTERN = rf"^a\s*={_NUMBER}"
_BOX_SIZE_PATTERN = rf"^(?:Full box size\s*=|Box size:){_NUMBER}"
_VACUUM_PATTERN = r";\s*(?:Omega_L|Ol)\s*=\s*(-?\d+\.?\d*)\s*;"  # it may be zero
_COSMOLOGY_PATTERNS = {
    "Omega0": rf"^(?:Omega_M|Om)\s*={_NUMBER}",
    "HubbleParam": rf";\s*h0?\s*={_NUMBER}",
}

# How a comment on units begins, and the unit that it must then give.
_EXPECTED_UNITS = {
    "Units: Masses|Mvir:": "Msun/h",
    "Units: Positions|X/Y/Z:": "Mpc/h comoving",
    "Units: Velocities|VX/VY/VZ:|Vmax:|Vrms:": "km/s physical",
    "Units: (Halo Distances|Radii)|Rvir:|Rs:": "kpc/h comoving",
    "Units: Angular Momenta|JX/JY/JZ:": "(Msun/h) * (Mpc/h) * km/s physical",
    "Box size:|Full box size": "Mpc/h",
}


def read_rockstar_text(
    path: Path, keep: Container[str] | None = None
) -> tuple[TableHeader, TableFields, Attributes]:
    """Return the header, the columns in file order, and the comments of a halo list or tree file.

    The header's `a` is zero for a tree file. Columns get the names that hlists use. If `keep` is
    given, only the columns named in it are returned. The comments are the attributes "columns" (the
    first line) and "comments" (the rest). Raises `SourceError` if a tree file has another number of
    trees than it states, or a list's rows differ in scale factor.
    """
    head = read_head(path)
    dtypes = _parse_column_types(path, head)
    header = _parse_header(path, head)
    tree_count = _tree_count(head)
    body = read_body(path, head.line_count + (tree_count is not None), dtypes, keep)
    if tree_count is not None and body.comments != tree_count:
        raise UnfinishedError(
            f"{path} is incomplete: line {head.line_count + 1} lists {tree_count:,} trees, "
            f"but it holds {body.comments:,}. Copy it again."
        )
    if header.a and np.any(np.asarray(body.columns.get("scale", header.a)) != header.a):
        raise SourceError(f"{path} has rows at other scale factors than its first, {header.a}.")
    heading, *comments = head.comments
    texts = {"columns": heading, "comments": "\n".join(comments)}
    return (
        header,
        body.columns,
        {key: Attribute.from_value(text.encode()) for key, text in texts.items()},
    )


def kind_of_text(path: Path, filesystem: FileSystem) -> str | None:
    """Return "out", "hlist" or "tree" from the top of a file, or None if it is not Rockstar's."""
    try:
        head = read_head(path, filesystem)
        _parse_column_types(path, head)
    except SourceError:
        return None
    if _tree_count(head) is not None:
        return "tree"
    return "hlist" if head.comments[0].lower().startswith("scale") else "out"


def probe_rockstar_text(path: Path, filesystem: FileSystem = DISK) -> TableHeader:
    """Return the scale factor, box size and cosmology, reading only the top of the file."""
    head = read_head(path, filesystem)
    _parse_column_types(path, head)  # This refuses a file that is not Rockstar's.
    return _parse_header(path, head)


def read_column_types(path: Path) -> dict[str, str]:
    """Return "int64" or "float64" for each column of a file, reading only its top."""
    return _parse_column_types(path, read_head(path))


def _parse_column_types(path: Path, head: TextHead) -> dict[str, str]:
    """Return the dtype of each column that the first line names, by canonical name.

    A repeated name gets its column's index appended. Raises `SourceError` if there is no ID column,
    since the file is then not Rockstar's.
    """
    dtypes: dict[str, str] = {}
    for index, token in enumerate(head.comments[0].split() if head.comments else []):
        name = rockstar_name(re.sub(r"\(\d+\)$", "", token))
        if name in ROCKSTAR_FIELDS:
            is_integer = ROCKSTAR_FIELDS[name].dtype == "int64"
        else:
            is_integer = bool(re.search("(_id|ID)$", name))
        # A list with another mass definition names it twice.
        dtypes[f"{name}_{index}" if name in dtypes else name] = "int64" if is_integer else "float64"
    if "id" not in dtypes:
        first_line = f"#{head.comments[0]}" if head.comments else " ".join(head.next_tokens)
        actual = f"begins {first_line[:40]!r}" if first_line else "is empty"
        raise SourceError(
            f"{path}, line 1, should name Rockstar's columns, as `#ID DescID ...` or "
            f"`#scale(0) id(1) ...` do, but {actual}. If its download failed, copy it again."
        )
    return dtypes


def _tree_count(head: TextHead) -> int | None:
    """Return the number of trees that a tree file states after its comments, or else None."""
    tokens = head.next_tokens
    starts_with_scale = head.comments[0].lower().startswith("scale")
    if starts_with_scale and len(tokens) == 1 and WHOLE_NUMBER.fullmatch(tokens[0]):
        return int(tokens[0])
    return None


def _parse_header(path: Path, head: TextHead) -> TableHeader:
    """Return the scale factor, box size and cosmology that the top of a file states.

    An hlist's scale factor comes from its first row or, if it has no rows, from its name. What is
    not stated is zero or left out. Units other than Rockstar's usual ones raise `SourceError`.
    """

    def stated(pattern: str) -> float:
        """Return the number in the first comment that matches, or 0 if none does.

        A number that is not positive raises `SourceError`.
        """
        for comment in head.comments[1:]:
            if match := re.search(pattern, comment):
                return _parse_positive(path, match[1], comment)
        return 0.0

    _check_units(path, head.comments[1:])
    a = stated(_SCALE_FACTOR_PATTERN)
    is_hlist = head.comments[0].lower().startswith("scale") and _tree_count(head) is None
    if is_hlist:
        description = f"the scale factor of line {head.line_count + 1}"
        if head.next_tokens:
            a = _parse_positive(path, head.next_tokens[0], description)
        elif match := re.match(r"hlist_(\d+\.\d+)", path.name):
            a = _parse_positive(path, match[1], description)
    values = {name: stated(pattern) for name, pattern in _COSMOLOGY_PATTERNS.items()}
    cosmology = {name: value for name, value in values.items() if value}
    vacuum = re.search(_VACUUM_PATTERN, "\n".join(head.comments))
    if vacuum and "Omega0" in cosmology:
        cosmology |= curved_cosmology(cosmology["Omega0"], float(vacuum[1]))
    check_cosmology(path, cosmology, a)
    return TableHeader(a, stated(_BOX_SIZE_PATTERN), cosmology)


def _parse_positive(path: Path, token: str, description: str) -> float:
    """Return a token as a positive finite float, or raise `SourceError` with its `description`."""
    try:
        value = float(token)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise SourceError(f"{path}: {description} needs a positive number, not {token[:40]!r}.")
    return value


def _check_units(path: Path, comments: list[str]) -> None:
    """Raise `SourceError` if a comment states another unit than Rockstar's usual one."""

    def normalise(text: str) -> str:
        """Return text in lower case, without whitespace, parentheses or commas."""
        return re.sub(r"[\s(),]", "", text).lower()

    for comment in comments:
        for subject, unit in _EXPECTED_UNITS.items():
            if not re.match(subject, comment, re.IGNORECASE):
                continue
            stated_unit = re.search(r"(?: in |\(|size\W+[\d.]+ )(.+)", comment)
            if stated_unit and not normalise(stated_unit[1]).startswith(normalise(unit)):
                raise SourceError(
                    f"{path} says {comment[:100]!r}, but only Rockstar's usual unit, {unit}, can "
                    "be read. Use the file as Rockstar wrote it."
                )
