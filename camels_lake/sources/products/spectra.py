"""Finding and reading the release's published power spectra, such as `Pk_m_z=0.00.txt`.

These files have no header. Their mesh and box size, and whether they are complete, are inferred by
comparing their values of k with the bins of this package's own estimator.
"""

import math
import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from camels_lake import limits
from camels_lake.errors import SourceError, UnfinishedError, listing
from camels_lake.kernels.spectra.modes import bin_count, mode_bins
from camels_lake.schema.header import TableHeader
from camels_lake.schema.outputs import INITIAL_REDSHIFT
from camels_lake.sources.files import FileSet, SourceFolder
from camels_lake.sources.formats.small_text import read_numbers
from camels_lake.sources.reader_output import TableFields, TableSet

_NAME = re.compile(r"Pk_(?P<letter>m|c|g|s|bh)_z=(?P<z>\d+\.\d\d)\.txt(\.gz)?")
_MAX_ROWS = bin_count(limits.MESH.most)
_ROUNDING = 2e-6  # the relative error of k, if it was saved with seven digits


def find_spectra(folder: SourceFolder, run: object) -> list[FileSet]:
    """Return the spectrum files in a folder, as one set for each redshift.

    A plain file is preferred to its gzipped copy. The spectra of the initial conditions are left
    out, since they belong to no output.
    """
    outputs: dict[str, dict[str, Path]] = defaultdict(dict)
    for name in folder.entries:
        if (match := _NAME.fullmatch(name)) and float(match["z"]) != INITIAL_REDSHIFT:
            outputs[match["z"]].setdefault(match["letter"], folder.path / name)
    return [
        folder.file_set(paths.values(), named_a=1 / (1 + float(z))) for z, paths in outputs.items()
    ]


def probe_spectra(files: FileSet) -> TableHeader:
    """Return a header with the scale factor that the files' names give, without opening them."""
    return TableHeader(files.named_a)


def read_spectra(files: FileSet) -> TableSet:
    """Read one redshift's spectra into a table of `k` and `power` for each species.

    The tables are named by the files' letters, such as "m". The header has the box size, and in
    `totals` the mesh size, both inferred from k. The file of an absent species may be all NaN,
    and then shows no box size. Raises `SourceError` if a file is incomplete, or the files differ in
    their mesh.
    """
    tables: dict[str, TableFields] = {}
    meshes, absent = {}, []
    for path in files.paths:
        values, is_truncated = read_numbers(path, titled=True)
        if is_truncated:
            raise UnfinishedError(f"{path} ends within a line. Download it again.")
        if values.shape[1] != 2:
            raise SourceError(f"{path} has {values.shape[1]} columns, not the two of k and P(k).")
        if np.isnan(values).all():
            absent.append(path)
            continue
        meshes[path.name] = _infer_mesh_and_box_size(path, values[:, 0])
        tables[path.name.split("_")[1]] = {"k": values[:, 0], "power": values[:, 1]}
    if len(set(meshes.values())) > 1:
        descriptions = listing(
            f"{name}: {n}^3 in {size:g} Mpc/h" for name, (n, size) in meshes.items()
        )
        raise SourceError(
            f"The spectra in {files.paths[0].parent} differ in their mesh: {descriptions}."
        )
    mesh, size = next(iter(meshes.values()), (_even_mesh(len(values)), 0.0))
    for path in absent:  # However many rows of NaN it has, it gets one for each bin.
        tables[path.name.split("_")[1]] = dict.fromkeys(
            ("k", "power"), np.full(bin_count(mesh), np.nan)
        )
    return TableSet(TableHeader(files.named_a, size, totals=(mesh,)), tables)


def _even_mesh(rows: int) -> int:
    """Return the only even mesh size whose spectrum could have this many bins."""
    return 2 * math.ceil(rows / math.sqrt(3))


def _infer_mesh_and_box_size(path: Path, k: np.ndarray) -> tuple[int, float]:
    """Return the mesh size and the box's side in Mpc/h whose spectrum has exactly these bins of k.

    The number of rows gives half the mesh size, and the last values of k show whether that size is
    odd. Raises `UnfinishedError` if no mesh fits, as when the file was cut short.
    """
    even = _even_mesh(len(k))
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
