"""The subhalos as Rockstar and Consistent Trees describe them: their columns and units."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import numpy as np

from camels_lake.synthetic.model.astrophysics import MSUN_PER_CODE_MASS
from camels_lake.synthetic.model.cosmology import GRAVITY, MPC
from camels_lake.synthetic.model.epoch import NO_ROW
from camels_lake.synthetic.model.group_catalog import ColumnArrays, SyntheticCatalog, sphere_radius
from camels_lake.synthetic.model.lattice import Lattice
from camels_lake.synthetic.model.merger_trees import SubhaloForest, linked_values

# Columns in order, each with its printf format.
_TextColumns = dict[str, tuple[str, np.ndarray]]

_MAJOR_MERGER = 0.3
_BOTH = ("Group", "Subhalo")  # where a central, and where any other halo, finds its baryons
_MASSES = {"M200b": "Mean200", "M200c": "Crit200", "M500c": "Crit500", "M2500c": "Crit2500"}


class _RockstarHalos:
    """A halo's ID is its node in `forest`. The model's halos are round, relaxed and free of tides.

    A satellite inside its central's virial radius is a subhalo, and counts in that one's masses.
    """

    def __init__(self, lattice: Lattice, catalogs: Mapping[int, SyntheticCatalog]) -> None:
        self.lattice = lattice
        self.forest = forest = SubhaloForest(catalogs, _virial_mass, by_history=False)
        if not forest.node_count:
            return
        self.ids, self.columns = np.arange(forest.node_count), forest.columns
        lengths = [output.stop - output.start for output in forest.outputs]
        self.index = np.repeat(np.arange(len(lengths)), lengths)
        times = forest.a[[output.start for output in forest.outputs]]
        virial = np.array(
            [lattice.cosmology.halo_density_thresholds(a)["TopHat200"] for a in times]
        )
        self.radius = sphere_radius(forest.mass, virial[self.index])
        self.mass, self.vmax = forest.mass * MSUN_PER_CODE_MASS, self.columns["SubhaloVmax"]
        self.is_central = forest.central == self.ids
        position = self.columns["SubhaloPos"]
        is_inside = self._distance(position, position[forest.central]) < self.radius[forest.central]
        self.parent = np.where(is_inside & ~self.is_central, forest.central, NO_ROW)
        self.is_main = linked_values(forest.descendant, forest.first_progenitor) == self.ids
        self.is_main |= forest.descendant == NO_ROW
        self.place = forest.depth_first_index(np.zeros_like(self.ids))
        self.by_breadth = np.lexsort((self.place, -self.index, self.place[forest.root]))

    def tree_block(self) -> _TextColumns:
        forest, columns, place, heir = self.forest, self.columns, self.place, self.forest.descendant
        first = forest.first_progenitor
        second = linked_values(first, forest.next_progenitor)
        is_major = linked_values(second, self.mass, 0) > _MAJOR_MERGER * self.mass[first]
        momentum = columns["SubhaloSpin"] * self.mass[:, None] / MPC
        return {
            "scale": ("%.5f", forest.a),
            "id": ("%8d", self.ids),
            "desc_scale": ("%.5f", linked_values(heir, forest.a, 0)),
            "desc_id": ("%8d", heir),
            "num_prog": ("%6d", np.bincount(heir[heir != NO_ROW], minlength=forest.node_count)),
            "pid": ("%8d", self.parent),
            "upid": ("%8d", self.parent),
            "desc_pid": ("%8d", linked_values(heir, self.parent)),
            "phantom": ("%2d", 0 * self.ids),
            "sam_Mvir": ("%.5e", self.mass),
            "Mvir": ("%.5e", self.mass),
            "Rvir": ("%f", self.radius),
            "rs": ("%f", columns["scale radius"]),
            "vrms": ("%f", 3**0.5 * columns["SubhaloVelDisp"]),
            "mmp?": ("%2d", self.is_main),
            "scale_of_last_MM": ("%.5f", linked_values(self._latest(is_major), forest.a, 0)),
            "vmax": ("%f", self.vmax),
            **_vector("{}", "%.5f", columns["SubhaloPos"] / MPC),
            **_vector("v{}", "%.3f", columns["SubhaloVel"]),
            **_vector("J{}", "%.3e", momentum),
            "Spin": ("%.5f", self._spin()),
            "Breadth_first_ID": ("%d", np.argsort(self.by_breadth)),
            "Depth_first_ID": ("%d", place),
            "Tree_root_ID": ("%d", forest.root),
            "Orig_halo_ID": ("%d", forest.row),
            "Snap_idx": ("%d", self.index),
            "Next_coprogenitor_depthfirst_ID": ("%d", linked_values(forest.next_progenitor, place)),
            "Last_progenitor_depthfirst_ID": ("%d", place + forest.subtree_size - 1),
            "Last_mainleaf_depthfirst_ID": ("%d", place[forest.main_leaf]),
            "Tidal_Force": ("%.5f", 0 * self.mass),
            "Tidal_ID": ("%d", self.parent),
        }

    def halo_block(self, *, galaxies: bool) -> _TextColumns:
        """With the last columns of Rockstar-Galaxies, or of plain Rockstar."""
        columns, one = self.columns, np.ones(self.forest.node_count)
        masses = {
            name: np.where(self.is_central, columns[f"host {of}"], columns[of])
            for name, of in _MASSES.items()
        }
        bulk = columns["GroupVel"] / self.forest.a[:, None]
        drift = np.linalg.norm(columns["SubhaloVel"] - bulk, axis=1)
        block = {
            "Rs_Klypin": ("%g", columns["scale radius"]),
            "Mvir_all": ("%.0f", self.mass),
            **_masses(masses),
            "Xoff": ("%g", self._distance(columns["SubhaloPos"], columns["SubhaloCM"])),
            "Voff": ("%.2f", drift * self.is_central),
            "Spin_Bullock": ("%.5f", self._spin()),
        }
        for ending, radius in {"": self.radius, "(500c)": self.radius / 2}.items():
            block |= {f"b_to_a{ending}": ("%g", one), f"c_to_a{ending}": ("%g", one)}
            block |= _vector("A[{}]" + ending, "%g", np.outer(radius / 4, [1, 0, 0]))
        block |= {"T/|U|": ("%g", one / 2)}
        block |= _masses({"M_pe_Behroozi": 0 * one, "M_pe_Diemer": 0 * one})
        if not galaxies:
            return block | {"Halfmass_Radius": ("%g", columns["SubhaloHalfmassRad"])}
        by_type = np.where(self.is_central[:, None], *(columns[f"{of}MassType"] for of in _BOTH))
        holes = np.where(self.is_central, *(columns[f"{of}BHMass"] for of in _BOTH))
        baryons = {"SM": by_type[:, 4], "Gas": by_type[:, 0], "BH_Mass": holes}
        return block | {"Type": ("%d", 0 * self.ids)} | _masses(baryons)

    def history_block(self) -> _TextColumns:
        """What only the halo lists have. Every rate is the one since the last output."""
        forest, mass, vmax, a = self.forest, self.mass, self.vmax, self.forest.a
        earlier, years = forest.first_progenitor, self.lattice.cosmology.age(a)
        elapsed = years - linked_values(earlier, years, 0)
        rate = (mass - linked_values(earlier, mass, 0)) / elapsed
        speeding = np.where(earlier == NO_ROW, 0, np.log10(vmax / vmax[earlier])) / elapsed
        peak, is_host = self._peak(mass), self.parent == NO_ROW
        accreted = self._latest(is_host | (earlier == NO_ROW))
        first = self._latest(is_host & (self._latest(~is_host) == NO_ROW) | (earlier == NO_ROW))
        merging = np.where(self.is_main, NO_ROW, forest.descendant)
        for nodes in reversed(forest.outputs):
            inherited = linked_values(forest.descendant[nodes], merging)
            merging[nodes] = np.where(self.is_main[nodes], inherited, merging[nodes])
        spans = ("Inst", "100Myr", "1*Tdyn", "2*Tdyn", "Mpeak")
        return {
            "Macc": ("%.5e", mass[accreted]),
            "Mpeak": ("%.5e", mass[peak]),
            "Vacc": ("%f", vmax[accreted]),
            "Vpeak": ("%f", vmax[self._peak(vmax)]),
            "Halfmass_Scale": ("%.5f", a[self._first_above(mass[peak] / 2)]),
            **{f"Acc_Rate_{span}": ("%.3e", rate) for span in spans},
            **{f"Acc_Log_Vmax_{span}": ("%.3e", speeding) for span in ("Inst", "1*Tdyn")},
            "Mpeak_Scale": ("%.5f", a[peak]),
            "Acc_Scale": ("%.5f", a[accreted]),
            "First_Acc_Scale": ("%.5f", a[first]),
            "First_Acc_Mvir": ("%.3e", mass[first]),
            "First_Acc_Vmax": ("%.3f", vmax[first]),
            r"Vmax\@Mpeak": ("%.3f", vmax[peak]),
            "Tidal_Force_Tdyn": ("%.5f", 0 * mass),
            "Log_(Vmax/Vmax_max(Tdyn;Tmpeak))": ("%.5f", np.log10(vmax / vmax[peak])),
            "Time_to_future_merger": (
                "%.5f",
                np.where(merging == NO_ROW, -1, (years[merging] - years) / 1e9),
            ),
            "Future_merger_MMP_ID": ("%8d", linked_values(merging, earlier)),
        }

    def _distance(self, one: np.ndarray, other: np.ndarray) -> np.ndarray:
        size = self.lattice.box_size
        return np.linalg.norm((one - other + size / 2) % size - size / 2, axis=1)

    def _spin(self) -> np.ndarray:
        """Bullock's."""
        specific = np.linalg.norm(self.columns["SubhaloSpin"], axis=1)
        return specific / np.sqrt(2 * GRAVITY * self.forest.mass * self.radius * self.forest.a)

    def _latest(self, qualifies: np.ndarray) -> np.ndarray:
        """The last node of each main branch that qualifies, or NO_ROW."""
        found = np.where(qualifies, self.ids, NO_ROW)
        for nodes in self.forest.outputs:
            inherited = linked_values(self.forest.first_progenitor[nodes], found)
            found[nodes] = np.maximum(found[nodes], inherited)
        return found

    def _peak(self, values: np.ndarray) -> np.ndarray:
        """The node of each main branch with the highest value."""
        found = self.ids.copy()
        for nodes in self.forest.outputs:
            rival = linked_values(self.forest.first_progenitor[nodes], found)
            found[nodes] = np.where(
                linked_values(rival, values, 0) > values[nodes], rival, found[nodes]
            )
        return found

    def _first_above(self, masses: np.ndarray) -> np.ndarray:
        """The earliest node of each main branch that has the given mass."""
        found, node = self.ids, self.ids
        for _ in self.forest.outputs:
            node = linked_values(node, self.forest.first_progenitor)
            found = np.where(linked_values(node, self.mass, 0) >= masses, node, found)
        return found


