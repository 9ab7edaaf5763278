"""Read the power spectra, maps and grids that the release publishes, as plain arrays."""

from collections.abc import Sequence

import numpy as np

from camels_lake.box.reader import BoxReader, open_manifests
from camels_lake.kernels.spectra.modes import bin_count
from camels_lake.schema.products import PRODUCTS
from camels_lake.store.stored_products import NO_TABLE
from camels_lake.store.tables.table_stack import TableStack, common_value


class SpectrumFiles:
    """The power spectra that the release publishes for one box.

    `Box.spectrum_files` makes one from the lake's index, and `cl.box.read_spectra` reads them.

    Attributes
    ----------
    letters : set of str
        The species that have a file, as the file names spell them: "m" in `Pk_m` is all matter,
        and "g", "c", "s" and "bh" are gas, dark matter, stars and black holes.

    Examples
    --------
    >>> _ = cl.ingest("CAMELS", "pk-lake", run="CV_0", z=0, products="pk", progress=False)
    >>> box = cl.open_lake("pk-lake").box()
    >>> box.spectrum_files().mesh > 0
    True
    """

    def __init__(self, reader: BoxReader) -> None:
        """Find in the lake's index which species have a spectrum.

        Raises a MissingDataError if the published spectra were not ingested.
        """
        self._reader = reader
        rows = zip(PRODUCTS["pk"].tables, reader.row_counts("pk"), strict=False)
        self.letters = {letter for letter, count in rows if count != NO_TABLE}

    @property
    def mesh(self) -> int:
        """The number of cells per side of the mesh on which the spectra were measured."""
        self._reader.record_dependency("pk/")
        return self._reader.table_manifest("pk").header.totals[0]

    @property
    def size(self) -> float:
        """The side of the box that the spectra's wavenumbers imply, in comoving Mpc/h."""
        self._reader.record_dependency("pk/")
        # Files that are all NaN imply none, and so fit any box.
        return self._reader.table_manifest("pk").header.size or self._reader.size


def read_spectra(
    files: Sequence[SpectrumFiles], letters: Sequence[Sequence[str | None]]
) -> np.ndarray:
    """Read the published power spectra of several boxes that have the same mesh.

    Parameters
    ----------
    files
        The result of `Box.spectrum_files` for each box.
    letters
        For each box, the file to read for each species: one of its `letters`, or None for NaN.

    Returns
    -------
    numpy.ndarray
        P(k) in (comoving Mpc/h)^3, over (box, species, k).

    Examples
    --------
    >>> _ = cl.ingest("CAMELS", "pk-lake", run="CV_0", z=0, products="pk", progress=False)
    >>> box = cl.open_lake("pk-lake").box()
    >>> cl.box.read_spectra([box.spectrum_files()], [["m", "g"]]).shape[:2]
    (1, 2)
    """
    readers = [box_files._reader for box_files in files]
    is_slow = open_manifests(readers, "pk")
    bins = bin_count(common_value([box_files.mesh for box_files in files]))
    power = np.full((len(files), len(letters[0]), bins), np.nan)
    for column, species_letters in enumerate(zip(*letters, strict=True)):
        tables = {
            row: readers[row].table_reader("pk", letter, ["power"])
            for row, letter in enumerate(species_letters)
            if letter
        }
        if tables:
            values = TableStack(list(tables.values()), is_slow=is_slow).field("power").read()
            power[list(tables), column] = values.reshape(len(tables), bins)
    return power


