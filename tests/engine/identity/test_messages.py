"""A refusal names its cause in the user's words, and its advice works as it is written."""

import itertools
import json
import os
import warnings

import pytest
import torch.distributed.checkpoint as dcp
from torchdata.stateful_dataloader import StatefulDataLoader

import shardpipe as sp

ARGS = "import argparse\nargs = argparse.Namespace(root='data', k=2)\n"


def mapped(script):
    exec(script, scope := {"__name__": "__main__"})
    return sp.from_iterable(range(9)).map(scope["f"])


def changes(old, new):
    (loader := sp.Loader(new)).load_state_dict(sp.Loader(old).state_dict(), allow_changes=True)
    return [text.partition(": ")[2] for text in loader.report.changes]


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("K = 2\nf = lambda n: n * K", "K was 2, and is now 3"),
        ("f = (lambda k: lambda n: n * k)(2)", "k was 2, and is now 3"),
        ("f = lambda n, k=2: n * k", "k was 2, and is now 3"),
        ("K = 2\ndef g(): return K\nf = lambda n: g()", "K was 2, and is now 3"),
        (ARGS + "f = lambda n: (args.root, args.k)", "args.k was 2, and is now 3"),
        (ARGS + "f = lambda n: str(args)", "Namespace.k was 2, and is now 3"),
        (
            "c = {'a': {'b': 'v2'}}\nf = lambda n: c['a']['b']",
            "c['a']['b'] was 'v2', and is now 'v3'",
        ),
        ("c = {'k': 2}\nf = lambda n: c.get('k')", "c['k'] was 2, and is now 3"),
        ("class T:\n k = 2\n def __call__(self, n): self.k\nf = T()", "self.k was 2, and is now 3"),
        ("a, b = [1] * 5000, [2] * 5000\nf = lambda n: a[n] + b[n]", "b differs"),
        ("t = [lambda: 0, 2]\nf = lambda n: t[n]", "t differs"),
        ("API_KEY = 'hunter2'\nf = lambda n: API_KEY", "API_KEY differs"),
        ("db = 'pg://me:hunter2@db'\nf = lambda n: db", "db differs"),
    ],
)
def test_a_changed_value_is_named(script, cause):
    found = changes(mapped(script), mapped(script.replace("2", "3")))
    assert found == [f"function reads a changed value: {cause}"]


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("f = lambda n: n * 2", "its code"),
        ("def scale(n): return n * 2\ndef f(n): return scale(n)", "the code of scale"),
        ("K = 2\ndef f(n): return n * 2 * K", "the code of f; K was 2, and is now 3"),
    ],
)
def test_changed_code_is_told_from_a_changed_value(script, cause):
    found = changes(mapped(script), mapped(script.replace("2", "3")))
    assert found == [f"function changed in {cause}"]


def test_a_state_stays_small_and_a_value_that_it_does_not_name_still_counts():
    names = [f"{'long' * 30}_{n}" for n in range(300)]
    script = "".join(f"{x} = '{'x' * 30}'\n" for x in names) + f"f = lambda n: ({', '.join(names)})"
    assert len(json.dumps(mapped(script).state_dict())) < 3000
    found = changes(mapped(script), mapped(f"{script}\n{names[-1]} = ''"))
    assert found == ["function reaches a changed value, class or library function"]


@pytest.mark.parametrize(
    ("step", "text"),
    [
        (lambda x, n: x.map_model(str, print, batch_size=n), r"map_model\): batch_size was 4, and"),
        (lambda x, n: x.map_batches(dict, size=n), r"map_batches.*\): size was 4, and is now 8"),
        (lambda x, n: x.map_batches(dict, size=n % 8 or None), r"map_batches.*\): size is gone"),
    ],
)
def test_a_batch_size_belongs_to_the_step_that_the_user_wrote(step, text):
    old, new = (step(sp.from_iterable(range(9)), n).shuffle(n) for n in (4, 8))
    with pytest.raises(sp.StateError, match=rf"(?s)step 2 \({text}.*step 3 \(shuffle") as refusal:
        new.load_state_dict(old.state_dict())
    assert "regroup" not in str(refusal.value)


def from_environment(n):
    return n + len(os.getenv("NO_SUCH_VARIABLE", ""))


def numbers():
    yield from map(from_environment, range(9))


class Windowed(sp.WindowStage):
    window_rows = 3

    def __init__(self, function):
        self.order = function

    def drain(self, window, memo, last, context):
        return sp.Drained(window, len(window))


