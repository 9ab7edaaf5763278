"""Earlier states of a lake: opening one by a tag or a commit number, and comparing two."""

import numbers
import unicodedata
from collections.abc import Iterator
from itertools import chain

import numpy as np

from camels_lake.errors import MissingDataError, UsageError, listing, short_repr
from camels_lake.schema.products import KEPT_RESULTS
from camels_lake.store.log import CommitLog, Tag
from camels_lake.store.storage import Storage
from camels_lake.store.stored_products import ProductKey, StoredProduct, products_from_rows

At = str | int | None  # a tag's name, a commit number, or None for the latest state

_LONGEST_NAME = 100

# The state that each tag names, by the lake's location and ID.
_tagged_states: dict[tuple[str, str], dict[Tag, CommitLog]] = {}


def checked_tag_name(name: object) -> str:
    """Return a tag's name in Unicode's composed form, or raise `UsageError` if it cannot be one."""
    if not isinstance(name, str):
        raise UsageError(f"A tag's name is text, such as 'paper-v1', not {short_repr(name)}.")
    name = unicodedata.normalize("NFC", str(name).strip())
    if not 0 < len(name) <= _LONGEST_NAME:
        problem = f"it must have 1 to {_LONGEST_NAME} characters"
    elif not name.isprintable():
        problem = "it has a line break, a tab or an invisible character"
    elif name.removeprefix("+").isdecimal():
        problem = "it would be taken for a commit number"
    elif name.startswith("-"):
        problem = "it starts with a minus sign, as a command's options do"
    else:
        return name
    raise UsageError(
        f"{short_repr(name)} cannot name a tag: {problem}. Choose a name such as 'paper-v1'."
    )


def find_tag(log: CommitLog, name: object) -> Tag:
    """Return the tag with this name, or raise `MissingDataError` with the names that exist."""
    name = checked_tag_name(name)
    if name in log.tags:
        return log.tags[name]
    advice = "`camels-lake tag LAKE NAME` makes one."
    if log.tags:
        advice = f"Its tags are {listing(map(repr, reversed(log.tags)))}."
    raise MissingDataError(f"The lake at {log.storage.location} has no tag {name!r}. {advice}")


def resolve_state(log: CommitLog, at: object) -> tuple[int, str | None]:
    """Return the commit number that `at` stands for, and the tag's name if it is one.

    Text that is only digits is a commit number, as on the command line.
    """
    if isinstance(at, str):
        digits = at.strip().removeprefix("+")
        if not (digits.removeprefix("-").isdecimal() and len(digits) <= _LONGEST_NAME):
            tag = find_tag(log, at)
            return tag.commit, tag.name
        at = int(digits)
    if isinstance(at, bool) or not isinstance(at, numbers.Integral):
        raise UsageError(f"at= is the name of a tag or a commit number, not {short_repr(at)}.")
    if not 0 <= int(at) < log.entries:
        commits = f"Its commits are 0 to {log.last_commit}" if log.entries else "It has none yet"
        raise MissingDataError(
            f"The lake at {log.storage.location} has no commit {short_repr(int(at))}. {commits}, "
            "as `camels-lake log` shows."
        )
    return int(at), None


def open_state(storage: Storage, at: At) -> CommitLog:
    """Read a lake's log as it was at a tag or a commit number, or as it is now if `at` is None."""
    log = CommitLog.open(storage)
    if at is None:
        return log
    commit, name = resolve_state(log, at)
    state = state_at(log, commit)
    state.is_fixed, state.opened_tag = True, name
    return state


def state_at(log: CommitLog, commit: int) -> CommitLog:
    """Return a new log of the same lake, which ends with the entry numbered `commit`."""
    if commit == log.last_commit:
        return log.copy()
    return CommitLog.open_at_entry(log.storage, log.lake_id, commit + 1)


def tagged_states(log: CommitLog) -> dict[Tag, CommitLog]:
    """Return the state that each of a log's tags names. They are shared, so none may be changed.

    A process reads each state once.
    """
    lake = log.storage.location, log.lake_id
    if not log.tags:
        _tagged_states.pop(lake, None)
        return {}
    known = _tagged_states.get(lake, {})
    states = {tag: known.get(tag) or state_at(log, tag.commit) for tag in log.tags.values()}
    _tagged_states[lake] = states
    return states


def products_not_in(
    state: CommitLog, other: CommitLog, product: str | None = None
) -> Iterator[tuple[ProductKey, StoredProduct]]:
    """Yield the products of `state` that `other` lacks, or has in another version.

    With `product`, only that kind is compared.
    """
    for name, rows_by_run in state.product_rows.items():
        if product not in (None, name):
            continue
        for run, rows in rows_by_run.items():
            others = other.product_rows.get(name, {}).get(run, rows[:0])
            if rows.tobytes() == others.tobytes():
                continue
            versions = set(_versions(others))
            differs = np.array([version not in versions for version in _versions(rows)], bool)
            for stored in products_from_rows(rows[differs]):
                yield (run, name, stored.snapshot), stored


def _versions(rows: np.ndarray) -> list[tuple[int, bytes, bool]]:
    """Return the snapshot number, the folder ID and whether it is dropped, for each of the rows."""
    return rows[["snapshot", "folder_id", "dropped"]].tolist()


def has_same_data(first: CommitLog, second: CommitLog) -> bool:
    """Return whether two states have the same runs, parameters and products, results aside."""
    differences = chain(products_not_in(first, second), products_not_in(second, first))
    return first.runs == second.runs and all(key[1] == KEPT_RESULTS for key, _ in differences)
