"""The stages that make a `text` column of records, and clean it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from shardpipe.data.block import Block
from shardpipe.data.columns import Column, Columns, column_values
from shardpipe.data.report import UNUSED
from shardpipe.data.volumes import text_sizes
from shardpipe.engine.protocols.stage import RecordStage, StageContext
from shardpipe.errors import InputError, Reject
from shardpipe.text.chat import ChatTemplate
from shardpipe.text.cleaning import clean_texts
from shardpipe.text.labels import spans_after_cleaning
from shardpipe.text.schemas import (
    as_chat,
    needed_fields,
    no_text,
    plain_field,
    read_example,
    text_fields,
    unused_field,
)
from shardpipe.text.templates import Text, builtin_text

TEXT = "text"
TARGET_SPANS = "target_spans"
_PART_BYTES = 2 * 2**20

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class ToText(RecordStage):
    field: str | None = None
    labels: bool = False
    keep: tuple[str, ...] = ()

    name = "to_text"
    one_to_one = True

    def apply(self, block: Block, context: StageContext) -> Iterator[Block]:
        name = None if self.labels else self._plain_column(block)
        texts = None if name is None else _as_strings(block.column(name))
        if texts is None:
            block, made = each_record(block, self._render, context)
            output = _text_block(block, _columns_of(made, self.labels), self.keep)
        else:
            if texts.null_count:
                reject = no_text(block.data, self.field)
                nulls = texts.is_null().to_numpy(zero_copy_only=False)
                context.drop(block.origins.take(np.flatnonzero(nulls)), *reject.args)
                block, texts = block.where(~nulls), texts.drop_null()
            output = _text_block(block, {TEXT: texts}, self.keep)
            for other in text_fields(tuple(block.data)) if self.field is None else ():
                if other != name and other not in self.keep:
                    context.note(UNUSED + unused_field(other), _count_texts(block.column(other)))
        yield _without_empty(output, context)

    def _render(self, record: Any, unused: set[str]) -> Text:
        made = builtin_text(read_example(record, self.field, self.keep, unused), unused)
        check_unicode(made.text)
        return made

    def _plain_column(self, block: Block) -> str | None:
        """The column that has the text of every record that has one, so that no rule need run."""
        if not isinstance(block.data, dict):
            return None
        if self.field is not None:
            return self.field if self.field in block.data else None
        name = plain_field(block.data)
        if name is None or not getattr(block.data[name], "null_count", 0):
            return name
        # Where that column is null, another rule may fit.
        return None if needed_fields(block.data.keys() - {name}) else name


@dataclass(frozen=True)
class RenderChat(RecordStage):
    template: ChatTemplate
    field: str | None = None
    labels: bool = False
    keep: tuple[str, ...] = ()

    name = "chat_template"
    one_to_one = True

    def apply(self, block: Block, context: StageContext) -> Iterator[Block]:
        block, made = each_record(block, self._render, context)
        yield _text_block(block, _columns_of(made, self.labels), self.keep)

    def _render(self, record: Any, unused: set[str]) -> Text:
        chat = as_chat(read_example(record, self.field, self.keep, unused))
        made = self.template.render(chat, unused, labels=self.labels)
        check_unicode(made.text)
        return made


@dataclass(frozen=True)
class CleanText(RecordStage):
    name = "clean_text"
    one_to_one = True

    def apply(self, block: Block, context: StageContext) -> Iterator[Block]:
        return (self._clean(part, context) for part in in_parts(block))

    def _clean(self, block: Block, context: StageContext) -> Block:
        block, cleaned = on_texts(clean_texts, block, context)
        columns = {**block.columns(), TEXT: cleaned}
        if TARGET_SPANS in columns:
            values = map(column_values, (block.column(TEXT), cleaned, columns[TARGET_SPANS]))
            columns[TARGET_SPANS] = list(map(spans_after_cleaning, *values))
        return _without_empty(Block(columns, block.origins), context)


def in_parts(block: Block) -> Iterator[Block]:
    """Slices of a large block, such as a row group, so that its copies and ids stay small."""
    parts = block.nbytes // _PART_BYTES if isinstance(block.data, dict) else 0
    step = -(-len(block) // max(parts, 1))
    return (block.slice(at, min(at + step, len(block))) for at in range(0, len(block), step))


def with_text_field(block: Block) -> Block:
    """The block with each record that is a bare string as `{"text": string}`."""
    if isinstance(block.data, dict) or not any(isinstance(x, str) for x in block.data):
        return block
    return Block([{TEXT: x} if isinstance(x, str) else x for x in block.data], block.origins)


def on_texts(
    function: Callable[[Any], _Result], block: Block, context: StageContext
) -> tuple[Block, _Result]:
    """The records whose `text` is sound, as columns, and `function` of those texts."""
    block = with_text_field(block)
    texts = block.column(TEXT)
    block = Block(block.columns(), block.origins)
    try:
        return block, function(texts)
    except InputError:  # rare, so the texts are not checked one by one until it happens
        strings = _as_strings(texts)
        values = texts if strings is None else strings.cast(pa.large_binary())
        undecoded = Block({**block.columns(), TEXT: values}, block.origins)
        block, made = each_record(undecoded, ToText(TEXT)._render, context)
        texts = [text for text, _ in made]
        return Block({**block.columns(), TEXT: texts}, block.origins), function(texts)


def _as_strings(column: Column | None) -> pa.Array | None:
    if not isinstance(column, pa.Array):
        return None
    if column.type in (pa.string(), pa.large_string()):
        return column
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    is_text = str(kind) in ("string", "large_string", "string_view", "null")
    return column.cast(pa.large_string()) if is_text else None


def _count_texts(column: Column) -> int:
    """How many of the column's values are strings that are not empty."""
    if (strings := _as_strings(column)) is not None:
        return int(np.count_nonzero(text_sizes(strings)))
    return sum(isinstance(x, str) and x != "" for x in column) if isinstance(column, list) else 0


def each_record(
    block: Block, make: Callable[[Any, set[str]], _Result], context: StageContext
) -> tuple[Block, list[_Result]]:
    """The records that `make` does not reject, and what it makes of them.

    It gets a record and an empty set, to which it adds the parts of the record that it left out.
    """
    made, kept = [], np.ones(len(block), bool)
    left_out: Counter[str] = Counter()
    for index, record in enumerate(block.records()):
        unused: set[str] = set()
        try:
            made.append(make(record, unused))
        except Reject as reject:
            context.drop(block.origins.take([index]), reject.reason, reject.detail)
            kept[index] = False
        else:
            if unused:
                left_out.update(sorted(unused))
    for part, count in left_out.items():
        context.note(UNUSED + part, count)
    return block.where(kept), made


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise Reject("bad_text", f"it has a lone surrogate, {text[error.start]!a}") from None


def _columns_of(made: list[Text], labels: bool) -> Columns:
    columns: Columns = {TEXT: pa.array([text for text, _ in made], pa.large_string())}
    return {**columns, TARGET_SPANS: [targets for _, targets in made]} if labels else columns


def _text_block(block: Block, columns: Columns, keep: Iterable[str]) -> Block:
    kept = {name: block.column(name) for name in keep if name not in columns}
    return Block({**columns, **kept}, block.origins)


def _without_empty(block: Block, context: StageContext) -> Block:
    return context.keep(block, text_sizes(block.column(TEXT)) > 0, "empty")
