"""Per-record stages, fused into one pass over a block.

A stage may cut its output into several blocks, and each goes through the later stages before the
next is made. So a place in the pass is a mark for each stage, down to the one that goes on next.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from shardpipe.data.block import EMPTY, Block
from shardpipe.data.counts import Count, Counts
from shardpipe.engine.nodes.record_ids import with_ids
from shardpipe.engine.protocols.function_stage import Calls, FunctionStage, Mark
from shardpipe.engine.protocols.stage import RecordStage, StageContext
from shardpipe.engine.protocols.timing import charge_since, clock
from shardpipe.engine.workers.pool import Pool

Marks: TypeAlias = "list[Mark]"


class Output(NamedTuple):
    """A block with its counts, and the marks to go on from: none after the last."""

    block: Block
    counts: Counts
    marks: Marks


@dataclass(frozen=True)
class Chain:
    stages: tuple[tuple[str, RecordStage], ...] = ()
    id_field: str | None = None
    """The field that names records in the list of rejects, from the stage that makes it on."""

    def plus(self, label: str, stage: RecordStage) -> Chain:
        return Chain((*self.stages, (label, stage)), self.id_field)

    @property
    def labels(self) -> list[str]:
        return [label for label, _ in self.stages]

    @property
    def calls_functions(self) -> bool:
        return any(isinstance(stage, FunctionStage) for _, stage in self.stages)

    def length(self, rows: int | None) -> int | None:
        for _, stage in self.stages:
            rows = None if rows is None else stage.length(rows)
        return rows

    def run(
        self,
        block: Block,
        epoch: int,
        counts: Counts = (),
        marks: Marks | None = None,
        pool: Pool | None = None,
    ) -> Iterator[Output]:
        """One or more outputs, the first led by `counts`; or else those that follow `marks`.

        With a `pool`, its idle workers share the work.
        """
        counts, owes_output = ((), False) if marks else (counts, True)
        pending: list[Count] = []
        parts = _through(self.stages, block, epoch, marks or [], pool, self.id_field)
        with contextlib.closing(parts):
            for output, more, rest in parts:
                pending += more
                if output is not None:
                    yield Output(output, (*counts, *self._by_stage(pending)), rest)
                    counts, pending, owes_output = (), [], False
        if owes_output or any(count.is_news for count in pending):
            yield Output(EMPTY, (*counts, *self._by_stage(pending)), [])

    def _by_stage(self, counts: list[Count]) -> Iterable[Count]:
        """One count for each stage, so that each has its place in the report from the start."""
        if [count.stage for count in counts] == self.labels:
            return counts
        totals = {label: Count(label, stage.kind) for label, stage in self.stages}
        for count in counts:
            totals[count.stage].absorb(count)
        return totals.values()


class _Part(NamedTuple):
    """An output of one stage. The block is None where there are only counts."""

    block: Block | None
    counted: Count
    before: Mark
    after: Mark


_Parts: TypeAlias = Generator[tuple["Block | None", list[Count], Marks], None, None]


def _through(
    stages: Sequence[tuple[str, RecordStage]],
    block: Block | None,
    epoch: int,
    marks: Marks,
    pool: Pool | None,
    id_field: str | None,
) -> _Parts:
    block = block and with_ids(block, id_field)
    if not stages or block is None or not len(block):
        yield None if stages else block, [], []
        return
    (label, stage), later = stages[0], stages[1:]
    mark, deeper = marks[0] if marks else None, marks[1:]

    def finish(part: _Part) -> _Parts:
        resumed = deeper if part.before == mark else []
        counts = [] if resumed else [part.counted]
        for output, more, rest in _through(later, part.block, epoch, resumed, pool, id_field):
            here: Marks = [part.before, *rest] if rest else [part.after] if part.after else []
            yield output, counts + more, here
            counts = []

    job = _StageJob(label, stage, epoch)
    if pool is None or isinstance(stage, FunctionStage):
        parts = job((block, mark), pool)
    else:
        parts = pool.isolated((id(stage), epoch), job)((block, mark))
    with contextlib.closing(parts):
        for part in parts:
            if part.after and later and pool and isinstance(stage, FunctionStage):
                # The block has become many, so the later stages can take several at once.
                yield from pool.ordered(finish, (each for each in itertools.chain([part], parts)))
            else:
                yield from finish(part)


@dataclass(frozen=True)
class _StageJob:
    label: str
    stage: RecordStage
    epoch: int

    def __call__(
        self, task: tuple[Block, Mark], pool: Pool | None = None
    ) -> Generator[_Part, None, None]:
        (block, mark), started = task, clock()
        context = StageContext(self.label, self.stage.kind, self.epoch)
        with context.error_context(block.origins):
            if isinstance(self.stage, FunctionStage):
                parts = _called(self.stage, block, mark, context, pool)
            else:
                applied = _applied(self.stage, block, context)
                parts = (x for x in itertools.islice(applied, mark[1] if mark else 0, None))
            try:
                for part in parts:
                    part.counted.seconds += charge_since(started)
                    yield part
                    del part  # so that the next block can reuse its memory
                    started = clock()
            finally:
                parts.close()


def _called(
    stage: FunctionStage, block: Block, mark: Mark, context: StageContext, pool: Pool | None
) -> Generator[_Part, None, None]:
    with contextlib.closing(Calls(stage, block, context, pool)) as calls:
        for output, after in stage.apply_from(mark, block, calls, context):
            yield _part(block, output, context.flush(), mark, after)
            if (mark := after) is None:
                return
    yield _part(block, None, context.flush(), mark, None)


def _applied(stage: RecordStage, block: Block, context: StageContext) -> Iterator[_Part]:
    """Such a stage cannot seek, and only its next output tells that one was not the last."""
    mark, done = None, 0
    latest: tuple[Block, Count] | None = None
    for number, output in enumerate(stage.apply(block, context)):
        if latest is not None:
            yield _part(block, *latest, mark, mark := [done, number])
        latest = output, context.flush()
        done += len(output) + sum(len(dropped.origins) for dropped in latest[1].dropped)
        done = done if stage.one_to_one else len(block)
    rest = context.flush()
    if latest is not None:
        yield _part(block, *latest, mark, mark := [done, number + 1] if rest.is_news else None)
    if latest is None or rest.is_news:
        yield _part(block, None, rest, mark, None)


def _part(block: Block, output: Block | None, count: Count, before: Mark, after: Mark) -> _Part:
    count.rows_in = 0 if before else len(block)
    count.rows_out = 0 if output is None else len(output)
    count.begun = (len(block) - after[0] if after else 0) - (
        len(block) - before[0] if before else 0
    )
    return _Part(output, count, before, after)
