"""The native chunk reader, with numcodecs as its oracle."""

import os
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import xxhash
from numcodecs import Blosc
from torch.utils.data import DataLoader

import shardpipe as sp
from shardpipe import _native
from shardpipe.formats.zarr.stored import StoredArray
from support.zarr_groups import HAS_V3, add_array, new_group

COMPRESSOR = "compressors" if HAS_V3 else "compressor"
GUARD = 64


def random_items(rng, size):
    """From constant to noise, so that streams are stored both compressed and as they are."""
    width = rng.choice([1, 2, 3, 4, 8, 12, 16, 17, 40, 300])
    bounds = rng.choice([1, 2, 16, 256], width)
    items = rng.integers(0, bounds, (max(size // width, 1), width), np.uint16).astype("u1")
    return items.view(f"S{width}").ravel()


def random_codec(rng):
    name = str(rng.choice(["lz4", "lz4hc", "zstd"]))
    block = int(rng.choice([0, 0, 128, 1000, 4096, 70_000]))
    return Blosc(name, int(rng.integers(4)), int(rng.integers(2)), block)


def sum_of(stored):
    return len(stored), xxhash.xxh3_64_intdigest(stored)


def decode(path, stored, size, *, listed=None, is_blosc=True, threads=2):
    """The bytes, or None if they were refused. Nothing around them may be written."""
    path.unlink(missing_ok=True)  # ext4 syncs a file that is rewritten
    path.write_bytes(stored)
    memory = np.full(size + 2 * GUARD, 0xAB, np.uint8)
    target = memory[GUARD:-GUARD]
    (is_read,) = _native.read_zarr_chunks([str(path)], [listed], [target], is_blosc, threads)
    assert {*memory[:GUARD], *memory[-GUARD:]} == {0xAB}
    return target.tobytes() if is_read else None


def test_chunks_decode_to_what_numcodecs_encoded(tmp_path):
    rng = np.random.default_rng(0)
    for case in range(400):
        items = random_items(rng, int(2 ** rng.uniform(0, 22 if case % 20 == 0 else 19)))
        is_blosc = case % 10 > 0
        stored = random_codec(rng).encode(items) if is_blosc else items.tobytes()
        options = {"listed": sum_of(stored) if case % 3 else None, "threads": 1 + case % 4}
        found = decode(tmp_path / "c", stored, items.nbytes, is_blosc=is_blosc, **options)
        assert found == items.tobytes(), case


def test_blocks_may_be_stored_in_any_order(tmp_path):
    rng = np.random.default_rng(0)
    items = rng.integers(0, 1000, 300_001).astype("i4")
    stored = Blosc("zstd", 1, Blosc.SHUFFLE, 2**16).encode(items)
    count = -(-items.nbytes // struct.unpack_from("<I", stored, 8)[0])
    starts = np.frombuffer(stored, "<i4", count, 16).copy()
    edges = sorted([*starts, len(stored)])
    body = b""
    for number in rng.permutation(count):
        block = stored[starts[number] : edges[edges.index(starts[number]) + 1]]
        starts[number] = edges[0] + len(body)
        body += block
    mixed = stored[:16] + starts.tobytes() + body
    assert count > 3 and Blosc().decode(mixed) == items.tobytes()
    assert decode(tmp_path / "c", mixed, items.nbytes, listed=sum_of(mixed)) == items.tobytes()


def test_damage_is_refused_or_reads_as_in_numcodecs(tmp_path):
    pytest.importorskip("numcodecs", minversion="0.13")  # its Blosc refuses other damage
    rng, path, unnoticed = np.random.default_rng(0), tmp_path / "c", 0
    for _ in range(60):
        items = random_items(rng, int(2 ** rng.uniform(8, 19)))
        whole, size = random_codec(rng).encode(items), items.nbytes
        for _ in range(15):
            damaged = bytearray(whole)
            at = rng.integers(min(rng.choice([16, 64, len(whole)]), len(whole)))
            damaged[at] ^= 1 << rng.integers(8)
            assert decode(path, damaged, size, listed=sum_of(whole)) is None
            if (found := decode(path, damaged, size)) is not None:
                unnoticed += 1
                assert found == Blosc().decode(bytes(damaged))
        for length in (0, 15, 16, rng.integers(len(whole)), len(whole) - 1):
            assert decode(path, whole[:length], size) is None
        assert decode(path, whole + b"\0", size) is None
        assert decode(path, whole, size + 1) is decode(path, whole, size - 1) is None
    assert 100 < unnoticed < 800


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "u2", "f2", "u4", ">f4", "u8", "c16", "M8[s]"])
@pytest.mark.parametrize("chunk_rows", [1, 5])
def test_another_tools_group_needs_no_python_decoder(tmp_path, monkeypatch, dtype, chunk_rows):
    data = np.random.default_rng(0).integers(0, 50, (13, 30_000)).astype(dtype)
    add_array(new_group(tmp_path), "x", data, chunk_rows, **{COMPRESSOR: Blosc()})
    monkeypatch.delattr(StoredArray, "_decode_in_python")
    data = data.view("i8") if dtype == "M8[s]" else data
    rows, chunks = sp.ZarrReader(tmp_path), sp.ZarrReader(tmp_path, chunks=True)
    for wanted in ([7], [12, 0, 3, 3, 8], range(2, 13)):
        assert np.array_equal([row["x"].numpy() for row in rows.__getitems__(wanted)], data[wanted])
    assert np.array_equal(chunks.collate(chunks.__getitems__(range(len(chunks))))["x"], data)


@pytest.mark.parametrize("codec", [Blosc("blosclz"), Blosc("zlib"), Blosc(shuffle=2)], ids=str)
def test_other_kinds_of_chunk_and_missing_ones_fall_back(tmp_path, codec):
    data = np.random.default_rng(0).integers(1, 50, (11, 3000))
    add_array(new_group(tmp_path), "x", data, 2, fill_value=0, **{COMPRESSOR: codec})
    (tmp_path / "x" / "1.0").unlink()
    data[2:4] = 0
    chunks = sp.ZarrReader(tmp_path, chunks=True)
    assert np.array_equal(chunks.collate(chunks.__getitems__(range(6)))["x"], data)
    assert np.array_equal(sp.ZarrReader(tmp_path).take(np.arange(11))["x"], data)


@pytest.fixture
def large(tmp_path):
    """Six chunks, each large enough for threads to share."""
    data = np.random.default_rng(0).integers(0, 1000, (6, 200_000)).astype("f4")
    records = [{"x": row} for row in data]
    sp.from_iterable(records).write(sp.ZarrSink(tmp_path / "out", chunk_size=1))
    return sp.ZarrReader(tmp_path / "out", chunks=True), data[:, None]


@pytest.mark.parametrize("has_manifest", [True, False])
def test_damage_to_a_shared_chunk_names_its_file(large, has_manifest):
    folder = Path(large[0].location) / "x"
    stored = bytearray((folder / "2.0").read_bytes())
    stored[struct.unpack_from("<I", stored, 20)[0] + 3] = 0x7F  # the length of a stream
    (folder / "2.0").write_bytes(stored)
    if not has_manifest:
        (folder / "shardpipe.json").unlink()
    reader = sp.ZarrReader(folder.parent, chunks=True)
    for wanted in ([2], range(6)):
        with pytest.raises(sp.DamagedDataError, match=r"x/2\.0 (does not match|cannot be decoded)"):
            reader.__getitems__(wanted)


def test_each_result_is_the_callers_alone(large):
    reader, data = large
    first, second = reader.__getitems__([1, 1])
    first["x"].zero_()
    later = [reader[at]["x"] for at in range(6)]
    assert np.array_equal(second["x"], data[1]) and not first["x"].any()
    assert np.array_equal([chunk.numpy() for chunk in later], data)


def test_python_threads_read_at_once(large):
    reader, data = large
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda x: np.array_equal(reader[x % 6]["x"], data[x % 6]), range(200)))


