"""A short table of paths, and a pipe that decodes and encodes its clips and logs where it did."""

import os
import signal
import threading
import time
from collections import Counter

import torch

import shardpipe as sp

CLIPS = 48


def make_table(folder):
    rows = "".join(f"clip-{number}.mp4,{number}\n" for number in range(CLIPS))
    (folder / "clips.csv").write_text(f"path,number\n{rows}")


def encoded(folder, rank=0, *, log="local", table=None, dies_at=None, pixels=300_000, nap=0):
    """Four clips fill a block, so the table's one block becomes many."""
    lock = threading.Lock()  # no stage may need to be pickled

    def note(stage, numbers):
        with lock, open(folder / f"{log}.log", "a") as file:
            file.writelines(f"{stage} {number} {rank}\n" for number in numbers)
        time.sleep(0.01)

    def decode(row):
        note("decode", [number := int(row["number"])])
        if number % 11 == 3:
            raise sp.Reject("corrupt", row["path"])
        return {"number": number, "frames": torch.full([pixels], float(number))}

    def build(device):
        torch.manual_seed(0)
        return torch.nn.Linear(8, 4).to(device)

    def encode(model, batch, context):
        note("encode", numbers := batch["number"].tolist())
        time.sleep(nap)
        if dies_at in numbers:
            os.kill(os.getpid(), signal.SIGKILL)
        latents = model(batch["frames"][:, :8]) + context.randn(4)
        # The sum tells which clips shared a batch.
        together = [sum(numbers)] * len(numbers)
        return {"number": numbers, "latents": latents.half(), "together": together}

    pipe = sp.read_csv(table or folder / "clips.csv").map(decode, version="1")
    return pipe.map_model(build, encode, batch_size=3, seed=5, version="1")


def logged(folder, log, stage):
    """How often each clip went through a stage, and the ranks that ran it."""
    lines = [line.split() for line in (folder / f"{log}.log").read_text().splitlines()]
    calls = [(int(number), int(rank)) for name, number, rank in lines if name == stage]
    return Counter(number for number, _ in calls), {rank for _, rank in calls}
