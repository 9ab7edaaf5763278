"""The release's own spectra and maps, as plain arrays."""

from collections.abc import Sequence

import numpy as np

from camels_lake.box.catalogs.catalog import open_manifests
from camels_lake.box.reader import BoxReader
from camels_lake.kernels.spectra.modes import bin_count
from camels_lake.schema.products import PRODUCTS
from camels_lake.store.stored_products import NO_TABLE
from camels_lake.store.tables.table_stack import TableStack, common_value


class SpectrumFiles:
    """The published spectra of one box. `Box.spectrum_files` makes one, from the index alone.

    `letters` are those of the species that have a file, as in `Pk_m`.
    """

    def __init__(self, stored: BoxReader) -> None:
        self._reader = stored
        rows = zip(PRODUCTS["pk"].tables, stored.row_counts("pk"), strict=False)
        self.letters = {letter for letter, count in rows if count != NO_TABLE}

    @property
    def mesh(self) -> int:
        """The cells per side with which they were measured."""
        self._reader.record_dependency("pk/")
        return self._reader.table_manifest("pk").header.totals[0]

    @property
    def size(self) -> float:
        """The side of the box that their wavenumbers imply, in comoving Mpc/h."""
        self._reader.record_dependency("pk/")
        return self._reader.table_manifest("pk").header.size


def read_spectra(
    files: Sequence[SpectrumFiles], letters: Sequence[Sequence[str | None]]
) -> np.ndarray:
    """Read P(k) in (Mpc/h)^3 over (box, species, k), from boxes that have the same mesh.

    `letters` names the file for each box and species. None gives NaN.
    """
    readers = [each._reader for each in files]
    is_slow = open_manifests(readers, "pk")
    bins = bin_count(common_value([each.mesh for each in files]))
    power = np.full((len(files), len(letters[0]), bins), np.nan)
    for column, of_species in enumerate(zip(*letters, strict=True)):
        sheets = {
            row: readers[row].table_reader("pk", letter, ["power"])
            for row, letter in enumerate(of_species)
            if letter
        }
        if sheets:
            values = TableStack(list(sheets.values()), is_slow=is_slow).field("power").read()
            power[list(sheets), column] = values.reshape(len(sheets), bins)
    return power


class MapFiles:
    """The maps of one box in the CAMELS Multifield Dataset. `Box.map_files` makes one.

    Attributes
    ----------
    slabs, pixels
        How many maps there are along each axis, and the pixels per side of each.
    """

    def __init__(self, stored: BoxReader) -> None:
        self._reader = stored
        self.slabs, self.pixels = stored.table_manifest("cmd").header.totals
        stored.record_dependency("cmd/")

    @property
    def names(self) -> list[str]:
        """The fields that were ingested."""
        return list(self._reader.table_reader("cmd", "maps", [""]).table.fields)

    def dtype(self, name: str) -> np.dtype | None:
        """Return the type of a field's pixels, or None if it was not ingested."""
        fields = self._reader.table_reader("cmd", "maps", [name]).table.fields
        return np.dtype(fields[name].dtype) if name in fields else None

    def read(self, name: str, axis: int) -> np.ndarray:
        """Read a field over (slab, u, v), along the axis 0, 1 or 2."""
        length = self.slabs * self.pixels**2
        rows = slice(axis * length, (axis + 1) * length)
        values = self._reader.table_reader("cmd", "maps", [name]).read(name, rows)
        return values.reshape(self.slabs, self.pixels, self.pixels)
