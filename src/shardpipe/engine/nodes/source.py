"""The node that reads a source, with the per-record stages that follow it."""

from __future__ import annotations

import json
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple, TypedDict

import numpy as np

from shardpipe.data.block import Block
from shardpipe.data.counts import Count
from shardpipe.data.origins import Anchor
from shardpipe.engine.identity.inputs import anchor_of
from shardpipe.engine.nodes.chain import Chain, Marks, Output
from shardpipe.engine.protocols.bundles import Bundle, bundle_at
from shardpipe.engine.protocols.consumer import Consumer, SplitSlice
from shardpipe.engine.protocols.node import Context, Node, State, Step, Steps
from shardpipe.engine.protocols.source import LongPiece, Source, piece_parts
from shardpipe.engine.protocols.stage import RecordStage, StageContext
from shardpipe.engine.protocols.timing import charge_since, clock
from shardpipe.engine.workers.pool import Pool
from shardpipe.engine.workers.shared_work import ALONE, Subscription

_SPLIT_ORDER = 2**32  # keeps this stream of random numbers apart from those of windows


class _Shortcut(TypedDict, total=False):
    marks: Marks
    """Where the stages go on in the piece. Without it, they make the earlier blocks again."""
    numbered: int
    """Where consumers share the output of a piece, the number of its next record."""


class SourceState(_Shortcut):
    portion: int
    """Which of this consumer's slices of splits is being read."""
    piece: int
    blocks: int
    """How many blocks that piece has given."""


def split_order(splits: int, context: Context) -> Sequence[int]:
    if context.split_seed is None:
        return range(splits)
    rng = np.random.default_rng([context.split_seed, context.epoch, _SPLIT_ORDER])
    order: list[int] = rng.permutation(splits).tolist()
    return order


def _subscription(context: Context, order: Sequence[int], own: SplitSlice) -> Subscription:
    def has_slice(lane: Consumer) -> bool:
        # Only the splits that are left over after dealing whole ones are shared.
        left_over = order[len(order) - len(order) % lane.world :]
        return any(each.split == own.split for each in lane.slices(left_over))

    key = context.address, own.split
    return context.runner.subscription(key, context.consumer, has_slice) if own.strides else ALONE


class _Listing:
    """A source's splits, which may cost a read of every file, for all lanes of a process."""

    def __init__(self, source: Source) -> None:
        self._listed, self._lock = cache(source.splits), threading.Lock()

    def splits(self) -> Sequence[Any]:
        with self._lock:
            return self._listed()

    def close(self) -> None:
        self._listed.cache_clear()


class PieceTask(NamedTuple):
    piece: Any
    split_slice: SplitSlice
    start: SourceState
    shared: Subscription = ALONE
    """Other lanes of this process may have a slice of the same piece."""
    seconds: float = 0.0
    """What it took to cut the piece, which for a compressed file or an iterator is most work."""


@dataclass(frozen=True)
class PieceJob:
    """Loads a piece and runs the stages on it."""

    label: str
    load: Callable[[Any, StageContext], Block]
    chain: Chain
    epoch: int
    whole_pieces: bool = False
    anchor: Anchor | None = None
    only_counts_blocks: bool = False
    """Give the states that version 1 gave, so that a stored one can be recognised."""

    def __call__(self, task: PieceTask, pool: Pool | None = None) -> Steps:
        start = task.start
        given = start["blocks"] if "marks" in start else 0
        for blocks, (output, numbered) in enumerate(self._outputs(task, pool), given + 1):
            state: SourceState = {"portion": start["portion"], "piece": start["piece"], "blocks": 0}
            if self.only_counts_blocks or isinstance(task.piece, LongPiece):
                state["blocks"] = blocks
            elif output.marks:
                state |= {"blocks": blocks, "marks": output.marks, "numbered": numbered}
            elif isinstance(task.piece, Bundle):
                state["portion"] += len(task.piece.pieces)
            else:
                state["piece"] += 1
            if blocks > start["blocks"]:
                yield Step(output.block, state, output.counts)

    def _outputs(self, task: PieceTask, pool: Pool | None) -> Iterator[tuple[Output, int]]:
        split_slice, start = task.split_slice, task.start
        first = split_slice.split + start["piece"]
        load = self.loaded if pool is None else pool.isolated((id(self), "load"), self.loaded)
        parts = task.shared.values(partial(load, task.piece))
        for number, (block, count) in enumerate(parts):
            # A piece with few records, such as one path, is shared by what the stages make of it.
            has_many = len(block) > 1 or isinstance(task.piece, LongPiece)
            shares_input = has_many and not self.whole_pieces
            if split_slice.strides and shares_input:
                owned = split_slice.owns(first, len(block))
                first += len(block)
                block = block.where(owned)
                if not split_slice.reports:
                    seconds = count.seconds if task.shared is ALONE else 0.0
                    count = Count(count.stage, count.kind, seconds=seconds)
            count.seconds += 0.0 if number else task.seconds
            count.rows_out = len(block)
            count.rows_in = len(block) + sum(len(dropped.origins) for dropped in count.dropped)
            first = start.get("numbered", first)
            marks = start.get("marks")
            shared = ALONE if shares_input else task.shared.part(number, json.dumps(marks))
            stages = partial(self.chain.run, block, self.epoch, (count,), marks, pool)
            for output in shared.values(stages):
                if split_slice.strides and not shares_input:
                    kept = output.block.where(split_slice.owns(first, len(output.block)))
                    first += len(output.block)
                    counts = output.counts if split_slice.reports else ()
                    output = Output(kept, counts, output.marks)
                yield output, first

    def loaded(self, piece: Any) -> Generator[tuple[Block, Count], None, None]:
        context = StageContext(self.label, "source", self.epoch)
        if isinstance(piece, Bundle):
            blocks = (block for each in piece.pieces for block in self._parts(each, context))
            yield self._anchored(Block.concat(list(blocks))), context.flush()
            return
        for block in self._parts(piece, context):
            yield self._anchored(block), context.flush()
            del block  # so that the next part can reuse its memory

    def _parts(self, piece: Any, context: StageContext) -> Iterator[Block]:
        with context.error_context(_Brief(piece)):
            for part in piece_parts(piece):
                started = time.perf_counter()
                block = self.load(part, context)
                context.count.seconds += time.perf_counter() - started
                yield block
                del block

    def _anchored(self, block: Block) -> Block:
        is_needed = self.anchor and len(block)
        return Block(block.data, block.origins.anchored(self.anchor)) if is_needed else block


