"""Find and read a run's log of its star-formation rate, `sfr.txt`."""

from camels_lake.errors import SourceError
from camels_lake.schema.header import Attribute, TableHeader
from camels_lake.sources.files import FileSet, SourceFolder
from camels_lake.sources.formats.small_text import read_numbers
from camels_lake.sources.reader_output import TableFields, TableSet

_AREPO_COLUMNS = "a", "expected_mass", "sfr", "step_rate", "formed_mass", "cumulative_mass"
_COMMON_COLUMNS = {0: "a", 2: "sfr"}  # These mean the same in every simulation code's log.


def find_logs(folder: SourceFolder, run: object) -> list[FileSet]:
    """Return a file set for each `sfr.txt[.gz]` in a run's folder or in its `extra_files`."""
    extra_files = folder.subfolder("extra_files") if "extra_files" in folder.entries else None
    return [
        parent.file_set([parent.path / name])
        for parent in filter(None, (extra_files, folder))
        for name in ("sfr.txt", "sfr.txt.gz")
        if name in parent.entries
    ]


def probe_log(files: FileSet) -> TableHeader:
    """Return an empty header, since a log states no single time, box size or cosmology."""
    return TableHeader()


def read_log(files: FileSet) -> TableSet:
    """Read a star-formation log into the table `steps`, which has a row for each time step.

    Arepo's six columns are all named. In other logs only `a` and `sfr` are, and the rest are
    `column_N`. A cut-off last line is kept as an attribute, with a note. A file that is no such log
    raises `SourceError`.
    """
    [path] = files.paths
    values, cut_line = read_numbers(path, titled=True, is_log=True)
    width = values.shape[1]
    if width <= max(_COMMON_COLUMNS) or not (values[:, 0] > 0).all():
        raise SourceError(
            f"{path} is not a star-formation log, whose first column is the scale factor and "
            "whose third is the rate."
        )
    column_names = (
        dict(enumerate(_AREPO_COLUMNS)) if width == len(_AREPO_COLUMNS) else _COMMON_COLUMNS
    )
    fields: TableFields = {column_names.get(n, f"column_{n}"): values[:, n] for n in range(width)}
    log = TableSet(TableHeader(), {"steps": fields})
    if cut_line:
        log.attributes["steps"] = {"unfinished_line": Attribute.from_value(cut_line)}
        log.notes.append(f"{path} ends in an unfinished line, which is kept as text, not as a row.")
    return log
