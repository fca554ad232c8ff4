"""Whole conversions and training runs on a real CUDA device."""

import subprocess
from pathlib import Path

import pytest
import torch

import shardpipe as sp
from support.ranks import torchrun
from support.rows import numbered
from support.token_shards import documents, flat_ids, store

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
ROWS, SIZE = 24, 3


def build(device):
    assert device.type == "cuda"
    return torch.full((), 2.0, device=device)


def noisy(model, batch, context):
    return {"n": batch["n"], "y": model * batch["n"][:, None] + context.randn(4)}


def encoded(apply=noisy, build=build, **options):
    rows = sp.from_iterable([{"n": n} for n in range(ROWS)])
    return rows.map_model(build, apply, batch_size=4, **options)


def values(rows):
    return [row["y"].tolist() for row in rows]


def on_the_cpu():
    return values(encoded(build=lambda _: 2.0, devices=["cpu"]))


def on_gpu_ranks(world, *arguments):
    launch = torchrun(world, Path(__file__).with_name("on_gpu_ranks.py"), *arguments)
    del launch["env"]["CUDA_VISIBLE_DEVICES"]
    subprocess.run(launch["args"], env=launch["env"] | {"NCCL_SOCKET_IFNAME": "lo"}, check=True)


@pytest.mark.parametrize("engine", ["threads", "processes"])
def test_a_conversion_stores_what_the_cpu_would_even_after_cuda_has_started(engine, tmp_path):
    torch.ones(1, device="cuda")
    encoded().write(sp.LMDBSink(tmp_path / "out"), engine=engine, workers=2)
    assert values(sp.open(tmp_path / "out")) == on_the_cpu()


def test_worker_processes_run_a_model_after_cuda_has_started():
    torch.ones(1, device="cuda")
    with sp.Loader(encoded(), workers=2, processes=True, device="cuda") as loader:
        assert values(loader) == on_the_cpu()


@pytest.mark.parametrize(("backend", "world"), [("nccl", 1), ("gloo", 2)])
def test_ranks_convert_on_the_gpu_and_then_train_on_it(backend, world, tmp_path):
    on_gpu_ranks(world, backend, tmp_path)
    assert values(sp.open(tmp_path / "out")) == on_the_cpu()
    seen = [torch.load(tmp_path / f"{rank}.pt") for rank in range(world)]
    assert sorted(torch.cat(seen).tolist()) == list(range(ROWS))


def test_a_run_out_of_memory_goes_on_in_smaller_parts(tmp_path):
    def greedy(model, batch, context):
        if len(batch["n"]) > 2 and batch["n"][0] >= 16:
            torch.empty(2**42, device=context.device)
        return noisy(model, batch, context)

    with pytest.raises(sp.StageError, match="micro_batch_size=2"):
        encoded(greedy).write(sp.LMDBSink(tmp_path / "out"))
    encoded(greedy, micro_batch_size=2).write(sp.LMDBSink(tmp_path / "out"))
    assert values(sp.open(tmp_path / "out")) == on_the_cpu()


@pytest.mark.parametrize("engine", ["threads", "processes"])
@pytest.mark.parametrize("sink", [sp.LMDBSink, sp.MemmapSink, sp.ParquetSink, sp.WebDatasetSink])
def test_tensors_that_a_map_leaves_on_the_gpu_are_stored(sink, engine, tmp_path):
    pipe = sp.from_iterable(range(8)).map(lambda n: {"y": torch.full((4,), n, device="cuda")})
    pipe.write(sink(tmp_path / "out"), engine=engine, workers=2)
    assert values(sp.open(tmp_path / "out")) == [[n] * 4 for n in range(8)]


def test_files_saved_from_a_gpu_load_on_the_cpu(tmp_path):
    torch.save({"y": torch.arange(6.0, device="cuda").bfloat16()[::2]}, tmp_path / "a.pt")
    (row,) = sp.list_files(tmp_path, "*.pt").load_torch()
    assert (row["y"].is_cpu, row["y"].tolist()) == (True, [0, 2, 4])


@pytest.mark.parametrize("pin_memory", [True, False])
def test_recycled_token_batches_keep_their_ids_while_the_gpu_lags(pin_memory, tmp_path):
    rows = documents(2000, 2000)
    windows = store(tmp_path / "tokens", rows).windows(1024)
    batches = []
    for batch in sp.Loader(windows.stream().batch(16), device="cuda", pin_memory=pin_memory):
        torch.cuda._sleep(10**7)  # the next copies queue up behind it
        batches.append(batch["input_ids"])
    inputs = torch.cat(batches)[:, :-1]  # a window ends with the first id of the next
    assert inputs.flatten().tolist() == flat_ids(rows)[: len(windows) * 1024]


@pytest.fixture
def shuffled(tmp_path):
    sp.from_iterable(numbered(ROWS)).write(sp.LMDBSink(tmp_path / "rows"))
    return lambda: sp.open(tmp_path / "rows").stream(shuffle=True).select("n")


class Recording(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.seen = []

    def forward(self, n):
        assert n.is_cuda
        self.seen.append(n.tolist())
        return {"loss": super().forward(n.float()[:, None]).mean()}


def check_resume(whole, rest, stop):
    epochs = [whole[: ROWS // SIZE], whole[ROWS // SIZE :]]
    assert [sorted(n for batch in x for n in batch) for x in epochs] == [list(range(ROWS))] * 2
    assert epochs[0] != epochs[1]
    assert rest == whole[stop:]


def test_the_trainer_of_transformers_resumes_on_the_gpu(shuffled, tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # or it would use DataParallel

    def train(checkpoint=None):
        arguments = transformers.TrainingArguments(
            tmp_path / "run", per_device_train_batch_size=SIZE, max_steps=16, save_steps=11
        )
        transformers.Trainer(model := Recording(), arguments, None, shuffled()).train(checkpoint)
        return model.seen

    check_resume(train(), train(str(tmp_path / "run" / "checkpoint-11")), 11)


@pytest.mark.parametrize("device", [None, "cuda"])
def test_lightning_resumes_on_the_gpu(device, shuffled, tmp_path):
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = Recording()

        def training_step(self, batch):
            return self.layer(batch["n"])["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.0)

    def fit(checkpoint=None):
        saver = lightning.pytorch.callbacks.ModelCheckpoint(
            tmp_path / "run", "{step}", every_n_train_steps=11, save_top_k=-1
        )
        trainer = lightning.Trainer(
            accelerator="cuda", devices=1, max_epochs=2, callbacks=[saver], logger=False
        )
        loader = sp.Loader(shuffled().batch(SIZE), device=device)
        trainer.fit(model := Model(), loader, ckpt_path=checkpoint)
        return model.layer.seen

    check_resume(fit(), fit(tmp_path / "run" / "step=11.ckpt"), 11)
