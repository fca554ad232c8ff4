"""A resume after `pack` and `batch` makes again only the block in which it goes on."""

import itertools
from collections import Counter

import numpy as np
import pytest

import shardpipe as sp
from graphs.counts import counts_of
from support.counting import CallLog

BLOCKS, DOCUMENTS = 6, 40


def documents(block):
    lengths = np.random.default_rng(block).integers(1, 30, DOCUMENTS)
    return [{"input_ids": np.arange(size) + 100 * at} for at, size in enumerate(lengths)]


def batches(log, size=2):
    return sp.from_iterable(range(BLOCKS)).map(log).flat_map(documents).pack(7).batch(size)


def ids(items):
    return [batch["input_ids"].tolist() for batch in items]


def stops(log):
    """The state and the counts after each batch."""
    loader = sp.Loader(batches(log), workers=0)
    return [(loader.state_dict(), counts_of(loader.report)) for _ in loader]


def resumed(pipe, state):
    loader = sp.Loader(pipe, workers=0)
    loader.load_state_dict(state)
    return loader


@pytest.fixture
def log(tmp_path):
    return CallLog(tmp_path / "calls")


def test_most_resumes_make_one_block_however_late(log):
    made = Counter()
    for state, _ in stops(log)[:-1]:
        log.clear()
        next(iter(resumed(batches(log), state)))
        made[len(log.calls())] += 1
    assert made[1] > 0.85 * made.total(), made


def test_the_batches_and_the_counts_add_up_over_two_resumes(log):
    whole = sp.Loader(batches(log), workers=0)
    wanted = ids(whole)
    for done, (state, counts) in enumerate(stops(log), 1):
        second = resumed(batches(log), state)
        found = ids(itertools.islice(iter(second), done % 13))
        third = resumed(batches(log), second.state_dict())
        assert found + ids(third) == wanted[done:]
        counts.update(counts_of(second.report))
        counts.update(counts_of(third.report))
        assert counts == counts_of(whole.report)


def test_the_batch_size_may_change_after_any_resume(log):
    rows = [row for batch in ids(batches(log)) for row in batch]
    for done, (state, _) in enumerate(stops(log)[:-20], 1):
        second = resumed(batches(log), state)
        done += len(list(itertools.islice(iter(second), done % 13)))
        (batch,) = ids(itertools.islice(resumed(batches(log, 3), second.state_dict()), 1))
        assert batch == rows[2 * done :][:3]
