import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from shardpipe.data.columns import Ragged, Spliced, offsets_of


def rows_of(lengths, first):
    return Ragged(np.arange(first, first + sum(lengths), dtype=np.uint16), offsets_of(lengths))


@settings(max_examples=300)
@given(
    parts=st.lists(st.lists(st.integers(0, 40), min_size=2, max_size=6), min_size=2, max_size=4),
    start=st.integers(0, 5),
    size=st.integers(1, 12),
    copies=st.integers(1, 2),
)
def test_joined_rows_are_cut_like_one_array(parts, start, size, copies):
    parts = [rows_of(x, 1000 * at).slice(at % 2, len(x)) for at, x in enumerate(parts)]
    values = np.concatenate([part.values for part in parts])
    edges = np.append(np.arange(start, len(values), size), len(values)).repeat(copies)
    found = Ragged.concat(parts).recut(edges)
    assert [row.tolist() for row in found.tolist()] == [
        values[a:b].tolist() for a, b in itertools.pairwise(edges)
    ]


def test_only_the_row_across_a_seam_is_copied_and_a_spent_array_is_let_go():
    spent, fresh = rows_of([50, 3], 0), rows_of([40, 41], 1000)
    rows = Ragged.concat([spent.slice(1, 2), fresh]).recut(np.arange(0, 85, 7))
    assert isinstance(rows, Spliced)
    kept, copied = rows._places.arrays
    assert kept is fresh.values and copied.tolist() == [50, 51, 52, 1000, 1001, 1002, 1003]
