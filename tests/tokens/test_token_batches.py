import numpy as np
import pytest
import torch

import shardpipe as sp
from shardpipe import _native
from support.token_shards import store


@pytest.mark.parametrize("level", [0, 3])
@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
def test_kept_batches_are_untouched_while_others_lend_their_memory(tmp_path, level, dtype):
    table = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (2100, 2048))
    table[:, 0] = np.arange(len(table))
    rows = [{"input_ids": row} for row in table]
    reader = store(tmp_path / "out", rows, dtype=dtype, level=level, rows_per_shard=900)
    loader = sp.Loader(reader.stream(shuffle=True, window="2MB").batch(32), workers=2)
    seen, kept = [], []
    for step, batch in enumerate(loader):
        ids = batch["input_ids"]
        assert ids.dtype == torch.int64
        assert ids.untyped_storage().nbytes() == 8 * ids.numel()
        seen += ids[:, 0].tolist()
        kept += [ids[1:]] if step % 3 == 0 else []
    assert sorted(seen) == list(range(len(table))) != seen
    for ids in kept:
        assert np.array_equal(ids, table[ids[:, 0]])


def test_memory_is_lent_again_only_after_its_last_view_is_gone():
    view = _native.recycled_words(50_000)[:10]
    address = view.ctypes.data
    other = _native.recycled_words(50_000)
    assert other.ctypes.data != address
    del view
    assert _native.recycled_words(50_000).ctypes.data == address


def test_widening_stays_inside_its_input():
    ids = np.array([1, 65535, 3], np.uint16)
    assert [run.tolist() for run in _native.widen_runs(ids, [0, 0, 2])] == [[], [1, 65535]]
    for edges in ([0, 4], [2, 1]):
        with pytest.raises(IndexError):
            _native.widen_runs(ids, edges)
