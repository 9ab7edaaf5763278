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
    assert IdIndex(np.array([*ids, ids[9]], np.uint64)).duplicate == ids[9]


def test_nothing_is_found_among_no_ids():
    assert IdIndex(np.empty(0, np.uint64)).find(np.arange(3)).tolist() == [ABSENT] * 3
