import json
import time

import pytest

import shardpipe as sp
from shardpipe.data.report import StageReport
from shardpipe.engine.load import bottleneck as module
from shardpipe.engine.load import epoch_iterator
from shardpipe.engine.protocols.runner import Runner

NAP = 0.01


def slow(record):
    time.sleep(NAP)
    return record


def slow_records():
    for n in range(20):
        yield slow({"n": n})


class SlowWindow(sp.WindowStage):
    name, window_rows = "slow window", 1

    def drain(self, block, memo, last, context):
        time.sleep(NAP * len(block))
        return sp.Drained(block, len(block))


def numbers():
    return sp.from_iterable([{"n": n} for n in range(20)])


def stored(folder):
    numbers().write(sp.MemmapSink(folder))
    return sp.open(folder).stream()


GRAPHS = {
    "map(slow)": lambda _: numbers().map(dict).map(slow).shuffle(5).batch(2),
    "from_iterable": lambda _: sp.from_iterable(slow_records).dedup("n").batch(2),
    "slow window": lambda _: numbers().through(SlowWindow()).shuffle(5).map(dict),
    "filter(slow)": lambda _: sp.mix([numbers().filter(slow), numbers()], stop="all").permute(0),
    "map(slow)#stored": lambda folder: stored(folder).map(slow).batch(2),
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("case", GRAPHS)
def test_time_goes_to_the_stage_that_took_it_and_to_no_other(tmp_path, case, workers):
    list(loader := sp.Loader(GRAPHS[case](tmp_path / "rows"), workers))
    report, name = loader.report, case.removesuffix("#stored")
    seconds = {stage.name: stage.seconds for stage in report.stages}
    assert seconds[name] >= 20 * NAP
    assert all(seconds.values())
    assert 20 * NAP <= sum(seconds.values()) <= report.seconds
    assert 0 < report.waited <= report.seconds
    assert name in report.timing()
    assert report.bottleneck in str(report)


def test_the_time_of_the_training_loop_is_not_waiting():
    for _ in (loader := sp.Loader(numbers())):
        time.sleep(NAP)
    report = loader.report
    assert report.seconds - report.waited >= 20 * NAP
    time.sleep(NAP)
    assert loader.report.seconds == report.seconds, "the pass has ended"


def test_a_conversion_times_its_stages_and_stores_no_time(tmp_path):
    report = numbers().map(slow).write(sp.ParquetSink(tmp_path / "out"), workers=0)
    assert report.to_dict()["stage_seconds"]["map(slow)"] >= 20 * NAP
    assert "seconds" not in json.dumps(sp.open(tmp_path / "out").manifest.report)


@pytest.mark.parametrize(
    ("slowest", "workers", "busy_cores", "waited", "for_ranks", "words"),
    [
        ("map(f)", 2, 1, 0.1, 0, "the training loop is the bottleneck"),
        ("map(f)", 2, 1, 5, 4, "another rank is the bottleneck"),
        ("map(f)", 0, 1, 5, 0, "map(f) is the bottleneck: it runs only while the loop waits"),
        ("map(f)", 2, 1, 5, 0, "try processes=True"),
        ("map(f)", 2, 2, 5, 0, "try workers=4"),
        ("map(f)", 4, 4, 5, 0, "every core has a worker"),
        ("stream", 4, 4, 5, 0, "storing the data uncompressed"),
        ("stream", 2, 0.1, 5, 0, "stream is the bottleneck: it mostly waits"),
        ("stream", 2, 1, 5, 0, "try workers=4"),
        ("pack", 2, 1, 5, 0, "pack is the bottleneck: it runs on one thread"),
    ],
)
def test_the_advice_fits_the_cause(
    monkeypatch, slowest, workers, busy_cores, waited, for_ranks, words
):
    monkeypatch.setattr(module, "usable_cores", lambda: 4)
    kinds = {"stream": "source", "map(f)": "record", "pack": "window"}
    stages = [sp.StageReport(x, kinds[x], seconds=9 if x == slowest else 1) for x in kinds]
    runner = Runner(workers)
    runner.waits.sampled_seconds, runner.waits.cpu_seconds = waited, waited * busy_cores
    report = sp.Report(stages=stages, seconds=10, waited=waited)
    assert words in module.bottleneck(report, runner, for_ranks)


@pytest.mark.parametrize(
    ("start", "waited", "is_the_loop"),
    [((2, 2), 2.1, True), ((2, 2), 4, False), ((9, 9), 9, False)],
)
def test_a_wait_at_the_start_alone_blames_no_stage(start, waited, is_the_loop):
    report = sp.Report(stages=[sp.StageReport("mix", "window")], seconds=10, waited=waited)
    line = module.bottleneck(report, Runner(2), 0, module.Start(*start))
    assert line.startswith("the training loop" if is_the_loop else "mix")


@pytest.mark.parametrize("lanes", [None, 3])
def test_the_start_ends_once_each_lane_has_given_an_item(monkeypatch, lanes):
    monkeypatch.setattr(epoch_iterator, "bottleneck", lambda *arguments: arguments[3])
    items = iter(loader := sp.Loader(numbers().map(slow).shard(lanes=lanes), workers=0))
    for _ in range(lanes or 1):
        next(items)
    assert loader.report.bottleneck is None
    waited = loader.report.waited
    list(items)
    assert loader.report.bottleneck.waited == waited


@pytest.mark.parametrize("lanes", [None, 1])
def test_a_block_that_was_begun_before_a_resume_is_timed_and_not_counted_again(lanes):
    pipe = numbers().shuffle(50).shard(lanes=lanes)
    next(iter(first := sp.Loader(pipe)))
    resumed = sp.Loader(pipe)
    resumed.load_state_dict(first.state_dict())
    next(iter(resumed))
    assert resumed.report.stages[-1].seconds > 0
    assert resumed.report.bottleneck
    assert first.report.read + resumed.report.read == 20


def test_a_random_stage_is_never_to_be_stored():
    report = sp.Report(stages=[StageReport("map(crop)", "record", seconds=9)], seconds=9, waited=8)
    runner = Runner(1024, processes=object())
    assert "write()" in module.bottleneck(report, runner, 0)
    assert "its input smaller" in module.bottleneck(report, runner, 0, None, ["map(crop)"])
