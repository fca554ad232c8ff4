"""Packing by concatenation: documents end to end, cut into rows of one length."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipe.data.block import Block
from shardpipe.data.columns import Columns, Indices, offsets_of
from shardpipe.data.runs import rows_under
from shardpipe.engine.protocols.stage import Drained, StageContext, WindowStage
from shardpipe.streams.stages.splitting import refuse_mixed_splits
from shardpipe.streams.stages.token_rows import IDS, LABELS, refuse_partial_masks, token_columns
from shardpipe.text.labels import has_target


@dataclass(frozen=True)
class Pack(WindowStage):
    """Row k is tokens `k * size` to `(k + 1) * size` of the stream.

    It has the origin of the document that it starts in, as one of that document's items.
    """

    size: int
    drop_last: bool = False

    name = "pack"

    def drain(self, window: Block, memo: Any, last: bool, context: StageContext) -> Drained:
        """The memo is how many tokens of the first document are in earlier rows."""
        refuse_mixed_splits(window)
        refuse_partial_masks(window)
        tokens = token_columns(window)
        documents = tokens[IDS].offsets
        start, total = memo or 0, int(documents[-1])
        stop = total if last and not self.drop_last else total - (total - start) % self.size
        firsts = np.arange(start, stop, self.size)
        edges = np.append(firsts, stop)
        packed = {name: tokens[name].recut(edges) for name in (IDS, LABELS) if name in tokens}
        parents = np.searchsorted(documents, firsts, "right") - 1
        origins = window.origins.items(parents, (firsts - documents[parents]) // self.size)
        members, shares = rows_under(documents, firsts, edges[1:])
        columns: Columns = {**packed}
        rows = Block(columns, origins.made_from(window.origins.take(members).grouped(shares)))
        if LABELS in packed:
            is_useful = has_target(packed[LABELS].values, packed[LABELS].offsets)
            rows = context.keep(rows, is_useful, "no_target", bad=False)
        if last:
            unread = np.flatnonzero((documents[:-1] >= stop) & (tokens[IDS].lengths > 0))
            context.drop(window.origins.take(unread), "drop_last", bad=False)
            context.note("dropped_tokens", total - stop)
            return Drained(rows, len(window))
        return Drained(rows, *self.foresee(len(window), tokens[IDS].lengths, memo))

    def starts(self, window: Block, memo: Any, outputs: int) -> tuple[Indices, Indices]:
        tokens = token_columns(window)
        documents, start = tokens[IDS].offsets, memo or 0
        firsts = np.arange(start, documents[-1], self.size)
        if LABELS in tokens:
            offsets = np.append(firsts, documents[-1]) - start
            firsts = firsts[has_target(tokens[LABELS].values[start:], offsets)]
        parents = np.searchsorted(documents, firsts[:outputs], "right") - 1
        return parents, firsts[:outputs] - documents[parents]

    def measure(self, block: Block) -> NDArray[Any]:
        lengths = token_columns(block)[IDS].lengths
        return lengths.astype(np.min_scalar_type(lengths.max()))

    def foresee(self, rows: int, measures: NDArray[Any], memo: int | None) -> tuple[int, int]:
        documents = offsets_of(measures.astype(np.int64, copy=False))
        stop = int(documents[-1] - (documents[-1] - (memo or 0)) % self.size)
        used = int(np.searchsorted(documents[1:], stop, "right"))
        return used, stop - int(documents[used])
