"""Cuts text into runs of whole lines: by byte range where the file allows it, else in order."""

from __future__ import annotations

import codecs
import functools
import itertools
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from shardpipe import _native, limits
from shardpipe.arguments import format_bytes
from shardpipe.data.block import EMPTY, Block
from shardpipe.data.columns import Indices
from shardpipe.data.origins import LineRange, Origin, Origins, Place
from shardpipe.engine.protocols.stage import StageContext
from shardpipe.errors import InputError, Reject
from shardpipe.storage.inputs import InputFile
from shardpipe.stored_names import stored_as
from shardpipe.streams.sources.decoding import HEAD_BYTES, is_plain, utf8_chunks
from shardpipe.streams.sources.decompression import CorruptStream
from shardpipe.streams.sources.files import TOO_LONG, FileFormat, Piece, Unreadable
from shardpipe.streams.sources.zip_members import ZipMember

RANGE_BYTES = 2 * 2**20
_OVERHANG_BYTES = 2**16


@dataclass(frozen=True)
class Lines:
    """Whole lines of UTF-8, which may be invalid. The last may lack its newline."""

    data: bytes | memoryview = field(repr=False)
    place: Place
    first: int

    def origins(self, lines: Sequence[int] | Indices) -> Origins:
        """The origins of some of these lines, counting from 0."""
        return Origins.at(self.place, np.asarray(lines, np.int64) + self.first)


@dataclass(frozen=True)
class LineFormat(FileFormat):
    """A format with a record on each line."""

    encoding: str | None = None

    @abstractmethod
    def parse(self, lines: Lines, context: StageContext) -> Block: ...

    def splits(self, file: InputFile) -> Sequence[ByteRange | None]:
        size = file.size()
        is_whole = size <= RANGE_BYTES or isinstance(file, ZipMember)
        if is_whole or not is_plain(file.read(0, HEAD_BYTES), self.encoding):
            return (None,)
        version, starts = file.version(), range(0, size, RANGE_BYTES)
        return [ByteRange(self, file, version, at, min(at + RANGE_BYTES, size)) for at in starts]

    def pieces(self, file: InputFile, split: ByteRange | None) -> Iterable[Piece]:
        if split is not None:
            return (split,)
        runs = stream_lines(file, self.encoding)
        return (RawLines(self, run) if isinstance(run, Lines) else run for run in runs)


@dataclass(frozen=True)
class RawLines(Piece):
    format: LineFormat
    lines: Lines

    @property
    def nbytes(self) -> int:
        return len(self.lines.data)

    def load(self, context: StageContext) -> Block:
        return self.format.parse(self.lines, context)


@dataclass(frozen=True)
class ByteRange(Piece):
    """The lines that follow a newline in this range, and in the first range the first line."""

    format: LineFormat
    file: InputFile
    version: str
    start: int
    stop: int

    def __str__(self) -> str:
        return f"{self.file.name}, bytes {self.start} to {self.stop}"

    def load(self, context: StageContext) -> Block:
        size = self.stop - self.start
        data = self.file.read(self.start, self.stop + _OVERHANG_BYTES)
        if len(data) < size:
            raise InputError(f"{self.file.name} shrank while it was read. Run again.")
        if self.start == 0:
            begin = len(codecs.BOM_UTF8) * data.startswith(codecs.BOM_UTF8)
        elif not (begin := data.find(b"\n", 0, size) + 1):
            return EMPTY
        counted = LineRange(self.start, self.stop, _count_newlines(memoryview(data)[:size]))
        place = RangePlace(self.file.name, "line", self.start, self.file, self.version, counted)
        first = 2 if self.start else 1
        if (end := data.find(b"\n", size)) < 0:
            last = data.rfind(b"\n") + 1
            if (line_end := self._end_of_line(self.start + last)) is None:
                _long_line(place, first + data.count(b"\n", begin)).load(context)
                end = last
            else:
                data += self.file.read(
                    self.start + len(data), max(line_end, self.start + len(data))
                )
                end = line_end - self.start
        return self.format.parse(Lines(memoryview(data)[begin:end], place, first), context)

    def _end_of_line(self, start: int) -> int | None:
        """Where the line that starts here ends, or None if it is too long to hold."""
        stop = start + limits.RECORD_BYTES + 1
        for at in range(start, stop, RANGE_BYTES):
            wanted = min(RANGE_BYTES, stop - at)
            line = self.file.read(at, at + wanted).partition(b"\n")[0]
            if len(line) < wanted:
                return at + len(line)
        return None


