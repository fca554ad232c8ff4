import gc
import os
import threading
import weakref

import pytest
import torch
from torch.utils.data import DataLoader

import shardpipe as sp
from support.lines_sink import LinesSink, read_rows


class Device:
    """What a test changes between runs. Its attributes are private, so no part of the graph."""

    def __init__(self):
        self._room = 100


def numbers(count):
    return sp.from_iterable([{"x": torch.tensor([float(x)])} for x in range(count)])


def build(device):
    return torch.nn.Dropout(0.9).to(device)


def add_noise(model, batch, context):
    return {"x": model(batch["x"]), "noise": context.randn(2), "more": context.randn(2)}


def as_lists(records):
    return [{name: value.tolist() for name, value in record.items()} for record in records]


def test_noise_depends_on_seed_epoch_and_record_alone():
    def rows(pipe=None, epoch=0, **options):
        pipe = (pipe or numbers(10)).map_model(build, add_noise, **options)
        pipe.set_epoch(epoch)
        return as_lists(pipe)

    expected = rows(batch_size=1)
    assert [row["x"] for row in expected] == [[x] for x in range(10)]
    assert len({x for row in expected for x in row["noise"] + row["more"]}) == 40
    assert rows(batch_size=4) == rows(batch_size=7, micro_batch_size=3) == expected
    assert rows(numbers(10).filter(lambda r: r["x"] % 2), batch_size=4) == expected[1::2]
    assert rows(batch_size=4, seed=1) != expected != rows(batch_size=4, epoch=1)


def test_each_device_builds_once_and_all_run_together_in_inference_mode(tmp_path):
    built, together = [], threading.Barrier(2, timeout=20)

    def build(device):
        built.append(torch.is_inference_mode_enabled())
        return threading.Lock()

    def apply(in_use, batch, context):
        assert torch.is_inference_mode_enabled()
        assert in_use.acquire(blocking=False)
        together.wait()
        in_use.release()
        return {"x": batch["x"], "batch": [len(batch["x"])] * len(batch["x"])}

    pipe = numbers(150).map_model(build, apply, batch_size=40, devices=["cpu", "cpu"])
    pipe.write(LinesSink(tmp_path / "out"), workers=3)
    assert built == [False, False]
    assert read_rows(tmp_path / "out") == [
        {"x": [x], "batch": 40 if x < 120 else 30} for x in range(150)
    ]


def test_the_next_batch_loads_while_the_model_runs(tmp_path):
    next_is_loaded = threading.Event()

    def load(record):
        if record["x"] == 127:
            next_is_loaded.set()
        return record

    def apply(model, batch, context):
        assert next_is_loaded.wait(20)
        return batch

    pipe = numbers(128).map(load).map_model(build, apply, batch_size=64)
    assert pipe.write(LinesSink(tmp_path / "out"), workers=2).written == 128


def test_worker_processes_build_once_each(tmp_path):
    log = tmp_path / "builds"

    def build(device):
        with open(log, "a") as file:
            print(os.getpid(), file=file)

    # A forked worker cannot use a GPU that an earlier test has used.
    pipe = numbers(24).map_model(build, lambda _, batch, __: batch, batch_size=2, devices=["cpu"])
    pipe.write(LinesSink(tmp_path / "out"), workers=1, engine="processes")
    assert read_rows(tmp_path / "out") == [{"x": [x]} for x in range(24)]
    loader = DataLoader(pipe, batch_size=None, num_workers=2, multiprocessing_context="fork")
    assert sorted(record["x"].item() for record in loader) == list(range(24))
    builders = log.read_text().split()
    assert len(builders) == len(set(builders)) >= 3
    assert str(os.getpid()) not in builders


def test_running_out_of_device_memory_stops_and_smaller_parts_continue(tmp_path):
    device = Device()

    def apply(model, batch, context):
        if len(batch["x"]) > device._room and batch["x"].max() > 20:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return add_noise(model, batch, context)

    def write(name, **options):
        pipe = numbers(45).map_model(build, apply, batch_size=8, **options).dedup("x")
        return pipe.write(LinesSink(tmp_path / name), commit_interval=0)

    unbroken = write("unbroken")
    device._room = 3
    with pytest.raises(sp.StageError, match=r"out of device memory.*micro_batch_size=4"):
        write("out")
    resumed = write("out", micro_batch_size=3)
    assert (resumed.resumed_at, resumed.rejected) == (16, {})
    assert resumed == unbroken
    assert read_rows(tmp_path / "out") == read_rows(tmp_path / "unbroken")


def test_a_reject_takes_only_its_own_record(tmp_path):
    def apply(model, batch, context):
        if 5 in batch["x"]:
            raise sp.Reject("unlucky")
        return add_noise(model, batch, context)

    report = numbers(9).map_model(build, apply, batch_size=4).write(LinesSink(tmp_path / "out"))
    expected = as_lists(numbers(9).map_model(build, add_noise, batch_size=4))
    assert report.rejected == {"unlucky": 1}
    assert read_rows(tmp_path / "out") == expected[:5] + expected[6:]


def test_outputs_outlive_the_models_buffer_and_can_be_trained_on():
    def apply(buffer, batch, context):
        return {"x": buffer.copy_(batch["x"]), "doubled": batch["x"] * 2}

    records = list(numbers(4).map_model(lambda device: torch.zeros(2, 1), apply, batch_size=2))
    assert [record["x"].item() for record in records] == [0, 1, 2, 3]
    weight = torch.ones(1, requires_grad=True)
    (weight * records[3]["doubled"]).sum().backward()
    assert weight.grad == 6


def test_the_batch_goes_to_the_device_and_the_model_goes_with_the_pipe():
    models = weakref.WeakSet()

    def build(device):
        models.add(model := torch.nn.Identity())
        return model

    def apply(model, records, context):
        return {"where": [(record["x"].device, context.device) for record in records]}

    pipe = numbers(1).map_model(build, apply, batch_size=2, devices="meta", collate=list)
    assert list(pipe) == [{"where": (torch.device("meta"),) * 2}]
    assert len(models) == 1
    del pipe
    gc.collect()
    assert not models


@pytest.mark.parametrize("result", [torch.ones(2), {"y": torch.ones(3)}, {"y": "ab"}, {}])
def test_a_result_that_is_not_a_value_a_record_is_an_error(result):
    with pytest.raises(sp.StageError, match=r"map_model failed on the 2 records.*(dict|each of 2)"):
        list(numbers(2).map_model(build, lambda *_: result, batch_size=2))


def test_a_built_model_is_refused():
    with pytest.raises(sp.UsageError, match=r"build\(device\)"):
        numbers(1).map_model(torch.nn.Identity(), add_noise, batch_size=1)
