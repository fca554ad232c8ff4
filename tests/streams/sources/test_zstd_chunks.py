"""Saved states count the pieces of a zstd file, so each of its blocks must be one chunk."""

import io
import random
import zlib

import pytest
import zstandard

from shardpipe import _native
from shardpipe.streams.sources import decompression

BLOCK_BYTES = 2**17


def some_block(rng):
    """zstd stores these three kinds as a run, as they are, and compressed."""
    size = rng.choice([1, 2, 50, 3000, rng.randrange(1, BLOCK_BYTES), BLOCK_BYTES])
    words = b" ".join(b"%d" % rng.randrange(300) for _ in range(400)) * (size // 800 + 1)
    return rng.choice([b"a" * size, rng.randbytes(size), words[:size]])


def some_file(rng):
    """Its bytes, its blocks with where each ends in them, and where a frame ends."""
    data, blocks, frame_ends = b"", [], []
    for _ in range(rng.randint(1, 4)):
        if rng.random() < 0.3:
            skipped = rng.randbytes(rng.choice([0, 1, 9, 600_000]))
            data += b"\x5a\x2a\x4d\x18" + len(skipped).to_bytes(4, "little") + skipped
            frame_ends.append(len(data))
        contents = [some_block(rng) for _ in range(rng.choice([0, 1, 3, 25]))]
        frame = zstandard.ZstdCompressor(1, write_checksum=rng.random() < 0.5).compressobj(
            rng.choice([-1, sum(map(len, contents))])
        )
        for content in contents:
            data += frame.compress(content) + frame.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
            blocks.append((content, len(data)))
        data += frame.flush()
        frame_ends.append(len(data))
    return data, blocks, frame_ends


def chunks_and_cut(data):
    chunks = []
    try:
        chunks.extend(decompression._unzstd(io.BytesIO(data)))
    except EOFError:
        return chunks, True
    return chunks, False


@pytest.mark.parametrize("seed", range(40))
def test_each_block_is_a_chunk_and_a_cut_loses_no_whole_one(seed):
    rng = random.Random(seed)
    data, blocks, frame_ends = some_file(rng)
    assert chunks_and_cut(data) == ([content for content, _ in blocks], False)
    ends = [*frame_ends, *(end for _, end in blocks)]
    for cut in {rng.choice(ends) + rng.randint(-4, 4) for _ in range(12)} & {*range(len(data))}:
        chunks, is_cut = chunks_and_cut(data[:cut])
        whole = [content for content, end in blocks if end <= cut]
        assert is_cut == (cut not in (0, *frame_ends))
        assert chunks[: len(whole)] == whole
        if rest := chunks[len(whole) :]:  # the start of a block that is stored as it is
            assert blocks[len(whole)][0].startswith(*rest)


def test_a_call_gives_little_of_a_bomb():
    bomb = zstandard.compress(bytes(2**28))
    read, blocks = _native.ZstdDecoder().decode(bomb)
    assert 0 < read < len(bomb)
    assert 0 < sum(map(len, blocks)) < 2**21


def test_other_data_after_a_frame_is_corruption():
    with pytest.raises(zlib.error, match="other data after a frame"):
        chunks_and_cut(zstandard.compress(b"text") + b"some junk")
