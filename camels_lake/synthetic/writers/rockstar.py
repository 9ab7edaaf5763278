"""Write the text files of Rockstar and Consistent-Trees: a list per output, and the trees."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import numpy as np

from camels_lake.synthetic.model.astrophysics import MSUN_PER_CODE_MASS
from camels_lake.synthetic.model.cosmology import GRAVITY, MPC
from camels_lake.synthetic.model.epoch import NO_ROW
from camels_lake.synthetic.model.group_catalog import ColumnArrays, SyntheticCatalog, sphere_radius
from camels_lake.synthetic.model.lattice import Lattice
from camels_lake.synthetic.model.merger_trees import SubhaloForest, linked_values

# The columns of a text file in order, each with its printf format.
_TextColumns = dict[str, tuple[str, np.ndarray]]

_TREE_FILE = "tree_0_0_0.dat"
_TREE_FILES = (_TREE_FILE, "locations.dat", "forests.list")
_MAJOR_MERGER_RATIO = 0.3
# A central takes its baryon masses from its group, and any other halo from its subhalo.
_GROUP_AND_SUBHALO = ("Group", "Subhalo")
_MASS_DEFINITIONS = {
    "M200b": "Mean200",
    "M200c": "Crit200",
    "M500c": "Crit500",
    "M2500c": "Crit2500",
}


class _RockstarHalos:
    """The subhalos of all of a run's outputs, with the columns and units that Rockstar gives them.

    A halo's ID is its node in `forest`. The model's halos are round, relaxed and free of tides. A
    satellite inside its central's virial radius is a subhalo, and counts in the central's masses.

    `catalogs` is by snapshot, and `lattice` gives the box and the cosmology. If there is no halo,
    only `lattice` and `forest` are set. The `*_columns` methods return a printf format and an
    array for each column's name.
    """

    def __init__(self, lattice: Lattice, catalogs: Mapping[int, SyntheticCatalog]) -> None:
        """Link the subhalos into trees, and compute their radii, parents and tree orders."""
        self.lattice = lattice
        self.forest = forest = SubhaloForest(catalogs, _virial_mass, by_history=False)
        if not forest.node_count:
            return
        self.ids, self.columns = np.arange(forest.node_count), forest.columns
        lengths = [output.stop - output.start for output in forest.outputs]
        self.output_index = np.repeat(np.arange(len(lengths)), lengths)
        scale_factors = forest.a[[output.start for output in forest.outputs]]
        virial_density = np.array(
            [lattice.cosmology.halo_density_thresholds(a)["TopHat200"] for a in scale_factors]
        )
        self.radius = sphere_radius(forest.mass, virial_density[self.output_index])
        self.mass, self.vmax = forest.mass * MSUN_PER_CODE_MASS, self.columns["SubhaloVmax"]
        self.is_central = forest.central == self.ids
        position = self.columns["SubhaloPos"]
        is_inside = (
            self._periodic_distance(position, position[forest.central])
            < self.radius[forest.central]
        )
        self.parent = np.where(is_inside & ~self.is_central, forest.central, NO_ROW)
        self.is_main = linked_values(forest.descendant, forest.first_progenitor) == self.ids
        self.is_main |= forest.descendant == NO_ROW
        self.depth_first = forest.depth_first_index(np.zeros_like(self.ids))
        self.breadth_first_order = np.lexsort(
            (self.depth_first, -self.output_index, self.depth_first[forest.root])
        )

    def trees(self) -> list[np.ndarray]:
        """Return the nodes of each tree in breadth-first order, which starts at its root."""
        order = self.breadth_first_order
        return np.split(order, np.flatnonzero(np.diff(self.forest.root[order])) + 1)

    def tree_columns(self) -> _TextColumns:
        """Return the leading columns of tree files and hlists: links, masses and phase space."""
        forest = self.forest
        columns = self.columns
        depth_first = self.depth_first
        descendant = self.forest.descendant
        first = forest.first_progenitor
        second = linked_values(first, forest.next_progenitor)
        is_major = linked_values(second, self.mass, 0) > _MAJOR_MERGER_RATIO * self.mass[first]
        momentum = columns["SubhaloSpin"] * self.mass[:, None] / MPC
        return {
            "scale": ("%.5f", forest.a),
            "id": ("%8d", self.ids),
            "desc_scale": ("%.5f", linked_values(descendant, forest.a, 0)),
            "desc_id": ("%8d", descendant),
            "num_prog": (
                "%6d",
                np.bincount(descendant[descendant != NO_ROW], minlength=forest.node_count),
            ),
            "pid": ("%8d", self.parent),
            "upid": ("%8d", self.parent),
            "desc_pid": ("%8d", linked_values(descendant, self.parent)),
            "phantom": ("%2d", 0 * self.ids),
            "sam_Mvir": ("%.5e", self.mass),
            "Mvir": ("%.5e", self.mass),
            "Rvir": ("%f", self.radius),
            "rs": ("%f", columns["scale radius"]),
            "vrms": ("%f", 3**0.5 * columns["SubhaloVelDisp"]),
            "mmp?": ("%2d", self.is_main),
            "scale_of_last_MM": ("%.5f", linked_values(self._latest_where(is_major), forest.a, 0)),
            "vmax": ("%f", self.vmax),
            **_vector_columns("{}", "%.5f", columns["SubhaloPos"] / MPC),
            **_vector_columns("v{}", "%.3f", columns["SubhaloVel"]),
            **_vector_columns("J{}", "%.3e", momentum),
            "Spin": ("%.5f", self._bullock_spin()),
            "Breadth_first_ID": ("%d", np.argsort(self.breadth_first_order)),
            "Depth_first_ID": ("%d", depth_first),
            "Tree_root_ID": ("%d", forest.root),
            "Orig_halo_ID": ("%d", forest.row),
            "Snap_idx": ("%d", self.output_index),
            "Next_coprogenitor_depthfirst_ID": (
                "%d",
                linked_values(forest.next_progenitor, depth_first),
            ),
            "Last_progenitor_depthfirst_ID": ("%d", depth_first + forest.subtree_size - 1),
            "Last_mainleaf_depthfirst_ID": ("%d", depth_first[forest.main_leaf]),
            "Tidal_Force": ("%.5f", 0 * self.mass),
            "Tidal_ID": ("%d", self.parent),
        }

    def halo_columns(self, *, galaxies: bool) -> _TextColumns:
        """Return the columns that come next: further masses, offsets and shapes.

        The last ones are those of Rockstar-Galaxies if `galaxies` is set, or else of plain
        Rockstar.
        """
        columns, ones = self.columns, np.ones(self.forest.node_count)
        masses = {
            name: np.where(self.is_central, columns[f"host {source_name}"], columns[source_name])
            for name, source_name in _MASS_DEFINITIONS.items()
        }
        bulk = columns["GroupVel"] / self.forest.a[:, None]
        drift = np.linalg.norm(columns["SubhaloVel"] - bulk, axis=1)
        text_columns = {
            "Rs_Klypin": ("%g", columns["scale radius"]),
            "Mvir_all": ("%.0f", self.mass),
            **_mass_columns(masses),
            "Xoff": ("%g", self._periodic_distance(columns["SubhaloPos"], columns["SubhaloCM"])),
            "Voff": ("%.2f", drift * self.is_central),
            "Spin_Bullock": ("%.5f", self._bullock_spin()),
        }
        for suffix, radius in {"": self.radius, "(500c)": self.radius / 2}.items():
            text_columns |= {f"b_to_a{suffix}": ("%g", ones), f"c_to_a{suffix}": ("%g", ones)}
            text_columns |= _vector_columns("A[{}]" + suffix, "%g", np.outer(radius / 4, [1, 0, 0]))
        text_columns |= {"T/|U|": ("%g", ones / 2)}
        text_columns |= _mass_columns({"M_pe_Behroozi": 0 * ones, "M_pe_Diemer": 0 * ones})
        if not galaxies:
            return text_columns | {"Halfmass_Radius": ("%g", columns["SubhaloHalfmassRad"])}
        by_type = np.where(
            self.is_central[:, None],
            *(columns[f"{source_name}MassType"] for source_name in _GROUP_AND_SUBHALO),
        )
        black_hole_mass = np.where(
            self.is_central,
            *(columns[f"{source_name}BHMass"] for source_name in _GROUP_AND_SUBHALO),
        )
        baryons = {"SM": by_type[:, 4], "Gas": by_type[:, 0], "BH_Mass": black_hole_mass}
        return text_columns | {"Type": ("%d", 0 * self.ids)} | _mass_columns(baryons)

    def history_columns(self) -> _TextColumns:
        """Return the columns that only hlists have: peak values, accretion and future mergers.

        Every rate is measured since the previous output, whatever time span its name gives.
        """
        forest, mass, vmax, a = self.forest, self.mass, self.vmax, self.forest.a
        progenitor, years = forest.first_progenitor, self.lattice.cosmology.age(a)
        elapsed = years - linked_values(progenitor, years, 0)
        rate = (mass - linked_values(progenitor, mass, 0)) / elapsed
        vmax_rate = np.where(progenitor == NO_ROW, 0, np.log10(vmax / vmax[progenitor])) / elapsed
        peak, is_host = self._peak_node(mass), self.parent == NO_ROW
        accreted = self._latest_where(is_host | (progenitor == NO_ROW))
        first_accreted = self._latest_where(
            is_host & (self._latest_where(~is_host) == NO_ROW) | (progenitor == NO_ROW)
        )
        merger_node = np.where(self.is_main, NO_ROW, forest.descendant)
        for nodes in reversed(forest.outputs):
            inherited = linked_values(forest.descendant[nodes], merger_node)
            merger_node[nodes] = np.where(self.is_main[nodes], inherited, merger_node[nodes])
        spans = ("Inst", "100Myr", "1*Tdyn", "2*Tdyn", "Mpeak")
        return {
            "Macc": ("%.5e", mass[accreted]),
            "Mpeak": ("%.5e", mass[peak]),
            "Vacc": ("%f", vmax[accreted]),
            "Vpeak": ("%f", vmax[self._peak_node(vmax)]),
            "Halfmass_Scale": ("%.5f", a[self._earliest_with_mass(mass[peak] / 2)]),
            **{f"Acc_Rate_{span}": ("%.3e", rate) for span in spans},
            **{f"Acc_Log_Vmax_{span}": ("%.3e", vmax_rate) for span in ("Inst", "1*Tdyn")},
            "Mpeak_Scale": ("%.5f", a[peak]),
            "Acc_Scale": ("%.5f", a[accreted]),
            "First_Acc_Scale": ("%.5f", a[first_accreted]),
            "First_Acc_Mvir": ("%.3e", mass[first_accreted]),
            "First_Acc_Vmax": ("%.3f", vmax[first_accreted]),
            r"Vmax\@Mpeak": ("%.3f", vmax[peak]),
            "Tidal_Force_Tdyn": ("%.5f", 0 * mass),
            "Log_(Vmax/Vmax_max(Tdyn;Tmpeak))": ("%.5f", np.log10(vmax / vmax[peak])),
            "Time_to_future_merger": (
                "%.5f",
                np.where(merger_node == NO_ROW, -1, (years[merger_node] - years) / 1e9),
            ),
            "Future_merger_MMP_ID": ("%8d", linked_values(merger_node, progenitor)),
        }

    def _periodic_distance(self, one: np.ndarray, other: np.ndarray) -> np.ndarray:
        """Return the distance between each pair of positions in the periodic box."""
        size = self.lattice.box_size
        return np.linalg.norm((one - other + size / 2) % size - size / 2, axis=1)

    def _bullock_spin(self) -> np.ndarray:
        """Return each halo's spin parameter in Bullock's definition."""
        specific = np.linalg.norm(self.columns["SubhaloSpin"], axis=1)
        return specific / np.sqrt(2 * GRAVITY * self.forest.mass * self.radius * self.forest.a)

    def _latest_where(self, qualifies: np.ndarray) -> np.ndarray:
        """Return for each node the latest node of its main branch that `qualifies`, or `NO_ROW`."""
        result = np.where(qualifies, self.ids, NO_ROW)
        for nodes in self.forest.outputs:
            inherited = linked_values(self.forest.first_progenitor[nodes], result)
            result[nodes] = np.maximum(result[nodes], inherited)
        return result

    def _peak_node(self, values: np.ndarray) -> np.ndarray:
        """Return for each node the node of its main branch at which `values` is highest."""
        result = self.ids.copy()
        for nodes in self.forest.outputs:
            rival = linked_values(self.forest.first_progenitor[nodes], result)
            result[nodes] = np.where(
                linked_values(rival, values, 0) > values[nodes], rival, result[nodes]
            )
        return result

    def _earliest_with_mass(self, masses: np.ndarray) -> np.ndarray:
        """Return for each node the earliest node of its main branch that reaches `masses`."""
        result, node = self.ids, self.ids
        for _ in self.forest.outputs:
            node = linked_values(node, self.forest.first_progenitor)
            result = np.where(linked_values(node, self.mass, 0) >= masses, node, result)
        return result


def _virial_mass(catalog: SyntheticCatalog) -> np.ndarray:
    """Return each subhalo's virial mass, which for a central is that of its whole group."""
    is_central = np.diff(catalog.subhalos["SubhaloGrNr"], prepend=NO_ROW) > 0
    return np.where(is_central, catalog.extras["host TopHat200"], catalog.extras["TopHat200"])


