"""What passes through the driver of a Ray conversion, and what the driver and the workers spend.

It moves itself into a network namespace with no route out, and starts two nodes of one core there.
Each conversion also runs on local threads, and the two must store the same shards.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import shutil
import socket
import statistics
import struct
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

from harness import WORK
from private_ray import namespace_prefix, private_cluster

FOLDER = WORK / "ray"
TOKENIZER = "openai-community/gpt2"
_TCP_BYTES = struct.Struct("120xQQ")  # acknowledged and received, in Linux's tcp_info


def make_inputs(options):
    """All that needs the network happens here, before the namespace is entered."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq
    import torch
    from corpus import corpus

    import shardpipe as sp

    for name in ("text", "latents"):
        (FOLDER / name).mkdir(parents=True)
    (FOLDER / "tokenizer.json").write_text(sp.Tokenizer.from_pretrained(TOKENIZER).to_json())
    texts = pq.read_table(options.corpus or corpus())["text"]
    for copy in range(max(1, round(4 * options.scale))):
        distinct = pa.table({"text": pc.binary_join_element_wise(str(copy), texts, " ")})
        pq.write_table(distinct, FOLDER / "text" / f"{copy}.parquet", row_group_size=2500)
    for number in range(max(16, round(96 * options.scale))):
        latents = torch.randn(1, 21, 16, 60, 104)
        torch.save({f"prompt {number}": latents}, FOLDER / "latents" / f"{number:04}.pt")
    rows = sp.from_iterable(range(max(16, round(1000 * options.scale))))
    images = rows.map(lambda _, rng: {"rgb": rng.integers(0, 16, 500_000, np.uint8)}, seed=0)
    images.write(sp.ZarrSink(FOLDER / "images", chunk_size=8), progress=False)


def size_of(folder, pattern="*"):
    return sum(path.stat().st_size for path in folder.rglob(pattern) if path.is_file())


def conversions():
    """Each case's name, its decoded input bytes, and how to run it."""
    import pyarrow.parquet as pq

    import shardpipe as sp
    from shardpipe.recipes.lmdb import lmdb_shards
    from shardpipe.recipes.rechunk import rechunk

    tokenizer = sp.Tokenizer.from_pretrained(FOLDER / "tokenizer.json")
    text = sp.read_parquet(FOLDER / "text").to_text().clean_text()
    text_bytes = pq.read_table(FOLDER / "text").nbytes

    def tokens(pipe, **layout):
        return lambda out, **run: pipe.write(sp.TokenSink(out, tokenizer, **layout), **run)

    yield "tokenize", text_bytes, tokens(text.tokenize(tokenizer))
    packed = text.dedup("text").tokenize(tokenizer).pack(2048)
    yield "dedup, tokenize, pack", text_bytes, tokens(packed, layout="packed", length=2048)
    latents, images = FOLDER / "latents", FOLDER / "images"
    yield "lmdb-shards", size_of(latents), lambda out, **run: lmdb_shards(latents, out, **run)
    yield (
        "rechunk --shuffle",
        len(sp.open(images)) * 500_000,
        lambda out, **run: rechunk(images, out, shuffle=True, memory="256MB", **run),
    )


def bookkeeping():
    """Each unit that the driver handles, how many, and a conversion with little else in it."""
    import numpy as np
    import pyarrow as pa

    import shardpipe as sp
    from shardpipe.engine.cluster import passes

    class Numbers(sp.Source):
        def __init__(self, blocks, rows=1):
            self.blocks, self.rows = blocks, rows

        def splits(self):
            return range(0, self.blocks * self.rows, self.rows)

        def load(self, piece, context):
            rows = range(piece, piece + self.rows)
            text = pa.array(np.arange(rows.start, rows.stop)).cast(pa.string())
            return sp.Block({"text": text}, sp.Origins.at(sp.Place("numbers"), rows))

    def parquet(pipe, rows_per_shard=10**6):
        return lambda out, **run: pipe.write(
            sp.ParquetSink(out, rows_per_shard=rows_per_shard), **run
        )

    def a_task_each(out, **run):
        with mock.patch.multiple(passes, _TASK_SECONDS=0, _TASKS_PER_SECOND=10**9):
            return parquet(sp.from_source(Numbers(500)))(out, **run)

    yield "block", 10_000, parquet(sp.from_source(Numbers(10_000)))
    yield "task", 500, a_task_each
    yield "shard", 500, parquet(sp.from_source(Numbers(1, 500)), 1)
    yield "key", 4_000_000, parquet(sp.from_source(Numbers(100, 40_000)).dedup("text"))
    again = sp.from_source(Numbers(10, 10_000))
    yield "reject", 100_000, parquet(again.concat(again).dedup("text"))