@stored_as("RangePlace")
@dataclass(frozen=True)
class RangePlace(Place):
    """Numbers lines from the one that holds byte `start`, whose own number is found on demand."""

    start: int = 0
    file: InputFile | None = field(default=None, repr=False)
    version: str = field(default="", repr=False)
    counted: LineRange | None = field(default=None, repr=False)
    """A conversion adds these up, so that it can store line numbers without reading twice."""

    @property
    def line_range(self) -> LineRange | None:
        return self.counted

    def origin(self, row: int) -> Origin:
        return super().origin(_line_counter(self.file, self.version).before(self.start) + row)


class _LineCounter:
    """Counts a file's newlines once, and only as far as it is asked."""

    def __init__(self, file: InputFile, version: str) -> None:
        self._file = file
        self._totals = {0: 0}

    def before(self, position: int) -> int:
        known = position
        while known not in self._totals:
            known -= RANGE_BYTES
        for start in range(known, position, RANGE_BYTES):
            newlines = _count_newlines(self._file.read(start, start + RANGE_BYTES))
            self._totals[start + RANGE_BYTES] = self._totals[start] + newlines
        return self._totals[position]


_line_counter = functools.lru_cache(maxsize=4096)(_LineCounter)


def stream_lines(file: InputFile, encoding: str | None) -> Iterator[Lines | Unreadable]:
    """All lines of a file in order, in runs of about `RANGE_BYTES`, and what was lost between."""
    place, line = Place(file.name, "line"), 1
    try:
        for run in _runs(utf8_chunks(file, encoding), file.name):
            yield _long_line(place, line) if run is None else Lines(run, place, line)
            line += 1 if run is None else _count_newlines(run)
    except Reject as damage:
        if line > 1 and isinstance(damage, CorruptStream):
            raise InputError(
                f"{file.name} cannot be trusted, nor can the {line - 1:,} lines read from it: "
                f"{damage.detail} A conversion may have stored those lines: delete its work "
                "folder, and do not resume it with allow_changes."
            ) from None
        yield Unreadable(Origins.at(place, [line]), damage.reason, damage.detail)


def _runs(chunks: Iterator[bytes], name: str) -> Iterator[bytes | None]:
    """Runs of whole lines, and `None` in place of a line that is too long."""
    held: list[bytes] = []
    size = whole = 0  # the bytes held, and those up to the last newline
    try:
        for chunk in chunks:
            first_line = len(chunk) if (newline := chunk.find(b"\n")) < 0 else newline
            if size - whole + first_line > limits.RECORD_BYTES:
                yield from (_start_of(held, whole), None)
                held, size, whole = [], 0, 0
                chunk = _after_newline(chunk, chunks, name)
            if end := chunk.rfind(b"\n") + 1:
                whole = size + end
            held.append(chunk)
            size += len(chunk)
            if whole >= RANGE_BYTES:
                yield _start_of(held, whole)
                held, size, whole = [chunk[end:]], size - whole, 0
    except Reject as damage:
        if not isinstance(damage, CorruptStream):
            yield _start_of(held, whole)
        raise
    yield b"".join(held)


def _start_of(chunks: list[bytes], size: int) -> bytes:
    """Given only `bytes`, a long join lets go of the GIL. A slice of all of them is no copy."""
    starts = itertools.accumulate(map(len, chunks), initial=0)
    return b"".join(x[: size - at] for x, at in zip(chunks, starts, strict=False) if at < size)


def _after_newline(chunk: bytes, chunks: Iterator[bytes], name: str) -> bytes:
    skipped = 0
    while b"\n" not in chunk:
        if (skipped := skipped + len(chunk)) > limits.DECODED_BYTES:
            raise InputError(
                f"{name} has a line of more than {format_bytes(limits.DECODED_BYTES)}. "
                "Check that it is the file you meant."
            )
        chunk = next(chunks, b"\n")
    return chunk.partition(b"\n")[2]


def _long_line(place: Place, line: int) -> Unreadable:
    detail = f"a line may have {format_bytes(limits.RECORD_BYTES)}. Split it."
    return Unreadable(Origins.at(place, [line]), TOO_LONG, detail)


def _count_newlines(data: bytes | memoryview) -> int:
    return _native.count_newlines(np.frombuffer(data, np.uint8))
