"""Windows of a length chosen at read time, over the rows of token shards end to end."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from shardpipe.data.columns import Columns, Indices, Pieced
from shardpipe.data.fields import Field
from shardpipe.data.origins import Origins
from shardpipe.data.pieced import PiecedArray
from shardpipe.engine.protocols.indexed_rows import Locality
from shardpipe.errors import UsageError
from shardpipe.formats.reader import Reader
from shardpipe.formats.tokens.shards import Spans, TokenShards, record_bytes
from shardpipe.storage.folder import Folder


class TokenWindows(Reader):
    """What `TokenReader.windows` returns. Window i begins at token `i * length`.

    Attributes:
        left_out: the tokens after the last whole window, which no window holds.
    """

    format = "tokens"
    has_narrow_rows = True

    def __init__(
        self, rows: Reader, shards: TokenShards, length: int, boundaries: bool, extra_token: bool
    ) -> None:
        # A view: the rows' reader has found and checked the dataset already.
        self.folder, self.manifest = rows.folder, rows.manifest
        self._rows, self._shards = rows, shards
        self.length, self._boundaries, self._width = length, boundaries, length + extra_token
        self._refuse_unfit_layout()
        tokens = int(shards.token_edges[-1])
        self._count = max(tokens - extra_token, 0) // length
        self.left_out = tokens - (self._count * length + extra_token if self._count else 0)
        self._shard_edges = np.minimum(-(-shards.token_edges // length), self._count)
        self._copied = [name for name in rows.fields if name in ("input_ids", "labels")]
        if not self._copied:
            raise UsageError("windows are cut from input_ids, so add that field to columns=")
        names = (*self._copied, *(("position_ids", "document_ids") * boundaries))
        self.fields = dict.fromkeys(names, Field("array", "int64", (self._width,)))

    def _refuse_unfit_layout(self) -> None:
        stored = set(self._shards.encoding.run_fields)
        if "attention_mask" in stored:
            problem = "has padded rows, so windows would hold padding"
        elif (
            self._boundaries
            and self._shards.encoding.layout == "packed"
            and not stored & {"position_ids", "document_ids"}
        ):
            problem = "was packed without its document boundaries"
        else:
            return
        raise UsageError(f"{self.location} {problem}. Convert it with --layout documents.")

    @classmethod
    def detect(cls, folder: Folder) -> bool:
        return False

    def __len__(self) -> int:
        return self._count

    def take(self, indices: Indices) -> Columns:
        spans = self._shards.spans_of_tokens(indices * self.length, self._width)
        offsets = np.arange(len(indices) + 1) * self._width
        columns = self._shards.columns(spans, offsets, self._copied)
        if self._boundaries:
            firsts = np.union1d(self._document_starts(spans), offsets[:-1])
            sizes = np.diff(firsts, append=offsets[-1])
            numbers = np.arange(len(firsts)) - np.searchsorted(
                firsts, firsts - firsts % self._width
            )
            positions = PiecedArray.counted(np.zeros_like(sizes), sizes, 1, self._width)
            documents = PiecedArray.counted(numbers, sizes, 0, self._width)
            columns["position_ids"] = Pieced(positions, offsets)
            columns["document_ids"] = Pieced(documents, offsets)
        return columns

    def _document_starts(self, spans: Spans) -> Indices:
        stored = self._shards.encoding.run_fields
        if "position_ids" in stored:
            return self._shards.zeros(spans, lambda index: index.runs["position_ids"])
        starts = self._shards.zeros(spans, lambda index: index.row_runs)
        if "document_ids" not in stored:
            return starts
        documents = self._shards.run_values(spans, "document_ids")
        return np.append(starts, np.flatnonzero(documents[1:] != documents[:-1]) + 1)

    def origins_of(self, indices: Indices) -> Origins:
        rows, offsets = self._shards.rows_of_tokens(indices * self.length, self._width)
        return self._rows.origins_of(rows).grouped(offsets)

    @cached_property
    def row_bytes(self) -> int:
        return record_bytes(self._width, len(self.fields))

    def locality(self) -> Locality | None:
        return self._locality

    @cached_property
    def _locality(self) -> Locality | None:
        return self._shards.locality(self._shard_edges)

    def prefetch(self, indices: Indices) -> None:
        self._shards.prefetch(self._shard_edges, indices, self._copied)

    def view_settings(self) -> dict[str, Any]:
        windows = (self.length, self._width, self._boundaries)
        return {**self._rows.chosen_settings(), "windows": windows}

    def _meanings(self) -> dict[str, tuple[str, object]]:
        return {name: x for name, x in self._rows._meanings().items() if name in self.fields}

    def close(self) -> None:
        self._rows.close()

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, {self.left_out:,} trailing tokens left out)"
