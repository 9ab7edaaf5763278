"""Reading the release's spectra, which only the estimator's own bins can show to be whole."""

import math
import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from camels_lake import limits
from camels_lake.errors import SourceError, UnfinishedError, listing
from camels_lake.kernels.spectra.modes import bin_count, mode_bins
from camels_lake.schema.header import TableHeader
from camels_lake.sources.files import FileSet, list_folder
from camels_lake.sources.formats.small_text import read_numbers
from camels_lake.sources.reader_output import TableFields, TableSet

_NAME = re.compile(r"Pk_(?P<letter>m|c|g|s|bh)_z=(?P<z>\d+\.\d\d)\.txt(\.gz)?")
_MAX_ROWS = bin_count(limits.MESH.most)
_ROUNDING = 2e-6  # of k, if it was saved with seven digits


def find_spectra(folder: Path, run: object) -> list[FileSet]:
    """The files of each redshift. Of a plain file and its gzipped copy, the plain one."""
    outputs: dict[str, dict[str, Path]] = defaultdict(dict)
    for entry in list_folder(folder):
        if match := _NAME.fullmatch(entry.name):
            outputs[match["z"]].setdefault(match["letter"], Path(entry))
    return [FileSet(tuple(paths.values()), stem=z) for z, paths in outputs.items()]


def probe_spectra(files: FileSet) -> TableHeader:
    return TableHeader(1 / (1 + float(files.stem)))


def read_spectra(files: FileSet) -> TableSet:
    """A table for each species. The header's `totals` is the mesh."""
    tables: dict[str, TableFields] = {}
    meshes = {}
    for path in files.paths:
        values, cut = read_numbers(path, titled=True)
        if cut:
            raise UnfinishedError(f"{path} ends within a line. Download it again.")
        if values.shape[1] != 2:
            raise SourceError(f"{path} has {values.shape[1]} columns, not the two of k and P(k).")
        meshes[path.name] = _infer_mesh_and_box_size(path, values[:, 0])
        tables[path.name.split("_")[1]] = {"k": values[:, 0], "power": values[:, 1]}
    if len(set(meshes.values())) > 1:
        found = listing(f"{name}: {n}^3 in {size:g} Mpc/h" for name, (n, size) in meshes.items())
        raise SourceError(f"The spectra in {files.paths[0].parent} differ in their mesh: {found}.")
    mesh, size = meshes[files.paths[0].name]
    return TableSet(TableHeader(probe_spectra(files).a, size, totals=(mesh,)), tables)


def _infer_mesh_and_box_size(path: Path, k: np.ndarray) -> tuple[int, float]:
    """The rows give half the mesh, and the last values of k whether it is odd, or was cut."""
    even = 2 * math.ceil(len(k) / math.sqrt(3))
    # One row alone would fit the smallest mesh, whatever its k.
    if 1 < len(k) == bin_count(even) <= _MAX_ROWS and ((k > 1e-9) & (k < 1e9)).all():
        for mesh in (even, even + 1):
            n = mode_bins(mesh).mean_n
            if np.allclose(k / k[0], n / n[0], rtol=_ROUNDING, atol=0):
                size = 2 * np.pi * n[0] / k[0]
                return mesh, float(f"{size:.6g}")
    raise UnfinishedError(
        f"{path}: its {len(k):,} values of k are not the bins of any mesh, as after an unfinished "
        "download. The release has 443 for 25 Mpc/h, and 886 for 50 Mpc/h."
    )
