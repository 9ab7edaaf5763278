"""The products that a lake can store, from `catalogs/products.toml`."""

import re

import msgspec

from camels_lake.schema import load_toml


class Product(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A kind of data that is ingested. The head of `catalogs/products.toml` explains each field."""

    plural: str
    folder: str = ""
    copies_in: tuple[str, ...] = ()
    marks: str = ""
    subfolders: tuple[str, ...] = ()
    example: str = ""
    per_set: bool = False
    whole_run: bool = False
    tolerance: float = 0.0
    tables: tuple[str, ...] = ()

    @property
    def tree(self) -> str:
        """The last name of `folder`, by which a path shows that it belongs to this product."""
        return self.folder.rpartition("/")[2]

    def is_subfolder(self, name: str) -> bool:
        """Return whether a name is that of a run's subfolder with files of this product."""
        return name in self.subfolders or bool("." not in name and re.fullmatch(self.marks, name))


PRODUCTS = load_toml("products", dict[str, Product])
ROW = "row"  # the dimension along a catalog's rows; a result that has it is treated as a table
SNAPSHOT = "snapshot"
# Halo membership is in no source file: ingestion makes it from a snapshot and its Subfind catalog.
MEMBERS = "members"
STORED_PRODUCTS = PRODUCTS | {MEMBERS: Product("Halo memberships")}
# The commit log treats the list of a box's kept results as one more product.
KEPT_RESULTS = "results"
CATALOG_PRODUCTS = "subfind", "rockstar"
TREE_PRODUCTS = "sublink", "sublink_gal", "consistent_trees"
CMD_PRODUCTS = "cmd", "cmd_grids"
PRODUCTS_BY_COLUMN = SNAPSHOT, "subfind", *CMD_PRODUCTS  # the rest are always ingested whole
PER_OUTPUT_PRODUCTS = tuple(name for name, product in PRODUCTS.items() if not product.whole_run)
SPECTRUM_LETTERS = {"matter": "m", "gas": "g", "dm": "c", "stars": "s", "bh": "bh"}  # in file names

WHOLE_RUN = -1  # the snapshot number of a product that covers all of a run's outputs
WHOLE_RUN_PRODUCTS = frozenset(
    name for name, product in STORED_PRODUCTS.items() if product.whole_run
)
