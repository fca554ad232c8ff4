"""Checks token records on all workers, and brings them into one form for the shard writers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardpipe.data.block import BLOCK_BYTES, Block
from shardpipe.data.columns import Column, Columns, Ragged, column_values, offsets_of
from shardpipe.engine.protocols.stage import RecordStage, StageContext
from shardpipe.errors import SchemaError
from shardpipe.formats.sink import encode_values
from shardpipe.formats.tokens.kept import kept_values
from shardpipe.formats.tokens.layout import MAX_ROW_TOKENS, RUN_STEPS, SPLITS
from shardpipe.lazy_torch import torch
from shardpipe.streams.stages.token_rows import FILLS
from shardpipe.text.labels import IGNORED

_NUMBER_LIMIT = 2**53  # floats are exact up to here


@dataclass(frozen=True)
class CheckTokens(RecordStage):
    """Gives `Ragged` columns: ids of `dtype`, labels as a mask, and a mask of rows for "val"."""

    dtype: str
    width: int | None = None
    """The longest row that is kept."""
    pad_id: int | None = None
    """If set, rows are filled to `width`."""
    split_field: str | None = None
    keep: tuple[str, ...] = ()

    name = "store_tokens"
    one_to_one = True

    def apply(self, block: Block, context: StageContext) -> Iterator[Block]:
        columns = checked_columns(block, tuple(RUN_STEPS), (self.split_field, *self.keep))
        checked: Columns = {**columns, **{name: kept_values(block, name) for name in self.keep}}
        if self.split_field is not None:
            checked[self.split_field] = _is_validation(block, self.split_field)
        block = self._drop_misfits(Block(checked, block.origins), context)
        step = max(1, len(block))
        if self.pad_id is not None and self.width is not None:  # short rows grow a lot
            step = max(1, BLOCK_BYTES // (2 * self.width))
        for start in range(0, len(block), step):
            yield self._finish(block.slice(start, min(start + step, len(block))), context)

    def _drop_misfits(self, block: Block, context: StageContext) -> Block:
        ids, most = ragged(block, "input_ids"), self.width or MAX_ROW_TOKENS
        keep = ids.lengths <= most
        for row in np.flatnonzero(~keep).tolist():
            detail = f"{ids.offsets[row + 1] - ids.offsets[row]:,} tokens, of at most {most:,}"
            context.drop(block.origins.take([row]), "too_long", detail)
        for row, value in strays(ids, 0, np.iinfo(self.dtype).max):
            if keep[row]:
                detail = f"the id {value} does not fit {self.dtype}"
                context.drop(block.origins.take([row]), "id_range", detail)
                keep[row] = False
        return block.where(keep)

    def _finish(self, block: Block, context: StageContext) -> Block:
        columns, ids = dict(block.columns()), ragged(block, "input_ids")
        values = {"input_ids": ids.values.astype(self.dtype, copy=False)}
        values |= {name: run_values(block, name) for name in RUN_STEPS if name in columns}
        mask = values.get("attention_mask")
        context.note("tokens", len(ids.values) if mask is None else int(np.count_nonzero(mask)))
        offsets = ids.offsets
        if self.pad_id is not None and self.width is not None:
            filled = (np.arange(self.width) < ids.lengths[:, None]).reshape(-1)
            fills = {**FILLS, "input_ids": self.pad_id, "labels": False}
            values = {name: _spread(flat, filled, fills[name]) for name, flat in values.items()}
            values.setdefault("attention_mask", filled)
            offsets = np.arange(len(block) + 1) * self.width
        columns.update({name: Ragged(flat, offsets) for name, flat in values.items()})
        return Block(columns, block.origins)


def _spread(values: NDArray[Any], filled: NDArray[np.bool_], padding: int) -> NDArray[Any]:
    padded = np.full(len(filled), padding, values.dtype)
    padded[filled] = values
    return padded


def checked_columns(
    block: Block, optional: tuple[str, ...], others: tuple[str | None, ...] = ()
) -> dict[str, Ragged]:
    """`input_ids` and any `optional` fields, as rows of equal lengths. Others are refused."""
    _refuse_untokenized(block)
    block = Block(block.columns(), block.origins)
    ids = ragged(block, "input_ids")
    if unknown := [x for x in block.columns() if x not in ("input_ids", *optional, *others)]:
        advice = ", or store them with keep=" if others else " or --fields"
        raise SchemaError(
            f"{block.origins[0]} has the fields {unknown}, which this format cannot hold: it "
            f"takes input_ids, {', '.join(optional)}. Remove the others with .map(){advice}."
        )
    columns = {name: ragged(block, name) for name in optional if name in block.columns()}
    for name, column in columns.items():
        if not np.array_equal(column.offsets, ids.offsets):
            row = int(np.argmax(column.lengths != ids.lengths))
            raise SchemaError(
                f"{block.origins[row]} has {ids.lengths[row]} input_ids but "
                f"{column.lengths[row]} {name}. Give it one for each token."
            )
    return {"input_ids": ids, **columns}


def _refuse_untokenized(block: Block) -> None:
    records = [block.data] if isinstance(block.data, dict) else block.data
    if len(block) and all(isinstance(x, Mapping) and "input_ids" not in x for x in records):
        raise SchemaError(
            f"{block.origins[0]} has no field 'input_ids', only {list(records[0])}. "
            "Text becomes tokens with `shardpipe tokenize` or .tokenize()."
        )


def run_values(block: Block, name: str) -> NDArray[Any]:
    """The flat values of a field that is stored as runs. Labels and masks become booleans."""
    column = ragged(block, name)
    if name == "labels":
        is_target = column.values != IGNORED
        is_wrong = is_target & (column.values != ragged(block, "input_ids").values)
        rule = f"the id at the same position, or {IGNORED}. Shift them in the training loop"
        _refuse_first(block, name, _marked(column, is_wrong), rule)
        return np.asarray(is_target)
    if name == "attention_mask":
        _refuse_first(block, name, strays(column, 0, 1), "0 or 1")
        return column.values.astype(bool, copy=False)
    _refuse_first(block, name, strays(column, -_NUMBER_LIMIT, _NUMBER_LIMIT), "whole numbers")
    return column.values.astype(np.int64, copy=False)


def _refuse_first(block: Block, name: str, found: Iterator[tuple[int, Any]], rule: str) -> None:
    for row, value in found:
        raise SchemaError(f"field {name!r} of {block.origins[row]} holds {value}; expected {rule}.")


def strays(column: Ragged, lowest: int, highest: int) -> Iterator[tuple[int, Any]]:
    """Each row with a value that is no whole number within the bounds, and the first such."""
    values = column.values
    if values.dtype.kind == "f":
        fits = (values >= lowest) & (values <= highest) & (values == np.floor(values))
        return _marked(column, ~fits)
    if values.dtype.kind == "u" and lowest <= 0 and np.iinfo(values.dtype).max <= highest:
        return iter(())
    if not len(values) or lowest <= int(values.min()) <= int(values.max()) <= highest:
        return iter(())
    return strays(Ragged(values.astype(np.float64), column.offsets), lowest, highest)


def _marked(column: Ragged, marks: NDArray[np.bool_]) -> Iterator[tuple[int, Any]]:
    tokens = np.flatnonzero(marks)
    rows, firsts = np.unique(np.searchsorted(column.offsets, tokens, "right"), return_index=True)
    values = (f"{value:.16g}" for value in column.values[tokens[firsts]].tolist())
    return zip((rows - 1).tolist(), values, strict=True)


def ragged(block: Block, name: str) -> Ragged:
    """A field of integers or of float64, whatever form its rows came in."""
    column = block.column(name)
    if isinstance(column, Ragged):
        is_narrow_float = column.values.dtype.kind == "f" and column.values.itemsize < 8
        return Ragged(_numbers(column.values), column.offsets) if is_narrow_float else column
    if isinstance(column, torch.Tensor) and column.ndim == 2:
        return Ragged(_numbers(column.reshape(-1)), np.arange(len(column) + 1) * column.shape[1])
    if _is_integer_lists(column):
        lists: Any = column
        return Ragged(lists.flatten().to_numpy(), offsets_of(lists.value_lengths().to_numpy()))
    rows = encode_values(block, name, _numbers)
    return Ragged(np.concatenate(rows), offsets_of([len(row) for row in rows]))


def _is_integer_lists(column: Column) -> bool:
    lists: Any = column
    return (
        isinstance(column, pa.ListArray | pa.LargeListArray)
        and pa.types.is_integer(lists.type.value_type)
        and not (lists.null_count or lists.values.null_count)
    )


def _numbers(row: Any) -> NDArray[Any]:
    if isinstance(row, torch.Tensor):
        row = (row.double() if row.is_floating_point() else row).numpy(force=True)
    try:
        array = np.asarray(row)
        if array.ndim == 1 and array.dtype.kind in "iub":
            return array
        if array.ndim == 1 and array.dtype.kind in "fO":
            return array.astype(np.float64 if len(array) else np.uint8)
        found = f"{array.dtype.name} {array.shape}" if array.ndim else type(row).__name__
    except (TypeError, ValueError, OverflowError):
        found = f"a {type(row).__name__} of other things"
    raise SchemaError(
        f"it is {found}, not one row of integers. Add .tokenize() for text, or .unbatch() for "
        "batches."
    )


def _is_validation(block: Block, name: str) -> list[bool]:
    splits = column_values(block.column(name))
    for row, split in enumerate(splits):
        if not isinstance(split, str) or split not in SPLITS:
            raise SchemaError(
                f"field {name!r} of {block.origins[row]} is {split!r}; expected one of {SPLITS}."
            )
    return [split == "val" for split in splits]
