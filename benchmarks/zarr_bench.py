"""`rechunk --shuffle`, its memory on data far past `--memory`, and reading random chunks.

The plain script runs on zarr 2.18, and tensorstore from an environment of its own.
"""

import argparse
import importlib
import itertools
import json
import os
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import harness
import numpy as np
import xxhash
from harness import INPUTS, OUTPUT, Case, Contender, timed

ARRAYS = {  # 0.5 MB a row
    "action": ((16, 2, 8), "f4"),
    "rgb": ((2, 3, 224, 224), "u1"),
    "depth": ((2, 224, 224), "f2"),
}
CHUNK_ROWS = 4
MEMORY = 256 * 10**6
READS = 4000
DIGEST_ROWS = 20
PLAIN_SHARES = {100: 0.05, 1: 0.25}
"""By source chunk size. The plain script takes minutes, and the same time for each chunk."""


def lz4(level: int) -> Any:
    from numcodecs import Blosc

    return Blosc("lz4", level, Blosc.SHUFFLE)


def frames(rng: np.random.Generator, rows: int, shape: tuple[int, ...], dtype: str) -> Any:
    """Gradients under sensor noise, which lz4 shrinks about as little as it does photographs."""
    ramp = np.linspace(0, 1, shape[-1], dtype="f4") * rng.random((rows, *shape[:-1], 1), "f4")
    noisy = ramp + rng.random((rows, *shape), "f4") / 50
    return (noisy * 250 if dtype == "u1" else noisy).astype(dtype)


def make_group(rows: int, chunk_rows: int, arrays: dict[str, Any] = ARRAYS) -> str:
    import zarr

    path = INPUTS / f"robot-{rows}-{chunk_rows}-{len(arrays)}.zarr"
    if not path.exists():
        draft, rng = path.with_suffix(".draft"), np.random.default_rng(0)
        group = zarr.open_group(draft, mode="w", zarr_format=2)
        for name, (shape, dtype) in arrays.items():
            layout = {"shape": (rows, *shape), "chunks": (chunk_rows, *shape), "dtype": dtype}
            array = group.create_array(name, compressors=lz4(5), **layout)
            block = frames(rng, 100, shape, dtype)
            for start in range(0, rows, 100):
                # A new start makes each row unique. No chunk is long enough to hold a repeat.
                block.reshape(100, -1)[:, :16] = rng.integers(0, 250, (100, 16))
                array[start : start + 100] = block
        draft.rename(path)
    return str(path)


def digest_output() -> str:
    """A digest for each run of rows, so that a part of the output can be checked too."""
    import zarr

    group, digests = zarr.open_group(str(OUTPUT), mode="r"), []
    arrays = [group[name] for name in ARRAYS]
    for start in range(0, max(array.shape[0] for array in arrays), DIGEST_ROWS):
        hasher = xxhash.xxh3_64(
            repr([(array.dtype.str, array.chunks) for array in arrays]).encode()
        )
        for array in arrays:
            hasher.update(array[start : start + DIGEST_ROWS])
        digests.append(hasher.hexdigest())
    return " ".join(digests)


def run_rechunk(src: str, memory: int | str) -> None:
    importlib.import_module("zarr")
    from shardpipe import ZarrSink, rechunk  # noqa: F401

    with timed():
        rechunk(src, OUTPUT, shuffle=True, memory=memory)


def rechunk_ours(src: str, order: str) -> str:
    run_rechunk(src, "1GB")
    return digest_output()


def rechunk_in_little_memory(src: str, order: str) -> str:
    """It has no peer, so the first and last source chunks are looked up in the output."""
    import zarr

    run_rechunk(src, MEMORY)
    places = np.argsort(np.load(order))
    source, target = (zarr.open_group(str(path), mode="r") for path in (src, OUTPUT))
    for name, rows in itertools.product(ARRAYS, (slice(100), slice(-100, None))):
        np.testing.assert_array_equal(target[name].oindex[places[rows]], source[name][rows])
    return "checked"


def rechunk_plain(src: str, order: str, count: int) -> str:
    """Each output chunk gathers its rows from the source. It syncs nothing."""
    import zarr

    rows = np.load(order)[:count]
    with timed():
        source, target = zarr.open_group(src, mode="r"), zarr.open_group(str(OUTPUT), mode="w")
        for name, array in source.arrays():
            shape, chunks = (count, *array.shape[1:]), (CHUNK_ROWS, *array.shape[1:])
            copy = target.create_dataset(
                name, shape=shape, chunks=chunks, dtype=array.dtype, compressor=lz4(1)
            )
            for start in range(0, len(rows), CHUNK_ROWS):
                wanted = rows[start : start + CHUNK_ROWS]
                copy[start : start + CHUNK_ROWS] = array.get_orthogonal_selection(wanted)
    return digest_output()


