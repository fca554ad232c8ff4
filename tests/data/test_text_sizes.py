import numpy as np
import pyarrow as pa
import pytest

from shardpipe.data.volumes import text_sizes

TEXTS = ["one", "", None, "né", "語" * 100, None, "z"]
SIZES = [3, 0, 0, 3, 300, 0, 1]


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string()])
def test_any_slice_of_a_column_has_the_sizes_of_its_texts(kind):
    for start in range(len(TEXTS) + 1):
        for stop in range(start, len(TEXTS) + 1):
            for column in pa.array(TEXTS, kind)[start:stop], TEXTS[start:stop]:
                assert text_sizes(column).tolist() == SIZES[start:stop]


def test_a_null_that_holds_bytes_has_no_size():
    parts = b"\x05", np.array([0, 1, 3, 6], np.int32), b"abbccc"
    column = pa.Array.from_buffers(pa.string(), 3, [*map(pa.py_buffer, parts)])
    assert text_sizes(column).tolist() == [1, 0, 3]
