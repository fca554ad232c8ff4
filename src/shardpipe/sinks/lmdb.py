"""Writes a key for each field of each row, to one LMDB environment or round-robin to several."""

from __future__ import annotations

import contextlib
import shutil
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import lmdb
import numpy as np

from shardpipe.arguments import whole_number
from shardpipe.columns import Ragged
from shardpipe.disk import make_folder, sum_file, sync_path, writing_behind
from shardpipe.engine.block import Block
from shardpipe.engine.sink import Draft, FinishedShard, RoundRobin, ShardWriter
from shardpipe.errors import (
    DamagedDataError,
    OutputError,
    SchemaError,
    ShardpipeWarning,
)
from shardpipe.formats import lmdb as layout
from shardpipe.formats.fields import Field, fields_from_json, fields_to_json, tensor_bytes
from shardpipe.formats.manifest import MANIFEST_NAME, Manifest
from shardpipe.sinks.base import ManifestSink, check_names, encode_values, infer_fields, make_ragged
from shardpipe.storage.locate import PathLike

_PENDING_BYTES = 128 * 2**20  # of all shards together
_TRANSACTION_BYTES = 16 * 10**6
_ENTRY_BYTES = 256  # what a pending entry costs beyond its value
_MIB = 2**20

# Since 3.0 the environment can make the package write a format that lmdb 1.x cannot open.
_FIRST_FORMAT: dict[str, Any] = {"lib_version": 0} if int(lmdb.__version__[0]) >= 3 else {}


