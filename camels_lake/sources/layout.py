"""Which of the release's trees, such as `Sims` or `3D_grids`, a folder lies in."""

from pathlib import Path

from camels_lake.schema.products import PRODUCTS
from camels_lake.schema.suites import RELEASE_SETS, RUN_NAME, VOLUME_NAME, suite_of_folder

RUN_TREES = {product.tree for product in PRODUCTS.values() if not product.per_set}
_TREES = {product.tree for product in PRODUCTS.values()}


def tree_folder(folder: Path) -> Path | None:
    """Return the tree of a run's folder or of any level above it, or None if it is in no tree.

    The pattern is `{tree}/[data/]{suite}/[{volume}/][{set}/]{run}`. Only the name in the tree's
    place counts, since a user's own folder further up may be called `Photometry` too.
    """
    if folder.name in _TREES:
        return folder
    above, run = folder, RUN_NAME.fullmatch(folder.name)
    if is_run := bool(run and (run["set"] in RELEASE_SETS or run["set"] == folder.parent.name)):
        above = above.parent
    if above.name in RELEASE_SETS or (run and above.name == run["set"]):
        above = above.parent
    while VOLUME_NAME.fullmatch(above.name):
        above = above.parent
    if above != folder or suite_of_folder(above.name) or above.parent.name == "data":
        above = above.parent
    if above.name == "data":
        above = above.parent
    return above if above.name in (RUN_TREES if is_run else _TREES) else None


def tree_name(folder: Path) -> str | None:
    """Return the name of the folder that `tree_folder` gives, or None."""
    tree = tree_folder(folder)
    return tree.name if tree else None
