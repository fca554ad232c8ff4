"""The node that runs a window stage."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypedDict

from shardpipe.data.block import EMPTY, Block
from shardpipe.data.columns import Indices, offsets_of
from shardpipe.data.counts import Count
from shardpipe.engine.nodes.bookmarking import WindowBookmarks
from shardpipe.engine.nodes.grouping.steps import GroupingPass
from shardpipe.engine.nodes.input_buffer import (
    BlockBuffer,
    BufferState,
    InputBuffer,
    rows_left,
    sought,
)
from shardpipe.engine.protocols.bookmark import Bookmarked
from shardpipe.engine.protocols.consumer import Consumer
from shardpipe.engine.protocols.node import ENDLESS, Context, Node, State, Step, Steps
from shardpipe.engine.protocols.restart import Restart, Restartable
from shardpipe.engine.protocols.stage import BatchingStage, GroupingStage, StageContext, WindowStage


class _Midway(TypedDict, total=False):
    skip: int
    """After a bookmark, how many records of the coming output were delivered before."""
    sizes: list[int]
    """After a restart, those of the blocks into which the coming output is cut."""


class WindowState(_Midway):
    feed: BufferState | None
    memo: Any
    """What the stage noted at the end of the window before."""
    blocks: int
    """How many blocks the buffer's window has given. At 0, the buffer is still filling."""


class DrainedWindow(NamedTuple):
    """A window's output, cut into one or more blocks, each with its count."""

    outputs: list[tuple[Block, Count]]
    used: int
    memo: Any


def due_windows(
    buffer: InputBuffer[Any], stage: WindowStage, *, is_filled: bool = False
) -> Iterator[bool]:
    """Pull a step at a time, and say after each whether the buffer now makes a window."""
    while is_filled or not buffer.ended:
        if not is_filled:
            buffer.pull()
        is_filled = False
        yield buffer.rows >= (1 if buffer.ended else stage.window_rows)