class MapFiles:
    """One box's maps from the CAMELS Multifield Dataset, to be read as plain arrays.

    `Box.map_files` makes one, and reads no pixels.

    Attributes
    ----------
    slabs : int
        The number of maps along each axis.
    pixels : int
        The number of pixels per side of each map.

    Examples
    --------
    >>> _ = cl.ingest("CAMELS", "cmd-lake", run="CV_0", z=0, products="cmd", progress=False)
    >>> box = cl.open_lake("cmd-lake").box()
    >>> box.map_files().slabs
    10
    """

    def __init__(self, reader: BoxReader) -> None:
        """Read the number and size of the maps from their manifest, and record that dependency.

        Raises a MissingDataError if the maps were not ingested.
        """
        self._reader = reader
        self.slabs, self.pixels = reader.table_manifest("cmd").header.totals
        reader.record_dependency("cmd/")

    @property
    def names(self) -> list[str]:
        """The names of the map fields that the source had, such as "Mgas"."""
        return list(self._reader.table_reader("cmd", "maps", [""]).table.source_fields)

    def dtype(self, name: str) -> np.dtype | None:
        """Return the dtype of a field's pixels, without reading them.

        Parameters
        ----------
        name
            The name of a map field, such as "Mgas".

        Returns
        -------
        numpy.dtype or None
            The dtype, or None if the source had no file of the field.

        Examples
        --------
        >>> _ = cl.ingest("CAMELS", "cmd-lake", run="CV_0", z=0, products="cmd", progress=False)
        >>> box = cl.open_lake("cmd-lake").box()
        >>> box.map_files().dtype("Mgas")
        dtype('float32')
        """
        fields = self._reader.table_reader("cmd", "maps", [name]).table.fields
        return np.dtype(fields[name].dtype) if name in fields else None

    def read(self, name: str, axis: int) -> np.ndarray:
        """Read the maps of one field that are projected along one axis.

        Parameters
        ----------
        name
            The name of a map field, such as "Mgas".
        axis
            The axis of projection: 0, 1 or 2 for x, y or z.

        Returns
        -------
        numpy.ndarray
            The published values, unconverted, over (slab, u, v), where u and v are the pixels.

        Examples
        --------
        >>> _ = cl.ingest("CAMELS", "cmd-lake", run="CV_0", z=0, products="cmd", progress=False)
        >>> box = cl.open_lake("cmd-lake").box()
        >>> files = box.map_files()
        >>> files.read("Mgas", 2).shape == (files.slabs, files.pixels, files.pixels)
        True
        """
        length = self.slabs * self.pixels**2
        rows = slice(axis * length, (axis + 1) * length)
        values = self._reader.table_reader("cmd", "maps", [name]).read(name, rows)
        return values.reshape(self.slabs, self.pixels, self.pixels)


class GridFiles:
    """One box's 3D grids from the CAMELS Multifield Dataset, to be read as plain arrays.

    `Box.grid_files` makes one, and reads no voxels.

    Attributes
    ----------
    sides : tuple of int
        The number of voxels per side of each size of grid that was ingested, smallest first.

    Examples
    --------
    >>> _ = cl.ingest("CAMELS", "grid-lake", run="CV_0", products="cmd_grids", progress=False)
    >>> box = cl.open_lake("grid-lake").sel(z=0).box()
    >>> len(box.grid_files().sides)
    1
    """

    def __init__(self, reader: BoxReader) -> None:
        """Read the sizes of the grids from their manifest, and record that dependency.

        Raises a MissingDataError if the grids were not ingested.
        """
        self._reader = reader
        self.sides = reader.table_manifest("cmd_grids").header.totals
        reader.record_dependency("cmd_grids/")

    def names(self, side: int) -> list[str]:
        """Return the names of the fields of which the source had a grid of one size.

        :meta private:
        """
        return list(self._reader.table_reader("cmd_grids", str(side), [""]).table.source_fields)

    def dtype(self, name: str, side: int) -> np.dtype:
        """Return the dtype of one of those grids. Raise a MissingDataError if it was not ingested.

        :meta private:
        """
        table = self._reader.table_reader("cmd_grids", str(side), [name]).table
        return np.dtype(table.fields[name].dtype)

    def dtypes(self, side: int) -> dict[str, np.dtype]:
        """Return the fields that have a grid of one size, without reading them.

        Parameters
        ----------
        side
            The number of voxels per side, which is one of `sides`.

        Returns
        -------
        dict
            The dtype of each field, by its name, such as "Mgas".

        Examples
        --------
        >>> _ = cl.ingest("CAMELS", "grid-lake", run="CV_0", products="cmd_grids", progress=False)
        >>> box = cl.open_lake("grid-lake").sel(z=0).box()
        >>> files = box.grid_files()
        >>> files.dtypes(files.sides[0])["Mgas"]
        dtype('float32')
        """
        return {name: self.dtype(name, side) for name in self.names(side)}

    def read(self, name: str, side: int) -> np.ndarray:
        """Read the grid of one field.

        Parameters
        ----------
        name
            The name of a field, such as "Mgas".
        side
            The number of voxels per side, which is one of `sides`.

        Returns
        -------
        numpy.ndarray
            The published values, unconverted, over (x, y, z).

        Examples
        --------
        >>> _ = cl.ingest("CAMELS", "grid-lake", run="CV_0", products="cmd_grids", progress=False)
        >>> box = cl.open_lake("grid-lake").sel(z=0).box()
        >>> files = box.grid_files()
        >>> files.read("Mgas", files.sides[0]).ndim
        3
        """
        table = self._reader.table_reader("cmd_grids", str(side), [name])
        return table.read(name).reshape(side, side, side)