def helper_folders():
    tasks = Path("/proc/self/task").iterdir()
    return [task for task in tasks if (task / "comm").read_text() == "shardpipe-help\n"]


def with_helper_count(chunks):
    return chunks[0]["x"], len(helper_folders())


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="it looks at threads in /proc")
def test_helpers_sleep_when_idle_and_a_worker_has_none(large, tmp_path):
    reader, data = large
    assert decode(tmp_path / "c", data.tobytes(), data.nbytes, is_blosc=False) == data.tobytes()
    states = set()
    while states != {"S"}:  # the test times out if they spin
        time.sleep(0.01)
        states = {(task / "stat").read_text().split()[2] for task in helper_folders()}
    options = {"num_workers": 1, "multiprocessing_context": "fork"}
    chunks, helpers = zip(*DataLoader(reader, collate_fn=with_helper_count, **options), strict=True)
    assert np.array_equal([chunk.numpy() for chunk in chunks], data) and not any(helpers)


def test_an_empty_chunk_is_called_cut_short(tmp_path):
    add_array(new_group(tmp_path), "x", np.ones((2, 3000)), 2, **{COMPRESSOR: Blosc()})
    (tmp_path / "x" / "0.0").write_bytes(b"")
    with pytest.raises(sp.DamagedDataError, match="cut short, at 0 bytes"):
        sp.ZarrReader(tmp_path)[0]
