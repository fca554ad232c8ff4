"""Every stream resumes on any ranks, and with `lanes=` has one order on all of them."""

import itertools
import json
import subprocess
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import shardpipe as sp
from support.ranks import torchrun
from support.rows import drain, numbered

pytestmark = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create", "ignore:.*left out of this epoch"
)


def source():
    return sp.from_iterable(range(0, 90, 5)).flat_map(lambda n: numbered(90)[n : n + 5])


def picky(row):
    if int(row["n"]) % 7 == 3 or 8 <= row["n"] < 16:
        raise sp.Reject("picky")
    return row


def documents():
    return source().map(lambda row: {"input_ids": [row["n"]] * (1 + row["n"] % 4)})


GRAPHS = {
    "lopsided": lambda data: source().filter(lambda row: row["n"] % 10 < 5 or row["n"] < 20),
    "dedup": lambda data: source().dedup(lambda row: row["n"] * 7 % 61).shuffle(9).batch(2),
    "packed": lambda data: documents().shuffle(7).pack(5).batch(2),
    "bucketed": lambda data: documents().bucket(3, window=9).padded_batch(3, pad_id=0),
    "mixed": lambda data: sp.mix([source().take(9).repeat(3), source().shuffle(6)], seed=3),
    "indexed": lambda data: sp.open(data / "rows").stream(shuffle=True).batch(4, drop_last=True),
    "rejected batches": lambda data: sp.open(data / "rows").stream().map(picky).batch(4),
    "windowed": lambda data: sp.open(data / "parquet").stream(shuffle=True, window=160).batch(4),
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lanes")
    sp.from_iterable(numbered(103)).write(sp.LMDBSink(folder / "rows"))
    sp.from_iterable(numbered(103)).write(sp.ParquetSink(folder / "parquet", rows_per_group=8))
    return folder


def on_ranks(pipe, world, state=None, steps=None, tail="keep"):
    """The items in the order in which they are dealt, and the loaders."""
    loaders = [
        sp.Loader(pipe, rank % 2, rank=rank, world=world, tail=tail) for rank in range(world)
    ]
    for loader in loaders if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    shares = [drain(itertools.islice(loader, steps)) for loader in loaders]
    return [x for step in itertools.zip_longest(*shares) for x in step if x is not None], loaders


@pytest.mark.parametrize("worlds", [(2, 3, 1), (3, 1, 2), (1, 4, 2), (4, 2, 4)])
@pytest.mark.parametrize("name", GRAPHS)
def test_one_ranks_state_resumes_all_on_any_world(data, name, worlds):
    pipe, state, seen = GRAPHS[name](data), None, []
    for world, steps in zip(worlds, (2, 2, None), strict=True):
        items, loaders = on_ranks(pipe, world, state, steps)
        seen, state = seen + items, loaders[0].state_dict()
    unbroken, _ = on_ranks(pipe, worlds[0])
    assert Counter(map(repr, seen)) == Counter(map(repr, unbroken))


@pytest.mark.parametrize("name", GRAPHS)
def test_with_lanes_every_layout_has_one_order(data, name):
    pipe = GRAPHS[name](data).shard(lanes=4)
    whole, (alone,) = on_ranks(pipe, 1)
    for world in (2, 3, 4, 5):
        items, loaders = on_ranks(pipe, world)
        assert items == whole
        rejected = sum((Counter(loader.report.rejected) for loader in loaders), Counter())
        assert rejected == Counter(alone.report.rejected)
    state, seen = None, []
    for world, steps in [(3, 1), (2, 2), (5, 1), (1, 3), (4, None)]:
        items, loaders = on_ranks(pipe, world, state, steps)
        seen, state = seen + items, loaders[-1].state_dict()
    assert seen == whole


@pytest.mark.parametrize("world", [2, 3, 4])
def test_with_lanes_a_lopsided_filter_costs_less_than_a_step(data, world):
    pipe = GRAPHS["lopsided"](data).shard(lanes=4)
    whole, _ = on_ranks(pipe, 1)
    spare = len(whole) % world
    items, loaders = on_ranks(pipe, world, tail="drop")
    assert items == whole[: len(whole) - spare]
    assert loaders[0].report.notes.get("tail_dropped", 0) == spare
    assert on_ranks(pipe, world, tail="repeat")[0] == whole + whole[: -spare % world]


def test_with_lanes_dataloader_workers_have_the_same_order(data):
    pipe = GRAPHS["packed"](data).shard(lanes=3)
    assert drain(DataLoader(pipe, None, num_workers=2)) == drain(pipe) == on_ranks(pipe, 2)[0]


def test_a_stream_that_is_in_step_is_dealt_anew_and_repeats_no_work(data, monkeypatch):
    reader, read = sp.open(data / "rows"), []
    _, (first, _) = on_ranks(reader.stream(shuffle=True).batch(4), 2, steps=3)
    resumed = sp.Loader(reader.stream(shuffle=True).batch(4), 0, rank=1, world=4, tail="keep")
    resumed.load_state_dict(first.state_dict())
    take = type(reader).take
    monkeypatch.setattr(type(reader), "take", lambda self, x: read.extend(x) or take(self, x))
    assert len(list(resumed)) == 5
    assert len(read) == 20


def test_a_rank_that_has_run_out_cannot_speak_for_those_that_have_not(data):
    pipe = GRAPHS["lopsided"](data)
    _, loaders = on_ranks(pipe, 2)
    with pytest.raises(sp.StateError, match="does not say where rank 0 of 2 was"):
        sp.Loader(pipe, rank=0, world=3, tail="keep").load_state_dict(loaders[1].state_dict())
    assert on_ranks(pipe, 3, loaders[0].state_dict() | loaders[1].state_dict())[0] == []


def test_a_state_stays_small_on_many_ranks():
    pipe = sp.from_iterable(range(50_000)).shuffle(4).batch(2, collate=torch.tensor)
    next(iter(loader := sp.Loader(pipe, 0, rank=7, world=512, tail="keep")))
    assert len(json.dumps(loader.state_dict())) < 1000


def test_a_distributed_checkpoint_of_two_ranks_loads_on_three(data, tmp_path):
    script = Path(__file__).with_name("on_three_ranks.py")
    subprocess.run(**torchrun(3, script, data / "rows", tmp_path), check=True)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(3)]

    def dealt(name):
        legs = ([x[name]["head"] for x in ranks[:2]], [x[name]["rest"] for x in ranks])
        return [batch for leg in legs for step in zip(*leg, strict=True) for batch in step]

    whole, left = ranks[0]["whole"], ranks[0]["lanes"].get("tail_dropped", 0)
    assert dealt("lanes") == whole[: len(whole) - left] and left < 3
    # Each rank ran only its two lanes.
    calls = [set(x["lanes"]["calls"]) for x in ranks]
    assert all(len(a & b) <= 18 for a, b in itertools.combinations(calls, 2))
    for name, kept in {"live": sum(map(len, whole)), "rejected batch": 99}.items():
        seen = [n for batch in dealt(name) for n in batch]
        assert kept - 2 * 4 <= len(seen) == len(set(seen)) <= kept


def shares(long):
    class Shares(sp.RecordSource):
        def splits(self):
            return range(4)

        def read(self, split):
            return [split] * (long if split % 2 else 30)

    return sp.from_source(Shares())


@pytest.mark.parametrize("workers", [0, 2])
def test_lanes_that_repeat_at_different_paces_are_told(workers):
    pipe = shares(300).repeat().batch(2).shard(lanes=4)
    with pytest.warns(sp.ShardpipeWarning, match="each lane or rank repeats its own") as caught:
        assert len(list(itertools.islice(sp.Loader(pipe, workers), 3000))) == 3000
    assert len(caught) == 1


@pytest.mark.filterwarnings("error::shardpipe.ShardpipeWarning")
@pytest.mark.parametrize(("long", "times", "count"), [(33, None, 3000), (300, 8, 2640)])
def test_even_shares_and_counted_repeats_draw_no_warning(long, times, count):
    pipe = shares(long).repeat(times).batch(2).shard(lanes=4)
    assert len(list(itertools.islice(sp.Loader(pipe), 3000))) == count
