"""Arrow tables as blocks, and as a source."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from shardpipe.data.block import BLOCK_BYTES, Block
from shardpipe.data.columns import Column, Columns, weigh
from shardpipe.data.origins import Origins, Place
from shardpipe.engine.identity.settings import describe
from shardpipe.engine.protocols.inputs import MovableInputs
from shardpipe.engine.protocols.source import RecordSource, Source
from shardpipe.errors import ShardpipeWarning, UsageError
from shardpipe.lazy_arrow import pc

_PLACE = Place("from_iterable")
_SPLITS = 64
_MOST_SPLIT_ROWS = 2**16


def arrow_block(table: pa.RecordBatch | pa.Table, origins: Origins) -> Block:
    """The table's columns, as the plain arrays that every stage can slice and gather."""
    columns = dict(zip(table.schema.names, map(plain_array, table.columns), strict=True))
    for name, column in columns.items():
        if column.type == pa.time64("ns") and pc.any(pc.nanosecond(column).cast("bool")).as_py():
            warnings.warn(
                f"the times in {name!r} of {origins.places[0].source} have nanoseconds, which a "
                "Python record cannot hold. They are kept only from column to column, as in a "
                "conversion to Parquet with no map.",
                ShardpipeWarning,
                stacklevel=1,
            )
    return Block(columns, origins)


def plain_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if isinstance(column, pa.DictionaryArray):
        column = column.dictionary_decode()
    if str(column.type) in ("string_view", "binary_view"):
        return column.cast("large_" + str(column.type).removesuffix("_view"))
    return column


def string_array(
    is_valid: NDArray[np.bool_], offsets: NDArray[np.int32], text: NDArray[np.uint8]
) -> pa.Array:
    """What a native parser made of a column, with no copy."""
    validity = None if is_valid.all() else pa.py_buffer(np.packbits(is_valid, bitorder="little"))
    buffers = [validity, pa.py_buffer(offsets), pa.py_buffer(text)]
    return pa.Array.from_buffers(pa.string(), len(is_valid), buffers)


def is_table(data: object) -> bool:
    """Whether it is an Arrow table or record batch, or a DataFrame of pandas or Polars."""
    kind = type(data)
    is_frame = hasattr(kind, "iterrows") or hasattr(kind, "iter_rows")
    return is_frame or isinstance(data, pa.Table | pa.RecordBatch)


class ArrowSource(Source):
    """A table in memory. Its rows travel as columns until a stage asks for records."""

    name = "from_iterable"

    def __init__(self, data: Any) -> None:
        self._schema = None
        if hasattr(data, "iterrows"):
            if levels := [name for name in data.index.names if name not in (None, *data.columns)]:
                data = data.reset_index(levels)
            names, columns = (
                list(map(str, data.columns)),
                [_from_pandas(x) for _, x in data.items()],
            )
        else:
            data = data.to_arrow() if hasattr(data, "to_arrow") else data
            names, columns, self._schema = data.schema.names, data.columns, data.schema
        if repeated := [name for name in names if names.count(name) > 1]:
            raise UsageError(f"the table has two columns {repeated[0]!r}. Rename one.")
        self._columns, self._rows = dict(zip(names, columns, strict=True)), len(data)

    def splits(self) -> list[range]:
        fitting = BLOCK_BYTES * self._rows // weigh(self._columns)
        size = max(1, min(self._rows // _SPLITS, fitting, _MOST_SPLIT_ROWS))
        rows = range(self._rows)
        return [rows[start : start + size] for start in rows[::size]]

    def pieces(self, split: range) -> Iterator[Block]:
        columns: Columns = {name: _rows_of(x, split) for name, x in self._columns.items()}
        yield Block(columns, Origins.at(_PLACE, split))

    load = staticmethod(RecordSource.load)

    def arrow_schema(self) -> pa.Schema | None:
        return self._schema

    def inputs(self) -> dict[str, str]:
        return {"records": describe(self.movable_inputs().facts)}

    def movable_inputs(self) -> MovableInputs:
        content = {
            name: x if isinstance(x, list) else _digest(x) for name, x in self._columns.items()
        }
        return MovableInputs(facts={"records": content})

    def length(self) -> int:
        return self._rows


def _from_pandas(series: Any) -> Column:
    """Python objects stay as they are: Arrow would give each dict the keys of all the others."""
    if series.dtype == object or series.dtype.kind == "c":
        return list(series.tolist())
    return pa.array(series, from_pandas=str(series.dtype) not in ("float16", "float32", "float64"))


def _rows_of(column: Any, rows: range) -> Column:
    part = column[rows.start : rows.stop]
    # A copy, since a slice would take its whole column along to a worker process.
    return part if isinstance(part, list) else pa.concat_arrays([plain_array(part)])


def _digest(column: Any) -> str:
    hasher, rows = xxhash.xxh3_128(str(column.type).encode()), range(len(column))
    for start in rows[::_MOST_SPLIT_ROWS]:
        part = _rows_of(column, rows[start : start + _MOST_SPLIT_ROWS])
        hasher.update(pa.record_batch({"values": part}).serialize())
    return hasher.hexdigest()