def _vector_columns(template: str, printf_format: str, values: np.ndarray) -> _TextColumns:
    """Split (n, 3) values into three columns, whose names put x, y and z into `template`."""
    return {
        template.format(axis): (printf_format, part)
        for axis, part in zip("xyz", values.T, strict=True)
    }


def _mass_columns(columns: ColumnArrays) -> _TextColumns:
    """Convert masses from code units to text columns in Msun/h."""
    return {name: ("%.0f", mass * MSUN_PER_CODE_MASS) for name, mass in columns.items()}


def write_rockstar(
    folder: Path,
    lattice: Lattice,
    catalogs: Mapping[int, SyntheticCatalog],
    products: Collection[str],
    *,
    galaxies: bool,
) -> None:
    """Write a run's hlists, its Consistent-Trees files, or both, as `products` says.

    Halo IDs are unique only over the given outputs, so all the run's earlier lists and trees are
    deleted first. With `galaxies`, the columns are those of Rockstar-Galaxies. `products` asks for
    the hlists as "rockstar" and the trees as "consistent_trees". Without halos, nothing is written.
    """
    tree_paths = [folder / "trees" / name for name in _TREE_FILES]
    for old_file in [*folder.glob("hlists/hlist_*.list"), *tree_paths]:
        old_file.unlink(missing_ok=True)
    halos = _RockstarHalos(lattice, catalogs)
    if not halos.forest.node_count:
        return
    links, shapes = halos.tree_columns(), halos.halo_columns(galaxies=galaxies)
    lines = _format_rows(links | shapes)
    if "consistent_trees" in products:
        tree_paths[0].parent.mkdir(parents=True, exist_ok=True)
        _write_trees(
            tree_paths, halos, _format_header(lattice, [*_numbered_names(links), *shapes]), lines
        )
    if "rockstar" in products:
        history = halos.history_columns()
        header = _format_header(lattice, _numbered_names(links | shapes | history))
        line_endings = _format_rows(history)
        (folder / "hlists").mkdir(parents=True, exist_ok=True)
        for nodes in halos.forest.outputs:
            rows = map("{} {}\n".format, lines[nodes], line_endings[nodes])
            path = folder / "hlists" / f"hlist_{halos.forest.a[nodes.start]:.5f}.list"
            path.write_bytes("".join([header, *rows]).encode())


