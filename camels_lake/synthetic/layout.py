"""The paths of a synthetic archive's files, which follow the release's layout."""

import itertools
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from camels_lake.errors import UsageError
from camels_lake.schema.suites import RELEASE, nbody_name
from camels_lake.schema.twins import twin_candidates
from camels_lake.synthetic.parameters import set_of_run

SUITE = "IllustrisTNG"
TWIN_SUITE = nbody_name(SUITE)

PRODUCT_FOLDERS = {
    "snapshot": "Sims",
    "subfind": "FOF_Subfind",
    "sublink": "SubLink",
    "sublink_gal": "SubLink_gal",
    "rockstar": "Rockstar",
    "consistent_trees": "Rockstar",
    "sfr": "Sims",
    "pk": "Pk",
    "photometry": "Photometry",
    "cmd": "CMD/2D_maps",
    "cmd_grids": "CMD/3D_grids",
}

_MARKER_FILE = "SYNTHETIC.txt"
_FILE_AND_FOLDER_PREFIXES = {"snapshot": ("snapshot", "snapdir"), "subfind": ("groups", "groups")}


@dataclass(frozen=True)
class ArchiveLayout:
    """The paths of one volume's files in the synthetic archive at `root`."""

    root: Path
    volume: str

    def mark_as_synthetic(self) -> None:
        """Create `root` with its marker file, or raise `UsageError` if it may contain real data.

        Synthetic files have the release's own names, so they would overwrite a real copy of it.
        """
        volumes = itertools.product(PRODUCT_FOLDERS.values(), (SUITE, TWIN_SUITE), [self.volume])
        for folder in [self.root.joinpath(*parts) for parts in (*volumes, ["CMD"])]:
            if folder.exists() and not (self.root / _MARKER_FILE).exists():
                raise UsageError(
                    f"{folder} exists and may hold real data, since {self.root} has no "
                    f"{_MARKER_FILE}. Write the synthetic archive to another folder."
                )
        self.root.mkdir(parents=True, exist_ok=True)
        (self.root / _MARKER_FILE).write_text(
            "Made up by camels_lake.synthetic; not CAMELS data.\n"
        )

    def parameter_table_path(self, set_name: str) -> Path:
        """Return the path of a set's parameter table."""
        name = f"CosmoAstroSeed_{SUITE}_{self.volume}_{set_name}.txt"
        return self.root / "Sims" / SUITE / self.volume / set_name / name

    def photometry_path(self, run: str) -> Path:
        """Return the path of a run's photometry, which lies in the folder of its set."""
        return self.run_folder("photometry", SUITE, run).with_name(f"{SUITE}_{run}_photometry.hdf5")

    def run_folder(self, product: str, suite: str, run: str) -> Path:
        """Return the folder of one product of one run."""
        return self.root / PRODUCT_FOLDERS[product] / suite / self.volume / set_of_run(run) / run

    def prepare_piece_paths(
        self, product: str, suite: str, run: str, number: int, count: int
    ) -> list[Path]:
        """Return the paths for the `count` pieces of a snapshot or a catalog, ready for writing.

        Any earlier version of output `number` is deleted, and the pieces' folder is created.
        """
        folder = self.run_folder(product, suite, run)
        stem, subfolder_name = (
            f"{prefix}_{number:03}" for prefix in _FILE_AND_FOLDER_PREFIXES[product]
        )
        single_file, subfolder = folder / f"{stem}.hdf5", folder / subfolder_name
        for old_file in [single_file, *subfolder.glob(f"{stem}.*.hdf5")]:
            old_file.unlink(missing_ok=True)
        with suppress(OSError):  # The subfolder may be absent, or contain other files.
            subfolder.rmdir()
        paths = (
            [single_file]
            if count == 1
            else [subfolder / f"{stem}.{piece}.hdf5" for piece in range(count)]
        )
        paths[0].parent.mkdir(parents=True, exist_ok=True)
        return paths


def twin_of_run(run: str) -> str:
    """Return the name of a run's N-body twin. 1P runs that vary astrophysics share one twin."""
    return twin_candidates(run, set_of_run(run), [RELEASE.one_parameter.fiducial])[0]
