"""Run under torchrun by test_cuda_jobs.py: a conversion, then an epoch with a resume in it."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import shardpipe as sp

BACKEND, OUT = sys.argv[1], Path(sys.argv[2])


def noisy(model, batch, context):
    assert batch["n"].is_cuda
    return {"n": batch["n"], "y": model * batch["n"][:, None] + context.randn(4)}


def live_loader():
    rows = sp.open(OUT / "out").stream(shuffle=True).filter(lambda row: row["n"] >= 0)
    return sp.Loader(rows.batch(3), device="cuda")


def main():
    dist.init_process_group(BACKEND)
    rows = sp.from_iterable([{"n": n} for n in range(24)])
    encoded = rows.map_model(lambda _: 2.0, noisy, batch_size=4)
    encoded.write(sp.LMDBSink(OUT / "out"), engine="ranks")

    first, second = live_loader(), live_loader()
    seen = [next(iter(first))["n"]]
    dcp.save({"loader": first}, checkpoint_id=OUT / "state")
    dcp.load({"loader": second}, checkpoint_id=OUT / "state")
    for batch in second:
        dist.all_reduce(batch["y"])
        seen.append(batch["n"])
    torch.save(torch.cat(seen).cpu(), OUT / f"{dist.get_rank()}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
