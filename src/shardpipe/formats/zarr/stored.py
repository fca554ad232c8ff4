"""One stored array, read by rows."""

from __future__ import annotations

import json
import math
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipe import limits
from shardpipe.arguments import format_bytes
from shardpipe.data.buffers import recycled_array
from shardpipe.data.columns import Indices
from shardpipe.errors import DamagedDataError, InputError, ShardpipeWarning
from shardpipe.formats.zarr.cells import MARKER, Cells
from shardpipe.formats.zarr.chunks import ChunkCodec, string_content
from shardpipe.formats.zarr.files import ChunkFiles
from shardpipe.formats.zarr.hierarchy import ARRAY_DOCUMENTS, METADATA_NAMES
from shardpipe.formats.zarr.library import open_array
from shardpipe.formats.zarr.partial import decode_range
from shardpipe.formats.zarr.slabs import SlabCache

_LEAST_SLAB_BYTES = 2**20
_LEAST_ROW_BYTES = 2**12
_LEAST_SAVING = 4
_OBJECT_CODECS = ("pickle", "json", "json2", "msgpack", "msgpack2", "vlen-array", "categorize")


def object_codec(document: dict[str, Any]) -> str | None:
    """The codec of an array of Python objects. Such arrays are never decoded: some are pickles."""
    text = json.dumps([document.get(key) for key in ("filters", "compressor", "codecs")])
    unsafe = _OBJECT_CODECS if document.get("dtype") == "|O" else ("pickle",)
    return next((name for name in unsafe if f'{name}"' in text), None)


