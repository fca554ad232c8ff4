"""Shuffled int64 batches of 32 x 2,048 real tokens, from each loader at its best worker count.

Every format stores the same rows as uint16. A first epoch warms the page cache and the workers,
and digests the rows; whole epochs of about a second in all are timed after it. One trial run of
each loader picks its worker count.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import math
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import xxhash
from harness import INPUTS, Case, Contender, compare, is_wanted, main, peer_python, timed
from torch.utils.data import DataLoader

BATCH, LENGTH = 32, 2048
ROWS = 65_536
ROWS_PER_SHARD = 8192
TIMED_SECONDS = 1
TOKENIZER = "openai-community/gpt2"

# Without their declared dependencies, which would bring another torch for torchvision.
LITDATA = ("--no-deps", "litdata==0.2.76", "boto3", "lightning-utilities", "s3transfer", "tifffile")
MOSAIC = (
    *("--no-deps", "mosaicml-streaming==0.13.0"),
    *("brotli", "catalogue", "cramjam", "pillow", "python-snappy", "zstd"),
)

os.environ.update(
    LITDATA_DISABLE_VERSION_CHECK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    AWS_EC2_METADATA_DISABLED="true",
)


def run_epochs(epoch) -> str:
    """`epoch(number)` gives batches. The digest does not depend on the order of the rows."""
    digest, start = 0, time.monotonic()
    for batch in epoch(0):
        if batch.dtype != torch.int64 or batch.shape != (BATCH, LENGTH):
            raise ValueError(f"a batch is {batch.dtype} {tuple(batch.shape)}")
        digest += sum(xxhash.xxh3_64_intdigest(row) for row in batch.contiguous().numpy())
    passes = math.ceil(TIMED_SECONDS / (time.monotonic() - start))
    with timed(passes):
        tokens = sum(batch.numel() for number in range(passes) for batch in epoch(number + 1))
    return f"{digest:x} {tokens / passes}"


def widen(rows) -> torch.Tensor:
    return torch.from_numpy(np.asarray(rows).astype(np.int64))


def with_workers(workers: int) -> dict:
    return {"num_workers": workers, "persistent_workers": workers > 0}


def unchanged(rows):
    return rows


def shardpipe_loader(folder: str, workers: int, store: str) -> str:
    import shardpipe as sp

    loader = sp.Loader(sp.open(f"{folder}/{store}").stream(shuffle=True).batch(BATCH), workers)

    def epoch(number):
        loader.set_epoch(number)
        return (batch["input_ids"] for batch in loader)

    return run_epochs(epoch)


def numpy_gather(folder: str) -> str:
    rows = np.load(f"{folder}/rows.npy", mmap_mode="r").view(np.ndarray)

    def epoch(number):
        order = np.random.default_rng(number).permutation(len(rows)).reshape(-1, BATCH)
        return (widen(rows[indices]) for indices in order)

    return run_epochs(epoch)


# The peers' workers send uint16 and the trainer widens it: that is a quarter of the traffic.


def litdata_loader(folder: str, workers: int) -> str:
    from litdata import StreamingDataLoader, StreamingDataset, TokensLoader

    rows = StreamingDataset(f"{folder}/litdata", item_loader=TokensLoader(LENGTH), shuffle=True)
    loader = StreamingDataLoader(rows, batch_size=BATCH, collate_fn=stack, **with_workers(workers))
    return run_epochs(lambda _: map(widen, loader))


def stack(rows) -> torch.Tensor:
    return torch.from_numpy(np.stack(rows))


def import_mosaic():
    """Its top level imports torchvision, for datasets that are not used here."""
    sys.modules["streaming"] = importlib.util.module_from_spec(
        importlib.util.find_spec("streaming")
    )
    return importlib.import_module("streaming.base")


def stack_bytes(records) -> torch.Tensor:
    return stack([np.frombuffer(record["ids"], np.uint16) for record in records])


def mosaic_loader(folder: str, workers: int) -> str:
    rows = import_mosaic().StreamingDataset(local=f"{folder}/mds", shuffle=True, batch_size=BATCH)
    loader = DataLoader(rows, BATCH, collate_fn=stack_bytes, **with_workers(workers))
    return run_epochs(lambda _: map(widen, loader))


class ArrowBatches:
    """Whole batches in the Arrow format, which spares `datasets` any work for each row."""

    def __init__(self, rows):
        self.rows = rows.with_format("arrow")

    def __len__(self):
        return len(self.rows)

    def __getitems__(self, indices):
        ids = self.rows[indices]["ids"].combine_chunks().flatten()
        return torch.from_numpy(ids.to_numpy().reshape(-1, LENGTH))


def datasets_loader(folder: str, workers: int) -> str:
    import warnings

    import datasets

    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    rows = ArrowBatches(datasets.load_from_disk(f"{folder}/datasets"))
    loader = DataLoader(rows, BATCH, shuffle=True, collate_fn=unchanged, **with_workers(workers))
    return run_epochs(lambda _: map(widen, loader))


def webdataset_loader(folder: str, workers: int) -> str:
    import webdataset

    shards = sorted(map(str, Path(folder, "webdataset").glob("*.tar")))
    rows = webdataset.WebDataset(shards, shardshuffle=len(shards)).shuffle(1000)
    batches = rows.batched(BATCH, collation_fn=stack_bytes)
    loader = DataLoader(batches, None, **with_workers(workers))
    return run_epochs(lambda _: map(widen, loader))


def write_rows(folder: str, texts: str, count: int) -> None:
    """The corpus's ids, over again until there are enough. A frame is too short to see that."""
    import pyarrow.parquet as pq

    import shardpipe as sp

    tokenizer = sp.Tokenizer.from_pretrained(TOKENIZER)
    ids = tokenizer.encode_documents(pq.read_table(texts)["text"].combine_chunks()).ids
    np.save(f"{folder}/rows.npy", np.resize(ids, (count, LENGTH)))


