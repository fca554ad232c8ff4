"""Packing by best fit: whole documents share a row, and their boundaries are given."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipe import _native
from shardpipe.data.block import EMPTY, Block
from shardpipe.data.buffers import recycled_array
from shardpipe.data.columns import (
    Columns,
    Indices,
    Ragged,
    RowPlaces,
    counted_runs,
    joined_spans,
    offsets_of,
)
from shardpipe.data.runs import runs_from
from shardpipe.engine.protocols.stage import Drained, StageContext, WindowStage
from shardpipe.streams.stages.splitting import refuse_mixed_splits
from shardpipe.streams.stages.token_rows import (
    FILLS,
    IDS,
    LABELS,
    first_tokens,
    note_truncation,
    places,
    token_columns,
)
from shardpipe.text.labels import IGNORED, has_target

OVERLONG = ("split", "truncate")


@dataclass(frozen=True)
class PackDocuments(WindowStage):
    size: int
    pad_id: int = 0
    window: int = 1000
    overlong: str = "split"

    name = "pack_documents"

    @property
    def window_rows(self) -> int:
        return self.window

    def drain(self, window: Block, memo: Any, last: bool, context: StageContext) -> Drained:
        refuse_mixed_splits(window)
        used = len(window) if last else len(window) - len(window) % self.window
        runs = (window.slice(at, min(at + self.window, used)) for at in range(0, used, self.window))
        return Drained(Block.concat([self._pack(run, context) for run in runs]), used)

    def foresee(self, rows: int, measures: None, memo: None) -> tuple[int, None]:
        return rows - rows % self.window, None

    def _pack(self, documents: Block, context: StageContext) -> Block:
        pieces = self._pieces(documents, context)
        if not len(pieces):
            return EMPTY
        tokens = token_columns(pieces)
        rows = _native.best_fit(tokens[IDS].lengths, self.size)
        order, counts = np.argsort(rows, kind="stable"), np.bincount(rows)
        lengths = tokens[IDS].lengths[order]
        padding = self.size - np.add.reduceat(lengths, offsets_of(counts)[:-1])
        context.note("padding_tokens", int(padding.sum()))

        # A row is its documents and then its padding, which a model takes for one more document.
        ends = offsets_of(counts)[1:]
        sizes = np.insert(lengths, ends, padding)
        numbers = np.insert(places(counts), ends, FILLS["document_ids"])
        ids = self._padded(tokens[IDS]._places.of(order), ends, sizes, self.pad_id)
        if LABELS in tokens:
            labels = self._padded(tokens[LABELS]._places.of(order), ends, sizes, IGNORED)
        else:
            labels = recycled_array(ids.shape, _holding(ids.dtype, IGNORED))
            np.copyto(labels, ids, "unsafe")
            labels[runs_from(np.arange(1, len(counts) + 1) * self.size - padding, padding)] = (
                IGNORED
            )
        fields = {
            IDS: ids,
            LABELS: labels,
            "position_ids": counted_runs(np.zeros_like(sizes), sizes, 1, self.size),
            "document_ids": counted_runs(numbers, sizes, 0, self.size),
        }
        fields[LABELS][offsets_of(sizes)[:-1][numbers >= 0]] = IGNORED
        offsets = np.arange(len(counts) + 1) * self.size
        columns: Columns = {name: Ragged(values, offsets) for name, values in fields.items()}
        return Block(columns, pieces.origins.take(order).grouped(offsets_of(counts)))

    def _padded(self, pieces: RowPlaces, ends: Indices, sizes: Indices, fill: int) -> NDArray[Any]:
        """The pieces end to end, with `fill` after those at which rows end."""
        dtype = _holding(pieces.arrays[0].dtype, fill)
        arrays = [x.astype(dtype, copy=False) for x in pieces.arrays]
        which, starts = (
            np.insert(pieces.which, ends, len(arrays)),
            np.insert(pieces.starts, ends, 0),
        )
        return joined_spans(
            [*arrays, np.full(self.size, fill, dtype)], which, starts, starts + sizes
        )

    def _pieces(self, documents: Block, context: StageContext) -> Block:
        """The documents, or their parts, that each fit in a row and have something to learn."""
        tokens = {k: v for k, v in token_columns(documents).items() if k in (IDS, LABELS)}
        lengths, origins = tokens[IDS].lengths, documents.origins
        if self.overlong == "truncate":
            tokens = {name: first_tokens(rows, self.size) for name, rows in tokens.items()}
            note_truncation(context, lengths, tokens[IDS].lengths)
        elif overlong := int((lengths > self.size).sum()):
            context.note("split_documents", overlong)
            counts = np.maximum(-(-lengths // self.size), 1)
            parents, numbers = np.repeat(np.arange(len(counts)), counts), places(counts)
            starts = tokens[IDS].offsets[parents] + numbers * self.size
            offsets = np.append(starts, tokens[IDS].offsets[-1])
            tokens = {name: rows.recut(offsets) for name, rows in tokens.items()}
            origins = origins.items(parents, numbers).made_from(origins.take(parents))
        pieces = context.keep(Block({**tokens}, origins), tokens[IDS].lengths > 0, "empty")
        if LABELS not in tokens or not len(pieces):
            return pieces
        labels = token_columns(pieces)[LABELS]
        return context.keep(
            pieces, has_target(labels.values, labels.offsets), "no_target", bad=False
        )


def _holding(dtype: np.dtype[Any], fill: int) -> np.dtype[Any]:
    """The narrowest dtype that holds such values and the `fill`."""
    both = np.promote_types(dtype, np.min_scalar_type(fill))
    return both if both.kind in "iu" else np.dtype(np.int64)
