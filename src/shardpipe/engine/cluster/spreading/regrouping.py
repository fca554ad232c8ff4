"""A window that only cuts blocks to a size. The driver cuts them, so each can be a task."""

from __future__ import annotations

import contextlib
from collections.abc import Generator

from shardpipe.data.block import Block
from shardpipe.data.counts import Counts
from shardpipe.engine.cluster.spreading.gathering import (
    RowQueue,
    ScatteredStep,
    ScatteredSteps,
    placeholders,
)
from shardpipe.engine.cluster.staged import Staged
from shardpipe.engine.nodes.input_buffer import InputBuffer
from shardpipe.engine.nodes.window import WindowNode, drain_window, due_windows


def regrouped(node: WindowNode, steps: ScatteredSteps, epoch: int) -> ScatteredSteps:
    rows: RowQueue[Staged] = RowQueue()

    def pull(_: object) -> Generator[tuple[Block, None, Counts], None, None]:
        for parts, counts in steps:
            rows.parts += parts
            yield placeholders(sum(map(len, parts))), None, counts

    buffer = InputBuffer(node.stage_label, pull)
    with contextlib.closing(steps):
        for is_due in due_windows(buffer, node.stage):
            if not is_due:
                yield ScatteredStep([], buffer.counts())
                continue
            blocks = buffer.blocks(buffer.rows)
            window = Block.concat(blocks)
            outputs, used, _ = drain_window(
                node.stage_label, node.stage, window, len(blocks), None, buffer.ended, epoch
            )
            buffer.use(used)
            counts = buffer.counts()
            for block, count in outputs:
                yield ScatteredStep(rows.take(len(block)), (*counts, count))
                counts = ()
