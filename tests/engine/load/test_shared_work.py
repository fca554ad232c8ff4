"""What several lanes of one process need whole is made once for all of them."""

import itertools
import json
import threading
import time
from collections import Counter

import pytest

import shardpipe as sp
from shardpipe.engine.protocols.runner import Runner
from shardpipe.engine.workers.shared_work import ALONE

ROWS = 600
calls = []


def logged(n):
    calls.append(n)
    return n


def generated():
    yield from map(logged, range(ROWS))


class OneSplit(sp.Source):
    def splits(self):
        return [0]

    def pieces(self, split):
        return range(0, ROWS, 25)

    def load(self, piece, context):
        rows = range(piece, piece + 25)
        return sp.Block(list(map(logged, rows)), sp.Origins.at(sp.Place("split"), rows))


def numbers():
    return sp.from_iterable(range(ROWS)).map(logged, version="1")


GRAPHS = {
    "take": lambda: numbers().take(ROWS),
    "zip": lambda: numbers().zip(sp.from_iterable(range(ROWS))),
    "permute": lambda: numbers().permute(3),
    "dedup in order": lambda: sp.from_iterable(generated, version="1").dedup(lambda n: n // 2),
    "one split": lambda: sp.from_source(OneSplit(), version="1"),
    "a generator": lambda: sp.from_iterable(generated, version="1"),
    "one path": lambda: sp.from_iterable([0]).flat_map(lambda _: generated(), version="1"),
}


def in_lanes(name):
    return GRAPHS[name]().shuffle(20).batch(5, collate=list).shard(lanes=6)


def without_sharing(monkeypatch, pipe):
    with monkeypatch.context() as patch:
        patch.setattr(Runner, "subscription", lambda *_: ALONE)
        return list(loader := sp.Loader(pipe, 0)), loader.report


@pytest.mark.parametrize(("workers", "memory"), [(0, "256MB"), (3, "256MB"), (2, "40kB")])
@pytest.mark.parametrize("name", GRAPHS)
def test_the_input_runs_once_for_all_lanes(monkeypatch, name, workers, memory):
    expected, report = without_sharing(monkeypatch, in_lanes(name))
    calls.clear()
    loader = sp.Loader(in_lanes(name), workers, memory=memory)
    assert list(loader) == expected
    assert Counter(calls) == Counter(range(ROWS))
    assert (loader.report.read, loader.report.rejected) == (report.read, report.rejected)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", GRAPHS)
def test_lanes_that_resume_at_different_places_join_up(name, workers):
    batches = iter(first := sp.Loader(in_lanes(name), 0))
    list(itertools.islice(batches, 27))  # half of the lanes have begun their second window
    state, rest = json.loads(json.dumps(first.state_dict())), list(batches)
    calls.clear()
    (resumed := sp.Loader(in_lanes(name), workers)).load_state_dict(state)
    assert list(resumed) == rest
    assert Counter(calls)[ROWS - 1] == 1


@pytest.mark.parametrize(
    "record", [str, lambda n: threading.Lock()], ids=["on disk", "unpicklable"]
)
def test_lanes_that_drift_further_apart_than_there_is_room_run_for_themselves(monkeypatch, record):
    pipe = numbers().map(lambda n: (n, record(n))).take(ROWS).map(lambda pair: pair[0])
    pipe = pipe.filter(lambda n: n % 3 or n > 500).shard(lanes=3)
    expected, _ = without_sharing(monkeypatch, pipe)
    calls.clear()
    assert list(sp.Loader(pipe, 0, memory=1000)) == expected
    assert ROWS < len(calls) <= 3 * ROWS


def test_a_lane_that_ends_early_does_not_stop_the_others(monkeypatch):
    pipes = [numbers().take(ROWS).map(str), sp.from_iterable(range(7))]
    pipe = sp.mix(pipes, [9, 1], stop="first").map(str).shard(lanes=4)
    assert list(sp.Loader(pipe, 3)) == without_sharing(monkeypatch, pipe)[0]


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_in_shared_work_reaches_the_caller(workers):
    pipe = sp.from_iterable(range(99)).map(lambda n: n // (n - 50)).take(90).shard(lanes=4)
    with pytest.raises(sp.StageError, match="row 50"):
        list(sp.Loader(pipe, workers))


def test_closing_leaves_no_thread_behind():
    before = set(threading.enumerate())
    slow = sp.from_iterable(range(9000)).map(lambda n: time.sleep(0.0005) or n)
    with sp.Loader(slow.take(9000).shard(lanes=4), 3) as loader:
        batches = iter(loader)
        assert list(itertools.islice(batches, 5)) == list(range(5))
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize("workers", [0, 2])
def test_lanes_list_a_source_once_between_them(workers):
    class Counted(sp.RecordSource):
        _listings = 0

        def splits(self):
            self._listings += 1
            return range(16)

        def read(self, split):
            return range(100 * split, 100 * split + 100)

    pipe = sp.from_source(source := Counted()).shard(lanes=8)
    assert sorted(sp.Loader(pipe, workers)) == list(range(1600))
    assert source._listings == 1
