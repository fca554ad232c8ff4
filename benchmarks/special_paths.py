"""What each special path gains: the same work with the path on, and with it turned off.

Set SHARDPIPE_BENCH_DIR to a folder in /dev/shm to measure on tmpfs.
"""

import math

import lmdb_bench
import numpy as np
import text_files
import zarr_bench
from corpus import corpus, large_corpus, prepared, stored
from harness import INPUTS, Case, Contender, main, timed

import shardpipe as sp
from shardpipe.data import buffers
from shardpipe.formats.lmdb import sink, stores
from shardpipe.formats.parquet import documents
from shardpipe.formats.zarr.chunks import ChunkCodec
from shardpipe.storage.local import direct_file
from shardpipe.storage.local.disk import AppendFile, sum_file, write_behind

READS = 1600


class CachedFile(AppendFile):
    """Stands in for `DirectFile`. It sends every 8 MiB to the disk, and leaves them cached."""

    def __init__(self, path, committed, buffer_bytes):
        super().__init__(path, committed)

    def append(self, data):
        super().append(data)
        if (unsent := self.size - self._sent_size) >= 2**23:
            write_behind(self._file.fileno(), self._sent_size, unsent)
            self._sent_size = self.size

    def read_checksum(self):
        return sum_file(self.path)


SWITCHES = {
    "page writer": (sink, "_LARGE_ROW_BYTES", math.inf),
    "direct I/O": (stores, "DirectFile", CachedFile),
    "direct spill": (direct_file, "_DIRECT", 0),
    "native Blosc": (ChunkCodec, "may_be_native", False),
    "native Parquet": (documents, "_MOST_GROUP_BYTES", 0),
    "buffer pool": (buffers, "_SMALLEST_RECYCLED", math.inf),
}


def turn_off(path):
    if path:
        owner, name, value = SWITCHES[path]
        getattr(owner, name)  # a switch that was renamed must fail, not measure nothing
        setattr(owner, name, value)


def convert(source, without=None):
    turn_off(without)
    return lmdb_bench.convert_ours(source)


def read_chunks(store, batch, without=None):
    turn_off(without)
    reader = sp.ZarrReader(store, chunks=True)
    wanted = np.random.default_rng(0).integers(0, len(reader), READS).reshape(-1, batch).tolist()
    with timed():
        for numbers in wanted:
            records = reader.__getitems__(numbers)
    return lmdb_bench.digest_rows(np.asarray(record["rgb"]).tobytes() for record in records)


def shuffle(src, order, without=None):
    turn_off(without)
    return zarr_bench.rechunk_in_little_memory(src, order)


def read_documents(folder, without=None):
    turn_off(without)
    return text_files.ours(folder)


def on_and_off(function, *paths):
    offs = [Contender(f"shardpipe, no {path}", function, {"without": path}) for path in paths]
    return [Contender("shardpipe", function), *offs]


def cases(options):
    for kind, source in {"prose": corpus, "source code": large_corpus}.items():
        if options.only in (name := f"special paths: Parquet, {kind}"):
            texts = prepared(source(), options)
            contenders = on_and_off(read_documents, "native Parquet")
            folder = {"folder": str(stored(texts, ".parquet"))}
            yield Case(name, texts.megabytes, "MB", contenders, folder)

    files = max(2, round(120 * options.scale))
    contenders = on_and_off(convert, "page writer", "direct I/O")
    source = str(lmdb_bench.make_inputs(files))
    yield Case("special paths: lmdb", files, "files", contenders, {"source": source})

    rows = max(1, round(20 * options.scale)) * 100
    contenders = on_and_off(shuffle, "direct spill")
    yield zarr_bench.rechunk_case("special paths: spill", rows, 100, contenders)

    if not (store := INPUTS / f"chunks-{rows}.zarr").exists():
        sp.rechunk(zarr_bench.make_group(rows, 100, {"rgb": ((1, 3, 224, 224), "u1")}), store)
    contenders = on_and_off(read_chunks, "native Blosc", "buffer pool")
    for batch in (1, 8):
        name = f"special paths: zarr chunks, {batch} to a batch"
        yield Case(name, READS, "chunks", contenders, {"store": str(store), "batch": batch})


if __name__ == "__main__":
    main(cases)
