from collections import namedtuple

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import shardpipe as sp
from support.rows import drain, numbered, numbers, plain


def run(pipe):
    loader = sp.Loader(pipe, workers=0)
    return drain(loader), loader.report


def reject_odd(n):
    if n % 2:
        raise sp.Reject("odd", f"{n} is odd")
    return n


OPERATIONS = {
    "map": (lambda p: p.map(lambda n: n * 3 % 17), lambda xs: [n * 3 % 17 for n in xs]),
    "reject": (lambda p: p.map(reject_odd), lambda xs: [n for n in xs if n % 2 == 0]),
    "filter": (lambda p: p.filter(lambda n: n % 3), lambda xs: [n for n in xs if n % 3]),
    "flat_map": (
        lambda p: p.flat_map(lambda n: range(n % 4)),
        lambda xs: [m for n in xs for m in range(n % 4)],
    ),
    "dedup": (lambda p: p.dedup(), lambda xs: list(dict.fromkeys(xs))),
    "take": (lambda p: p.take(11), lambda xs: xs[:11]),
    "batch": (lambda p: p.batch(4, collate=list).unbatch(), lambda xs: xs),
    "concat": (lambda p: p.concat(p), lambda xs: xs + xs),
    "repeat": (lambda p: p.repeat(2), lambda xs: xs * 2),
    "zip": (lambda p: p.zip(p).map(sum), lambda xs: [2 * n for n in xs]),
    "map_batches": (lambda p: p.map_batches(lambda b: b[::-1][::-1], size=3), lambda xs: xs),
}


@given(
    st.lists(st.integers(0, 40), max_size=150),
    st.lists(st.sampled_from(sorted(OPERATIONS)), max_size=4),
    st.sampled_from([0, 3]),
    st.integers(1, 4),
)
def test_any_graph_equals_plain_python_however_it_is_run(values, names, workers, world):
    pipe, expected = sp.from_iterable(values), values
    for name in names:
        pipe, expected = OPERATIONS[name][0](pipe), OPERATIONS[name][1](expected)
    assert drain(sp.Loader(pipe, workers=workers)) == expected
    shares = [drain(pipe.shard(rank, world, tail="keep")) for rank in range(world)]
    assert sorted(n for share in shares for n in share) == sorted(expected)


def test_every_skipped_record_is_counted_under_its_reason():
    pipe = sp.from_iterable(range(20)).map(reject_odd).filter(lambda n: n < 16, reason="big")
    rows, report = run(pipe.flat_map(lambda n: [n, sp.Reject("item"), n] if n else []).dedup())
    assert rows == [2, 4, 6, 8, 10, 12, 14]
    assert report.rejected == {"odd": 10, "big": 2, "no_output": 1, "item": 7, "duplicate": 7}
    assert report.read == report.written + sum(report.rejected.values())
    assert report.examples["odd"][0] == "from_iterable, row 1: 1 is odd"
    assert report.examples["item"] == ["from_iterable, row 2, item 1"]


def test_a_predicate_may_reject():
    rows, report = run(sp.from_iterable(range(200)).filter(lambda n: reject_odd(n) % 4))
    assert rows == list(range(2, 200, 4))
    assert report.rejected == {"odd": 100, "filtered": 50}


@pytest.mark.parametrize("verb", ["map", "filter", "flat_map", "dedup"])
def test_an_error_names_the_stage_and_the_origin(verb):
    def broken(n):
        return [1 / (n - 700)]

    with pytest.raises(sp.StageError, match=rf"stage {verb}.* row 700: ZeroDivision") as caught:
        list(getattr(sp.from_iterable(range(1000)), verb)(broken))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_a_stop_iteration_in_a_map_is_an_error_not_an_early_end():
    with pytest.raises(sp.StageError, match="row 0"):
        list(sp.from_iterable(range(9)).map(lambda n: next(iter(()))))


def test_flat_map_refuses_a_single_record():
    with pytest.raises(sp.StageError, match="returned a dict"):
        list(sp.from_iterable([1]).flat_map(lambda n: {"n": n}))


