"""A file's content in chunks of bounded size, whether it is plain, gzip, zstd, xz or bzip2.

A piece of a compressed text ends with the chunk that fills it, and saved states count pieces. So
the chunks of gzip and zstd are part of the stored format. A buffered reader such as
`pyarrow.input_stream` hides where they end, which is why the decoders are fed directly.
"""

from __future__ import annotations

import bz2
import contextlib
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator
from typing import IO, Any

import numpy as np

from shardpipe import _native
from shardpipe.data.report import DAMAGED
from shardpipe.errors import InputError, Reject
from shardpipe.storage.inputs import InputFile

SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2")
MAGIC_BYTES = 10
"""How much of a file tells its compression."""

_CHUNK_BYTES = 2**18
_GZIP_MAGIC = b"\x1f\x8b"
_MAGICS = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)|(?P<xz>\xfd7zXZ\0)"
    rb"|(?P<bzip2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))|(?P<zip>PK\x03\x04)|(?P<lz4>\x04\x22\x4d\x18)"
    rb"|(?P<sevenzip>7z\xbc\xaf\x27\x1c)|(?P<rar>Rar!\x1a\x07)|(?P<compress>\x1f\x9d)"
    rb"|(?P<snappy>\xff\x06\0\0sNaPpY)"
)
_CORRUPTION = (zlib.error, lzma.LZMAError, zipfile.BadZipFile, OSError)


class CorruptStream(Reject):
    """Unlike a cut, corruption casts doubt on the chunks that came before it."""


def is_compressed(head: bytes) -> bool:
    return bool(_MAGICS.match(head))


def decompressed(file: InputFile) -> Generator[bytes, None, None]:
    """Non-empty chunks, then a `Reject` if the stream is damaged."""
    try:
        with file.open() as stream:
            magic = _MAGICS.match(stream.read(MAGIC_BYTES))
            stream.seek(0)
            yield from filter(None, _decoder(file, magic and magic.lastgroup)(stream))
    except EOFError:
        raise Reject(DAMAGED, "it is cut short, and the rest is lost. Copy it again.") from None
    except _CORRUPTION as error:
        # bz2 raises a bare OSError for bad data. A failing disk gives one with an errno.
        if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
            raise
        raise CorruptStream(DAMAGED, f"it is corrupt ({error}). Copy it again.") from None


def _decoder(file: InputFile, kind: str | None) -> Callable[[IO[bytes]], Iterator[bytes]]:
    if kind is None and file.name.lower().endswith(SUFFIXES):
        if file.size() < MAGIC_BYTES:
            raise EOFError
        raise Reject(DAMAGED, "it is not compressed as its name says. Copy it again, or rename it.")
    decoders: dict[str | None, Callable[[IO[bytes]], Iterator[bytes]]] = {
        None: _chunks,
        "gzip": _gunzip,
        "zstd": _unzstd,
        "xz": lambda stream: _decoded(lzma.open, stream),
        "bzip2": lambda stream: _decoded(bz2.open, stream),
    }
    if kind not in decoders:
        raise InputError(
            f"{file.name} is packed with {kind}, and is not text. Unpack it, or export it if it "
            f"is a spreadsheet. {', '.join(SUFFIXES)} and .zip files are read as they are."
        )
    return decoders[kind]


def _chunks(stream: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: stream.read(_CHUNK_BYTES), b"")


def _decoded(open_with: Callable[..., Any], stream: IO[bytes]) -> Iterator[bytes]:
    with open_with(stream) as content:
        # `read` would lose what it had decoded when it met the cut in a stream.
        yield from iter(lambda: content.read1(_CHUNK_BYTES), b"")


def _gunzip(stream: IO[bytes]) -> Iterator[bytes]:
    data, room = b"", np.empty(4 * _CHUNK_BYTES, np.uint8)
    while data := data or stream.read(_CHUNK_BYTES):
        if not (data := data.lstrip(b"\0")):  # tapes and some tools pad a member
            continue
        if len(data) > 1 and not data.startswith(_GZIP_MAGIC):
            raise zlib.error("there is other data after a member")
        member, has_ended = _native.GzipMember(), False
        while not has_ended:
            data = data or stream.read(_CHUNK_BYTES)
            with _as_corruption():
                read, written, has_ended = member.inflate(data, room)
            if not (data or written or has_ended):
                raise EOFError
            yield room[:written].tobytes()
            data = data[read:]


def _unzstd(stream: IO[bytes]) -> Iterator[bytes]:
    data, decoder = b"", _native.ZstdDecoder()
    while data := data + stream.read(_CHUNK_BYTES - len(data)):
        with _as_corruption():
            read, blocks = decoder.decode(data)
        yield from blocks
        if not read:
            break
        data = data[read:]
    if data or decoder.is_inside_frame:
        raise EOFError


@contextlib.contextmanager
def _as_corruption() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise zlib.error(error) from None