def _virial_mass(catalog: SyntheticCatalog) -> np.ndarray:
    is_central = np.diff(catalog.subhalos["SubhaloGrNr"], prepend=NO_ROW) > 0
    return np.where(is_central, catalog.extras["host TopHat200"], catalog.extras["TopHat200"])


def _vector(name: str, form: str, values: np.ndarray) -> _TextColumns:
    return {name.format(axis): (form, part) for axis, part in zip("xyz", values.T, strict=True)}


def _masses(columns: ColumnArrays) -> _TextColumns:
    return {name: ("%.0f", mass * MSUN_PER_CODE_MASS) for name, mass in columns.items()}


_TREE_FILE = "tree_0_0_0.dat"
_TREE_FILES = (_TREE_FILE, "locations.dat", "forests.list")


def write_rockstar(
    folder: Path,
    lattice: Lattice,
    catalogs: Mapping[int, SyntheticCatalog],
    products: Collection[str],
    *,
    galaxies: bool,
) -> None:
    """IDs are unique over the outputs given, so all earlier lists and trees of the run go."""
    trees = [folder / "trees" / name for name in _TREE_FILES]
    for earlier in [*folder.glob("hlists/hlist_*.list"), *trees]:
        earlier.unlink(missing_ok=True)
    halos = _RockstarHalos(lattice, catalogs)
    if not halos.forest.node_count:
        return
    links, shapes = halos.tree_block(), halos.halo_block(galaxies=galaxies)
    lines = _lines(links | shapes)
    if "consistent_trees" in products:
        trees[0].parent.mkdir(parents=True, exist_ok=True)
        _write_trees(trees, halos, _header(lattice, [*_numbered(links), *shapes]), lines)
    if "rockstar" in products:
        history = halos.history_block()
        header, endings = _header(lattice, _numbered(links | shapes | history)), _lines(history)
        (folder / "hlists").mkdir(parents=True, exist_ok=True)
        for nodes in halos.forest.outputs:
            rows = map("{} {}\n".format, lines[nodes], endings[nodes])
            path = folder / "hlists" / f"hlist_{halos.forest.a[nodes.start]:.5f}.list"
            path.write_bytes("".join([header, *rows]).encode())


