"""JSON Lines and JSON. Records are exactly what `json.loads` gives."""

from __future__ import annotations

import contextlib
import json
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipe import _native, limits
from shardpipe.data.block import BLOCK_BYTES, Block
from shardpipe.data.columns import Column
from shardpipe.data.origins import Origins, Place
from shardpipe.engine.protocols.source import OriginLookup
from shardpipe.engine.protocols.stage import StageContext
from shardpipe.errors import InputError, Reject, ShardpipeWarning
from shardpipe.formats.lineage.shards import shard_lookups
from shardpipe.storage.inputs import InputFile
from shardpipe.stored_names import stored_as
from shardpipe.streams.sources.arrow import string_array
from shardpipe.streams.sources.decoding import to_str, utf8_chunks, whole_text
from shardpipe.streams.sources.files import FileFormat, Loaded, Piece
from shardpipe.streams.sources.lines import ByteRange, LineFormat, Lines
from shardpipe.text.schemas import CHAT_FIELDS

_BLANK = b" \t\r"
_BLOCK_ROWS = 4096
_SNIFFED_BYTES = 16 * 2**20
_OPENING_LINE = re.compile(rb"(?:[\[{]|\[ *\{(?:[^\n]*,)?)[ \t\r]*\n")
_SECOND_OBJECT = re.compile(rb"\}[ \t\r]*\n\s*\{")


def parse_json(data: bytes) -> Any:
    if _native.json_is_too_deep(data, limits.JSON_DEPTH):
        raise Reject("too deep", f"JSON may nest {limits.JSON_DEPTH} levels deep.")
    try:
        # Files that were joined with cat have a byte order mark on later lines too.
        return json.loads(to_str(data).removeprefix("\ufeff"))
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, " * (error.lineno > 1) + f"column {error.colno}"
        raise Reject("bad JSON", f"{error.msg.removesuffix(' at')} at {where}") from None
    except ValueError as error:  # an integer of thousands of digits
        raise Reject("bad JSON", str(error)) from None


@stored_as("JsonLines")
@dataclass(frozen=True)
class JsonLines(LineFormat):
    """A value on each line. Some files called .jsonl are one indented value."""

    suffixes = (".jsonl", ".ndjson", ".jsonlines")

    def splits(self, file: InputFile) -> Sequence[ByteRange | None]:
        ranges = super().splits(file)
        return (None,) if len(ranges) > 1 and _holds_one_value(file, self.encoding) else ranges

    def pieces(self, file: InputFile, split: ByteRange | None) -> Iterable[Piece]:
        if split is None and _holds_one_value(file, self.encoding):
            return Json(encoding=self.encoding).pieces(file, None)
        return super().pieces(file, split)

    def origin_lookups(self, files: Sequence[InputFile]) -> Mapping[str, OriginLookup]:
        return shard_lookups(files, first_row=1)

    def parse(self, lines: Lines, context: StageContext) -> Block:
        block = parse_as_columns(lines)
        return parse_each_line(lines, context) if block is None else block


def parse_each_line(lines: Lines, context: StageContext) -> Block:
    records, numbers = [], []
    for number, line in enumerate(bytes(lines.data).split(b"\n")):
        if line.strip(_BLANK):
            try:
                records.append(parse_json(line))
                numbers.append(number)
            except Reject as reject:
                context.drop(lines.origins([number]), reject.reason, reject.detail)
    return Block(records, lines.origins(numbers))


def parse_as_columns(lines: Lines) -> Block | None:
    """The fast path, for valid objects with the same keys: strings stay in Arrow arrays."""
    table = _native.json_columns(np.frombuffer(lines.data, np.uint8), limits.JSON_DEPTH)
    if table is None:
        return None
    fields, numbers = table
    try:
        # As in json.loads, a repeated key keeps its first position and its last value.
        columns = {json.loads(key.decode()): _column(values) for key, values in fields}
    except ValueError:
        return None
    return Block(columns, lines.origins(numbers))


