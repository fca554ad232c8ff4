"""Decodes a row group, whole or in blocks, unless one of those would grow past the limit.

The footer gives a group's encoded size. Run lengths and dictionaries can make the decoded size
any multiple of that, so a block that could be too large is decoded a few rows at a time.
"""

from __future__ import annotations

import io
import itertools
from collections.abc import Iterator, Sequence
from functools import partial

import pyarrow as pa

from shardpipe import limits
from shardpipe.formats.parquet.documents import document_blocks
from shardpipe.lazy_arrow import pc, pq

_VALUE_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 4}  # its offset; others have 8
_STEPS_TO_THE_LIMIT = 16
_USUAL_PAGE_BYTES = 2**20


class TooLarge(Exception):
    """Decoding would take more memory than `limits.DECODED_BYTES`."""


def read_group(
    source: pa.NativeFile, footer: pq.FileMetaData, number: int, fields: Sequence[str]
) -> pa.Table | None:
    """Those of `fields` that the group has, or None if they take too much memory."""
    try:
        return GroupDecoder(source, footer, number, fields).whole()
    except TooLarge:
        return None


class GroupDecoder:
    """Decodes those of `fields` that a row group has, by default all, or raises `TooLarge`."""

    def __init__(
        self,
        source: pa.NativeFile,
        footer: pq.FileMetaData,
        number: int,
        fields: Sequence[str] | None,
        buffer_bytes: int = 0,
    ) -> None:
        # With `pre_buffer`, Arrow would start threads of its own to read a local file.
        self._open = partial(
            pq.ParquetFile, source, metadata=footer, buffer_size=buffer_bytes, pre_buffer=False
        )
        self._file = self._open(page_checksum_verification=True)
        names, group = self._file.schema_arrow.names, footer.row_group(number)
        self._source, self._number, self._rows = source, number, max(group.num_rows, 1)
        self._wanted = [name for name in names if fields is None or name in fields]
        leaves: Sequence[int] = range(group.num_columns)
        if unwanted := set(names).difference(self._wanted):
            paths = {at: footer.schema.column(at).path for at in leaves}
            leaves = [at for at in leaves if not _belongs(paths[at], unwanted, self._wanted)]
        check_chunks(footer, number, self._wanted)
        chunks = {at: group.column(at) for at in leaves}
        self._fixed = sum(
            x.num_values * (footer.schema.column(at).length or _VALUE_BYTES.get(x.physical_type, 8))
            for at, x in chunks.items()
        )
        self._encoded = sum(x.total_uncompressed_size for x in chunks.values())
        self._texts = [x for x in chunks.values() if x.physical_type == "BYTE_ARRAY"]

    def whole(self) -> pa.Table:
        if not self._surely_fits(self._rows) and (batches := list(self.blocks(self._rows))):
            return pa.Table.from_batches(batches)
        return self._file.read_row_group(self._number, self._wanted, use_threads=False)

    def blocks(self, rows: int) -> Iterator[pa.RecordBatch]:
        """Batches of this many rows. Arrow cuts one further where a column outgrows 2 GiB."""
        rows = min(rows, self._rows)
        surely_fits = self._surely_fits(rows)
        whole, wanted = self._file.schema_arrow, set(self._wanted)
        schema = pa.schema([field for field in whole if field.name in wanted], whole.metadata)
        if quick := document_blocks(self._source, self._texts, schema, self._rows, rows):
            return quick
        if surely_fits:
            return self._batches(self._file, rows)
        most = sum(x.num_values * _longest_repeat(self._source, x) for x in self._texts)
        if self._share(most + self._encoded + self._fixed, rows) <= limits.DECODED_BYTES:
            return self._batches(self._file, rows)
        step = limits.DECODED_BYTES // _STEPS_TO_THE_LIMIT
        if step_rows := step * self._rows // max(most, 1):
            return self._in_steps(rows, min(step_rows, rows))
        self._measure(rows, rows)  # even one row could be too much for a step
        return self._batches(self._file, rows)

    def _surely_fits(self, rows: int) -> bool:
        """Whether the footer alone shows that so many rows fit. It may also show the opposite."""
        if self._share(max(self._fixed, self._encoded), rows) > limits.DECODED_BYTES:
            raise TooLarge
        most = sum(x.num_values * x.total_uncompressed_size for x in self._texts)
        return self._share(most, rows) <= limits.DECODED_BYTES

    def _in_steps(self, rows: int, step_rows: int) -> Iterator[pa.RecordBatch]:
        """A block that grows well past its share of the footer's size has the group measured."""
        slack = limits.DECODED_BYTES // _STEPS_TO_THE_LIMIT // 2
        expected = self._share(self._encoded + self._fixed, rows) + slack
        held, is_measured = [], False
        for batch, size, ends_block in self._steps(self._file, rows, step_rows):
            if size > expected and not is_measured:
                self._measure(rows, step_rows)
                is_measured = True
            held.append(batch)
            if ends_block:
                yield from _joined(held)
        yield from _joined(held)

    def _measure(self, rows: int, step_rows: int) -> None:
        """Go through the blocks without holding any, and with the dictionaries left as they are."""
        paths = [x.path_in_schema for x in self._texts if _has_dictionary(x)]
        for _ in self._steps(self._open(read_dictionary=paths), rows, step_rows):
            pass

    def _steps(
        self, file: pq.ParquetFile, rows: int, step_rows: int
    ) -> Iterator[tuple[pa.RecordBatch, int, bool]]:
        """A few rows, the decoded bytes of their block so far, and whether they end it."""
        left, size = rows, 0
        for batch in self._batches(file, step_rows):
            while len(batch):
                head, batch = batch[:left], batch[left:]
                left, size = left - len(head), size + sum(map(_decoded_bytes, head.columns))
                if size > limits.DECODED_BYTES:
                    raise TooLarge
                yield head, size, not left
                if not left:
                    left, size = rows, 0

    def _batches(self, file: pq.ParquetFile, rows: int) -> Iterator[pa.RecordBatch]:
        # The engine has the threads. Arrow's own would not survive a fork.
        yield from file.iter_batches(rows, [self._number], self._wanted, use_threads=False)

    def _share(self, size: int, rows: int) -> int:
        return size * rows // self._rows


