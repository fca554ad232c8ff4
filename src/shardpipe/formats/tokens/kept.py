"""The fields that `TokenSink(keep=...)` stores for each row: a Parquet file beside each shard.

A shard's column has Parquet's own type if all its values are text, or whole numbers, or the like.
Any other holds tagged JSON. So no value is refused because of those that came before it.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from shardpipe.data.block import Block
from shardpipe.data.columns import Column, Indices, column_values, offsets_of
from shardpipe.data.fields import Field
from shardpipe.data.runs import group_by_run
from shardpipe.data.tagged import tag, untag
from shardpipe.engine.protocols.sink import Draft
from shardpipe.errors import ShardpipeError
from shardpipe.formats.dataset_files import DatasetFiles
from shardpipe.formats.sink import encode_values
from shardpipe.formats.tokens.layout import Summary, damaged, kept_name
from shardpipe.lazy_arrow import pq
from shardpipe.lazy_torch import torch
from shardpipe.storage.budgets import DECODED_BYTES, Kept
from shardpipe.storage.local.disk import AppendFile, FileSum, write_file

GROUP_ROWS = 1024

_KEPT_GROUPS = 4096
_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
_JSON, _TAGGED = Field("json"), Field("tagged")
_AS_JSON = {b"encoding": b"tagged JSON"}


def kept_values(block: Block, name: str) -> list[Any]:
    """A field as Python values that can be stored."""
    values = column_values(block.column(name))
    if set(map(type, values)) <= {*_TYPES, type(None)}:
        return values
    encode_values(block, name, _TAGGED.encode)
    return [x.item() if getattr(x, "ndim", None) == 0 else x for x in values]


def common_field(fields: Iterable[Field]) -> Field:
    """The field of a dataset whose shards have these."""
    distinct = set(fields)
    if len(distinct) == 1:
        return distinct.pop()
    return _TAGGED if _TAGGED in distinct else _JSON


def kept_fields(names: Iterable[str], summaries: Sequence[Mapping[str, Any]]) -> dict[str, Field]:
    """From what the manifest says of each shard."""
    filled = [summary for summary in summaries if summary["rows"]]
    return {name: common_field(Field.from_json(x["kept"][name]) for x in filled) for name in names}


class KeptWriter:
    """Holds a shard's values until it is finished. A commit logs the new ones."""

    def __init__(self, draft: Draft, stem: str, names: Sequence[str], committed: Any) -> None:
        self._folder, self._name = draft.folder, kept_name(stem)
        self._log_path = draft.scratch / f"kept-{stem.replace('/', '-')}.log"
        self._log = AppendFile(self._log_path, committed) if committed else None
        self._values: dict[str, list[Any]] = {name: [] for name in names}
        for line in self._log_path.read_bytes().splitlines() if committed else ():
            for values, logged in zip(self._values.values(), json.loads(line), strict=True):
                values += untag(logged)
        self._logged = len(self._values[names[0]])

    def append(self, block: Block) -> None:
        for name, values in self._values.items():
            values += column_values(block.column(name))

    def commit(self) -> FileSum:
        self._log = self._log or AppendFile(self._log_path)
        news = [tag(values[self._logged :]) for values in self._values.values()]
        self._log.append(f"{json.dumps(news)}\n".encode())
        self._logged += len(news[0])
        return self._log.commit()

    def finish(self) -> tuple[dict[str, Any], dict[str, FileSum]]:
        """The fields as JSON, and the file."""
        columns = {name: _column(values) for name, values in self._values.items()}
        schema = pa.schema(
            pa.field(name, array.type, metadata=_AS_JSON if is_json else None)
            for name, (array, _, is_json) in columns.items()
        )
        table = pa.Table.from_arrays([array for array, *_ in columns.values()], schema=schema)
        data = pa.BufferOutputStream()
        pq.write_table(table, data, GROUP_ROWS, compression="zstd", write_page_checksum=True)
        fields = {name: field.to_json() for name, (_, field, _) in columns.items()}
        return fields, {self._name: write_file(self._folder / self._name, data.getvalue())}

    def close(self) -> None:
        if self._log:
            self._log.close()


def _column(values: list[Any]) -> tuple[pa.Array, Field, bool]:
    """The array to store, the field that describes its values, and whether it holds JSON text."""
    kinds = set(map(type, values)) - {type(None)} or {str}
    if len(kinds) == 1 and (kind := kinds.pop()) in _TYPES:
        with contextlib.suppress(OverflowError, UnicodeEncodeError):
            array = pa.array(values, _TYPES[kind])
            return array, _JSON if array.null_count else Field.of(kind()), False
    texts = [json.dumps(tag(value)) for value in values]
    return pa.array(texts, pa.string()), Field.for_any(values), True


class KeptFields:
    """Reads them for the shards of one split."""

    def __init__(
        self, files: DatasetFiles, summaries: Mapping[str, Summary], fields: dict[str, Field]
    ) -> None:
        self._files, self.fields = files, fields
        self._names = list(map(kept_name, summaries))
        self._edges = offsets_of([summary.rows for summary in summaries.values()])
        self._groups = Kept(DECODED_BYTES, _KEPT_GROUPS)

    def take(self, indices: Indices, name: str) -> Column:
        values: list[Any] = [None] * len(indices)
        for shard, in_shard in group_by_run(indices, self._edges):
            rows = indices[in_shard] - self._edges[shard]
            for group, slots in group_by_run(rows, np.arange(0, rows.max() + 1, GROUP_ROWS)):
                table = self._groups.get((shard, group, name), self._read, lambda x: x.nbytes)
                found = table[name].take(rows[slots] % GROUP_ROWS).to_pylist()
                if table.field(name).metadata == _AS_JSON:
                    found = [untag(json.loads(text)) for text in found]
                for slot, value in zip(in_shard[slots].tolist(), found, strict=True):
                    values[slot] = value
        dtype = self.fields[name].dtype
        return values if dtype is None else torch.from_numpy(np.array(values, dtype))

    def prefetch(self, indices: Indices) -> None:
        self._files.prefetch(self._names[at] for at, _ in group_by_run(indices, self._edges))

    def _read(self, key: tuple[int, int, str]) -> pa.Table:
        shard, group, name = key
        rows = min(self._edges[shard + 1] - self._edges[shard] - group * GROUP_ROWS, GROUP_ROWS)

        def read(path: Path) -> pa.Table:
            with pq.ParquetFile(path, page_checksum_verification=True) as file:
                table = file.read_row_group(group, [name], use_threads=False)
            if table.column_names != [name] or len(table) != rows:
                raise ValueError(f"it lacks some rows of {name!r}")
            return table

        try:
            return self._files.open(self._names[shard], read)
        except (pa.ArrowException, OSError, ValueError, LookupError) as error:
            if isinstance(error, ShardpipeError) or getattr(error, "errno", None):
                raise
            raise damaged(self._files.folder.show(self._names[shard]), error) from None
