"""Chunks of whole rows, coded with numcodecs alone: several times faster than through zarr."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numcodecs
import numpy as np
import zstandard
from numpy.typing import NDArray

from shardpipe.data.buffers import recycled_array
from shardpipe.formats.zarr.cells import Cells
from shardpipe.formats.zarr.compression import Compression

MAX_CHUNK_BYTES = 2**31 - 32
"""What Blosc can compress at once."""

_STRING_CODECS = {"vlen-utf8": "text", "vlen-bytes": "bytes"}
_V3_COMPRESSORS = ("blosc", "zstd", "gzip")
_BLOSC_HEADER = struct.Struct("<4xI4xI")


@dataclass(frozen=True)
class ChunkCodec:
    """Names, encodes and decodes the chunks of one array."""

    cells: Cells
    compressor: dict[str, Any] | None
    prefix: str = ""
    separator: str = "."

    @classmethod
    def for_writing(cls, cells: Cells, compression: Compression, zarr_format: int) -> ChunkCodec:
        # With slashes, v3's default, each chunk would need folders of its own made and synced.
        return cls(cells, compression.v2_config(), "c." if zarr_format == 3 else "")

    @classmethod
    def for_reading(cls, cells: Cells, document: Mapping[str, Any]) -> ChunkCodec | None:
        """The codec for an array's metadata, unless it takes more than one compressor."""
        if document["zarr_format"] == 2:
            filters = len(document.get("filters") or ())
            is_in_order = document["order"] == "C" or not cells.shape
            if not is_in_order or filters != int(cells.dtype.hasobject):
                return None
            return cls(
                cells, document["compressor"], "", document.get("dimension_separator") or "."
            )
        first, *compressors = document["codecs"]
        endian = first.get("configuration", {}).get("endian", "little")
        is_raw = first["name"] == "bytes" and endian == "little" and cells.dtype.isnative
        if not (is_raw or first["name"] in _STRING_CODECS) or len(compressors) > 1:
            return None
        if compressors and compressors[0]["name"] not in _V3_COMPRESSORS:
            return None
        keys = document["chunk_key_encoding"]
        is_v2 = keys["name"] == "v2"
        separator = keys.get("configuration", {}).get("separator", "." if is_v2 else "/")
        compressor = {"id": compressors[0]["name"]} if compressors else None
        return cls(cells, compressor, "" if is_v2 else f"c{separator}", separator)

    def key(self, chunk: int) -> str:
        return f"{self.prefix}{chunk}{self._other_axes}"

    @cached_property
    def _other_axes(self) -> str:
        return f"{self.separator}0" * len(self.cells.shape)

    @cached_property
    def may_be_native(self) -> bool:
        """Whether the native reader is worth a try. Each chunk's header has the last word."""
        is_known = self.compressor is None or self.compressor.get("id") == "blosc"
        return is_known and self.cells.row_bytes > 0 and not self.cells.dtype.hasobject

    @cached_property
    def _codec(self) -> Any:
        return self.compressor and numcodecs.get_codec(dict(self.compressor))

    @property
    def _strings(self) -> Any:
        return numcodecs.VLenBytes() if self.cells.content == "bytes" else numcodecs.VLenUTF8()

    def encode(self, rows: NDArray[Any]) -> Any:
        """A buffer with the chunk that holds exactly these rows."""
        flat = np.ascontiguousarray(rows).reshape(-1)
        if flat.dtype.hasobject:
            data = self._strings.encode(flat)
        else:  # Blosc shuffles by the item size of its buffer, and times have no buffer
            data = flat.view(f"S{flat.dtype.itemsize}")
        return self._codec.encode(data) if self._codec else np.frombuffer(data, np.uint8)

    def decode(self, data: Any, rows: int) -> NDArray[Any]:
        """The rows of a chunk, in new memory. Damage raises whatever the compressor raises."""
        shape = (rows, *self.cells.shape)
        if self.cells.dtype.hasobject:
            self._declared_size(data)
            raw = bytes(self._codec.decode(data) if self._codec else data)
            _expect("strings", int.from_bytes(raw[:4], "little"), math.prod(shape))
            strings: NDArray[Any] = self._strings.decode(raw).reshape(shape)
            return strings
        chunk = recycled_array(shape, self.cells.dtype)
        target = chunk.reshape(-1).view(np.uint8)
        if (size := self._declared_size(data)) is not None:
            _expect("bytes", size, chunk.nbytes)
            self._codec.decode(data, target)
        else:
            decoded = np.frombuffer(self._codec.decode(data) if self._codec else data, np.uint8)
            _expect("bytes", len(decoded), chunk.nbytes)
            target[:] = decoded
        return chunk

    def _declared_size(self, data: Any) -> int | None:
        name = self.compressor and self.compressor["id"]
        if name == "blosc":
            if len(data) < _BLOSC_HEADER.size:
                raise ValueError(f"it is cut short, at {len(data)} bytes")
            size, stored = _BLOSC_HEADER.unpack_from(data)
            _expect("stored bytes", len(data), stored)  # Blosc would read past the end
            return int(size)
        if name == "zstd" and (size := zstandard.frame_content_size(data)) > 0:
            return int(size)
        return None


def _expect(what: str, found: int, expected: int) -> None:
    if found != expected:
        raise ValueError(f"it holds {found:,} {what}, not {expected:,}")


def string_content(document: Mapping[str, Any]) -> str | None:
    """Whether an array's metadata says "text" or "bytes" of any length."""
    if document["zarr_format"] == 2:
        return _STRING_CODECS.get((document.get("filters") or [{}])[0].get("id", ""))
    kinds = {"string": "text", "variable_length_bytes": "bytes", "bytes": "bytes"}
    return kinds.get(str(document["data_type"]))
