"""Parquet files, a row group at a time."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

import pyarrow as pa

from shardpipe import limits
from shardpipe.arguments import format_bytes
from shardpipe.data.block import BLOCK_BYTES, Block
from shardpipe.data.origins import Origins, Place
from shardpipe.data.report import DAMAGED
from shardpipe.engine.protocols.source import LongPiece, OriginLookup
from shardpipe.engine.protocols.stage import StageContext
from shardpipe.errors import InputError, Reject
from shardpipe.formats.lineage.shards import shard_lookups
from shardpipe.formats.parquet.row_groups import GroupDecoder, TooLarge, check_chunks
from shardpipe.lazy_arrow import pq
from shardpipe.storage.inputs import InputFile
from shardpipe.stored_names import stored_as
from shardpipe.streams.sources.arrow import arrow_block, plain_array
from shardpipe.streams.sources.files import (
    TOO_LONG,
    FileFormat,
    Loaded,
    Piece,
    Unreadable,
)

_WHOLE_GROUP_BYTES = 32 * 2**20
_BLOCK_ROWS = 2**16
_BUFFER_BYTES = 2**20
_SAMPLED_ROWS = 16
_LISTED_ROWS = 2**22


@stored_as("Parquet")
@dataclass(frozen=True)
class Parquet(FileFormat):
    columns: tuple[str, ...] | None = None
    part_bytes: int | None = None
    """Cut row groups into blocks of one to two times this size. Saved states count the blocks."""

    suffixes = (".parquet", ".parq", ".pq")
    reads_out_of_order = True

    def origin_lookups(self, files: Sequence[InputFile]) -> Mapping[str, OriginLookup]:
        return shard_lookups(files)

    def share_columns(self, partition: dict[str, Any]) -> tuple[FileFormat, dict[str, Any]]:
        if self.columns is None:
            return self, partition
        stored = tuple(name for name in self.columns if name not in partition)
        return replace(self, columns=stored), {
            x: partition[x] for x in self.columns if x in partition
        }

    def arrow_schema(self, file: InputFile) -> pa.Schema | None:
        with contextlib.suppress(Reject), _noticing_damage():  # the reading proper reports it
            return _footer(file, file.version()).schema.to_arrow_schema()
        return None

    def splits(self, file: InputFile) -> Sequence[RowGroup | Unreadable]:
        try:
            with _noticing_damage():
                return list(self._row_groups(file))
        except Reject as reject:
            return (Unreadable.file(file, reject),)

    def pieces(self, file: InputFile, split: RowGroup | Unreadable) -> Iterable[Piece]:
        return split.pieces(self.part_bytes) if isinstance(split, RowGroup) else (split,)

    def _row_groups(self, file: InputFile) -> Iterator[RowGroup]:
        version = file.version()
        footer = _footer(file, version)
        self._check_columns(file, footer.schema.to_arrow_schema().names)
        start = 0
        for number in range(footer.num_row_groups):
            group = footer.row_group(number)
            if rows := range(start, start + group.num_rows):
                size = self._size_of(footer, number)
                yield RowGroup(file, version, self.columns, number, rows, size)
            start += len(rows)
        if footer.num_rows not in (start, 0):  # some writers leave the total at 0
            raise pa.ArrowInvalid(f"its row groups hold {start} rows of {footer.num_rows}")

    def _size_of(self, footer: pq.FileMetaData, number: int) -> int:
        group = footer.row_group(number)
        if self.columns is None:
            return int(group.total_byte_size)
        check_chunks(footer, number, self.columns)
        wanted = tuple(f"{name}." for name in self.columns)
        return sum(
            group.column(at).total_uncompressed_size
            for at in range(group.num_columns)
            if f"{footer.schema.column(at).path}.".startswith(wanted)
        )

    def _check_columns(self, file: InputFile, names: list[str]) -> None:
        for name in self.columns or names:
            if name not in names:
                raise InputError(f"{file.name} has no column {name!r}. Its columns are {names}.")
            if names.count(name) > 1:
                raise InputError(
                    f"{file.name} has two columns {name!r}. Pick others with columns=."
                )


@dataclass(frozen=True)
class RowGroup(Piece):
    file: InputFile
    version: str
    columns: tuple[str, ...] | None
    number: int
    rows: range
    decoded_bytes: int

    def __str__(self) -> str:
        return f"{self.file.name}, row group {self.number}"

    def pieces(self, part_bytes: int | None = None) -> Iterable[Piece]:
        """Itself, or if it is huge its blocks: a row group can only be decoded from its start."""
        sampled = _sampled_row_bytes(self.file, self.version, self.columns)
        row_bytes = max(self.decoded_bytes // len(self.rows), sampled, 1)
        if len(self.rows) <= min(_WHOLE_GROUP_BYTES // row_bytes, _BLOCK_ROWS):
            parts = len(self.rows) * row_bytes // part_bytes if part_bytes else 1
            is_cut = min(parts, len(self.rows)) > 1
            return (_GroupInParts(self, -(-len(self.rows) // parts)) if is_cut else self,)
        return self.read(max(1, min(BLOCK_BYTES // row_bytes, _BLOCK_ROWS)))

    def load(self, context: StageContext) -> Block:
        return Block.concat([piece.load(context) for piece in self.read(len(self.rows))])

    def read(self, block_rows: int) -> Iterator[Piece]:
        place, rest = Place(self.file.name), self.rows
        try:
            if self.decoded_bytes > len(self.rows) * limits.DECODED_BYTES:
                raise Reject(TOO_LONG, f"a row may have {format_bytes(limits.DECODED_BYTES)}.")
            with self.file.open() as stream, _noticing_damage():
                footer = _footer(self.file, self.version)
                for batch in _batches(stream, footer, self.number, self.columns, block_rows):
                    if len(batch) > len(rest):
                        raise pa.ArrowInvalid("it has more rows than its footer says")
                    yield Loaded(arrow_block(batch, Origins.at(place, rest[: len(batch)])))
                    rest = rest[len(batch) :]
                if rest:
                    raise pa.ArrowInvalid("it has fewer rows than its footer says")
        except Reject as reject:
            # A damaged footer may claim any number of rows.
            lost = rest if 0 < len(rest) <= _LISTED_ROWS else [rest.start]
            detail = f"rows {rest.start} to {rest.stop - 1} are lost: {reject.detail}"
            yield Unreadable(Origins.at(place, lost), reject.reason, detail)


@dataclass(frozen=True)
class _GroupInParts(Piece, LongPiece):
    group: RowGroup
    part_rows: int

    def __str__(self) -> str:
        return str(self.group)

    def parts(self) -> Iterator[Piece]:
        return self.group.read(self.part_rows)

    def load(self, context: StageContext) -> Block:
        return self.group.load(context)


def _batches(
    stream: BinaryIO, footer: Any, group: int, columns: tuple[str, ...] | None, rows: int
) -> Iterator[pa.RecordBatch]:
    decoder = GroupDecoder(pa.PythonFile(stream, "r"), footer, group, columns, _BUFFER_BYTES)
    try:
        for batch in decoder.blocks(rows):
            batch.validate(full=True)
            yield batch.select(columns) if columns else batch
    except TooLarge:
        raise Reject(
            TOO_LONG,
            f"{rows:,} of them decode to more than {format_bytes(limits.DECODED_BYTES)}, far more "
            "than the footer shows. Leave out the long column with columns= (--fields), or write "
            "the file again with smaller row groups.",
        ) from None


@functools.lru_cache(maxsize=4096)
def _sampled_row_bytes(file: InputFile, version: str, columns: tuple[str, ...] | None) -> int:
    """The size of a file's first rows. Its footer counts a repeated value, however long, once."""
    with contextlib.suppress(Reject), file.open() as stream, _noticing_damage():
        for batch in _batches(stream, _footer(file, version), 0, columns, _SAMPLED_ROWS):
            return sum(int(plain_array(it).nbytes) for it in batch.columns) // max(len(batch), 1)
    return 0


@functools.lru_cache(maxsize=32)
def _footer(file: InputFile, version: str) -> Any:
    with file.open() as stream:
        return pq.read_metadata(stream)


@contextlib.contextmanager
def _noticing_damage() -> Iterator[None]:
    """Turn Arrow's complaints about content into a `Reject`, and let real failures through."""
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        is_io_failure = isinstance(error, OSError) and (error.errno or type(error) is not OSError)
        if is_io_failure or isinstance(error, MemoryError):
            raise
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise Reject(DAMAGED, f"not valid Parquet ({cause:.200}). Copy the file again.") from None


def file_formats(options: dict[str, Any]) -> list[FileFormat]:
    """What this format adds to `read_files`."""
    return [Parquet()]