def drain_window(
    label: str,
    stage: WindowStage,
    window: Block,
    blocks: int,
    memo: Any,
    last: bool,
    epoch: int,
    sizes: Sequence[int] = (),
) -> DrainedWindow:
    """Drain a window that came in so many `blocks`."""
    context = StageContext(label, stage.kind, epoch)
    with context.error_context(window.origins):
        output, used, memo = stage.drain(window, memo, last, context)
        if last and used != len(window):
            raise ValueError(f"it used {used} of its last {len(window)} records, not all")
    context.count.rows_in, context.count.rows_out = used, len(output)
    context.count.unsent = len(output)
    # As many blocks go out as came in, so that later stages still run in parallel.
    size = stage.block_rows or max(1, -(-len(output) // blocks))
    starts = itertools.accumulate(sizes[:-1]) if sizes else range(size, len(output), size)
    outputs = []
    for start, stop in itertools.pairwise(
        [0, *(x for x in starts if x < len(output)), len(output)]
    ):
        block = output.slice(start, stop)
        context.count.unsent -= len(block)
        outputs.append((block, context.flush()))
    return DrainedWindow(outputs, used, memo)


@dataclass(frozen=True)
class WindowNode(Node):
    upstream: Node
    stage_label: str
    stage: WindowStage

    @property
    def inputs(self) -> Sequence[Node]:
        return (self.upstream,)

    def operators(self) -> Sequence[tuple[str, Any]]:
        return ((self.stage_label, self.stage),)

    def input_context(self, context: Context) -> Context:
        seed = context.split_seed if self.stage.split_seed is None else self.stage.split_seed
        return context.for_input(split_seed=seed)

    def run(self, context: Context, state: State) -> Steps:
        if isinstance(self.stage, GroupingStage):
            below = self.input_context(context)
            return GroupingPass(self.stage_label, self.stage, self.upstream, below, state).steps()
        return self._windows(context, state)

    def _windows(self, context: Context, state: State) -> Steps:
        start: WindowState = state or {"feed": None, "memo": None, "blocks": 0}
        below = self.input_context(context)
        buffer = BlockBuffer(self.stage_label, self.upstream, below, start["feed"])
        with contextlib.closing(buffer):
            for is_due in due_windows(buffer, self.stage, is_filled=start["blocks"] > 0):
                if is_due:
                    start = yield from self._drain(buffer, start, context.epoch)
                else:
                    yield Step(EMPTY, {**start, "feed": buffer.state()}, buffer.counts())

    def _drain(
        self, buffer: InputBuffer[Block], start: WindowState, epoch: int
    ) -> Generator[Step, None, WindowState]:
        """Yield those steps of one window that follow `start`. Returns the state after it."""
        given, skip, stage = start["blocks"], start.get("skip", 0), self.stage
        blocks, before = buffer.blocks(buffer.rows), {**start, "feed": buffer.state()}
        window, came_in, sizes = Block.concat(blocks), len(blocks), start.get("sizes", ())
        del blocks
        outputs, used, memo = drain_window(
            self.stage_label, stage, window, came_in, start["memo"], buffer.ended, epoch, sizes
        )
        edges = offsets_of([len(block) for block, _ in outputs]).tolist()
        bookmarks, restarts = None, {}
        if edges[-1] and (inner := buffer.bookmarks()):
            starts = stage.starts(window, start["memo"], edges[-1])
            memos = start["memo"], memo
            bookmarks = WindowBookmarks(inner, memos, used, edges[-1], starts, buffer.ended)
        elif edges[-1] and not skip and (newest := buffer.restart()):
            restarts = _restarts(newest, stage.starts(window, start["memo"], edges[-1]), edges)
        del window
        buffer.use(used)
        counts, after = buffer.counts(), _state(buffer, memo, max(skip - edges[-1], 0))
        for number, (block, count) in enumerate(outputs[given:], given + 1):
            state: State = after if number == len(outputs) else {**before, "blocks": number}
            first = min(max(edges[number - 1], skip), edges[number])
            if bookmarks:
                state = Bookmarked(state, replace(bookmarks, first=first))
            elif number in restarts:
                state = Restartable(state, restarts[number])
            block = block.slice(first - edges[number - 1], len(block))
            yield Step(block, state, (*counts, count) if number == 1 else (count,))
        return after

    @property
    def can_seek(self) -> bool:
        return isinstance(self.stage, BatchingStage) and self.upstream.can_seek

    def items_left(self, context: Context, state: State) -> int | None:
        if state and state["blocks"]:
            return None
        rows = rows_left(self.upstream, context.for_input(), state and state["feed"])
        return rows if rows is None or rows == ENDLESS else self.stage.length(rows)

    def seek(self, context: Context, state: State, items: int) -> State:
        if state and state["blocks"]:
            return None
        rows = items * self.stage.window_rows
        feed = sought(self.upstream, context.for_input(), state and state["feed"], rows)
        return feed and {"feed": feed, "memo": None, "blocks": 0}

    def explain(self, consumer: Consumer) -> list[str]:
        where = "on the ordered stream" if consumer.is_whole else "one for each consumer"
        return [*self.upstream.explain(consumer), f"{self.stage_label}: a window, {where}"]

    def length(self) -> int | None:
        rows = self.upstream.length()
        return None if rows is None else self.stage.length(rows)

    @property
    def keeps_origins(self) -> bool:
        return self.stage.keeps_records and self.upstream.keeps_origins

    @property
    def shuffle_seed(self) -> int | None:
        return self.stage.split_seed


def _state(buffer: InputBuffer[Block], memo: Any, skip: int) -> WindowState:
    state: WindowState = {"feed": buffer.state(), "memo": memo, "blocks": 0}
    return {**state, "skip": skip} if skip else state


def _restarts(
    newest: Restart, starts: tuple[Indices, Indices] | None, edges: list[int]
) -> dict[int, Restart]:
    """By the number of the step, for those with an output that needs only the newest input."""
    if starts is None:
        return {}
    records, begun = starts
    earliest, restarts = int(records.searchsorted(newest.first)), {}
    for number, (start, stop) in enumerate(itertools.pairwise(edges), 1):
        if (first := max(start, earliest)) < stop:
            used = int(records[first]) - newest.first
            feed: BufferState = {"input": newest.state, "held": 0, "used": used, "ended": False}
            state: WindowState = {"feed": feed, "memo": int(begun[first]) or None, "blocks": 0}
            if later := edges[number + 1 :]:
                state["sizes"] = [b - a for a, b in itertools.pairwise([first, stop, *later])]
            restarts[number] = Restart(state, first - start)
    return restarts
