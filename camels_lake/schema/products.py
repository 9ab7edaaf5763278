"""The products of the release that a lake can hold."""

import msgspec

from camels_lake.schema import load_toml


class Product(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    plural: str
    folder: str = ""
    marks: str = ""
    example: str = ""
    whole_run: bool = False
    tolerance: float = 0.0
    tables: tuple[str, ...] = ()


PRODUCTS = load_toml("products", dict[str, Product])
ROW = "row"  # the dimension of catalogs, which also makes a result a table
SNAPSHOT = "snapshot"
MEMBERS = "members"  # no file holds it: ingestion makes it from a snapshot and its Subfind catalog
STORED_PRODUCTS = PRODUCTS | {MEMBERS: Product("Halo memberships")}
KEPT_RESULTS = "results"  # a unit like any other in the log, which lists what a box keeps for good
CATALOG_PRODUCTS = "subfind", "rockstar"
TREE_PRODUCTS = "sublink", "sublink_gal", "consistent_trees"
PER_OUTPUT_PRODUCTS = tuple(name for name, product in PRODUCTS.items() if not product.whole_run)
SPECTRUM_LETTERS = {"matter": "m", "gas": "g", "dm": "c", "stars": "s", "bh": "bh"}  # in file names

WHOLE_RUN = -1  # the snapshot number of a unit that serves all outputs
WHOLE_RUN_PRODUCTS = frozenset(
    name for name, product in STORED_PRODUCTS.items() if product.whole_run
)
