"""The paths of a synthetic archive's files, which follow the release's layout."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from camels_lake.errors import UsageError
from camels_lake.synthetic.run_sets import EAGLE, SAM, SIMBA, RunSet

PRODUCT_FOLDERS = {
    "snapshot": "Sims",
    "subfind": "FOF_Subfind",
    "sublink": "SubLink",
    "sublink_gal": "SubLink_gal",
    "rockstar": "Rockstar",
    "consistent_trees": "Rockstar",
    "sfr": "Sims",
    "photometry": "Photometry",
    "pk": "Pk",
    "cmd": "CMD/2D_maps",
    "cmd_grids": "CMD/3D_grids",
}

_MARKER_FILE = "SYNTHETIC.txt"
# How the names of an output's files start, and that of the folder of its pieces.
_PREFIXES = {"snapshot": ("snapshot", "snapdir"), "subfind": ("groups", "groups")}
_ZOOM_PREFIXES = {"snapshot": ("snap", "snapdir"), "subfind": ("fof_subhalo_tab", "groups")}


def mark_as_synthetic(root: Path, folders: Iterable[Path]) -> None:
    """Create `root` with its marker file, or raise `UsageError` if `folders` may hold real data.

    Synthetic files have the release's own names, so they would overwrite a real copy of it.
    """
    for folder in folders:
        if folder.exists() and not (root / _MARKER_FILE).exists():
            raise UsageError(
                f"{folder} exists and may hold real data, since {root} has no "
                f"{_MARKER_FILE}. Write the synthetic archive to another folder."
            )
    root.mkdir(parents=True, exist_ok=True)
    (root / _MARKER_FILE).write_text("Made up by camels_lake.synthetic; not CAMELS data.\n")


@dataclass(frozen=True)
class ArchiveLayout:
    """The paths of one set's files in the synthetic archive at `root`.

    `volume` is the name of the volume's folder. With `twins`, the paths are those of the set's
    N-body twins.
    """

    root: Path
    run_set: RunSet
    volume: str
    twins: bool = False

    @property
    def suite(self) -> str:
        """The name of the suite's folder."""
        return f"{self.run_set.suite}_DM" if self.twins else self.run_set.suite

    @property
    def of_twins(self) -> "ArchiveLayout":
        """The layout of the set's N-body twins."""
        return ArchiveLayout(self.root, self.run_set, self.volume, twins=True)

    def written_folders(self) -> list[Path]:
        """Return the folders in which files of this volume, or of its twins, may be replaced."""
        volumes = [
            layout.volume_folder(product)
            for layout in (self, self.of_twins)
            for product in PRODUCT_FOLDERS
        ]
        return [*volumes, self.parameter_table_path().parent, self.root / "CMD"]

    def volume_folder(self, product: str) -> Path:
        """Return the folder that contains a product's sets, or in CAMELS-SAM its runs."""
        folder = self.root / PRODUCT_FOLDERS[product] / self.suite
        is_old_tree = self.run_set.is_first_generation and product.startswith("sublink")
        has_no_volume = self.suite == SAM or (is_old_tree and self.volume == self.run_set.volume)
        return folder if has_no_volume else folder / self.volume

    def run_folder(self, product: str, run: str) -> Path:
        """Return the folder of one product of one run."""
        folder = self.volume_folder(product)
        return folder / run if self.suite == SAM else folder / self.run_set.name / run

    def parameter_table_path(self) -> Path:
        """Return the path of the set's parameter table."""
        run_set = self.run_set
        name = f"CosmoAstroSeed_{run_set.suite}_{self.volume}_{run_set.name}.txt"
        if run_set.is_first_generation:
            return self.root / "Parameters" / run_set.suite / name
        folder = self.volume_folder("snapshot") / run_set.name
        return folder / (f"{run_set.name}_params.csv" if run_set.is_zoom else name)

    def photometry_path(self, run: str) -> Path:
        """Return the path of a run's photometry, which lies in the folder of its set."""
        suite = "Simba" if self.suite == SIMBA else self.suite
        return self.run_folder("photometry", run).with_name(f"{suite}_{run}_photometry.hdf5")

    def cmd_folder_and_label(self, product: str) -> tuple[Path, str]:
        """Return the folder of the suite's CMD maps or grids, and its name in their file names."""
        name = "EAGLE" if self.run_set.suite == EAGLE else self.run_set.suite
        folder = self.root / PRODUCT_FOLDERS[product] / "data"
        # The release's grids are of L25n256. A grid cannot show another volume, so a folder does.
        if product == "cmd_grids" and (self.run_set.volume, self.volume) != ("L25n256", "L25n256"):
            folder /= self.volume
        return (folder / "Nbody", f"Nbody_{name}") if self.twins else (folder / name, name)

    def prepare_piece_paths(self, product: str, run: str, number: int, count: int) -> list[Path]:
        """Return the paths for the `count` pieces of a snapshot or a catalog, ready for writing.

        Any earlier version of output `number` is deleted, and the pieces' folder is created.
        """
        folder = self.run_folder(product, run)
        prefixes = _ZOOM_PREFIXES if self.run_set.is_zoom else _PREFIXES
        stem, subfolder_name = (f"{prefix}_{number:03}" for prefix in prefixes[product])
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
