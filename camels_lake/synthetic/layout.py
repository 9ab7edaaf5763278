"""Where the release keeps each product."""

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
    "cmd": "2D_maps",
}

_MARKER = "SYNTHETIC.txt"
_PIECES = {"snapshot": ("snapshot", "snapdir"), "subfind": ("groups", "groups")}


@dataclass(frozen=True)
class ArchiveLayout:
    root: Path
    volume: str

    def mark_as_synthetic(self) -> None:
        """The files have the release's own names, so they must never land on a real copy of it."""
        volumes = itertools.product(PRODUCT_FOLDERS.values(), (SUITE, TWIN_SUITE), [self.volume])
        for folder in [
            self.root.joinpath(*parts) for parts in (*volumes, [PRODUCT_FOLDERS["cmd"]])
        ]:
            if folder.exists() and not (self.root / _MARKER).exists():
                raise UsageError(
                    f"{folder} exists and may hold real data, since {self.root} has no {_MARKER}. "
                    "Write the synthetic archive to another folder."
                )
        self.root.mkdir(parents=True, exist_ok=True)
        (self.root / _MARKER).write_text("Made up by camels_lake.synthetic; not CAMELS data.\n")

    def parameter_table_path(self, set_name: str) -> Path:
        name = f"CosmoAstroSeed_{SUITE}_{self.volume}_{set_name}.txt"
        return self.root / "Sims" / SUITE / self.volume / set_name / name

    def run_folder(self, product: str, suite: str, run: str) -> Path:
        return self.root / PRODUCT_FOLDERS[product] / suite / self.volume / set_of_run(run) / run

    def prepare_piece_paths(
        self, product: str, suite: str, run: str, number: int, count: int
    ) -> list[Path]:
        """The paths of a snapshot's or catalog's pieces, with any earlier version removed."""
        folder = self.run_folder(product, suite, run)
        stem, inner = (f"{word}_{number:03}" for word in _PIECES[product])
        whole, split = folder / f"{stem}.hdf5", folder / inner
        for earlier in [whole, *split.glob(f"{stem}.*.hdf5")]:
            earlier.unlink(missing_ok=True)
        with suppress(OSError):  # absent, or not empty
            split.rmdir()
        paths = [whole] if count == 1 else [split / f"{stem}.{k}.hdf5" for k in range(count)]
        paths[0].parent.mkdir(parents=True, exist_ok=True)
        return paths


def twin_of_run(run: str) -> str:
    return twin_candidates(run, set_of_run(run), [RELEASE.one_parameter.fiducial])[0]