class StoredArray:
    """Decodes chunks of whole rows natively or with numcodecs, and others through zarr-python.

    `threads` is how many may share the decoding, the caller's included.
    """

    def __init__(
        self, files: ChunkFiles, path: str, document: dict[str, Any], attributes: dict[str, Any]
    ) -> None:
        if document.get("dtype") == "|O" and not isinstance(document.get("fill_value"), str):
            document = {**document, "fill_value": ""}  # zarr 2.18 gives strings the fill value 0
        self._files, self.path, self.document = files, path, document
        self._opened: Any = None
        try:
            self.shape: tuple[int, ...] = tuple(self._array.shape)
            self.fill_value = self._array.fill_value
            self.cells = self._cells(attributes.get(MARKER))
            chunks = tuple(self._array.chunks)
            is_whole_rows = bool(self.shape) and chunks[1:] == self.shape[1:]
            self._codec = ChunkCodec.for_reading(self.cells, document) if is_whole_rows else None
        except Exception as error:
            raise InputError(
                f"{self.location} has metadata that zarr cannot read ({error!r}). "
                "Mend it, or move the array out of the group."
            ) from error
        self.slab_rows: int = self._slab_rows(chunks)
        """How many rows are decoded together."""
        self.slab_bytes = self.slab_rows * self.cells.row_bytes
        self._cache = SlabCache(self.slab_bytes, files.owner)
        self._may_be_native = (
            self._codec is not None and self._codec.may_be_native and not files.folder.is_remote
        )
        is_blosc = self._codec is not None and (self._codec.compressor or {}).get("id") == "blosc"
        is_large = self.slab_bytes >= _LEAST_SLAB_BYTES and not self._cache.fits(
            len(self) // self.slab_rows
        )
        has_large_rows = self.cells.row_bytes >= _LEAST_ROW_BYTES and not self.cells.dtype.hasobject
        self._has_blocks = is_blosc and is_large and has_large_rows
        self._visited: deque[int] = deque(maxlen=2)
        first_chunk = None if self._codec is None else self._codec.key(0)
        self._witness = files.witness(path, [first_chunk, ARRAY_DOCUMENTS[document["zarr_format"]]])

    @property
    def location(self) -> str:
        return self._files.folder.show(self.path)

    @property
    def _array(self) -> Any:
        if self._opened is None:
            self._opened = open_array(self._read_key, self.document["zarr_format"])
        return self._opened

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_opened": None}

    def _read_key(self, key: str) -> Any:
        if key == ARRAY_DOCUMENTS[self.document["zarr_format"]]:
            return json.dumps(self.document).encode()
        return None if key in METADATA_NAMES else self._files.read(f"{self.path}/{key}")

    def _cells(self, marker: object) -> Cells:
        dtype, shape = np.dtype(self._array.dtype), self.shape[1:]
        if content := string_content(self.document):
            is_json = marker in ("json", "tagged") and content == "text" and not shape
            return Cells(np.dtype(object), shape, str(marker) if is_json else content)
        if dtype.hasobject:
            raise ValueError("it holds objects of an unknown kind")
        is_bfloat16 = marker == "bfloat16" and dtype == np.uint16
        return Cells(dtype, shape, "bfloat16" if is_bfloat16 else "plain")

    def _slab_rows(self, chunks: tuple[int, ...]) -> int:
        largest = max(math.prod(chunks) * self.cells.dtype.itemsize, self.cells.row_bytes)
        if largest > limits.DECODED_BYTES:
            raise InputError(
                f"{self.location} has chunks or rows of {format_bytes(largest)}, past the limit "
                f"of {format_bytes(limits.DECODED_BYTES)}. Store it in smaller pieces."
            )
        rows = max(chunks[0], 1) if chunks else 1
        fitting = limits.DECODED_BYTES // max(self.cells.row_bytes, 1)
        if self._codec is None and fitting < min(rows, len(self)):
            warnings.warn(
                f"{self.location} is chunked across so many rows that they are read in parts, "
                "which decodes each chunk more than once.",
                ShardpipeWarning,
                stacklevel=2,
            )
            return fitting
        return rows

    def __len__(self) -> int:
        return self.shape[0] if self.shape else 0

    def scalar(self) -> Any:
        """The value of a 0-d array."""
        return self._through_zarr(())

    def read(self, start: int, stop: int, threads: int = 1) -> NDArray[Any]:
        """A non-empty run of rows, in memory that is the caller's alone."""
        size = self.slab_rows
        if start % size == 0 and stop == min(start + size, len(self)):
            return self._decode(start // size, threads)
        rows, whole, targets = self._empty(stop - start), [], []
        for number in range(start // size, (stop - 1) // size + 1):
            first = number * size
            low, high = max(start, first), min(stop, first + size)
            target = rows[low - start : high - start]
            if high - low == size:
                whole.append(number)
                targets.append(target)
            else:
                within = slice(low - first, high - first)
                if not self._fill_from_blocks(target, slice(None), number, np.r_[within]):
                    target[:] = self._slab(number, high - low, threads)[within]
        self._decode_into(whole, targets, threads)
        return rows

    def take(self, indices: Indices, threads: int = 1) -> NDArray[Any]:
        """The rows at some indices. Each slab is decoded once."""
        if len(indices) == 1 or (np.diff(indices) == 1).all():
            return self.read(int(indices[0]), int(indices[-1]) + 1, threads)
        rows = self._empty(len(indices))
        if self.slab_rows == 1:
            self._decode_into(indices.tolist(), list(rows[:, None]), threads)
            return rows
        numbers, within = np.divmod(indices, self.slab_rows)
        order = np.argsort(numbers, kind="stable")
        for slots in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1):
            number = int(numbers[slots[0]])
            if not self._fill_from_blocks(rows, slots, number, within[slots]):
                rows[slots] = self._slab(number, len(slots), threads)[within[slots]]
        return rows

    def _fill_from_blocks(
        self, target: NDArray[Any], slots: Indices | slice, number: int, within: Indices
    ) -> bool:
        """Decode a few rows of a large slab without the rest, unless it is being read in order."""
        if not self._has_blocks or self._codec is None:
            return False
        is_revisited = number in tuple(self._visited) or self._cache.holds(number)
        self._visited.append(number)
        if is_revisited or _LEAST_SAVING * len(within) > self.slab_rows:
            return False
        data = self._files.read_chunk(self.path, self._codec.key(number), number)
        rows, size = sorted(set(within.tolist())), self.cells.row_bytes
        starts = [row for row in rows if row - 1 not in rows]
        stops = [row + 1 for row in rows if row + 1 not in rows]
        found: dict[int, NDArray[Any]] = {}
        for start, stop in zip(starts, stops, strict=True):
            raw = (
                None
                if data is None
                else decode_range(data, self.slab_bytes, start * size, stop * size)
            )
            if raw is None:
                return False
            decoded = raw.view(self.cells.dtype).reshape(-1, *self.cells.shape)
            found.update(zip(range(start, stop), decoded, strict=True))
        for slot, row in zip(np.arange(len(target))[slots], within.tolist(), strict=True):
            target[slot] = found[row]
        self._files.check(self._witness)
        return True

    def native_slabs(self, numbers: Sequence[int], threads: int) -> dict[int, NDArray[Any]]:
        """Those slabs that one native call can decode, by their place in `numbers`."""
        if not self._may_be_native:
            return {}
        slabs, size = {}, self.slab_rows
        targets = [self._empty(size) for _ in numbers]
        for at, is_read in enumerate(self._decode_natively(numbers, targets, threads)):
            if is_read:
                left = self.shape[0] - numbers[at] * size
                slabs[at] = targets[at][:left] if left < size else targets[at]
        return slabs

    def chunks(self, indices: Indices) -> Iterator[tuple[str, str, int]]:
        """The path, key and number of each chunk of whole rows that holds some of these."""
        if self._codec is not None and self.cells.row_bytes:
            for number in np.unique(indices // self.slab_rows).tolist():
                yield self.path, self._codec.key(number), number

    def slabs(self) -> Iterator[NDArray[Any]]:
        return map(self._decode, range(-(-len(self) // self.slab_rows)))

    def forget(self) -> None:
        self._cache.clear()

    def _empty(self, rows: int) -> NDArray[Any]:
        return recycled_array((rows, *self.cells.shape), self.cells.dtype)

    def _slab(self, number: int, wanted: int, threads: int) -> NDArray[Any]:
        return self._cache.get(number, lambda x: self._decode(x, threads), wanted)

    def _decode(self, number: int, threads: int = 1) -> NDArray[Any]:
        slab = self.native_slabs([number], threads).get(0)
        return self._decode_in_python(number) if slab is None else slab

    def _decode_into(self, numbers: list[int], targets: list[NDArray[Any]], threads: int) -> None:
        """Fill each target with a slab that is not short."""
        are_read = self._decode_natively(numbers, targets, threads)
        for number, target, is_read in zip(numbers, targets, are_read, strict=True):
            if not is_read:
                target[:] = self._decode_in_python(number)

    def _decode_natively(
        self, numbers: Sequence[int], targets: list[NDArray[Any]], threads: int
    ) -> list[bool]:
        if self._codec is None or not self._may_be_native:
            return [False] * len(numbers)
        are_read = self._files.decode_natively(self.path, self._codec, numbers, targets, threads)
        if any(are_read):
            self._files.check(self._witness)
        return are_read

    def _decode_in_python(self, number: int) -> NDArray[Any]:
        slab = self._decode_unchecked(number)
        self._files.check(self._witness)
        return slab

    def _decode_unchecked(self, number: int) -> NDArray[Any]:
        start = number * self.slab_rows
        rows = min(self.slab_rows, len(self) - start)
        if not self.cells.row_bytes:
            return self.cells.blank(rows)
        if self._codec is not None:
            key = self._codec.key(number)
            if (data := self._files.read_chunk(self.path, key, number)) is not None:
                try:
                    return self._codec.decode(data, self.slab_rows)[:rows]
                except MemoryError:
                    raise
                except Exception as error:
                    raise _damaged(f"{self.location}/{key}", error) from error
        slab = np.ascontiguousarray(
            self._through_zarr(slice(start, start + rows)), self.cells.dtype
        )
        if slab.dtype.hasobject:  # zarr 2.18 fills unwritten bytes with text
            blank = Cells(slab.dtype, (), self.cells.content).blank(1)[0]
            slab.flat[:] = [x if isinstance(x, type(blank)) else blank for x in slab.flat]
        return slab

    def _through_zarr(self, selection: Any) -> Any:
        try:
            return self._array[selection]
        except MemoryError:
            raise
        except Exception as error:
            if isinstance(error, OSError) and error.errno is not None:
                raise
            rows = f" in rows {selection.start} to {selection.stop - 1}" if selection else ""
            raise _damaged(f"a chunk of {self.location}{rows}", error) from error


def _damaged(what: str, error: Exception) -> DamagedDataError:
    return DamagedDataError(f"{what} cannot be decoded: {error}. Copy it again.")
