"""Plain text: a record for each line, paragraph or file."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from shardpipe import limits
from shardpipe.arguments import format_bytes
from shardpipe.data.block import Block
from shardpipe.data.origins import Origins, Place
from shardpipe.engine.protocols.stage import StageContext
from shardpipe.errors import InputError, Reject
from shardpipe.lazy_arrow import pc
from shardpipe.storage.inputs import InputFile
from shardpipe.stored_names import stored_as
from shardpipe.streams.sources.decoding import to_str, whole_text
from shardpipe.streams.sources.files import FileFormat, Piece, Unreadable
from shardpipe.streams.sources.lines import LineFormat, Lines, RawLines, stream_lines

SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst")

_UP_TO_LAST_BLANK_LINE = re.compile(rb"(?s:.*\n)?[ \t\r\v\f]*\n")


@stored_as("TextLines")
@dataclass(frozen=True)
class TextLines(LineFormat):
    suffixes = SUFFIXES

    def parse(self, lines: Lines, context: StageContext) -> Block:
        data = pa.py_buffer(lines.data)
        offsets = pa.py_buffer(np.array([0, data.size], np.int32))
        run = pa.Array.from_buffers(pa.binary(), 1, [None, offsets, data])
        try:
            texts = pc.split_pattern(run.cast(pa.string()), "\n").flatten()
        except pa.ArrowInvalid:
            each = enumerate(bytes(lines.data).split(b"\n"))
            filled = {number: line.rstrip(b"\r") for number, line in each if line.strip()}
            return _decoded(filled, lines, context)
        texts = pc.ascii_rtrim(texts, "\r")
        is_blank = pc.or_(pc.ascii_is_space(texts), pc.equal(pc.binary_length(texts), 0))
        numbers = np.flatnonzero(~is_blank.to_numpy(zero_copy_only=False))
        return Block({"text": texts.take(numbers)}, lines.origins(numbers))


@stored_as("Paragraphs")
@dataclass(frozen=True)
class Paragraphs(LineFormat):
    """Runs of lines between blank ones."""

    suffixes = SUFFIXES

    def splits(self, file: InputFile) -> tuple[None]:
        return (None,)

    def pieces(self, file: InputFile, split: object) -> Iterator[Piece]:
        place, first, unended = Place(file.name, "line"), 1, bytearray()
        for run in stream_lines(file, self.encoding):
            if isinstance(run, Unreadable):
                yield from (RawLines(self, Lines(bytes(unended), place, first)), run)
                first, unended = int(run.origins.rows[0]) + 1, bytearray()
                continue
            end = match.end() if (match := _UP_TO_LAST_BLANK_LINE.match(run.data)) else 0
            if end:
                ended = bytes(unended + run.data[:end])
                yield RawLines(self, Lines(ended, place, first))
                first, unended = first + ended.count(b"\n"), bytearray()
            unended += run.data[end:]
            if len(unended) > limits.RECORD_BYTES:
                raise InputError(
                    f"{place.origin(first)} starts a paragraph of more than "
                    f"{format_bytes(limits.RECORD_BYTES)}. Read the file by line."
                )
        yield RawLines(self, Lines(bytes(unended), place, first))

    def parse(self, lines: Lines, context: StageContext) -> Block:
        paragraphs: dict[int, list[bytes]] = {}
        start = 0
        for number, line in enumerate(bytes(lines.data).split(b"\n")):
            if line.strip():
                paragraphs.setdefault(start, []).append(line.rstrip(b"\r"))
            else:
                start = number + 1
        return _decoded({at: b"\n".join(rows) for at, rows in paragraphs.items()}, lines, context)


@stored_as("WholeTexts")
@dataclass(frozen=True)
class WholeTexts(FileFormat):
    encoding: str | None = None

    suffixes = SUFFIXES

    def pieces(self, file: InputFile, split: None) -> tuple[Piece]:
        return (_WholeText(file, self.encoding),)


@dataclass(frozen=True)
class _WholeText(Piece):
    file: InputFile
    encoding: str | None

    def load(self, context: StageContext) -> Block:
        advice = "Read it by line or by paragraph."
        try:
            text = to_str(whole_text(self.file, self.encoding, limits.RECORD_BYTES, advice))
        except Reject as reject:
            return Unreadable.file(self.file, reject).load(context)
        origins = Origins.at(Place(self.file.name, ""), [0])
        return Block({"text": pa.array([text.replace("\r\n", "\n")])}, origins)


TEXT_FORMATS: dict[str, Callable[[str | None], FileFormat]] = {
    "line": TextLines,
    "paragraph": Paragraphs,
    "file": WholeTexts,
}


def _decoded(records: dict[int, bytes], lines: Lines, context: StageContext) -> Block:
    """The valid ones of some records, each given under its first line."""
    texts = {}
    for number, data in records.items():
        try:
            texts[number] = to_str(data)
        except Reject as reject:
            context.drop(lines.origins([number]), reject.reason, reject.detail)
    return Block({"text": pa.array(texts.values(), pa.string())}, lines.origins(list(texts)))
