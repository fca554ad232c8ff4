"""Packing by best fit: whole documents share a row, and their boundaries are given."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from shardpipe import _native
from shardpipe.data.block import EMPTY, Block
from shardpipe.data.columns import Columns, Indices, Pieced, Ragged
from shardpipe.data.pieced import COUNTED, PiecedArray
from shardpipe.engine.protocols.stage import Drained, StageContext, WindowStage
from shardpipe.streams.stages.splitting import refuse_mixed_splits
from shardpipe.streams.stages.token_rows import (
    IDS,
    LABELS,
    first_tokens,
    note_truncation,
    places,
    refuse_partial_masks,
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
        ids = tokens[IDS]
        # A row is its documents and then its padding, which a model takes for one more document.
        order, shares, parts, sizes, numbers = _native.best_fit(ids.lengths, self.size)
        context.note("padding_tokens", (len(shares) - 1) * self.size - int(ids.offsets[-1]))
        fields = {
            IDS: _padded(ids, parts, sizes, self.pad_id),
            LABELS: _padded(tokens.get(LABELS, ids), parts, sizes, IGNORED, head=IGNORED),
            "position_ids": PiecedArray.counted(
                np.zeros(len(sizes), np.int64), sizes, 1, self.size
            ),
            "document_ids": PiecedArray.counted(numbers, sizes, 0, self.size),
        }
        offsets = np.arange(0, len(shares) * self.size, self.size)
        columns: Columns = {name: Pieced(array, offsets) for name, array in fields.items()}
        return Block(columns, pieces.origins.take(order).grouped(shares))

    def _pieces(self, documents: Block, context: StageContext) -> Block:
        """The documents, or their parts, that each fit in a row and have something to learn."""
        refuse_partial_masks(documents)
        tokens = {k: v for k, v in token_columns(documents).items() if k in (IDS, LABELS)}
        lengths, origins = tokens[IDS].lengths, documents.origins
        if self.overlong == "truncate":
            tokens = {name: first_tokens(rows, self.size) for name, rows in tokens.items()}
            note_truncation(context, lengths, tokens[IDS].lengths)
        elif overlong := int((lengths > self.size).sum()):
            context.note("split_documents", overlong)
            counts = np.maximum(-(-lengths // self.size), 1)
            parents, numbers = np.repeat(np.arange(len(counts)), counts), places(counts)
            skipped = numbers * self.size
            sizes = np.minimum(lengths[parents] - skipped, self.size)
            tokens = {name: rows.parts(parents, skipped, sizes) for name, rows in tokens.items()}
            origins = origins.items(parents, numbers).made_from(origins.take(parents))
        pieces = context.keep(Block({**tokens}, origins), tokens[IDS].lengths > 0, "empty")
        if LABELS not in tokens or not len(pieces):
            return pieces
        labels = token_columns(pieces)[LABELS]
        return context.keep(
            pieces, has_target(labels.values, labels.offsets), "no_target", bad=False
        )


def _padded(
    rows: Ragged, parts: Indices, sizes: Indices, fill: int, head: int | None = None
) -> PiecedArray:
    """Some rows end to end. A part that is -1 is padding of `fill`."""
    arrays, which, starts = rows._places
    which, firsts = np.append(which, COUNTED)[parts], np.append(starts, fill)[parts]
    return PiecedArray(_holding(arrays[0].dtype, fill), arrays, which, firsts, sizes, head=head)


def _holding(dtype: np.dtype[Any], fill: int) -> np.dtype[Any]:
    """The narrowest dtype that holds such values and the `fill`."""
    both = np.promote_types(dtype, np.min_scalar_type(fill))
    return both if both.kind in "iu" else np.dtype(np.int64)
