"""A run's log of star formation."""

import os
from pathlib import Path

from camels_lake.errors import SourceError
from camels_lake.schema.header import Attribute, TableHeader
from camels_lake.sources.files import FileSet
from camels_lake.sources.formats.small_text import read_numbers
from camels_lake.sources.reader_output import TableFields, TableSet

_AREPO = "a", "expected_mass", "sfr", "step_rate", "formed_mass", "cumulative_mass"
_OF_EVERY_CODE = {0: "a", 2: "sfr"}


def find_logs(folder: Path, run: object) -> list[FileSet]:
    names = ("sfr.txt", "sfr.txt.gz")
    paths = (place / name for place in (folder / "extra_files", folder) for name in names)
    return [FileSet((path,)) for path in paths if os.path.lexists(path)]


def probe_log(files: FileSet) -> TableHeader:
    return TableHeader()


def read_log(files: FileSet) -> TableSet:
    [path] = files.paths
    values, cut = read_numbers(path, titled=True)
    width = values.shape[1]
    if width <= max(_OF_EVERY_CODE) or not (values[:, 0] > 0).all():
        raise SourceError(
            f"{path} is not a star-formation log, whose first column is the scale factor and "
            "whose third is the rate."
        )
    known = dict(enumerate(_AREPO)) if width == len(_AREPO) else _OF_EVERY_CODE
    fields: TableFields = {known.get(n, f"column_{n}"): values[:, n] for n in range(width)}
    log = TableSet(TableHeader(), {"steps": fields})
    if cut:
        log.attributes["steps"] = {"unfinished_line": Attribute.from_value(cut)}
        log.notes.append(f"{path} ends in an unfinished line, which is kept as text, not as a row.")
    return log
