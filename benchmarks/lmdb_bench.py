"""The `lmdb` recipe, and random rows of 4 MB, beside the plain `lmdb` package."""

import math
import mmap
import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lmdb
import numpy as np
import torch
import xxhash
from harness import INPUTS, OUTPUT, Case, Contender, main, timed

SHAPE = (1, 21, 16, 60, 104)
ROW_BYTES = math.prod(SHAPE) * 2
SLOT_BYTES = 2**22  # a row, padded to whole blocks
PASSES = 4


def make_inputs(files):
    folder = INPUTS / f"ode-{files}"
    if not folder.exists():
        draft = folder.with_suffix(".draft")
        draft.mkdir(parents=True, exist_ok=True)
        generator = torch.Generator().manual_seed(0)
        for number in range(files):
            prompt = f"A video of subject {number}, filmed at dusk. " * 8
            torch.save({prompt: torch.randn(SHAPE, generator=generator)}, draft / f"{number:05}.pt")
        draft.rename(folder)
    return folder


def digest_rows(rows):
    hasher = xxhash.xxh3_128()
    for row in rows:
        hasher.update(row)
    return hasher.hexdigest()


def digest_store():
    with lmdb.open(str(OUTPUT), readonly=True, lock=False) as store, store.begin() as transaction:
        count = int(transaction.get(b"latents_shape").split()[0])
        return digest_rows(transaction.get(b"latents_%d_data" % row) for row in range(count))


def convert_ours(source):
    import shardpipe as sp
    from shardpipe.recipes.lmdb import lmdb as convert

    _ = sp.LMDBSink, sp.list_files
    with timed():
        convert(source, OUTPUT, progress=False)
    return digest_store()


def convert_plain(source):
    """A synced transaction for each file, and no check of the values."""
    with timed():
        store, seen = lmdb.open(str(OUTPUT), map_size=2**40), set()
        for path in sorted(Path(source).glob("*.pt")):
            with store.begin(write=True) as transaction:
                for prompt, latents in torch.load(path, map_location="cpu").items():
                    if prompt not in seen:
                        data = latents[0].half().numpy().tobytes()
                        transaction.put(b"latents_%d_data" % len(seen), data)
                        transaction.put(b"prompts_%d_data" % len(seen), prompt.encode())
                        seen.add(prompt)
        with store.begin(write=True) as transaction:
            transaction.put(b"latents_shape", " ".join(map(str, (len(seen), *SHAPE[1:]))).encode())
            transaction.put(b"prompts_shape", b"%d" % len(seen))
        store.close()
    return digest_store()


def convert_floor(source):
    """Two threads map, cast and write past the cache to a raw file. No LMDB, no checks."""
    torch.set_num_threads(1)
    paths = sorted(Path(source).glob("*.pt"))
    OUTPUT.mkdir()

    def copy(rows):
        slot = mmap.mmap(-1, SLOT_BYTES, flags=mmap.MAP_PRIVATE)
        slot.madvise(mmap.MADV_HUGEPAGE)
        halves = torch.frombuffer(slot, dtype=torch.half, count=ROW_BYTES // 2).view(SHAPE)
        for row in rows:
            (latents,) = torch.load(paths[row], map_location="cpu", mmap=True).values()
            halves.copy_(latents)
            os.pwrite(descriptor, slot, row * SLOT_BYTES)

    descriptor = os.open(OUTPUT / "raw", os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
    with timed(), ThreadPoolExecutor(2) as pool:
        list(pool.map(copy, (range(first, len(paths), 2) for first in range(2))))
        os.fsync(descriptor)
    with open(OUTPUT / "raw", "rb") as file:
        return digest_rows(file.read(SLOT_BYTES)[:ROW_BYTES] for _ in paths)


def read_at_random(read, rows):
    order = random.Random(0).choices(range(rows), k=PASSES * rows)
    with timed():
        for row in order:
            record = read(row)
    records = (*map(read, order[:16]), record)
    return digest_rows(x for each in records for x in (each[0].numpy(), each[1].encode()))


def read_ours(path, rows):
    import shardpipe as sp

    reader = sp.open(path)

    def read(row):
        record = reader[row]
        return record["latents"], record["prompts"]

    return read_at_random(read, rows)


def read_plain(path, rows):
    """One copy out of the map, which is the least that outlives the transaction."""
    store = lmdb.open(path, readonly=True, lock=False, readahead=False, meminit=False)

    def read(row):
        with store.begin(buffers=True) as transaction:
            latents = np.frombuffer(transaction.get(b"latents_%d_data" % row), np.float16)
            prompt = str(transaction.get(b"prompts_%d_data" % row), "utf-8")
            return torch.from_numpy(latents.reshape(SHAPE[1:]).copy()), prompt

    return read_at_random(read, rows)


def cases(options):
    from shardpipe.recipes.lmdb import lmdb as convert

    files = max(2, round(240 * options.scale))
    source = make_inputs(files)
    converters = [
        Contender("shardpipe", convert_ours),
        Contender("plain script", convert_plain),
        Contender("floor", convert_floor),
    ]
    yield Case("lmdb", files, "files", converters, {"source": str(source)})

    if not (store := INPUTS / f"ode-{files}.lmdb").exists():
        convert(source, store, progress=False)
    readers = [Contender("shardpipe", read_ours), Contender("plain lmdb", read_plain)]
    arguments = {"path": str(store), "rows": files}
    yield Case("random LMDB rows", PASSES * files * ROW_BYTES / 1e6, "MB", readers, arguments)


if __name__ == "__main__":
    main(cases)