def write_sam_rockstar(
    folder: Path,
    lattice: Lattice,
    catalogs: Mapping[int, SyntheticCatalog],
    products: Collection[str],
) -> None:
    """Write a run's `out` lists, its trees, or both, in the folders that CAMELS-SAM has for them.

    An output without halos gets a list without rows. The trees are divided among the octants
    of the box, and have no `locations.dat`. All the run's earlier lists and trees are deleted.
    """
    for old_file in [*folder.glob("Rockstar/out_*.list"), *folder.glob("ConsistentTrees/tree_*")]:
        old_file.unlink()
    halos = _RockstarHalos(lattice, catalogs)
    if not halos.forest.node_count:
        return
    links, shapes = halos.tree_columns(), halos.halo_columns(galaxies=False)
    if "consistent_trees" in products:
        (folder / "ConsistentTrees").mkdir(parents=True, exist_ok=True)
        header = _format_header(lattice, [*_numbered_names(links), *shapes])
        lines, all_trees = _format_rows(links | shapes), halos.trees()
        octants = halos.columns["SubhaloPos"] > lattice.box_size / 2
        for octant in np.ndindex(2, 2, 2):
            trees = [nodes for nodes in all_trees if tuple(octants[nodes[0]]) == octant]
            path = folder / "ConsistentTrees/tree_{}_{}_{}.dat".format(*octant)
            _write_tree_file(path, header, trees, lines)
    if "rockstar" in products:
        (folder / "Rockstar").mkdir(parents=True, exist_ok=True)
        columns = _out_list_columns(halos, links, shapes)
        lines = _format_rows(columns)
        for number, catalog in catalogs.items():
            rows = (f"{lines[node]}\n" for node in np.flatnonzero(halos.forest.snapshot == number))
            header = _format_out_list_header(lattice, catalog.a, list(columns))
            (folder / f"Rockstar/out_{number}.list").write_text("".join([header, *rows]))


