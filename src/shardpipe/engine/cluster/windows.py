"""Window stages. The driver foresees where each window starts, so workers drain many at once."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shardpipe.data.block import Block
from shardpipe.engine.cluster.driver import Driver
from shardpipe.engine.cluster.passes import Entries
from shardpipe.engine.cluster.staged import BlockStore, Staged
from shardpipe.engine.cluster.steps import FusedStages, StagedStep, StagedSteps
from shardpipe.engine.nodes.input_buffer import InputBuffer
from shardpipe.engine.nodes.window import WindowNode, drain_window, due_windows
from shardpipe.engine.protocols.stage import StageContext, WindowStage


class _Window(NamedTuple):
    blocks: list[Staged]
    memo: Any
    foreseen: tuple[int, Any] | None
    """The records that it uses and the next memo; None for the last window."""


@dataclass(frozen=True)
class _DrainJob:
    label: str
    stage: WindowStage
    fused: FusedStages

    def __call__(self, item: _Window, store: BlockStore) -> Iterator[StagedStep]:
        blocks, epoch = [store.load(staged) for staged in item.blocks], self.fused.epoch
        window = Block.concat(blocks)
        outputs, used, memo = drain_window(
            self.label, self.stage, window, len(blocks), item.memo, not item.foreseen, epoch
        )
        if item.foreseen and (used, memo) != item.foreseen:
            error = ValueError(
                f"its used and memo are {used, memo}, where {item.foreseen} were due"
            )
            context = StageContext(self.label, self.stage.kind, epoch)
            raise context.failure(error, window.origins)
        for block, count in outputs:
            is_stored = block is blocks[0] and not self.fused.weighs
            yield from self.fused.steps(
                block, (count,), store, item.blocks[0] if is_stored else None
            )


@dataclass(frozen=True)
class _Measured:
    """A staged block, with what its window's stage measured of each record."""

    block: Staged | None
    measures: Any

    def __len__(self) -> int:
        return 0 if self.block is None else len(self.block)

    def slice(self, start: int, stop: int) -> _Measured:
        measures = None if self.measures is None else self.measures[start:stop]
        return _Measured(self.block and self.block.slice(start, stop), measures)


def drained(
    driver: Driver, node: WindowNode, steps: StagedSteps, address: str, fused: FusedStages
) -> StagedSteps:
    job = _DrainJob(node.stage_label, node.stage, fused)
    return fused.joined(driver.run(job, _windows(node, steps), log=address))


def _windows(node: WindowNode, steps: StagedSteps) -> Entries:
    buffer = InputBuffer(
        node.stage_label,
        lambda _: ((_Measured(x.block, x.measures), None, x.counts) for x in steps),
    )
    memo = None
    with contextlib.closing(steps):
        for is_due in due_windows(buffer, node.stage):
            window = None
            if is_due:
                held = buffer.blocks(buffer.rows)
                foreseen = None if buffer.ended else _foresee(node.stage, held, memo)
                window = _Window([x.block for x in held if x.block], memo, foreseen)
                used, memo = foreseen or (buffer.rows, None)
                buffer.use(used)
            yield buffer.counts(), window


def _foresee(stage: WindowStage, held: list[_Measured], memo: Any) -> tuple[int, Any]:
    measures = None if held[0].measures is None else np.concatenate([x.measures for x in held])
    return stage.foresee(sum(map(len, held)), measures, memo)