def driver_traffic():
    """Bytes on this process's TCP connections, and bytes that it read from files."""
    total = int(Path("/proc/self/io").read_text().split()[1])
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                with socket.fromfd(int(name), socket.AF_INET, socket.SOCK_STREAM) as same:
                    info = same.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_BYTES.size)
                total += sum(_TCP_BYTES.unpack(info))
    return total


def worker_seconds():
    import psutil

    workers = (x for x in psutil.process_iter(["name"]) if x.info["name"].startswith("ray::"))
    return sum(sum(worker.cpu_times()[:2]) for worker in workers)


def measure(convert):
    import shardpipe as sp
    from shardpipe.engine.cluster import ray_tasks

    found, tasks = {"messages": 0}, ray_tasks.RayTasks
    settle = tasks.settle

    def counting(function):
        def counted(*arguments):
            found["messages"] += len(message := function(*arguments))
            return message

        return counted

    def settle_and_weigh(self):
        settle(self)
        found["staged"] = size_of(FOLDER / ".on-ray.shardpipe", "*.blocks")

    start = time.monotonic()
    convert(FOLDER / "local", progress=False)
    found["local"] = time.monotonic() - start
    with (
        mock.patch.object(ray_tasks, "_pickled", counting(ray_tasks._pickled)),
        mock.patch.multiple(tasks, reply=counting(tasks.reply), settle=settle_and_weigh),
    ):
        workers, traffic = worker_seconds(), driver_traffic()
        cpu, start = time.process_time(), time.monotonic()
        convert(FOLDER / "on-ray", progress=False, engine="ray")
        found.update(driver=time.process_time() - cpu, seconds=time.monotonic() - start)
        found.update(traffic=driver_traffic() - traffic, workers=worker_seconds() - workers)
    found["output"] = size_of(FOLDER / "on-ray")
    ours, local = (sp.open(FOLDER / name) for name in ("on-ray", "local"))
    pairs = zip(ours.manifest.shards, local.manifest.shards, strict=True)
    if ours.manifest.report != local.manifest.report or any(a != b for a, b in pairs):
        sys.exit("Ray and local threads differ in output")
    for reader in (ours, local):
        reader.close()
        shutil.rmtree(reader.location)
    return found


def medians(convert, repeats):
    runs = [measure(convert) for _ in range(repeats)]
    return {key: statistics.median(run[key] for run in runs) for key in runs[0]}


def run(options):
    import ray

    import shardpipe as sp

    with private_cluster() as cluster, ray.init(cluster.address):
        naps = sp.from_iterable(range(8)).map(lambda x: time.sleep(1) or {"x": x})
        naps.write(sp.ParquetSink(FOLDER / "warm", overwrite=True), engine="ray")  # their imports
        for name, size, convert in conversions():
            if options.only in name:
                x = medians(convert, options.repeats)
                print(
                    f"{name}: {size / 1e6:,.0f} MB in, {x['staged'] / 1e6:,.0f} MB staged, "
                    f"{x['output'] / 1e6:,.0f} MB out\n"
                    f"  {x['seconds']:.2f} s on Ray, {x['local']:.2f} s on local threads; "
                    f"{size / 1e6 / x['workers']:,.0f} MB for a second of a worker's CPU\n"
                    f"  driver: {x['driver']:.2f} s CPU, {x['messages'] / 1e6:.2f} MB of messages, "
                    f"{x['traffic'] / 1e6:.2f} MB of all TCP and file reads",
                    flush=True,
                )
        for unit, count, convert in bookkeeping():
            if options.only in f"driver cost of a {unit}":
                x = medians(convert, options.repeats)
                cost = (
                    f"{x['driver'] / count * 1e6:,.2f} us CPU, {x['messages'] / count:,.0f} bytes"
                )
                print(f"driver cost of a {unit}: {cost}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default="", help="run the cases whose name contains this")
    parser.add_argument("--scale", type=float, default=1.0, help="shrink or grow made inputs")
    parser.add_argument("--corpus", type=Path, help="a Parquet file with a text column")
    parser.add_argument("--keep-inputs", action="store_true", help="for the next run")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        return run(options)
    if (prefix := namespace_prefix()) is None:
        sys.exit("Ray runs only in a network namespace, and `unshare --net` cannot make one")
    if not (FOLDER / "images").exists():
        shutil.rmtree(FOLDER, ignore_errors=True)
        make_inputs(options)
    status = subprocess.run([*prefix, sys.executable, *sys.argv, "--inside"]).returncode
    if not options.keep_inputs:
        shutil.rmtree(FOLDER)
    return sys.exit(status)


if __name__ == "__main__":
    main()
