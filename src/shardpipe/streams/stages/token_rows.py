"""Rows of tokens in any of their forms, as `Ragged` columns; cutting and padding them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardpipe.data.block import Block
from shardpipe.data.columns import Column, Columns, Indices, Ragged, column_values, offsets_of
from shardpipe.data.report import TOKENS_CUT, TOKENS_SEEN
from shardpipe.engine.protocols.stage import StageContext
from shardpipe.errors import SchemaError
from shardpipe.lazy_torch import torch
from shardpipe.text.labels import IGNORED

IDS = "input_ids"
LABELS = "labels"
MASK = "attention_mask"
FILLS = {LABELS: IGNORED, MASK: 0, "position_ids": 0, "document_ids": -1, "token_type_ids": 0}
"""The other fields that have a value for each token, and what pads them."""


def token_columns(block: Block) -> dict[str, Ragged]:
    """`input_ids` and the other per-token fields, without what an attention mask hides."""
    ids = ragged_column(block, IDS)
    columns = {IDS: ids}
    fields = block.data if isinstance(block.data, dict) else block.data[0]
    for name in FILLS:
        if name in fields and _is_row(column_values(block.slice(0, 1).column(name))[0]):
            columns[name] = ragged_column(block, name)
            for row in np.flatnonzero(columns[name].lengths != ids.lengths)[:1]:
                raise SchemaError(
                    f"{block.origins[row]} has {ids.lengths[row]} {IDS} but "
                    f"{columns[name].lengths[row]} {name}. Give it one for each token."
                )
    if (mask := columns.pop(MASK, None)) is None or mask.values.all():
        return columns
    shown = mask.values != 0
    offsets = offsets_of(shown)[ids.offsets]
    return {name: Ragged(rows.values[shown], offsets) for name, rows in columns.items()}


def refuse_partial_masks(block: Block) -> None:
    """Packing goes by the first record's fields, and would train on what later ones mask."""
    for name, filling in ((LABELS, "row['input_ids']"), (MASK, "[1] * len(row['input_ids'])")):
        has_row = _records_with_row(block, name)
        if any(has_row) and not all(has_row):
            raise SchemaError(
                f"{block.origins[has_row.index(True)]} has {name}, but "
                f"{block.origins[has_row.index(False)]} has none. To train on all tokens of such "
                f"records, give their pipe .map(lambda row: {{**row, '{name}': {filling}}})."
            )


def _records_with_row(block: Block, name: str) -> list[bool]:
    """For each record, whether it has a row of that name. It is empty if all are surely alike."""
    if isinstance(block.data, list):
        values = [x.get(name) if isinstance(x, dict | Mapping) else None for x in block.data]
    elif isinstance(column := block.data.get(name), list):
        values = column
    elif isinstance(column, pa.Array) and column.null_count:
        values = column.tolist()
    else:
        return []
    return [value is not None and _is_row(value) for value in values]


def places(lengths: Indices) -> Indices:
    """For rows of these lengths laid end to end, each token's position in its row."""
    offsets = offsets_of(lengths)
    return np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths)


def first_tokens(rows: Ragged, count: int, closing: int = 0) -> Ragged:
    """Each row cut to at most `count` tokens, of which the last `closing` are the row's last."""
    long = np.flatnonzero(rows.lengths > count)
    if not len(long):
        return rows
    starts = [0, *(rows.offsets[long + 1] - closing).tolist()]
    stops = [*(rows.offsets[long] + count - closing).tolist(), len(rows.values)]
    values = np.concatenate([rows.values[a:b] for a, b in zip(starts, stops, strict=True)])
    return Ragged(values, offsets_of(np.minimum(rows.lengths, count)))


def note_truncation(context: StageContext, before: Indices, after: Indices) -> None:
    """Count the rows that a length limit cut, and the tokens, given each row's two lengths."""
    context.note("truncated", int((after < before).sum()))
    context.note(TOKENS_SEEN, int(before.sum()))
    context.note(TOKENS_CUT, int((before - after).sum()))


def padded_columns(tokens: Mapping[str, Ragged], pad_id: int, width: int) -> Columns:
    """Each per-token field as an int64 tensor of `width` columns, with an attention mask."""
    shown = np.arange(width) < tokens[IDS].lengths[:, None]
    columns: Columns = {}
    for name, rows in tokens.items():
        table = np.full(shown.shape, FILLS.get(name, pad_id), np.int64)
        table[shown] = rows.values
        columns[name] = torch.from_numpy(table)
    return {**columns, MASK: torch.from_numpy(shown.astype(np.int64))}


def row_lengths(column: Column) -> Indices:
    if isinstance(column, Ragged):
        return column.lengths
    return np.array([len(row) for row in column_values(column)], np.int64)


def uneven_lengths(block: Block) -> Indices | None:
    """The rows' lengths, if the block holds arrays of tokens and they are not all alike."""
    ids: Any
    if isinstance(block.data, dict):
        ids = block.data.get(IDS)
    elif isinstance(block.data[0], Mapping) and IDS in block.data[0]:
        ids = [record.get(IDS) if isinstance(record, Mapping) else None for record in block.data]
    else:
        return None
    are_arrays = isinstance(ids, list) and all(getattr(row, "ndim", 0) == 1 for row in ids)
    if not (are_arrays or isinstance(ids, Ragged)):
        return None
    lengths = row_lengths(ids)
    return lengths if (lengths != lengths[0]).any() else None


def _is_row(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def ragged_column(block: Block, name: str) -> Ragged:
    """A field that has a row of integers in each record."""
    column = block.column(name)
    if isinstance(column, Ragged):
        return column
    if _is_integer_lists(column):
        lists: Any = column
        return Ragged(lists.flatten().to_numpy(), offsets_of(lists.value_lengths().to_numpy()))
    rows = [_integers(row, block, at, name) for at, row in enumerate(column_values(column))]
    return Ragged(np.concatenate(rows), offsets_of([len(row) for row in rows]))


def _is_integer_lists(column: Column) -> bool:
    if not isinstance(column, pa.ListArray | pa.LargeListArray):
        return False
    has_nulls = column.null_count or column.values.null_count
    return bool(pa.types.is_integer(column.type.value_type) and not has_nulls)


def _integers(value: Any, block: Block, index: int, name: str) -> NDArray[np.int64]:
    row = np.asarray(value)
    if row.ndim != 1 or (row.size and row.dtype.kind not in "iub"):
        raise SchemaError(
            f"{name} of {block.origins[index]} must be one row of integers, not {row.dtype} "
            f"of shape {row.shape}. Put this stage after .tokenize() and before .batch()."
        )
    return row.astype(np.int64, copy=False)