def _joined(held: list[pa.RecordBatch]) -> list[pa.RecordBatch]:
    """Empties `held`, so that its rows are not in memory twice while they are used."""
    batches = pa.Table.from_batches(held).combine_chunks().to_batches() if held else []
    held.clear()
    return batches


class _NoPages(io.BytesIO):
    """A file of any size, which is empty when it is read."""

    was_read = False

    def tell(self) -> int:
        return 2**62

    def read(self, size: int | None = -1) -> bytes:
        self.was_read = True
        return b""


def check_chunks(footer: pq.FileMetaData, number: int, fields: Sequence[str] | None = None) -> None:
    """Raise if a chunk's entry in the footer is damaged, where `group.column` aborts the process.

    Arrow's reader checks the entries of all its columns safely, before it asks for a page.
    """
    file = pq.ParquetFile(stream := _NoPages(), metadata=footer, buffer_size=1, pre_buffer=False)
    try:
        next(file.iter_batches(1, [number], fields, use_threads=False), None)
    except (pa.ArrowException, OSError):
        if not stream.was_read:
            raise


def columns_with_nulls(footer: pq.FileMetaData) -> set[str]:
    """The paths of the chunks whose statistics count a null."""
    paths = set()
    for number in range(footer.num_row_groups):
        check_chunks(footer, number)
        group = footer.row_group(number)
        for at in range(group.num_columns):
            chunk = group.column(at)
            if chunk.physical_type != footer.schema.column(at).physical_type:
                # Asking for its statistics would abort the process.
                raise ValueError(f"its footer gives {chunk.path_in_schema!r} two types")
            if chunk.is_stats_set and chunk.statistics.null_count:
                paths.add(chunk.path_in_schema)
    return paths


def _belongs(path: str, names: set[str], others: Sequence[str]) -> bool:
    """Whether a chunk is part of one of `names`. Paths join nested names with dots."""
    prefixes = set(itertools.accumulate(path.split("."), "{}.{}".format))
    return bool(prefixes & names) and prefixes.isdisjoint(others)


def _has_dictionary(chunk: pq.ColumnChunkMetaData) -> bool:
    return any(name.endswith("DICTIONARY") for name in chunk.encodings)


def _longest_repeat(source: pa.NativeFile, chunk: pq.ColumnChunkMetaData) -> int:
    """How many bytes a value can take from elsewhere: from the dictionary, or from the last one."""
    whole: int = chunk.total_uncompressed_size
    if not _has_dictionary(chunk):
        return min(whole, _USUAL_PAGE_BYTES) if "DELTA_BYTE_ARRAY" in chunk.encodings else 0
    # A dictionary page's header starts with its type, then its size as a zigzag varint.
    head = source.read_at(8, chunk.dictionary_page_offset or chunk.data_page_offset)
    if head[:3] != b"\x15\x04\x15":
        return whole
    length = next((at + 1 for at, byte in enumerate(head[3:]) if byte < 0x80), 0)
    return sum((x & 0x7F) << 7 * at for at, x in enumerate(head[3 : 3 + length])) // 2 or whole


def _decoded_bytes(array: pa.Array) -> int:
    if isinstance(array, pa.ExtensionArray):
        return _decoded_bytes(array.storage)
    if isinstance(array, pa.StructArray):
        return sum(map(_decoded_bytes, array.flatten()))
    if isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        # `values` is that of the whole array, of which this may be a slice.
        return _decoded_bytes(array.values if isinstance(array, pa.MapArray) else array.flatten())
    if isinstance(array, pa.DictionaryArray) and not pa.types.is_primitive(array.type.value_type):
        lengths = pc.binary_length(array.dictionary).take(array.indices)
        return int(pc.sum(lengths).as_py() or 0)
    return int(array.nbytes)
