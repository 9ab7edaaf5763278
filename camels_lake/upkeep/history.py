"""The tables of a lake's tags and commits, which the commands `tag`, `status` and `log` print."""

import time
from collections import defaultdict
from collections.abc import Iterator

from camels_lake.errors import aligned, byte_size, counted
from camels_lake.schema.products import KEPT_RESULTS, PRODUCTS
from camels_lake.store.log import Commit, CommitLog
from camels_lake.store.states import products_not_in, tagged_states
from camels_lake.store.stored_products import product_label


def _date(moment: float) -> str:
    """Return a Unix time as a date and time in UTC."""
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(moment))


def describe_tags(log: CommitLog) -> str:
    """Return a table of a lake's tags, with what each holds and how much of it has since changed.

    Sizes are of each product's columns, so those that several products share count for each.
    """
    rows = [("tag", "commit", "made (UTC)", "runs", "products", "size", "changed since")]
    for tag, state in tagged_states(log).items():
        held = [
            product_rows[~product_rows["dropped"]]
            for product in PRODUCTS
            for product_rows in state.product_rows.get(product, {}).values()
        ]
        changed = [
            stored.bytes
            for (_, product, _), stored in products_not_in(state, log)
            if product in PRODUCTS and not stored.dropped
        ]
        counts = f"{len(state.runs):,}", f"{sum(map(len, held)):,}"
        size = byte_size(sum(each["bytes"].sum() for each in held))
        since = f"{len(changed):,} ({byte_size(sum(changed))})" if changed else "none"
        rows.append((tag.name, str(tag.commit), _date(tag.time), *counts, size, since))
    return "\n  ".join([f"Tags of {log.storage.location}", *aligned(rows)])


def describe_commits(log: CommitLog, last: int, count: int | None) -> Iterator[str]:
    """Yield the lines of a table of `count` commits, or of all, from number `last` backwards."""
    names = defaultdict(list)
    for tag in log.tags.values():
        names[tag.commit].append(f"  [tag {tag.name}]")
    numbers = range(last, -1, -1)[:count]
    rows = [
        (str(number), _date(commit.time), _describe_change(commit) + "".join(names[number]))
        for number, commit in zip(numbers, log.commits(numbers), strict=True)
    ]
    yield from aligned([("commit", "time (UTC)", "change"), *rows])
    if earlier := last + 1 - len(numbers):
        yield f"And {counted(earlier, 'earlier commit')}, which --all shows."


def _describe_change(commit: Commit) -> str:
    """Return what one log entry did, in words."""
    if commit.tag:
        return f"tagged commit {commit.tag.commit} as {commit.tag.name}"
    if commit.untag:
        return f"removed the tag {commit.untag}"
    if commit.run is None:
        return f"deleted unused files in {counted(len(commit.condemned), 'folder')}"
    if (stored := commit.stored) is None:
        return f"changed the parameters of {' '.join(commit.run.key)}"
    label = product_label(commit.run.key, stored.snapshot, commit.product)
    if stored.dropped:
        return f"dropped {label}"
    if commit.product == KEPT_RESULTS:
        return f"kept {label} ({stored.rows[0]:,} in all)"
    fields = "" if stored.complete else ", some fields"
    return (
        f"{'fetched' if stored.transient else 'stored'} {label} ({byte_size(stored.bytes)}{fields})"
    )