def test_randomness_follows_seed_epoch_and_origin_alone():
    pipe = sp.from_iterable(range(300)).flat_map(lambda n: [n, -n - 1])
    pipe = pipe.map(lambda n, rng: (n, rng.random()), seed=1)
    whole = dict(pipe)
    assert len(set(whole.values())) == 600
    assert dict(x for rank in range(7) for x in pipe.shard(rank, 7, tail="keep")) == whole
    pipe.set_epoch(1)
    assert not set(dict(pipe).values()) & set(whole.values())


def test_shuffle_is_a_permutation_that_changes_with_seed_and_epoch():
    pipe = sp.from_iterable(range(500)).shuffle(100, seed=3)
    first = list(pipe)
    assert sorted(first) == list(range(500)) != first
    assert list(pipe) == first
    assert list(sp.from_iterable(range(500)).shuffle(100, seed=4)) != first
    ranks_rows = set(pipe.shard(0, 2, tail="keep"))
    pipe.set_epoch(1)
    assert list(pipe) != first
    assert set(pipe.shard(0, 2, tail="keep")) != ranks_rows


def test_a_shuffle_leaves_source_order_to_take_and_dedup():
    assert sorted(sp.from_iterable(range(500)).take(9).shuffle(4)) == list(range(9))
    firsts = sp.from_iterable(range(500)).dedup(lambda n: n % 10).shuffle(4)
    assert sorted(firsts) == list(range(10))


def test_take_stops_an_endless_source():
    assert list(sp.from_iterable(range(3)).repeat().take(7)) == [0, 1, 2, 0, 1, 2, 0]
    assert list(sp.from_iterable([]).repeat()) == []


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.bool, torch.float32])
def test_large_tensors_stack_as_in_torch(dtype):
    tensors = [(torch.rand(3, 128, 128) * 2).floor().to(dtype) for _ in range(5)]
    for rows in (tensors, [*tensors, tensors[0].transpose(1, 2)]):
        (batch,) = sp.from_iterable(rows).batch(8)
        assert batch.dtype == dtype
        assert torch.equal(batch, torch.stack(rows))


def test_batch_stacks_numbers_and_lists_the_rest():
    Point = namedtuple("Point", "x y")
    record = {
        "t": torch.ones(2),
        "a": np.ones(3, np.int16),
        "n": 1,
        "s": "x",
        "p": Point(0.5, None),
    }
    first, last = sp.from_iterable([record] * 3).batch(2)
    assert (first["t"].shape, first["a"].dtype, first["n"].dtype) == (
        (2, 2),
        torch.int16,
        torch.int64,
    )
    assert first["s"] == ["x", "x"]
    assert first["p"].y == [None, None]
    assert plain(last["p"].x) == [0.5]
    assert next(iter(sp.from_iterable([2**63, 1]).batch(2))) == [2**63, 1]


def test_drop_last_is_counted():
    rows, report = run(sp.from_iterable(numbered(10)).batch(4, drop_last=True))
    assert numbers(rows) == list(range(8))
    assert report.rejected == {"drop_last": 2}


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([torch.ones(2), torch.ones(3)], "padded_batch"),
        ([torch.ones(2), torch.ones(2).half()], "cast"),
        ([{"a": 1}, {}], "fields"),
    ],
)
def test_records_that_cannot_be_stacked_name_the_fix(records, message):
    with pytest.raises(sp.StageError, match=f"row 0 to from_iterable, row 1.*{message}"):
        list(sp.from_iterable(records).batch(2))


@pytest.mark.parametrize(
    ("format", "function"),
    [
        ("records", lambda rows: [{"n": row["n"] + 1} for row in rows]),
        ("columns", lambda columns: {"n": torch.tensor(columns["n"]) + 1}),
        ("arrow", lambda batch: pa.table({"n": batch["n"].to_numpy() + 1})),
    ],
)
def test_map_batches_takes_and_gives_each_form(format, function):
    pipe = sp.from_iterable(numbered(200)).map_batches(function, format=format)
    assert numbers(pipe) == list(range(1, 201))


