"""How each product but the snapshot is found and read."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from camels_lake.schema.header import TableHeader
from camels_lake.sources import subfind
from camels_lake.sources.files import Files
from camels_lake.sources.tabular import Tabular


class Reader(NamedTuple):
    find: Callable[[Path, tuple[str, str, str]], list[Files]]  # in one folder of a run, by its key
    probe: Callable[[Files], TableHeader]  # reads next to nothing
    read: Callable[[Files], Tabular]


READERS = {
    "subfind": Reader(subfind.find_catalogs, subfind.probe_catalog, subfind.read_catalog),
}
