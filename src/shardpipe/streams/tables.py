"""Blocks as one Arrow table or DataFrame. Records that are not dicts make the column "value"."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from shardpipe.data.arrow_types import array_of
from shardpipe.data.block import Block
from shardpipe.data.columns import Column, Columns, column_values, concat_columns
from shardpipe.data.fields import as_tensor
from shardpipe.errors import SchemaError
from shardpipe.lazy_torch import torch

if TYPE_CHECKING:
    import pandas as pd


def to_arrow(blocks: Sequence[Block]) -> pa.Table:
    arrays = {}
    for name, column in _columns(blocks).items():
        try:
            arrays[str(name)] = column if isinstance(column, pa.Array) else _arrow(column)
        except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
            raise SchemaError(
                f"field {name!r} fits no Arrow type ({error}). Use to_pandas(), which takes any "
                "values, or leave the field out with .select()."
            ) from error
    return pa.table(arrays)


def to_pandas(blocks: Sequence[Block]) -> pd.DataFrame:
    import pandas as pd  # slow to import, and nothing else here needs it

    def series(column: Column) -> Any:
        # Whole numbers beside None stay objects, since floats would round large ids.
        if isinstance(column, pa.Array):
            return column.to_pandas(integer_object_nulls=True)
        if (stacked := _stacked(column)) is not None and stacked.ndim == 1:
            return pd.Series(stacked)
        values = [_numpy(value) for value in column_values(column)]
        is_alike = len(set(map(type, values))) == 1 and not isinstance(values[0], np.ndarray)
        return pd.Series(values, dtype=None if is_alike else object)

    return pd.DataFrame({name: series(column) for name, column in _columns(blocks).items()})


def _columns(blocks: Sequence[Block]) -> Columns:
    parts = list(map(_columns_of, blocks))
    return {
        name: concat_columns(
            [part.get(name, [None] * len(block)) for part, block in zip(parts, blocks, strict=True)]
        )
        for name in dict.fromkeys(name for part in parts for name in part)
    }


def _columns_of(block: Block) -> Columns:
    if isinstance(block.data, dict):
        return block.data
    records = [x if isinstance(x, Mapping) else {"value": x} for x in block.data]
    names = dict.fromkeys(name for record in records for name in record)
    return {name: [record.get(name) for record in records] for name in names}


def _numpy(value: Any) -> Any:
    """A tensor as an array, or a NumPy number. bfloat16 becomes float32, which holds it exactly."""
    if not isinstance(value, torch.Tensor):
        return value
    tensor = as_tensor(value)
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()[()]


def _stacked(column: Column) -> Any:
    """A column of tensors with one dtype and shape as an array, or None for any other."""
    if isinstance(column, torch.Tensor):
        return _numpy(column)
    values = column_values(column)
    if not all(isinstance(value, torch.Tensor | np.ndarray) for value in values):
        return None
    is_alike = len({(value.dtype, value.shape) for value in values}) == 1
    return np.stack(list(map(_numpy, values))) if is_alike else None


def _arrow(column: Column) -> pa.Array:
    stacked = _stacked(column)
    if stacked is not None and stacked.ndim == 1:
        return pa.array(stacked)
    if stacked is not None and stacked.size and stacked.dtype != bool:
        values = pa.array(stacked.reshape(-1))
        rows = pa.FixedSizeListArray.from_arrays(values, stacked[0].size)
        kind = pa.fixed_shape_tensor(values.type, stacked.shape[1:])
        return pa.ExtensionArray.from_storage(kind, rows)
    return array_of(list(map(_nested, column_values(column))))


def _nested(value: Any) -> Any:
    """Arrow takes arrays of one axis, so further axes become lists."""
    value = _numpy(value)
    if isinstance(value, Mapping):
        return {name: _nested(member) for name, member in value.items()}
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 1):
        return list(map(_nested, value))
    return value
