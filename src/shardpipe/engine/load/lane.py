"""One lane of an epoch, item by item."""

from __future__ import annotations

import atexit
import contextlib
import itertools
import operator
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from shardpipe.data.block import EMPTY, Block
from shardpipe.data.counts import Count, Counts
from shardpipe.engine.load.position import ENDED, RUNNING, LanePosition
from shardpipe.engine.load.resizing import state_after_earlier_items
from shardpipe.engine.nodes.mix.state import with_ends_of
from shardpipe.engine.protocols.bookmark import Bookmarks, bookmarks_of
from shardpipe.engine.protocols.node import Context, Node, Step, Steps
from shardpipe.engine.protocols.restart import restart_of
from shardpipe.engine.workers.nesting import reading_inside_engine

NOTHING: Any = object()
"""In place of an item, where there is none."""

_BLOCKS_AHEAD = 8

_running: weakref.WeakSet[Steps] = weakref.WeakSet()


@atexit.register
def _close_running() -> None:
    # Closed any later, a generator finds its module's globals gone and prints a traceback.
    for steps in list(_running):
        with contextlib.suppress(ValueError):  # another thread is running it
            steps.close()


class Lane:
    """Runs the graph and `prepare`, ahead on the runner's pool if it has one.

    Its position costs nothing an item. Counts belong to the first item of their step, so that
    they are counted once however the items are divided between passes and ranks. Time belongs to
    whoever spent it.
    """

    def __init__(
        self,
        graph: Node,
        context: Context,
        start: LanePosition,
        prepare: Callable[[Block], Block] | None = None,
    ) -> None:
        self._graph, self._start, self._waits = graph, start, context.runner.waits
        self._steps = _steps(graph, context, start, prepare)
        if pool := context.runner.pool:
            only_task = ((steps,) for steps in [self._steps])
            self._steps = pool.ordered(
                operator.itemgetter(0), only_task, most_results=_BLOCKS_AHEAD
            )
        _running.add(self._steps)
        self._before = self._after = start.state
        self._size, self._loaded = 0, -start.taken
        self._rest: Iterator[Any] = iter(())
        self._has_ended = False
        self._counts: Counts = ()
        self._times: dict[str, Count] = {}
        """What each stage spent on steps that another pass or rank counts."""
        self._latest: tuple[Bookmarks | None, int] | None = None
        """The bookmarks and the size of the last block that had items."""

    @property
    def passed(self) -> int:
        """How many items after its start are behind it."""
        return self._loaded - operator.length_hint(self._rest)

    def position(self) -> LanePosition:
        is_unresolved = self._start.earlier and self._after is self._start.state
        if self.passed < 0 or self._start.phase == ENDED or is_unresolved:
            return self._start
        phase, left = self._start.phase, operator.length_hint(self._rest)
        bookmark = self._start.bookmark
        if self._latest and phase == RUNNING:
            bookmarks, size = self._latest
            bookmark = bookmarks and bookmarks(size - left, 0)
            if bookmark and self._has_ended:
                bookmark = bookmark.nested(partial(with_ends_of, self._after))
        if (restart := restart_of(self._after)) and self._size - left > restart.first:
            taken = self._size - left - restart.first
            return LanePosition(restart.state, taken, phase, bookmark=bookmark)
        if not left:
            return LanePosition(self._after, 0, phase, bookmark=bookmark)
        if (state := self._graph.state_before(self._after, left)) is not None:
            return LanePosition(state, 0, phase)
        return LanePosition(self._before, self._size - left, phase, bookmark=bookmark)

    def items(self, account: Callable[[Counts], None]) -> Iterator[Any]:
        """All that are left. No Python code runs for an item."""
        return itertools.chain.from_iterable(self._blocks(account))

    def _blocks(self, account: Callable[[Counts], None]) -> Iterator[Iterator[Any]]:
        self._skip_to(0)
        account(self.take_counts())
        while True:
            yield self._rest
            if not self._load():
                return
            account(self.take_counts())

    def item(self, number: int) -> Any:
        """The item with this number from its start, or `NOTHING`. Numbers must go up."""
        self._skip_to(number)
        while (item := next(self._rest, NOTHING)) is NOTHING and self._load():
            pass
        return item

    def loaded_item(self) -> Any:
        """The item after the latest, or `NOTHING` if that one ended its block."""
        return next(self._rest, NOTHING)

    def take_counts(self) -> Counts:
        """The counts that go with the latest item, or with the lane's end."""
        counts, self._counts = self._counts, ()
        if self._times:
            counts, self._times = (*self._times.values(), *counts), {}
        return counts

    def _skip_to(self, number: int) -> None:
        while (gap := number - self.passed) > 0:
            if operator.length_hint(self._rest):
                next(itertools.islice(self._rest, gap, gap), None)
            elif not self._load(unwanted=gap):
                return
            for count in self._counts:
                spent = self._times.setdefault(count.stage, Count(count.stage, count.kind))
                spent.seconds += count.seconds
            self._counts = ()

    def _load(self, unwanted: int = 0) -> bool:
        """Go on to the next step. One with no more than `unwanted` items is passed over."""
        self._rest = iter(())  # so that the next block can reuse the memory of this one
        with self._waits, reading_inside_engine():
            step = next(self._steps, None)
        if step is None:
            self._has_ended = True
            return False
        block, after, counts = step
        self._before, self._after, self._size = self._after, after, len(block)
        self._loaded += len(block)
        if len(block):
            self._latest = bookmarks_of(after), len(block)
        self._counts += counts
        if len(block) > unwanted:
            self._rest = block.iterate()
        return True

    def close(self) -> None:
        self._steps.close()


def _steps(
    graph: Node, context: Context, start: LanePosition, prepare: Callable[[Block], Block] | None
) -> Steps:
    if start.phase == ENDED:
        return
    state = start.state
    if start.earlier:
        yield Step(EMPTY, state := state_after_earlier_items(graph, context, start))
    with contextlib.closing(graph.run(context, state)) as steps:
        for step in steps:
            yield step._replace(block=prepare(step.block)) if prepare else step
