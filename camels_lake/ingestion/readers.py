"""How each product but the snapshot is found and read."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from camels_lake.ingestion import spectra
from camels_lake.ingestion.forests import read_forest
from camels_lake.schema.header import TableHeader
from camels_lake.sources import cmd, consistent_trees, rockstar_outputs, sfr, subfind, sublink
from camels_lake.sources.files import Files
from camels_lake.sources.tabular import Tabular


class Reader(NamedTuple):
    find: Callable[[Path, tuple[str, str, str]], list[Files]]  # in one folder of a run, by its key
    probe: Callable[[Files], TableHeader]  # reads next to nothing
    read: Callable[[Files], Tabular]


READERS = {
    "pk": Reader(spectra.find_spectra, spectra.probe_spectra, spectra.read_spectra),
    "cmd": Reader(cmd.find_maps, cmd.probe_maps, cmd.read_maps),
    "sfr": Reader(sfr.find_logs, sfr.probe_log, sfr.read_log),
    "rockstar": Reader(
        rockstar_outputs.find_outputs, rockstar_outputs.probe_output, rockstar_outputs.read_output
    ),
    "subfind": Reader(subfind.find_catalogs, subfind.probe_catalog, subfind.read_catalog),
    **{
        product: Reader(
            partial(sublink.find_trees, product),
            sublink.probe_trees,
            partial(read_forest, sublink.read_trees),
        )
        for product in ("sublink", "sublink_gal")
    },
    "consistent_trees": Reader(
        consistent_trees.find_trees,
        consistent_trees.probe_trees,
        partial(read_forest, consistent_trees.read_trees),
    ),
}
