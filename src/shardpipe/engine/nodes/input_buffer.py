"""A node's output, taken record by record, with a position that is exact to the record."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, Generic, Protocol, TypedDict, TypeVar

from shardpipe.data.block import Block
from shardpipe.data.counts import Count, Counts
from shardpipe.engine.nodes.bookmarking import HeldBookmarks
from shardpipe.engine.protocols.bookmark import Bookmarks, bookmarks_of
from shardpipe.engine.protocols.node import ENDLESS, Context, Node, State
from shardpipe.engine.protocols.restart import Restart, restart_of


class _Sliceable(Protocol):
    def __len__(self) -> int: ...

    def slice(self, start: int, stop: int) -> Any: ...


Rows = TypeVar("Rows", bound=_Sliceable)


class BufferState(TypedDict):
    input: State
    """The input's state before the oldest block that is not used up."""
    held: int
    """How many steps were pulled from there."""
    used: int
    """How many records of the oldest block were used."""
    ended: bool


class InputBuffer(Generic[Rows]):
    """Holds the blocks that were pulled and are not used up, for the stage `label`.

    Its state holds no records: a restored buffer pulls those blocks again, without counting them
    again. On a cluster, its blocks are references to blocks that the workers have.
    """

    def __init__(
        self,
        label: str,
        run: Callable[[State], Generator[tuple[Rows, State, Counts], None, None]],
        state: BufferState | None = None,
    ) -> None:
        start = state or {"input": None, "held": 0, "used": 0, "ended": False}
        self._label, self._steps = label, run(start["input"])
        self._latest = start["input"]
        self._held: deque[tuple[State, Rows]] = deque()
        self._counts: list[Count] = []
        self._used = start["used"]
        self.rows = -self._used
        """The number of records held and not used."""
        self.ended = False
        self._state: BufferState | None = None
        try:
            for _ in range(start["held"]):
                self.pull()
        except BaseException:
            self.close()
            raise
        self.use(0)  # a bookmark may lie at the end of its block
        self._counts.clear()
        self._counted_rows = self.rows
        self.ended, self._state = start["ended"], None

    def pull(self) -> None:
        """Take one more step of the input, or learn that it has ended."""
        self._state = None
        if self.ended or (step := next(self._steps, None)) is None:
            self.ended = True
            return
        block, state, counts = step
        if self._held or len(block):
            self._held.append((self._latest, block))
        self._latest = state
        self.rows += len(block)
        if self.rows <= 0:  # a restart's block may have become shorter, under `allow_changes`
            self.use(0)
        self._counts.extend(counts)

    def blocks(self, rows: int) -> list[Rows]:
        """The non-empty blocks that make up the first `rows` unused records."""
        parts, start = [], self._used
        for _, block in self._held:
            if not rows:
                break
            if len(block):
                parts.append(block.slice(start, min(start + rows, len(block))))
                rows, start = rows - len(parts[-1]), 0
        return parts

    @property
    def latest(self) -> State:
        """The input's state after the last step that was pulled."""
        return self._latest

    def bookmarks(self) -> Bookmarks | None:
        """Those of the unused records, if each of their blocks came with some."""
        parts, start = [], self._used
        states = [*(before for before, _ in self._held), self._latest]
        for (_, block), after in zip(self._held, states[1:], strict=True):
            if len(block) > start:
                if (inner := bookmarks_of(after)) is None:
                    return None
                parts.append((inner, start, len(block)))
            start = 0
        return HeldBookmarks(parts) if parts else None

    def restart(self) -> Restart | None:
        """The input's last state that gives records of the newest block, if it spares any work.

        Its `first` counts from the first unused record, and is below 0 if it gives used ones.
        """
        inner = restart_of(self._latest)
        if self.ended or (inner is None and len(self._held) < 2):
            return None
        before, block = self._held[-1]
        state, first = inner or (before, 0)
        return Restart(state, self.rows - len(block) + first)

    def use(self, rows: int) -> None:
        self._state = None
        self.rows -= rows
        self._used += rows
        while self._held and self._used >= len(self._held[0][1]):
            self._used -= len(self._held.popleft()[1])

    def counts(self) -> Counts:
        """What was counted since the last call, upstream and here."""
        counts, self._counts = self._counts, []
        change, self._counted_rows = self.rows - self._counted_rows, self.rows
        return (*counts, Count(self._label, "window", waiting=change))

    def state(self) -> BufferState:
        if self._state is None:
            oldest = self._held[0][0] if self._held else self._latest
            held = len(self._held)
            self._state = {"input": oldest, "held": held, "used": self._used, "ended": self.ended}
        return self._state

    def close(self) -> None:
        self._steps.close()


class BlockBuffer(InputBuffer[Block]):
    def __init__(self, label: str, node: Node, context: Context, state: BufferState | None) -> None:
        super().__init__(label, partial(node.run, context), state)

    def take(self, rows: int) -> Block:
        block = Block.concat(self.blocks(rows))
        self.use(rows)
        return block


def rows_left(node: Node, context: Context, state: BufferState | None) -> int | None:
    """How many records a buffer over a node that can seek has yet to give."""
    rows = node.items_left(context, state and state["input"])
    return rows if rows is None or rows == ENDLESS or state is None else rows - state["used"]


def sought(
    node: Node, context: Context, state: BufferState | None, rows: int
) -> BufferState | None:
    """The state of such a buffer so many records on; None if only running can tell."""
    before, used = (state["input"], state["used"]) if state else (None, 0)
    if (after := node.seek(context, before, used + rows)) is None:
        return None
    return {"input": after, "held": 0, "used": 0, "ended": False}
