"""Writes arrays as headerless files that `np.memmap` opens, and the rest as JSON Lines."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from shardpipe.data.block import BLOCK_BYTES, Block
from shardpipe.data.columns import column_values, joined_bytes
from shardpipe.data.fields import (
    Field,
    as_tensor,
    fields_from_json,
    fields_to_json,
)
from shardpipe.data.raw_tensors import tensor_bytes
from shardpipe.engine.protocols.sink import Draft, FinishedShard, RoundRobin, ShardWriter
from shardpipe.errors import DamagedDataError, OutputExistsError, SchemaError
from shardpipe.formats.manifest import Manifest, read_manifest, rejects_name, sidecars_among
from shardpipe.formats.memmap import layout
from shardpipe.formats.sink import (
    ManifestSink,
    check_names,
    encode_values,
    infer_fields,
    make_ragged,
)
from shardpipe.storage.budgets import OPEN_FILES
from shardpipe.storage.local.disk import AppendFile, FileSum
from shardpipe.storage.locate import PathLike, open_folder

_JSON = Field("json")
_JSON_TYPES = {type(None), bool, int, float, str, list, dict}
_NAME_BYTES = 255
_SMALL_BYTES = 2**16


class MemmapSink(ManifestSink):
    """Stores one split of a folder, and leaves its other splits alone.

    Each fixed-shape array field becomes `data_{field}_{split}.bin`, raw and in C order. Text, JSON
    data and single numbers (bool, int64, float64) go to `metas_{split}.jsonl`, a line a row.

    Args:
        ragged: array fields whose shape differs from row to row. They are stored end to end in
            `blobs_{split}.bin`, as bytes are, and each line says where.
        as_json: fields to store as JSON, whatever their values.
    """

    format = layout.FORMAT
    holds = "json values"

    def __init__(
        self,
        path: PathLike,
        split: str = "train",
        *,
        ragged: str | Iterable[str] = (),
        as_json: str | Iterable[str] = (),
        overwrite: bool = False,
        append: bool = False,
    ) -> None:
        super().__init__(path, as_json=as_json, overwrite=overwrite, append=append)
        self.split = layout.check_split(split)
        self.ragged = [ragged] if isinstance(ragged, str) else sorted(ragged)

    @property
    def part(self) -> str:
        return self.split

    @property
    def manifest_name(self) -> str:
        return layout.manifest_name(self.split)

    @property
    def file_pattern(self) -> str:
        split = re.escape(self.split)
        return rf"metas_{split}\.jsonl|(data_[^/]+|offsets|blobs)_{split}\.bin"

    def schema(self, first: Block) -> Any:
        fields = infer_fields(first)
        if len(first) and self.stored is None:
            make_ragged(fields, self.ragged)
        self._check_file_names(layout.file_names(fields, self.split))
        return fields_to_json(fields)

    def _check_file_names(self, wanted: Sequence[str]) -> None:
        for name in wanted:
            if len(os.fsencode(name)) > _NAME_BYTES:
                raise SchemaError(f"{name} is too long for a file's name. Rename the field.")
        present = open_folder(self.path).names()
        if taken := set(wanted).intersection(present).difference(self.old_files(present)):
            raise OutputExistsError(
                f"{self.path}/{min(taken)} is no part of the split {self.split!r}, which needs a "
                "file of that name. Rename the split or the field."
            )

    def placement(self, schema: Any) -> RoundRobin:
        return RoundRobin(1)

    def open_shard(self, draft: Draft, shard: int, committed: Any) -> ShardWriter:
        stored = self.stored.files if self.stored else {}
        return _SplitWriter(draft, self.split, committed, {x: y["size"] for x, y in stored.items()})

    @property
    def grows_in_place(self) -> bool:
        return True

    def tails(self, stored: Manifest) -> Mapping[str, bool]:
        # Trainers count the lines to know the rows.
        return {**super().tails(stored), layout.metas_name(self.split): True}

    def describe(self, draft: Draft, manifest: Manifest) -> Manifest:
        (shard,) = manifest.shards
        fields = fields_from_json(shard.details["fields"])
        shards, settings = [replace(shard, details={})], {"split": self.split}
        return replace(manifest, fields=fields, shards=shards, settings=settings)

    def old_files(self, names: Sequence[str]) -> list[str]:
        folder = open_folder(self.path)
        with contextlib.suppress(DamagedDataError):
            if manifest := read_manifest(folder, self.manifest_name):
                listed = {manifest.name, *manifest.all_files}
                return [name for name in names if name in listed]
        # The pattern alone would also take the data of a split whose name ends like this one's.
        ours = {*layout.unlisted_data(folder, self.split).values(), self.manifest_name}
        matching = [name for name in names if re.fullmatch(self.file_pattern, name)]
        ours.update(name for name in matching if not name.startswith("data_"))
        if ours.intersection(names):
            ours |= {rejects_name(self.manifest_name), *sidecars_among(names, self.manifest_name)}
        return [name for name in names if name in ours]

    def is_keystone(self, name: str) -> bool:
        return name in (self.manifest_name, layout.metas_name(self.split))

    def __repr__(self) -> str:
        return f"MemmapSink({self.path!r}, split={self.split!r})"


class _ReopenedFile(AppendFile):
    """Open only while it is used, for a split with more files than a process can keep open."""

    def __init__(self, path: Path, committed: FileSum | None) -> None:
        super().__init__(path, committed)
        self.close()

    def append(self, data: Any) -> None:
        with open(self.path, "ab", buffering=0) as self._file:
            super().append(data)
            super().write_behind()

    def write_behind(self) -> None:
        """`append` has done it."""

    def commit(self) -> FileSum:
        with open(self.path, "ab", buffering=0) as self._file:
            return super().commit()


class _SplitWriter(ShardWriter):
    def __init__(self, draft: Draft, split: str, committed: Any, starts: Mapping[str, int]) -> None:
        """In an append, `starts` has the place that each file's bytes will have in the split's."""
        self._split, self._starts = split, starts
        self._rows: int = committed["rows"] if committed else 0
        self._fields = fields_from_json(committed["fields"] if committed else draft.schema)
        self._files: dict[str, AppendFile] = {}
        names = layout.file_names(self._fields, split)
        kept_open = min(len(names), OPEN_FILES.unclaimed // 2)
        with contextlib.ExitStack() as stack:
            stack.enter_context(OPEN_FILES.claim(kept_open))
            for at, name in enumerate(names):
                kind = AppendFile if at < kept_open else _ReopenedFile
                self._files[name] = kind(
                    draft.folder / name, committed and committed["files"][name]
                )
                stack.callback(self._files[name].close)
            self._closing = stack.pop_all()

    def append(self, block: Block) -> None:
        block = Block(block.columns(), block.origins)
        check_names(block, self._fields)
        members = []
        for name, field in self._fields.items():
            if layout.is_raw(field):
                self._append_raw(block, name, field)
            else:
                as_json = self._append_blobs if layout.is_blob(field) else self._json_values
                key = f"{json.dumps(name)}: "
                members.append([key + value for value in as_json(block, name, field)])
        rows = zip(*members, strict=True) if members else [()] * len(block)
        self._append_lines(["{" + ", ".join(row) + "}\n" for row in rows])
        self._rows += len(block)
        for file in self._files.values():
            file.write_behind()

    def _append_raw(self, block: Block, name: str, field: Field) -> None:
        file, column = self._files[layout.data_name(name, self._split)], block.column(name)
        if isinstance(column, torch.Tensor) and Field.infer(column) == field:
            file.append(tensor_bytes(as_tensor(column)))
        else:
            _append_all(file, encode_values(block, name, partial(_fixed_bytes, name, field)))

    def _append_blobs(self, block: Block, name: str, field: Field) -> list[str]:
        file = self._files[layout.blobs_name(self._split)]
        blobs = encode_values(block, name, field.encode)
        places, offset = [], self._end_of(file)
        for blob, value in zip(blobs, column_values(block.column(name)), strict=True):
            shape = list(np.shape(value)) if field.kind == "array" else [len(blob)]
            places.append(f'{{"offset": {offset}, "shape": {shape}}}')
            offset += len(blob)
        _append_all(file, blobs)
        return places

    def _json_values(self, block: Block, name: str, field: Field) -> list[str]:
        column = block.column(name)
        if field.kind == "tagged":
            return [bytes(text).decode() for text in encode_values(block, name, field.encode)]
        if isinstance(column, torch.Tensor) and layout.is_number(Field.infer(column)):
            values = column.tolist()
        else:
            values = column_values(column)
        if not set(map(type, values)) <= _JSON_TYPES:
            values = encode_values(block, name, partial(_plain_value, field))
        if not layout.fits(values, field):
            # A line holds any JSON value, so a late null or a float among ints is no error.
            self._fields[name] = field = _JSON
        if field == _JSON:
            plain = Block({name: values}, block.origins)
            return [bytes(text).decode() for text in encode_values(plain, name, _JSON.encode)]
        if field.kind == "text":
            return list(map(json.dumps, values))
        return json.dumps(values)[1:-1].split(", ")

    def _end_of(self, file: AppendFile) -> int:
        return self._starts.get(file.path.name, 0) + file.size

    def _append_lines(self, lines: list[str]) -> None:
        metas = self._files[layout.metas_name(self._split)]
        offsets = self._files[layout.offsets_name(self._split)]
        ends = self._end_of(metas) + np.cumsum(list(map(len, lines)), dtype=np.int64)
        metas.append("".join(lines).encode("ascii"))
        offsets.append(ends.astype(layout.OFFSET_DTYPE))

    def commit(self) -> dict[str, Any]:
        files = {name: file.commit() for name, file in self._files.items()}
        return {"rows": self._rows, "files": files, "fields": fields_to_json(self._fields)}

    def finish(self) -> FinishedShard:
        state = self.commit()
        return {"rows": self._rows, "files": state["files"], "details": {"fields": state["fields"]}}

    def close(self) -> None:
        self._closing.close()


def _plain_value(field: Field, value: Any) -> Any:
    """A value as the Python object that JSON writes. One of another kind must fit its field."""
    if type(value) in _JSON_TYPES:
        return value
    if layout.is_number(Field.of(value)):
        return value.item()
    field.encode(value)
    return str(value) if field.kind == "text" else value


def _fixed_bytes(name: str, field: Field, value: Any) -> Any:
    try:
        return field.encode(value)
    except SchemaError as error:
        if Field.of(value).dtype != field.dtype:
            raise
        advice = f"To keep every shape, pass ragged={name!r} (convert --ragged {name})."
        raise SchemaError(f"{error} {advice}") from None


def _append_all(file: AppendFile, values: Sequence[Any]) -> None:
    """One write for many values, since each waits for the GIL while the workers have it."""
    size = sum(map(len, values))
    if size < _SMALL_BYTES * len(values):
        values = [b"".join(values)]
    elif len(values) > 1 and size <= 2 * BLOCK_BYTES:
        values = [joined_bytes(values)]
    for data in values:
        file.append(data)