@dataclass(frozen=True)
class _Brief:
    """Shows a piece or split in an error, without paying for it before."""

    value: Any

    def __str__(self) -> str:
        return f"{self.value!s:.200}"


@dataclass(frozen=True)
class SourceNode(Node):
    source: Source
    chain: Chain = Chain()  # noqa: RUF009

    def operators(self) -> Sequence[tuple[str, Any]]:
        return ((self.source.name, self.source), *self.chain.stages)

    def fused_with(self, label: str, stage: RecordStage) -> Node:
        return replace(self, chain=self.chain.plus(label, stage))

    def anchor(self, context: Context) -> Anchor | None:
        return None if context.began_in_version_1 else anchor_of(self.source)

    def job(self, epoch: int, anchor: Anchor | None, *, whole_pieces: bool = False) -> PieceJob:
        return PieceJob(self.source.name, self.source.load, self.chain, epoch, whole_pieces, anchor)

    def run(self, context: Context, state: State) -> Steps:
        job = self.job(context.epoch, self.anchor(context), whole_pieces=context.whole_pieces)
        job = replace(job, only_counts_blocks=context.began_in_version_1)
        start: SourceState = state or {"portion": 0, "piece": 0, "blocks": 0}
        shared = context.runner.subscription((context.address, "splits"), context.consumer)
        with shared.resource(partial(_Listing, self.source)) as listing:
            splits = listing.splits()
            slices = context.consumer.slices(order := split_order(len(splits), context))
            tasks = self._tasks(splits, order, slices, context, start)
            calls = self.chain.calls_functions
            yield from context.runner.map_stages(job, tasks, context.room, calls, len(slices))

    def run_split(self, split: Any, number: int, epoch: int, anchor: Anchor | None) -> Steps:
        """The steps of one whole split, which is `number` among the source's."""
        job = self.job(epoch, anchor)
        with StageContext(self.source.name, "source", epoch).error_context(_Brief(split)):
            for piece_number, piece in enumerate(self.source.pieces(split)):
                start: SourceState = {"portion": number, "piece": piece_number, "blocks": 0}
                yield from job(PieceTask(piece, SplitSlice(number), start))

    def _tasks(
        self,
        splits: Sequence[Any],
        order: Sequence[int],
        slices: list[SplitSlice],
        context: Context,
        start: SourceState,
    ) -> Generator[PieceTask, None, None]:
        reader, started = StageContext(self.source.name, "source", context.epoch), clock()
        while (number := start["portion"]) < len(slices):
            context.runner.progress[context.address] = number / len(slices)
            split_slice = slices[number]
            with reader.error_context(_Brief(split := splits[split_slice.split])):
                may_bundle = not (start["piece"] or context.began_in_version_1)
                if may_bundle and (bundle := bundle_at(self.source, splits, slices, number)):
                    yield PieceTask(bundle, split_slice, start, ALONE, charge_since(started))
                    started = clock()
                    start = {"portion": number + len(bundle.pieces), "piece": 0, "blocks": 0}
                    continue
                shared = _subscription(context, order, split_slice)
                for piece in shared.values(partial(self.source.pieces, split), start["piece"]):
                    part = shared.part(start["piece"])
                    yield PieceTask(piece, split_slice, start, part, charge_since(started))
                    started = clock()
                    start = {"portion": number, "piece": start["piece"] + 1, "blocks": 0}
            start = {"portion": number + 1, "piece": 0, "blocks": 0}
        context.runner.progress[context.address] = 1.0

    def explain(self, consumer: Consumer) -> list[str]:
        splits = len(self.source.splits())
        stages = " > ".join([self.source.name, *self.chain.labels])
        lines = [f"{stages}: fused, in parallel over {splits} split{'s' * (splits != 1)}"]
        if shared := sum(bool(each.strides) for each in consumer.slices(range(splits))):
            lines.append(f"  repeats: a consumer shares {shared} of its splits, and all read those")
        if not self.source.seekable:
            lines.append("  repeats: this source cannot seek, so a resume replays its split")
        return lines

    def length(self) -> int | None:
        return self.chain.length(self.source.length())

    @property
    def keeps_origins(self) -> bool:
        return True