def write_ours(folder: str, rows) -> None:
    import shardpipe as sp

    pipe = sp.from_iterable([{"input_ids": row} for row in rows])
    for store, level in (("plain", 0), ("zstd", 3)):
        settings = {"dtype": "uint16", "rows_per_shard": ROWS_PER_SHARD, "level": level}
        pipe.write(sp.TokenSink(f"{folder}/{store}", layout="packed", **settings))


def write_datasets(folder: str, rows) -> None:
    import datasets
    import pyarrow as pa

    datasets.disable_progress_bars()
    column = pa.FixedSizeListArray.from_arrays(rows.reshape(-1), LENGTH)
    datasets.Dataset(pa.table({"ids": column})).save_to_disk(f"{folder}/datasets")


def write_webdataset(folder: str, rows) -> None:
    import webdataset

    Path(folder, "webdataset").mkdir()
    pattern, most = f"{folder}/webdataset/%05d.tar", min(ROWS_PER_SHARD, len(rows) // 8)
    with webdataset.ShardWriter(pattern, maxcount=most, verbose=0) as shards:
        for number, row in enumerate(rows):
            shards.write({"__key__": str(number), "ids": row.tobytes()})


def write_litdata(folder: str) -> str:
    from litdata import TokensLoader
    from litdata.streaming import Cache

    Path(folder, "litdata").mkdir()
    settings = {"chunk_size": ROWS_PER_SHARD * LENGTH, "item_loader": TokensLoader()}
    cache = Cache(f"{folder}/litdata", **settings)
    for number, row in enumerate(np.load(f"{folder}/rows.npy")):
        cache[number] = row
    cache.done()
    cache.merge()
    return ""


def write_mosaic(folder: str) -> str:
    with import_mosaic().MDSWriter(out=f"{folder}/mds", columns={"ids": "bytes"}) as shards:
        for row in np.load(f"{folder}/rows.npy"):
            shards.write({"ids": row.tobytes()})
    return ""


def make_inputs(options: argparse.Namespace, count: int, writers: dict[str, str]) -> str:
    from corpus import corpus

    texts = Path(options.corpus or corpus())
    folder = INPUTS / f"tokens-{texts.stem}-{texts.stat().st_size}-{count}"
    if not (folder / "done").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        write_rows(str(folder), str(texts), count)
        for write in (write_ours, write_datasets, write_webdataset):
            write(str(folder), np.load(folder / "rows.npy"))
        for function, python in writers.items():
            call = json.dumps([function, {"folder": str(folder)}])
            subprocess.run([python, __file__, "--call", call], check=True, stdout=subprocess.PIPE)
        (folder / "done").touch()
    return str(folder)


def at_best_worker_count(case: Case, loader: Contender) -> tuple[float, Contender]:
    """The seconds of the best trial, and the loader with that many workers."""
    cores = min(len(os.sched_getaffinity(0)), 8)
    trials = [
        replace(
            loader,
            name=f"{loader.name}, workers={workers}",
            arguments={**loader.arguments, "workers": workers},
        )
        for workers in (0, 1, 2, 4, 8)
        if workers <= cores
    ]
    seconds = [row["seconds"] for row in compare(replace(case, contenders=trials), repeats=1)]
    return min(seconds), trials[seconds.index(min(seconds))]


def cases(options: argparse.Namespace) -> Iterator[Case]:
    names = {"plain": "token batches, uncompressed", "zstd": "token batches, zstd"}
    names = {store: name for store, name in names.items() if options.only in name}
    if not names:
        return
    litdata = peer_python("litdata", *LITDATA, beside_ours=True)
    mosaic = peer_python("mosaic", *MOSAIC, beside_ours=True)
    count = max(1, round(ROWS * options.scale / (8 * BATCH))) * 8 * BATCH
    folder = make_inputs(options, count, {"write_litdata": litdata, "write_mosaic": mosaic})
    if options.prepare:
        return
    case = Case("token batches", count * LENGTH / 1e6, "M tokens", (), {"folder": folder})
    loaders = [
        Contender("LitData", litdata_loader, python=litdata),
        Contender("Mosaic Streaming", mosaic_loader, python=mosaic),
        Contender("datasets", datasets_loader),
        Contender("WebDataset", webdataset_loader),
    ]
    loaders = [x for x in loaders if is_wanted(x.name, options)]
    trials = sorted((at_best_worker_count(case, x) for x in loaders), key=lambda trial: trial[0])
    peers = [peer for _, peer in trials]
    others = {
        "plain": [*peers, Contender("floor: NumPy gather", numpy_gather)],
        "zstd": [replace(peer, name=f"{peer.name}, plain") for peer in peers[:1]],
    }
    for store, name in names.items():
        ours = Contender("shardpipe", shardpipe_loader, {"store": store})
        contenders = [at_best_worker_count(case, ours)[1], *others[store]]
        yield replace(case, name=name, contenders=contenders)


if __name__ == "__main__":
    main(cases)
