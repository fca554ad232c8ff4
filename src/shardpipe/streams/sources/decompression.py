"""A file's content in chunks of bounded size, whether it is plain, gzip or zstd."""

from __future__ import annotations

import zlib
from collections.abc import Generator, Iterator
from typing import BinaryIO

import zstandard

from shardpipe.errors import Reject
from shardpipe.storage.inputs import InputFile
from shardpipe.streams.sources.files import DAMAGED

SUFFIXES = (".gz", ".gzip", ".zst", ".zstd")

_CHUNK_BYTES = 2**18
_GZIP_MAGIC = b"\x1f\x8b"
_GZIP_FRAMING = 16 + zlib.MAX_WBITS
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_ZSTD_SKIPPABLE_MAGICS = tuple(bytes([0x50 + kind]) + b"\x2a\x4d\x18" for kind in range(16))
_ZSTD_WINDOW_BYTES = 2**31  # what `zstd --long=31` needs
_ZSTD_RUN_BLOCK = 1


class CorruptStream(Reject):
    """Unlike a cut, corruption casts doubt on the chunks that came before it."""


def is_compressed(head: bytes) -> bool:
    return head.startswith((_GZIP_MAGIC, _ZSTD_MAGIC, *_ZSTD_SKIPPABLE_MAGICS))


def decompressed(file: InputFile) -> Generator[bytes, None, None]:
    """Non-empty chunks, then a `Reject` if the stream is damaged."""
    with file.open() as stream:
        head = stream.read(4)
        stream.seek(0)
        if is_compressed(head):
            chunks = _gunzip(stream) if head.startswith(_GZIP_MAGIC) else _unzstd(stream)
        elif file.name.lower().endswith(SUFFIXES):
            raise Reject(DAMAGED, "it is neither gzip nor zstd. Copy it again, or rename it.")
        else:
            chunks = iter(lambda: stream.read(_CHUNK_BYTES), b"")
        try:
            yield from filter(None, chunks)
        except EOFError:
            raise Reject(DAMAGED, "it is cut short, and the rest is lost. Copy it again.") from None
        except (zlib.error, zstandard.ZstdError) as error:
            raise CorruptStream(DAMAGED, f"it is corrupt ({error}). Copy it again.") from None


def _gunzip(stream: BinaryIO) -> Iterator[bytes]:
    # The gzip module takes the GIL back every few kilobytes.
    data = b""
    while data := data or stream.read(_CHUNK_BYTES):
        if not (data := data.lstrip(b"\0")):  # tapes and some tools pad a member
            continue
        member = zlib.decompressobj(_GZIP_FRAMING)
        while not member.eof:
            data = data or stream.read(_CHUNK_BYTES)
            chunk = member.decompress(data, 4 * _CHUNK_BYTES)
            if not (data or chunk or member.eof):
                raise EOFError
            yield chunk
            data = member.unconsumed_tail
        data = member.unused_data


def _unzstd(stream: BinaryIO) -> Iterator[bytes]:
    # zstandard's reader takes a cut frame for a whole one, and its decoder has no limit on
    # output. Fed one block at a time, it gives at most 128 KiB.
    decompressor = zstandard.ZstdDecompressor(max_window_size=_ZSTD_WINDOW_BYTES)
    while first := stream.read(1):
        start = first + _exactly(stream, 4)
        if start.startswith(_ZSTD_SKIPPABLE_MAGICS):
            size = int.from_bytes(start[4:] + _exactly(stream, 3), "little")
            for skipped in range(0, size, _CHUNK_BYTES):
                _exactly(stream, min(size - skipped, _CHUNK_BYTES))
        elif start.startswith(_ZSTD_MAGIC):
            frame = decompressor.decompressobj()
            yield from map(frame.decompress, _zstd_blocks(stream, start))
        else:
            raise zstandard.ZstdError("there is other data after a frame")


def _zstd_blocks(stream: BinaryIO, start: bytes) -> Iterator[bytes]:
    """The header, blocks and checksum of the frame whose first five bytes are `start`."""
    frame_header = start + _exactly(stream, zstandard.frame_header_size(start) - len(start))
    yield frame_header
    is_last = 0
    while not is_last:
        header = _exactly(stream, 3)
        bits = int.from_bytes(header, "little")
        is_last, kind, size = bits & 1, bits >> 1 & 3, bits >> 3
        yield header + _exactly(stream, 1 if kind == _ZSTD_RUN_BLOCK else size)
    if zstandard.get_frame_parameters(frame_header).has_checksum:
        yield _exactly(stream, 4)


def _exactly(stream: BinaryIO, size: int) -> bytes:
    if len(data := stream.read(size)) < size:
        raise EOFError
    return data
