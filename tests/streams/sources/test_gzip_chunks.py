"""Saved states count the pieces of a gzip file, so its chunks must end where zlib's do."""

import gzip
import io
import zlib

import numpy as np
import pytest

from shardpipe.streams.sources import decompression


def zlib_chunks(stream, size):
    """As the first release made them."""
    data = b""
    while data := data or stream.read(size):
        if not (data := data.lstrip(b"\0")):
            continue
        member = zlib.decompressobj(31)
        while not member.eof:
            data = data or stream.read(size)
            chunk = member.decompress(data, 4 * size)
            if not (data or chunk or member.eof):
                raise EOFError
            yield chunk
            data = member.unconsumed_tail
        data = member.unused_data


def outcome(chunks):
    given = []
    try:
        given.extend(filter(None, chunks))
    except (EOFError, zlib.error) as error:
        return given, type(error)
    return given, None


def random_file(rng, words):
    """Members that shrink about four times, so that either limit may end a chunk."""
    members = []
    for _ in range(rng.integers(1, 4)):
        known = [rng.bytes(rng.integers(1, rng.choice([8, 30, 300]))) for _ in range(200)]
        text = b"".join(known[at] for at in rng.zipf(1.3, rng.integers(words)) % 200)
        members += [gzip.compress(text, rng.integers(10)), bytes(rng.choice([0, 0, 9]))]
    return b"".join(members)


@pytest.mark.parametrize("size", [3, 20, 100, 700, 5000])
def test_chunks_end_where_those_of_zlib_do(monkeypatch, size):
    monkeypatch.setattr(decompression, "_CHUNK_BYTES", size)
    rng, endings = np.random.default_rng(size), set()
    for case in range(60):
        data = bytearray(random_file(rng, min(100 * size, 20_000)))
        if case % 3 == 1:
            del data[rng.integers(len(data)) :]
        elif case % 3 == 2:
            data[rng.integers(len(data))] ^= 1 << rng.integers(8)
        expected = outcome(zlib_chunks(io.BytesIO(data), size))
        assert outcome(decompression._gunzip(io.BytesIO(data))) == expected, case
        endings.add(expected[1])
    assert endings == {None, EOFError, zlib.error}


def test_other_data_after_a_member_is_named():
    with pytest.raises(zlib.error, match="other data after a member"):
        list(decompression._gunzip(io.BytesIO(gzip.compress(b"text") + b"junk")))