class LMDBSink(ManifestSink):
    """Stores field `name` of row i under `{name}_{i}_data`, and the counts under `{name}_shape`.

    Args:
        shards: deal the rows round-robin to `shard_0`, `shard_1`, ..., each an environment.
            By default the folder itself is the one environment.
        ragged: array fields whose shape differs from row to row.
    """

    format = layout.FORMAT
    file_pattern = r"(shard_\d+/)?(data|lock)\.mdb"

    def __init__(
        self,
        path: PathLike,
        shards: int | None = None,
        *,
        ragged: str | Iterable[str] = (),
        overwrite: bool = False,
    ) -> None:
        super().__init__(path, overwrite=overwrite)
        self.shards = None if shards is None else whole_number("shards", shards)
        self.ragged = [ragged] if isinstance(ragged, str) else sorted(ragged)

    @property
    def manifest_name(self) -> str:
        # Trainers open every entry of a sharded output as an environment.
        return self._in_shard(0, MANIFEST_NAME)

    def _in_shard(self, shard: int, name: str) -> str:
        return name if self.shards is None else f"{layout.shard_folder(shard)}/{name}"

    def schema(self, first: Block) -> Any:
        fields = infer_fields(first)
        tokens = [name for name, column in first.columns().items() if isinstance(column, Ragged)]
        if len(first):
            make_ragged(fields, [*self.ragged, *tokens])
        for name in fields:
            if not name.isprintable() or len(name.encode()) > layout.MAX_NAME_BYTES:
                raise SchemaError(
                    f"the field name {name!r:.80} is unprintable, or too long for an LMDB key. "
                    "Rename it with .map()."
                )
        if "latents" in fields and fields["latents"].dtype != "float16":
            warnings.warn(
                f"latents is {fields['latents']}, but CausVid and Self-Forcing read its bytes as "
                'float16 whatever they are. For those trainers, add .cast(latents="float16").',
                ShardpipeWarning,
                stacklevel=1,
            )
        return fields_to_json(fields)

    def placement(self, schema: Any) -> RoundRobin:
        return RoundRobin(self.shards or 1)

    def open_shard(self, draft: Draft, shard: int, committed: Any) -> ShardWriter:
        name = self._in_shard(shard, layout.DATA_FILE)
        batch_bytes = min(_TRANSACTION_BYTES, _PENDING_BYTES // (self.shards or 1))
        # Having freed a block this large, glibc keeps a transaction's pages for the next one.
        np.empty(2 * _TRANSACTION_BYTES, np.uint8)
        return _Writer(draft, name, committed, batch_bytes)

    def describe(self, draft: Draft, manifest: Manifest) -> Manifest:
        return replace(manifest, fields=fields_from_json(draft.schema))


class _Writer(ShardWriter):
    """Gathers rows into transactions, each of which syncs its pages.

    Without that, a later transaction could reuse pages that the last one on disk still needs,
    and a power cut would lose committed rows.
    """

    def __init__(self, draft: Draft, name: str, committed: Any, batch_bytes: int) -> None:
        self._name, self._path = name, draft.folder / name
        self._fields = fields_from_json(draft.schema)
        self._rows: int = committed["rows"] if committed else 0
        self._batch_bytes = batch_bytes
        self._pending: list[tuple[bytes, Any]] = []
        self._pending_bytes = 0
        self._is_name_durable = bool(committed)
        if committed:
            self._check_committed()
        else:
            make_folder(self._path.parent)
            self._path.unlink(missing_ok=True)
        with _explaining(self._path):
            self._environment = lmdb.open(
                str(self._path),
                subdir=False,
                map_size=_MIB,
                mode=0o666,
                lock=False,  # the engine holds the only lock that is needed
                metasync=False,
                readahead=False,
                **_FIRST_FORMAT,
            )
        try:
            if committed:
                self._transact(self._delete_uncommitted)
        except BaseException:
            self.close()
            raise

    def _check_committed(self) -> None:
        """liblmdb would die on a cut file, and start a lost one afresh."""
        with contextlib.suppress(DamagedDataError, FileNotFoundError):
            if layout.Store(self._path, self._name).entries >= self._rows * len(self._fields):
                return
        raise DamagedDataError(
            f"{self._path} no longer holds what was committed, so the run cannot continue. "
            "Delete the hidden .shardpipe folder that holds it to start again."
        )

    def _delete_uncommitted(self, transaction: lmdb.Transaction) -> None:
        for name in self._fields:
            transaction.delete(layout.shape_key(name))
            row = self._rows
            while transaction.delete(layout.data_key(name, row)):
                transaction.delete(layout.dims_key(name, row))
                row += 1

    def append(self, block: Block) -> None:
        check_names(block, self._fields)
        for name, field in self._fields.items():
            for key, value in self._entries(block, name, field):
                self._pending.append((key, value))
                self._pending_bytes += len(value) + _ENTRY_BYTES
        self._rows += len(block)
        if self._pending_bytes >= self._batch_bytes:
            self._flush()

    def _entries(self, block: Block, name: str, field: Field) -> Iterator[tuple[bytes, Any]]:
        if field.kind == "array" and field.shape is None:
            for row, tensor in enumerate(encode_values(block, name, field.tensor), self._rows):
                yield layout.data_key(name, row), tensor_bytes(tensor)
                yield layout.dims_key(name, row), layout.encode_sizes(tensor.shape)
        else:
            for row, value in enumerate(encode_values(block, name, field.encode), self._rows):
                yield layout.data_key(name, row), value

    def _flush(self) -> None:
        if self._pending:
            is_large = self._pending_bytes >= _TRANSACTION_BYTES
            with writing_behind(self._path) if is_large else contextlib.nullcontext():
                self._transact(lambda transaction: transaction.cursor().putmulti(self._pending))
            self._pending, self._pending_bytes = [], 0

    def _transact(self, change: Callable[[lmdb.Transaction], object]) -> None:
        """The map grows just ahead of the data, since address space may be limited."""
        room = 2 * self._pending_bytes + _MIB
        with _explaining(self._path):
            while True:
                needed = (self._path.stat().st_size + room) // _MIB * _MIB
                if needed > self._environment.info()["map_size"]:
                    self._environment.set_mapsize(needed)
                try:
                    with self._environment.begin(write=True) as transaction:
                        change(transaction)
                    return
                except lmdb.MapFullError:
                    room *= 4

    def commit(self) -> Any:
        self._flush()
        sync_path(self._path)
        if not self._is_name_durable:
            sync_path(self._path.parent)
            self._is_name_durable = True
        return {"rows": self._rows}

    def finish(self) -> FinishedShard:
        # These come last, so that a plain reader fails on an unfinished store.
        for name, field in self._fields.items():
            sizes = layout.encode_sizes((self._rows, *(field.shape or ())))
            self._pending.append((layout.shape_key(name), sizes))
        self.commit()
        return {"rows": self._rows, "files": {self._name: sum_file(self._path)}, "details": {}}

    def close(self) -> None:
        self._environment.close()


@contextlib.contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except lmdb.Error as error:
        # LMDB reports a short write as an I/O error, which hides a full disk.
        free = shutil.disk_usage(path.parent).free
        raise OutputError(
            f"cannot write {path}: {error}. Its disk has {free:,} bytes free. "
            "Once that is mended, run the same command to continue."
        ) from error
