"""Comparing the listing for other tools with the commit log, and repairing it."""

from camels_lake.errors import counted
from camels_lake.schema.products import KEPT_RESULTS
from camels_lake.store.listing import is_listed, listed_products
from camels_lake.store.log import CommitLog, ProductKey
from camels_lake.upkeep.report import Report


def _wrongly_listed(log: CommitLog, keys: list[ProductKey]) -> list[ProductKey]:
    """Return those of the products whose files in the listing are missing, damaged or outdated."""
    keys = [key for key in keys if key[1] != KEPT_RESULTS]
    are_right = log.storage.map_requests(
        lambda key: is_listed(log.storage, key, log.stored_product(*key)), keys
    )
    return [key for key, is_right in zip(keys, are_right, strict=True) if not is_right]


def repair_listing(log: CommitLog) -> None:
    """Rewrite every file of the listing that disagrees with the log, and update the log."""
    log.update_listing()
    keys = dict.fromkeys([*log.product_keys(), *listed_products(log.storage)])
    log.list_products(_wrongly_listed(log, list(keys)))


def verify_listing(log: CommitLog, keys: list[ProductKey], report: Report, *, repair: bool) -> None:
    """Check the listing's files of some products, and `repair` those that are wrong or add a note.

    That is no failure, since a writer may be just about to update them. A lake of an earlier format
    need have no listing.
    """
    if not log.listed or not (wrong := _wrongly_listed(log, keys)):
        return
    if repair:
        log.list_products(wrong)
    else:
        report.notes.append(
            f"The listing for other tools is out of date for {counted(len(wrong), 'product')}. "
            "`camels-lake gc` rewrites it."
        )
