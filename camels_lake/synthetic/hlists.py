"""The text files of Consistent Trees: a halo list for each output, and the trees."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import numpy as np

from camels_lake.synthetic.catalog import Catalog
from camels_lake.synthetic.cosmology import MPC
from camels_lake.synthetic.lattice import Lattice
from camels_lake.synthetic.rockstar import Block, Rockstar

_TREE_FILE = "tree_0_0_0.dat"
_TREE_FILES = (_TREE_FILE, "locations.dat", "forests.list")


def write_rockstar(
    folder: Path,
    lattice: Lattice,
    catalogs: Mapping[int, Catalog],
    products: Collection[str],
    *,
    galaxies: bool,
) -> None:
    """IDs are unique over the outputs given, so all earlier lists and trees of the run go."""
    trees = [folder / "trees" / name for name in _TREE_FILES]
    for earlier in [*folder.glob("hlists/hlist_*.list"), *trees]:
        earlier.unlink(missing_ok=True)
    halos = Rockstar(lattice, catalogs)
    if not halos.forest.count:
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


def _write_trees(paths: list[Path], halos: Rockstar, header: str, lines: list[str]) -> None:
    forest, order = halos.forest, halos.by_breadth
    trees = np.split(order, np.flatnonzero(np.diff(forest.root[order])) + 1)
    locations, forests = ["#TreeRootID FileID Offset Filename\n"], ["#TreeRootID ForestID\n"]
    component = forest.trees()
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
    matter, h = lattice.cosmology.matter, lattice.cosmology.h
    return (
        f"#{' '.join(names)}\n"
        f"#Omega_M = {matter:f}; Omega_L = {1 - matter:f}; h0 = {h:f}\n"
        f"#Full box size = {lattice.size / MPC:f} Mpc/h\n"
        "#Synthetic data, made up by camels_lake.\n"
        "#Consistent Trees Version 1.01\n"
    )


def _lines(block: Block) -> list[str]:
    form = " ".join(form for form, _ in block.values())
    return [form % row for row in zip(*(part.tolist() for _, part in block.values()), strict=True)]
