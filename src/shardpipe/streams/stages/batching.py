"""Collating records into batches, and splitting them again."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

import numpy as np

from shardpipe.data.block import Block, DeferredBlock
from shardpipe.data.columns import Column, Indices, Ragged, column_values, joined_bytes
from shardpipe.data.fields import as_tensor
from shardpipe.data.origins import Origins
from shardpipe.data.raw_tensors import is_raw, tensor_bytes, tensor_over
from shardpipe.engine.protocols.stage import (
    BatchingStage,
    Drained,
    StageContext,
    WindowStage,
)
from shardpipe.lazy_torch import torch
from shardpipe.streams.stages.mapping import ManyRecords
from shardpipe.streams.stages.token_rows import padded_columns, token_columns, uneven_lengths

_NUMBERS = {bool, int, float}
_PARALLEL_ITEMS = 2**15  # from which torch shares a copy among its threads


@dataclass(frozen=True)
class Batch(BatchingStage):
    size: int
    drop_last: bool = False
    collate: Callable[[list[Any]], Any] | None = None

    name = "batch"

    def combine(self, block: Block, offsets: Sequence[int], context: StageContext) -> list[Any]:
        spans = list(itertools.pairwise(offsets))
        if self.collate is not None:
            return _collate_spans(self.collate, block.records(), spans, block, context)
        if (lengths := uneven_lengths(block)) is not None:
            return [_collate_packed(block.slice(a, b), lengths[a:b], context) for a, b in spans]
        return _collate_block(block, spans, context)

    def batches(self, block: Block, offsets: Indices, context: StageContext) -> Block:
        tables = block.data if isinstance(block.data, dict) and not self.collate else {}
        tokens = {name: x for name, x in tables.items() if _is_table_of_tokens(x)}
        if not tokens or len(tokens) < len(tables):
            return super().batches(block, offsets, context)
        edges, as_torch = offsets.tolist(), torch.from_numpy
        makers = [(name, rows.table_maker()) for name, rows in tokens.items()]

        def make(at: int) -> dict[str, torch.Tensor]:
            start, stop = edges[at], edges[at + 1]
            return {name: as_torch(table(start, stop)) for name, table in makers}

        return DeferredBlock(make, block.origins.grouped(offsets, is_batch=True), block.nbytes)


def _is_table_of_tokens(column: Any) -> TypeGuard[Ragged]:
    if not isinstance(column, Ragged) or not len(column):
        return False
    return bool((column.lengths == column.offsets[1]).all())


def _collate_block(block: Block, spans: list[tuple[int, int]], context: StageContext) -> list[Any]:
    if isinstance(block.data, dict) and block.data:
        columns = [_collate_column(x, spans, block, context) for x in block.data.values()]
        return [dict(zip(block.data, row, strict=True)) for row in zip(*columns, strict=True)]
    return _collate_spans(collate, block.records(), spans, block, context)


def _collate_packed(rows: Block, lengths: Indices, context: StageContext) -> Any:
    """Token rows as a batch. One short row, such as the last of `pack`, is padded and masked."""
    width = int(lengths.max())
    if (lengths < width).sum() != 1:
        return _collate_block(rows, [(0, len(rows))], context)[0]
    context.note("padding_tokens", width - int(lengths.min()))
    return pad_and_collate(rows, token_columns(rows), 0, width, context)


def pad_and_collate(
    rows: Block, tokens: Mapping[str, Ragged], pad_id: int, width: int, context: StageContext
) -> Any:
    """One batch of `rows`, with their per-token fields padded to `width`."""
    columns = {**rows.columns(), **padded_columns(tokens, pad_id, width)}
    return _collate_block(Block(columns, rows.origins), [(0, len(rows))], context)[0]


def _collate_column(
    column: Column, spans: list[tuple[int, int]], block: Block, context: StageContext
) -> Sequence[Any]:
    if _is_table_of_tokens(column):
        return list(map(torch.from_numpy, itertools.starmap(column.table_maker(), spans)))
    if isinstance(column, torch.Tensor):
        return list(column.split([stop - start for start, stop in spans]))
    return _collate_spans(collate, column_values(column), spans, block, context)


def _collate_spans(
    function: Callable[[list[Any]], Any],
    values: list[Any],
    spans: list[tuple[int, int]],
    block: Block,
    context: StageContext,
) -> list[Any]:
    batches = []
    for start, stop in spans:
        try:
            batches.append(function(values[start:stop]))
        except Exception as error:
            raise context.failure(error, block.origins.take(slice(start, stop))) from error
    return batches


def collate(values: list[Any]) -> Any:
    """Stack tensors, arrays and numbers, inside dicts and tuples too. The rest stay a list."""
    first, types = values[0], set(map(type, values))
    if all(issubclass(kind, Mapping) for kind in types):
        if others := [value for value in values if value.keys() != first.keys()]:
            raise ValueError(
                f"one record has the fields {list(first)} and another {list(others[0])}. "
                "Make them alike with .map(), or pass collate=."
            )
        return {name: collate([value[name] for value in values]) for name in first}
    if types <= _NUMBERS:
        array = np.array(values)
        is_exact = array.dtype.kind in "bi" or (float in types and array.dtype.kind == "f")
        return torch.from_numpy(array) if is_exact else values
    if all(map(_is_numeric_array, values)):
        return _stack([x if isinstance(x, torch.Tensor) else as_tensor(x) for x in values])
    if len(types) == 1 and isinstance(first, tuple) and len(set(map(len, values))) == 1:
        members = [collate(list(column)) for column in zip(*values, strict=True)]
        return type(first)(*members) if hasattr(first, "_fields") else tuple(members)
    return values


def _is_numeric_array(value: object) -> bool:
    is_numpy = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc"
    return is_numpy or isinstance(value, torch.Tensor)


def _stack(tensors: list[torch.Tensor]) -> torch.Tensor:
    for tensor in tensors:
        if tensor.shape != tensors[0].shape:
            raise ValueError(
                f"shapes {tuple(tensors[0].shape)} and {tuple(tensor.shape)} cannot be stacked. "
                "For token rows use .pack() or .padded_batch(). For sounds or pictures, decode to "
                "one size, or use .batch_by() or .batch_by_budget(). Otherwise pass collate=."
            )
        if tensor.dtype != tensors[0].dtype:
            raise ValueError(
                f"dtypes {tensors[0].dtype} and {tensor.dtype} cannot be stacked. Add .cast()."
            )
    first, count = tensors[0], len(tensors)
    if first.numel() >= _PARALLEL_ITEMS and all(map(_is_plain, tensors)):
        # torch would wake its own threads for each, which then spin on the workers' cores.
        data = joined_bytes(list(map(tensor_bytes, tensors)))
        return tensor_over(data, first.dtype, (count, *first.shape))
    return torch.stack(tensors)


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and is_raw(tensor)


@dataclass(frozen=True)
class Unbatch(ManyRecords):
    name = "unbatch"

    def bind(self, block: Block, context: StageContext) -> Callable[[Any], Any]:
        return _records_of

    def origins_of_items(self, block: Block, parents: list[int], numbers: list[int]) -> Origins:
        """Item k is row k of its batch, unless a stage has changed the number of rows."""
        items = super().origins_of_items(block, parents, numbers)
        if not (sizes := block.origins.batch_sizes).any():
            return items
        first, batches = parents[0], block.slice(parents[0], parents[-1] + 1).records()
        lengths = np.array([_length_of(batch) for batch in batches])[np.subtract(parents, first)]
        rows = np.where(lengths == sizes[parents], numbers, -1)
        return items.made_from(block.origins.rows_at(parents, rows))


def _length_of(batch: Any) -> int:
    if isinstance(batch, Mapping | tuple):
        members = batch.values() if isinstance(batch, Mapping) else batch
        return _length_of(next(iter(members), None))
    return len(batch) if isinstance(batch, list) or getattr(batch, "shape", None) else 0


def _records_of(batch: Any) -> Sequence[Any]:
    if isinstance(batch, list | torch.Tensor | np.ndarray):
        return list(batch)
    if isinstance(batch, Mapping):
        rows = zip(*map(_records_of, batch.values()), strict=True)
        return [dict(zip(batch, row, strict=True)) for row in rows]
    if isinstance(batch, tuple):
        return list(zip(*map(_records_of, batch), strict=True))
    raise TypeError(f"a {type(batch).__name__} is not a batch")


@dataclass(frozen=True)
class Regroup(WindowStage):
    """Changes no record, but hands the next stage blocks of exactly `size`."""

    size: int

    name = "regroup"
    only_cuts = True
    keeps_records = True

    @property
    def window_rows(self) -> int:
        return self.size

    @property
    def block_rows(self) -> int:
        return self.size

    def length(self, rows: int) -> int:
        return rows

    def drain(self, window: Block, memo: Any, last: bool, context: StageContext) -> Drained:
        used = len(window) if last else len(window) - len(window) % self.size
        return Drained(window.slice(0, used), used)

    def foresee(self, rows: int, measures: None, memo: None) -> tuple[int, None]:
        return rows - rows % self.size, None