def _out_list_columns(
    halos: _RockstarHalos, links: _TextColumns, shapes: _TextColumns
) -> _TextColumns:
    """Return the columns of Rockstar's own `out` lists, whose IDs start from 0 in each output."""
    forest = halos.forest
    motion = ("x", "y", "z", "vx", "vy", "vz", "Jx", "Jy", "Jz")
    lower_case = ("Rs_Klypin", "Spin_Bullock")
    return {
        "ID": ("%d", forest.row),
        "DescID": ("%d", linked_values(forest.descendant, forest.row)),
        **{name.capitalize(): links[name] for name in ("Mvir", "vmax", "vrms", "Rvir", "rs")},
        "Np": ("%d", halos.columns["SubhaloLen"]),
        **{name.upper(): links[name] for name in motion},
        "Spin": links["Spin"],
        **{name.lower() if name in lower_case else name: shapes[name] for name in shapes},
    }


def _format_out_list_header(lattice: Lattice, a: float, names: list[str]) -> str:
    """Return the comment lines at the top of an `out` list."""
    matter, h = lattice.cosmology.omega_matter, lattice.cosmology.h
    return (
        f"#{' '.join(names)}\n"
        f"#a = {a:f}\n"
        f"#Om = {matter:f}; Ol = {1 - matter:f}; h = {h:f}\n"
        f"#Particle mass: {lattice.site_mass * MSUN_PER_CODE_MASS:.5e} Msun/h\n"
        f"#Box size: {lattice.box_size / MPC:f} Mpc/h\n"
        "#Synthetic data, made up by camels_lake.\n"
        "#Rockstar Version: 0.99.9-RC3+\n"
    )


