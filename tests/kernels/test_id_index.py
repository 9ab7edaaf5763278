"""`IdIndex` finds IDs alike in a hashed table and in a dense one."""

import numpy as np
import pytest

from camels_lake.kernels.halos.id_index import ABSENT, IdIndex


@pytest.mark.parametrize("least", [0, 7, 2**63 + 5, 2**64 - 50_000])
@pytest.mark.parametrize("spread", [1, 2, 100])
def test_each_id_is_found_where_a_dict_has_it(least, spread):
    numbers = np.random.default_rng(0).permutation(400 * spread)[:400].tolist()
    ids = [least + number for number in numbers]
    queries = [*ids, *range(max(0, least - 3), least + 400 * spread + 3), 0, 2**64 - 1]
    index, expected = IdIndex(np.array(ids, np.uint64)), {id: n for n, id in enumerate(ids)}
    found = index.find(np.array(queries, np.uint64)).tolist()
    assert (found, index.duplicate) == ([expected.get(id, ABSENT) for id in queries], None)
    index.prepare_for_misses()
    matches = zip(*index.matches(np.array(queries, np.uint64)), strict=True)
    assert list(matches) == [(row, slot) for row, slot in enumerate(found) if slot != ABSENT]
    assert IdIndex(np.array([*ids, ids[9]], np.uint64)).duplicate == ids[9]


def test_ids_are_compared_whatever_their_sign_or_width():
    ids = np.array([5, 2**31, 2**32 - 1], np.uint32)
    forms = [ids, ids.view("i4"), ids.astype("i8"), ids.astype("u8")]
    for listed in forms:
        assert [IdIndex(listed).find(form).tolist() for form in forms] == [[0, 1, 2]] * 4
    longer = ids + np.uint64(2**56)
    assert IdIndex(ids).find(longer).tolist() == [ABSENT] * 3
    assert IdIndex(ids, low_32_bits=True).find(longer).tolist() == [0, 1, 2]


def test_claims_show_the_repeated_and_the_absent_ids():
    index = IdIndex(np.array([1, 2, 3, 2, 4, 4, 5]))
    for ids in ([1, 2, 9], [3] * 256):
        index.claim(index.find(np.array(ids)))
    assert index.repeated_ids().tolist() == [2, 3]
    assert index.unclaimed().tolist() == [4, 5, 6]


def test_nothing_is_found_among_no_ids():
    assert IdIndex(np.empty(0, np.uint64)).find(np.arange(3)).tolist() == [ABSENT] * 3
