"""The text files of Rockstar and Consistent-Trees: halo lists and trees."""

import math
import re
from collections.abc import Container
from pathlib import Path

import numpy as np

from camels_lake.errors import SourceError, UnfinishedError
from camels_lake.schema.halos import ROCKSTAR_FIELDS, rockstar_name
from camels_lake.schema.header import Attribute, Attributes, TableHeader
from camels_lake.sources.formats.large_text import TextHead, read_body, read_head
from camels_lake.sources.reader_output import TableFields

WHOLE_NUMBER = re.compile(r"[0-9]{1,19}")
_NUMBER = r"\s*([-+.\deE]+)"
_SCALE = rf"^a\s*={_NUMBER}"
_SIZE = rf"^(?:Full box size\s*=|Box size:){_NUMBER}"
_COSMOLOGY = {"Omega0": rf"^(?:Omega_M|Om)\s*={_NUMBER}", "HubbleParam": rf";\s*h0?\s*={_NUMBER}"}

# How a comment on units begins, and the unit that it must then give.
_USUAL_UNITS = {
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
    """An hlist, an out list or a tree file: its header, its columns in file order, its comments.

    The header's `a` is zero for a tree file. Columns bear the names that hlists give them.
    `keep` chooses among them.
    """
    head = read_head(path)
    dtypes, header, trees = _columns(path, head), _header(path, head), _tree_count(head)
    body = read_body(path, head.line_count + (trees is not None), dtypes, keep)
    if trees is not None and body.comments != trees:
        raise UnfinishedError(
            f"{path} is incomplete: line {head.line_count + 1} lists {trees:,} trees, but it holds "
            f"{body.comments:,}. Copy it again."
        )
    if header.a and np.any(np.asarray(body.columns.get("scale", header.a)) != header.a):
        raise SourceError(f"{path} has rows at other scale factors than its first, {header.a}.")
    columns, *comments = head.comments
    kept = {"columns": columns, "comments": "\n".join(comments)}
    return (
        header,
        body.columns,
        {key: Attribute.from_value(text.encode()) for key, text in kept.items()},
    )


def probe_rockstar_text(path: Path) -> TableHeader:
    """The header of `read_rockstar_text`, from the top of the file alone."""
    head = read_head(path)
    _columns(path, head)
    return _header(path, head)


def read_column_types(path: Path) -> dict[str, str]:
    return _columns(path, read_head(path))


def _columns(path: Path, head: TextHead) -> dict[str, str]:
    """The type of each column, under its canonical name."""
    dtypes: dict[str, str] = {}
    for index, word in enumerate(head.comments[0].split() if head.comments else []):
        name = rockstar_name(re.sub(r"\(\d+\)$", "", word))
        if name in ROCKSTAR_FIELDS:
            is_whole = ROCKSTAR_FIELDS[name].dtype == "int64"
        else:
            is_whole = bool(re.search("(_id|ID)$", name))
        # A list with another mass definition names it twice.
        dtypes[f"{name}_{index}" if name in dtypes else name] = "int64" if is_whole else "float64"
    if "id" not in dtypes:
        found = f"#{head.comments[0]}" if head.comments else " ".join(head.next_tokens)
        raise SourceError(
            f"{path}, line 1, should name Rockstar's columns, as `#ID DescID ...` or "
            f"`#scale(0) id(1) ...` do, but {f'begins {found[:40]!r}' if found else 'is empty'}. "
            "If its download failed, copy it again."
        )
    return dtypes


def _tree_count(head: TextHead) -> int | None:
    counted = head.comments[0].lower().startswith("scale") and len(head.next_tokens) == 1
    return (
        int(head.next_tokens[0])
        if counted and WHOLE_NUMBER.fullmatch(head.next_tokens[0])
        else None
    )


def _header(path: Path, head: TextHead) -> TableHeader:
    def stated(pattern: str) -> float:
        matches = (re.search(pattern, comment) for comment in head.comments[1:])
        return next((_positive(path, match[1], match.string) for match in matches if match), 0.0)

    _check_units(path, head.comments[1:])
    a = stated(_SCALE)
    if head.comments[0].lower().startswith("scale") and _tree_count(head) is None:
        named = re.match(r"hlist_(\d+\.\d+)", path.name)
        if first := head.next_tokens or (named and [named[1]]):
            a = _positive(path, first[0], f"the scale factor of line {head.line_count + 1}")
    cosmology = {name: value for name, pattern in _COSMOLOGY.items() if (value := stated(pattern))}
    return TableHeader(a, stated(_SIZE), cosmology)


def _positive(path: Path, word: str, where: str) -> float:
    try:
        value = float(word)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise SourceError(f"{path}: {where} needs a positive number, not {word[:40]!r}.")
    return value


def _check_units(path: Path, comments: list[str]) -> None:
    def bare(text: str) -> str:
        return re.sub(r"[\s(),]", "", text).lower()

    for comment in comments:
        for subject, unit in _USUAL_UNITS.items():
            if not re.match(subject, comment, re.IGNORECASE):
                continue
            given = re.search(r"(?: in |\(|size\W+[\d.]+ )(.+)", comment)
            if given and not bare(given[1]).startswith(bare(unit)):
                raise SourceError(
                    f"{path} says {comment[:100]!r}, but only Rockstar's usual unit, {unit}, can "
                    "be read. Use the file as Rockstar wrote it."
                )