def test_map_batches_gets_exact_sizes_and_accounts_for_fewer_rows():
    rows, report = run(sp.from_iterable(range(250)).map_batches(lambda b: [-len(b)], size=100))
    assert rows == [-100, -100, -50]
    assert (report.rejected, report.notes) == ({}, {"merged by map_batches": 247})


def test_dedup_tells_kinds_apart_and_ignores_how_text_is_held():
    keys = ["1", b"1", 1, True, None, ("1",), ["1", ""], ["", "1"], {"a": 1}, torch.ones(2), 1.5]
    same = [1.0, np.int8(1), np.str_("1"), ["1"], np.ones(2, np.float32)]
    assert len(list(sp.from_iterable(keys + same).dedup())) == len(keys)
    texts = sp.from_iterable([{"t": "é"}, {"t": ""}, {"t": "b"}])
    in_arrow = texts.map_batches(lambda batch: batch, format="arrow")
    assert list(in_arrow.concat(texts).dedup("t")) == list(texts)


def test_dedup_by_several_fields_and_by_a_missing_one():
    pipe = sp.from_iterable([{"a": n % 2, "b": n % 3} for n in range(12)])
    assert len(list(pipe.dedup(["a", "b"]))) == 6
    with pytest.raises(sp.SchemaError, match=r"dedup: from_iterable, row 0 has no field 'c'"):
        list(pipe.dedup("c"))


def test_zip_refuses_unequal_lengths_unless_told():
    short, long = sp.from_iterable(["a", "b"]), sp.from_iterable(range(3))
    with pytest.raises(sp.InputError, match=r"after 2 records.*row 2"):
        list(short.zip(long))
    assert list(long.zip(short, strict=False)) == [(0, "a"), (1, "b")]


def test_mix_follows_its_weights_and_sees_each_record_once():
    a, b = sp.from_iterable(range(3000)), sp.from_iterable(range(-3000, 0))
    mixed = list(sp.mix([a, b], [3, 1], seed=1))
    assert [n for n in mixed if n >= 0] == list(a)
    assert [n for n in mixed if n < 0] == list(b)
    assert 0.71 < np.mean(np.array(mixed[:2000]) >= 0) < 0.79
    assert list(sp.mix([a, b], [3, 1], seed=2)) != mixed
    until_first = list(sp.mix([a, b], [3, 1], seed=1, stop="first"))
    assert until_first == mixed[: len(until_first)]
    assert 3800 < len(until_first) < 4200
    assert list(sp.mix([a, b], [0, 1])) == list(b)


def test_mix_does_not_depend_on_block_cuts():
    def pipes(wrap):
        return [sp.from_iterable(wrap(range(at, at + 300))) for at in (0, 1000)]

    assert list(sp.mix(pipes(list), [2, 1])) == list(sp.mix(pipes(iter), [2, 1]))


def test_a_stage_that_sets_a_field_leaves_the_input_alone():
    def bump(record):
        record["n"] += 1
        return record

    pipe = sp.from_iterable(numbered(3)).map(bump)
    assert numbers(pipe) == numbers(pipe) == [1, 2, 3]


def test_a_used_up_iterator_is_an_error_not_an_empty_epoch():
    pipe = sp.from_iterable(n for n in range(3))
    assert list(pipe) == [0, 1, 2]
    with pytest.raises(sp.UsageError, match="used up"):
        list(pipe)


@pytest.mark.parametrize(
    "call",
    [
        lambda p: p.batch(0),
        lambda p: p.take(-1),
        lambda p: p.map(3),
        lambda p: p.through(len),
        lambda p: p.shard(2, 2),
        lambda p: p.shard(rank=1),
        lambda p: p.shard(tail="pad"),
        lambda p: p.concat([1]),
        lambda p: p.write("out"),
        lambda p: sp.mix([p], [1, 2]),
        lambda p: sp.from_iterable("data.txt"),
        lambda p: sp.Loader([1]),
    ],
)
def test_bad_arguments_are_refused_at_once(call):
    with pytest.raises(sp.UsageError):
        call(sp.from_iterable([1]))