def rechunk_floor(src: str, order: str) -> str:
    """Two threads decode a whole array into memory, then gather, encode and write; one sync."""
    rows, codec = np.load(order), lz4(1)

    def copy(name: str, threads: ThreadPoolExecutor) -> None:
        document = json.loads(Path(src, name, ".zarray").read_text())
        size, suffix = document["chunks"][0], ".0" * (len(document["shape"]) - 1)
        data = np.empty(document["shape"], document["dtype"])

        def read(chunk: int) -> None:
            encoded = Path(src, name, f"{chunk}{suffix}").read_bytes()
            codec.decode(encoded, data[chunk * size : (chunk + 1) * size])

        def write(chunk: int) -> None:
            gathered = data[rows[chunk * CHUNK_ROWS : (chunk + 1) * CHUNK_ROWS]]
            (OUTPUT / name / f"{chunk}{suffix}").write_bytes(codec.encode(gathered))

        (OUTPUT / name).mkdir(parents=True)
        list(threads.map(read, range(len(rows) // size)))
        list(threads.map(write, range(len(rows) // CHUNK_ROWS)))
        document["chunks"][0], document["compressor"] = CHUNK_ROWS, codec.get_config()
        (OUTPUT / name / ".zarray").write_text(json.dumps(document))

    with timed(), ThreadPoolExecutor(2) as threads:
        for name in ARRAYS:
            copy(name, threads)
        shutil.copy(Path(src, ".zgroup"), OUTPUT)
        os.sync()
    return digest_output()


def random_batches(chunks: int, batch: int) -> list[list[int]]:
    return np.random.default_rng(0).integers(0, chunks, READS).reshape(-1, batch).tolist()


def read_all(read: Callable[[list[int]], Any], chunks: int, batch: int) -> str:
    """Time the same random chunks for all, `batch` to a call, then digest a quarter of them."""
    wanted = random_batches(chunks, batch)
    np.empty(2**24, "u1")  # having freed a large block, malloc keeps the pages of smaller ones
    with timed():
        for numbers in wanted:
            read(numbers)
    return digest_reads(read, wanted)


def digest_reads(read: Callable[[list[int]], Any], wanted: list[list[int]]) -> str:
    hasher = xxhash.xxh3_64()
    for numbers in wanted[::4]:
        for chunk in read(numbers):
            hasher.update(np.asarray(chunk).tobytes())
    return hasher.hexdigest()


def rows_of(chunk: int) -> slice:
    return slice(chunk * CHUNK_ROWS, (chunk + 1) * CHUNK_ROWS)


def read_ours(path: str, chunks: int, batch: int) -> str:
    """Every chunk's checksum is checked too."""
    import shardpipe as sp

    reader = sp.ZarrReader(path, chunks=True)
    return read_all(lambda numbers: [x["rgb"] for x in reader.__getitems__(numbers)], chunks, batch)


def read_natively(path: str, chunks: int, batch: int) -> str:
    """The call beneath our reader, with its arguments ready and no array or record to make."""
    import shardpipe as sp
    from shardpipe import _native
    from shardpipe.data.buffers import recycled_array

    def read(numbers: list[int]) -> list[Any]:
        _native.read_zarr_chunks(*arguments[tuple(numbers)], targets, True, 2)
        return targets

    listed = sp.ZarrReader(path).manifest.files
    shape = json.loads(Path(path, "rgb", ".zarray").read_text())["chunks"]
    targets, arguments = [recycled_array(shape, np.dtype("u1")) for _ in range(batch)], {}
    for numbers in random_batches(chunks, batch):
        names = [f"rgb/{chunk}.0.0.0.0" for chunk in numbers]
        sums = [(listed[name]["size"], int(listed[name]["xxh3"], 16)) for name in names]
        arguments[tuple(numbers)] = [f"{path}/{name}" for name in names], sums
    return read_all(read, chunks, batch)


def on_two_threads(read: Callable[[int], Any], chunks: int, batch: int) -> str:
    def read_batch(numbers: list[int]) -> list[Any]:
        if batch == 1:
            return [read(numbers[0])]
        second_half = helper.submit(lambda: list(map(read, numbers[len(numbers) // 2 :])))
        return [*map(read, numbers[: len(numbers) // 2]), *second_half.result()]

    with ThreadPoolExecutor(1) as helper:
        return read_all(read_batch, chunks, batch)


def read_zarr(path: str, chunks: int, batch: int) -> str:
    """Two threads share a batch, so Blosc's own threads are off."""
    import numcodecs
    import zarr

    numcodecs.blosc.use_threads = False
    array = zarr.open_group(path, mode="r")["rgb"]
    return on_two_threads(lambda chunk: array[rows_of(chunk)], chunks, batch)


def read_tensorstore(path: str, chunks: int, batch: int, memmap: bool) -> str:
    """All reads of a batch are in flight at once, and so use both cores."""
    import tensorstore

    spec = {"driver": "zarr", "kvstore": {"driver": "file", "path": f"{path}/rgb"}}
    spec["context"] = {"file_io_mode": {"mode": "memmap" if memmap else "default"}}
    array = tensorstore.open(spec, read=True).result()

    def read(numbers: list[int]) -> list[Any]:
        reads = [array[rows_of(chunk)].read() for chunk in numbers]
        return [future.result() for future in reads]

    return read_all(read, chunks, batch)


def read_floor(path: str, chunks: int, batch: int) -> str:
    """Two threads read and decode half of the chunks each, into memory that they use again.

    They check nothing, and never wait for each other at the end of a batch.
    """
    from numcodecs import blosc

    def read(numbers: list[int]) -> Iterator[Any]:
        stored, decoded = np.empty(2 * size, "u1"), np.empty(size, "u1")
        for chunk in numbers:
            file = os.open(f"{path}/rgb/{chunk}.0.0.0.0", os.O_RDONLY)
            os.readv(file, [stored])
            os.close(file)
            yield blosc.decompress(stored, decoded)

    size = int(np.prod(json.loads(Path(path, "rgb", ".zarray").read_text())["chunks"]))
    blosc.use_threads, wanted = False, random_batches(chunks, batch)
    halves = np.reshape(wanted, (2, -1)).tolist()
    with timed(), ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda half: sum(1 for _ in read(half)), halves))
    return digest_reads(read, wanted)


def rechunk_case(name: str, rows: int, chunk_rows: int, contenders: list[Contender]) -> Case:
    import shardpipe as sp

    np.save(order := INPUTS / f"order-{rows}.npy", sp.permuted_order(rows))
    arguments = {"src": make_group(rows, chunk_rows), "order": str(order)}
    return Case(name, rows, "rows", contenders, arguments)


def cases(options: argparse.Namespace) -> Iterator[Case]:
    import shardpipe as sp

    rows = max(round(40 * options.scale), 1) * 100
    zarr2 = harness.peer_python("zarr2", "zarr==2.18.*", "numcodecs<0.16", "xxhash")
    floor = Contender("floor, all in memory", rechunk_floor)
    for chunk_rows in (100, 1):
        if options.only in (name := f"rechunk --shuffle, {chunk_rows}-row source chunks"):
            share = 1 if options.whole else PLAIN_SHARES[chunk_rows]
            part = {"count": max(round(rows * share / DIGEST_ROWS), 1) * DIGEST_ROWS}
            share = part["count"] / rows
            plain = Contender("plain script, zarr 2.18", rechunk_plain, part, zarr2, share)
            ours = Contender("shardpipe", rechunk_ours)
            yield rechunk_case(name, rows, chunk_rows, [ours, plain, floor])

    if options.only in (name := "rechunk --shuffle --memory 256MB"):
        ours = Contender("shardpipe", rechunk_in_little_memory)
        yield rechunk_case(name, 2 * rows, 100, [ours])

    if options.only in (name := "random zarr chunks of 0.6 MB"):
        if not (path := INPUTS / f"chunks-{rows}.zarr").exists():
            sp.rechunk(make_group(rows, 100, {"rgb": ((1, 3, 224, 224), "u1")}), path)
        tensorstore = harness.peer_python("tensorstore", "tensorstore", "xxhash")
        contenders = [
            Contender("shardpipe", read_ours),
            Contender("shardpipe, native call alone", read_natively),
            Contender("tensorstore", read_tensorstore, {"memmap": False}, tensorstore),
            Contender("tensorstore, memmap", read_tensorstore, {"memmap": True}, tensorstore),
            Contender("zarr-python 3", read_zarr),
            Contender("zarr-python 2.18", read_zarr, python=zarr2),
            Contender("floor, direct decode", read_floor),
        ]
        arguments = {"path": str(path), "chunks": rows // CHUNK_ROWS}
        for batch, how in ((1, "one at a time"), (8, "eight to a batch")):
            yield Case(f"{name}, {how}", READS, "chunks", contenders, {**arguments, "batch": batch})


if __name__ == "__main__":
    harness.main(cases)