def _write_trees(paths: list[Path], halos: _RockstarHalos, header: str, lines: list[str]) -> None:
    """Write the tree file, `locations.dat` and `forests.list` to the three `paths`.

    `lines` has the formatted row of each node.
    """
    locations, forests = ["#TreeRootID FileID Offset Filename\n"], ["#TreeRootID ForestID\n"]
    component = halos.forest.label_trees()
    first_roots: dict[int, int] = {}
    for root, offset in _write_tree_file(paths[0], header, halos.trees(), lines).items():
        locations.append(f"{root} 0 {offset} {_TREE_FILE}\n")
        forests.append(f"{root} {first_roots.setdefault(component[root], root)}\n")
    paths[1].write_text("".join(locations))
    paths[2].write_text("".join(forests))


def _write_tree_file(
    path: Path, header: str, trees: list[np.ndarray], lines: list[str]
) -> dict[int, int]:
    """Write the `lines` of each tree's nodes, and return each root's byte offset in the file."""
    offsets = {}
    with path.open("wb") as file:
        file.write(f"{header}{len(trees):<18}\n".encode())
        for nodes in trees:
            file.write(f"#tree {nodes[0]}\n".encode())
            offsets[nodes[0]] = file.tell()
            file.write("".join(f" {lines[node]}\n" for node in nodes).encode())
    return offsets


def _numbered_names(names: Iterable[str]) -> list[str]:
    """Return the column names with their indices appended, as in `scale(0)`."""
    return [f"{name}({index})" for index, name in enumerate(names)]


def _format_header(lattice: Lattice, names: list[str]) -> str:
    """Return the comment lines at the top of an hlist or a tree file."""
    matter, h = lattice.cosmology.omega_matter, lattice.cosmology.h
    return (
        f"#{' '.join(names)}\n"
        f"#Omega_M = {matter:f}; Omega_L = {1 - matter:f}; h0 = {h:f}\n"
        f"#Full box size = {lattice.box_size / MPC:f} Mpc/h\n"
        "#Synthetic data, made up by camels_lake.\n"
        "#Consistent Trees Version 1.01\n"
    )


def _format_rows(text_columns: _TextColumns) -> list[str]:
    """Return each halo's values as one line of text, without a line end."""
    row_format = " ".join(printf_format for printf_format, _ in text_columns.values())
    columns = (values.tolist() for _, values in text_columns.values())
    return [row_format % row for row in zip(*columns, strict=True)]