@pytest.mark.parametrize(
    "make",
    [
        lambda **given: sp.from_iterable(range(9)).map(from_environment, **given),
        lambda **given: sp.from_iterable(numbers, **given),
        lambda **given: sp.from_iterable(range(9)).through(Windowed(from_environment), **given),
    ],
)
def test_a_version_is_added_as_the_warning_says(make):
    next(iter(first := sp.Loader(make(), workers=0)))
    with pytest.warns(sp.ShardpipeWarning, match="version=.* one resume, pass allow_changes=True"):
        sp.Loader(make()).load_state_dict(first.state_dict())
    with warnings.catch_warnings():
        warnings.simplefilter("error", sp.ShardpipeWarning)
        second = sp.Loader(make(version="1"), workers=0)
        second.load_state_dict(first.state_dict(), allow_changes=True)
        assert [x.partition(": ")[2] for x in second.report.changes] == ["version= was added"]
        third = sp.Loader(make(version="1"), workers=0)
        third.load_state_dict(second.state_dict())
    assert list(third) == list(range(1, 9))


def test_a_version_ends_the_warning_of_a_model_without_weights():
    def loader(**given):
        rows = sp.from_iterable([{"n": n} for n in range(4)])
        build, apply = lambda device: iter(()), lambda model, batch, context: batch
        return sp.Loader(rows.map_model(build, apply, batch_size=2, **given), workers=0)

    next(iter(first := loader()))
    with pytest.warns(sp.ShardpipeWarning, match="shows no weights"):
        loader().load_state_dict(first.state_dict())
    with warnings.catch_warnings():
        warnings.simplefilter("error", sp.ShardpipeWarning)
        loader(version="1").load_state_dict(first.state_dict(), allow_changes=True)


def times(k):
    return sp.from_iterable(range(6)).map(lambda n: n * k)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stateful_data_loader_goes_on_as_the_refusal_says(workers):
    def resumed(pipe):
        loader = StatefulDataLoader(pipe, batch_size=None, num_workers=workers)
        loader.load_state_dict(first.state_dict())
        return list(loader)

    next(iter(first := StatefulDataLoader(times(1), batch_size=None, num_workers=workers)))
    with pytest.raises(sp.StateError, match=r"call pipe\.allow_changes\(\)"):
        resumed(times(2))
    (pipe := times(2)).allow_changes()
    assert resumed(pipe) == [2, 4, 6, 8, 10]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_goes_on_as_the_refusal_says(tmp_path):
    next(iter(first := sp.Loader(times(1), workers=0)))
    dcp.save({"loader": first}, checkpoint_id=tmp_path)
    second = sp.Loader(pipe := times(2), workers=0)
    with pytest.raises(sp.StateError, match=r"call pipe\.allow_changes\(\)"):
        dcp.load({"loader": second}, checkpoint_id=tmp_path)
    pipe.allow_changes()
    dcp.load({"loader": second}, checkpoint_id=tmp_path)
    assert list(second) == [2, 4, 6, 8, 10]


def kept_from(least):
    blocks = sp.from_iterable(range(3)).flat_map(lambda n: range(50 * n, 50 * n + 50))
    return blocks.filter(lambda n: n % 10 >= least)


@pytest.mark.parametrize("finish", [lambda pipe: pipe, lambda pipe: pipe.batch(4).shard(lanes=2)])
def test_an_edit_within_a_block_warns_that_records_may_shift(finish):
    loader = sp.Loader(finish(kept_from(2)))
    next(iter(loader))
    with pytest.warns(sp.ShardpipeWarning, match="skipped or repeated.*between two epochs"):
        sp.Loader(finish(kept_from(5))).load_state_dict(loader.state_dict(), allow_changes=True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("steps", [0, 40])
def test_an_edit_between_blocks_is_exact_and_does_not_warn(steps):
    loader, edited = sp.Loader(kept_from(2)), sp.Loader(kept_from(5))
    assert len(list(itertools.islice(loader, steps))) == steps
    edited.load_state_dict(loader.state_dict(), allow_changes=True)
    assert list(edited) == [n for n in range(50 if steps else 0, 150) if n % 10 >= 5]


class StopsOnce:
    has_stopped = False

    def __fingerprint__(self):
        return "stops once"

    def __call__(self, batch):
        if batch[0] > 30 and not StopsOnce.has_stopped:
            StopsOnce.has_stopped = True
            raise KeyboardInterrupt
        return {"first": batch[0]}


def test_an_edited_conversion_warns_too(tmp_path, monkeypatch):
    def write(least, **options):
        rows = sp.from_iterable(range(9)).flat_map(lambda n: range(10 * n, 10 * n + 10))
        pipe = rows.filter(lambda n: n % 10 >= least).batch(7, collate=list).map(StopsOnce())
        return pipe.write(sp.ParquetSink(tmp_path / "out"), workers=0, commit_interval=0, **options)

    monkeypatch.setattr(StopsOnce, "has_stopped", False)
    with pytest.raises(KeyboardInterrupt):
        write(2)
    with pytest.warns(sp.ShardpipeWarning, match="skipped or repeated.*delete its work folder"):
        assert write(5, allow_changes=True).resumed_at