def _column(values: bytes | tuple[NDArray[Any], ...]) -> Column:
    if isinstance(values, bytes):
        return list(json.loads(f"[{values.decode()}]"))
    return string_array(*values)


@stored_as("Json")
@dataclass(frozen=True)
class Json(FileFormat):
    """An array of records, or one record. Many files called .json are JSON Lines."""

    field: str | None = None
    encoding: str | None = None

    suffixes = (".json",)

    def splits(self, file: InputFile) -> Sequence[ByteRange | None]:
        ranges = JsonLines(self.encoding).splits(file)
        return ranges if len(ranges) > 1 and self._has_lines(file) else (None,)

    def pieces(self, file: InputFile, split: ByteRange | None) -> Iterable[Piece]:
        if split is not None or self._has_lines(file):
            return JsonLines(self.encoding).pieces(file, split)
        return self._document(file)

    def _has_lines(self, file: InputFile) -> bool:
        return self.field is None and _holds_lines(file, self.encoding)

    def _document(self, file: InputFile) -> Iterator[Piece]:
        data = whole_text(file, self.encoding, limits.DECODED_BYTES, "Save it as JSON Lines.")
        value, size = parse_json(data), len(data)
        del data
        if self.field is not None:
            value = self._member(value, file)
        if advice := _advice_for_table(value):
            message = f"{file.name} is read as one record, but looks like a table. {advice}"
            warnings.warn(message, ShardpipeWarning, stacklevel=1)
        records = value if isinstance(value, list) else [value]
        step = max(1, min(BLOCK_BYTES * len(records) // size, _BLOCK_ROWS))
        for start in range(0, len(records), step):
            rows = range(len(records))[start : start + step]
            yield Loaded(Block(records[start : start + step], Origins.at(Place(file.name), rows)))

    def _member(self, value: Any, file: InputFile) -> Any:
        if isinstance(value, dict) and self.field in value:
            return value[self.field]
        found = f"Its fields are {list(value)!s:.200}" if isinstance(value, dict) else "It has none"
        raise InputError(f"{file.name} has no field {self.field!r}. {found}.")


def _advice_for_table(value: Any) -> str | None:
    """What to do about rows that are laid out as pandas does by default, or kept under one key."""
    if not isinstance(value, dict) or not value:
        return None
    if all(isinstance(x, dict) and x and all(map(str.isdecimal, x)) for x in value.values()):
        return "Save it with to_json(orient='records')."
    (key, rows), *others = value.items()
    has_rows = isinstance(rows, list) and rows and isinstance(rows[0], dict)
    if has_rows and not others and key not in CHAT_FIELDS:
        return f"For its rows, pass --json-field {key} (field= of read_json)."
    return None


def _holds_lines(file: InputFile, encoding: str | None) -> bool:
    """Whether the first line is an object, and the next one starts another."""
    head = _head(file, encoding)
    first_line = head.partition(b"\n")[0].rstrip()
    return head[:1] == b"{" and bool(_SECOND_OBJECT.match(head, len(first_line) - 1))


def _holds_one_value(file: InputFile, encoding: str | None) -> bool:
    """Whether the first line opens a value that is laid out over many."""
    return bool(_OPENING_LINE.match(_head(file, encoding)))


def _head(file: InputFile, encoding: str | None) -> bytes:
    """The text from its first line into its second, within reason."""
    head, size = b"", 0
    with contextlib.suppress(Reject):  # the reading proper reports it
        for chunk in utf8_chunks(file, encoding):
            head, size = (head + chunk).lstrip(), size + len(chunk)
            if size > _SNIFFED_BYTES or b"\n" in head.rstrip():
                break
    return head


def file_formats(options: dict[str, Any]) -> list[FileFormat]:
    """What this format adds to `read_files`."""
    return [JsonLines(options["encoding"]), Json(options.get("json_field"), options["encoding"])]