def _write_trees(paths: list[Path], halos: _RockstarHalos, header: str, lines: list[str]) -> None:
    forest, order = halos.forest, halos.by_breadth
    trees = np.split(order, np.flatnonzero(np.diff(forest.root[order])) + 1)
    locations, forests = ["#TreeRootID FileID Offset Filename\n"], ["#TreeRootID ForestID\n"]
    component = forest.label_trees()
    first_roots: dict[int, int] = {}
    with paths[0].open("wb") as file:
        file.write(f"{header}{len(trees):<18}\n".encode())
        for nodes in trees:
            root = nodes[0]
            file.write(f"#tree {root}\n".encode())
            locations.append(f"{root} 0 {file.tell()} {_TREE_FILE}\n")
            forests.append(f"{root} {first_roots.setdefault(component[root], root)}\n")
            file.write("".join(f" {lines[node]}\n" for node in nodes).encode())
    paths[1].write_text("".join(locations))
    paths[2].write_text("".join(forests))


def _numbered(names: Iterable[str]) -> list[str]:
    return [f"{name}({index})" for index, name in enumerate(names)]


def _header(lattice: Lattice, names: list[str]) -> str:
    matter, h = lattice.cosmology.omega_matter, lattice.cosmology.h
    return (
        f"#{' '.join(names)}\n"
        f"#Omega_M = {matter:f}; Omega_L = {1 - matter:f}; h0 = {h:f}\n"
        f"#Full box size = {lattice.box_size / MPC:f} Mpc/h\n"
        "#Synthetic data, made up by camels_lake.\n"
        "#Consistent Trees Version 1.01\n"
    )


def _lines(block: _TextColumns) -> list[str]:
    form = " ".join(form for form, _ in block.values())
    return [form % row for row in zip(*(part.tolist() for _, part in block.values()), strict=True)]
