"""A pass in which the lanes give their items in turn, and item k goes to consumer k mod count.

A consumer runs only the lanes that its items come from, as long as it can learn where the others
end: by arithmetic, or from the ranks that run them. Otherwise it runs them all.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Generator
from dataclasses import replace
from typing import Any, NamedTuple

from shardpipe.data.counts import Counts
from shardpipe.engine.load.epoch_iterator import EpochIterator, PassSettings
from shardpipe.engine.load.lane import NOTHING, Lane
from shardpipe.engine.load.position import RUNNING, LanePosition, Position
from shardpipe.engine.load.step_sync import StepSync, report_tail
from shardpipe.engine.nodes.mix.node import mix_of
from shardpipe.engine.protocols.bookmark import Bookmark
from shardpipe.engine.protocols.consumer import WHOLE, Consumer
from shardpipe.engine.protocols.node import Node, Runner
from shardpipe.engine.workers.shared_work import SharedWork


class _Item(NamedTuple):
    lane: int
    number: int
    """Counted from the start of this pass."""


class DealtLanes(EpochIterator):
    def __init__(self, graph: Node, start: Position, settings: PassSettings) -> None:
        super().__init__(graph, start, settings)
        consumer = settings.consumer
        # A DataLoader takes one item from each of its workers in turn.
        self._seat = consumer.worker * consumer.world + consumer.rank
        self._seats = consumer.workers * consumer.world
        self._turn, self._steps = start.turn or 0, 0
        self._dealt = [0] * len(start.lanes)
        self._ends = [math.inf if lane.phase == RUNNING else 0 for lane in start.lanes]
        self._lengths = [self._length(number, lane) for number, lane in enumerate(start.lanes)]
        self._lanes: dict[int, tuple[int, Lane]] = {}
        """Each lane that runs here, with the number of the item at which it was opened."""
        self._fetched: dict[_Item, tuple[Any, Counts]] = {}
        """What was looked at for the coming step."""
        self._heard: list[bytes] = []
        """News of the coming step. Until it is dealt, its items may still move to this seat."""
        self._sync: StepSync | None = None
        self._ranks: list[int] = []
        """The seat of each member of the group. Under tensor parallelism, several share one."""

    def _length(self, number: int, lane: LanePosition) -> int | None:
        if not self.graph.has_certain_steps:
            return None
        consumer = self.start.consumer(number)
        return self.graph.steps_for(consumer, self.start.tail, lane.state) - lane.taken

    def _items(self) -> Generator[Any, None, None]:
        if sync := self.settings.sync:
            sync.hear = self._heard.append
            self._ranks = sync.exchange(self._seat)
            self._sync = sync if set(self._ranks) == set(range(self._seats)) else None
        runner = self.settings.runner
        lanes = set(map(self.start.consumer, self._lanes_to_run()))
        runner.shared = shared = SharedWork(runner.pool, runner.budget // 2, lanes)
        if runner.pool:
            runner.pool.divide(len(lanes))
        self._open.callback(setattr, runner, "shared", None)
        self._open.callback(shared.close)  # before any lane's, so that it is closed after them
        try:
            while (mine := self._deal_step()) is not NOTHING:
                yield mine
                if self._seats == 1 and self._sync is None:
                    yield from self._loaded_items()
        finally:
            shared.cancel()

    def _lanes_to_run(self) -> list[int]:
        """Those that this consumer needs as long as no further one ends."""
        count = len(self._ends)
        in_turn = [
            x % count for x in range(self._turn, self._turn + count) if self._ends[x % count]
        ]
        if self._sync is None and not self.graph.has_certain_steps:
            return in_turn
        period = math.gcd(len(in_turn), self._seats)
        return in_turn[self._seat % period :: period]

    def _deal_step(self) -> Any:
        """This consumer's item of the next step, or `NOTHING` if it gets none."""
        items, turn = self._next_step()
        if self._seat >= self._seats_served(len(items)):
            return NOTHING
        if self._seat < len(items):
            mine, counts = self._fetched.pop(items[self._seat])
            if counts:
                self._account(counts)
        else:
            mine = self._from_the_start(self._seat - len(items))
        self._fetched.clear()
        while self._heard:
            self._hear(self._heard.pop(0))
        for lane, number in items:
            self._dealt[lane] = number + 1
        self._turn, self._steps = turn, self._steps + 1
        return mine

    def _loaded_items(self) -> Generator[Any, None, None]:
        """For a lone consumer: the next items, up to a lane that needs another block.

        The workers wait for the GIL while these are dealt, so there is no step to plan for each.
        """
        lanes, dealt, count = self._lanes, self._dealt, len(self._ends)
        in_turn = [x % count for x in range(self._turn, self._turn + count)]
        for lane in itertools.cycle([x for x in in_turn if dealt[x] < self._ends[x]]):
            if lane not in lanes or (item := lanes[lane][1].loaded_item()) is NOTHING:
                return
            dealt[lane] += 1
            self._turn, self._steps = (lane + 1) % count, self._steps + 1
            yield item

    def _next_step(self) -> tuple[list[_Item], int]:
        """An item for each seat, or all that are left, and whose turn it is after those."""
        while True:
            items, turn = self._upcoming()
            if (seat := self._first_missing(items)) is None:
                return items, turn
            # Later seats move up to items that come later in the order, so no lane goes back.
            self._ends[items[seat].lane] = items[seat].number
            if seat == self._seat:
                self._account(self._fetched.pop(items[seat])[1])

    def _upcoming(self) -> tuple[list[_Item], int]:
        """The next step, if no further lane ends."""
        items: list[_Item] = []
        turn, passed_over, numbers = self._turn, 0, dict[int, int]()
        while len(items) < self._seats and passed_over < len(self._ends):
            number = numbers.get(turn, self._dealt[turn])
            if number < self._ends[turn]:
                items.append(_Item(turn, number))
                numbers[turn], passed_over = number + 1, 0
            else:
                passed_over += 1
            turn = (turn + 1) % len(self._ends)
        return items, turn

    def _first_missing(self, items: list[_Item]) -> int | None:
        """The first seat whose item lies past the end of its lane."""
        mine = items[self._seat] if self._seat < len(items) else None
        if self._sync is None:
            for seat, item in enumerate(items):
                length = None if item is mine else self._lengths[item.lane]
                if not (self._fetch(item) if length is None else item.number < length):
                    return seat
            return None
        with self._sync.sharing_errors():
            is_there = mine is None or self._fetch(mine)
        message = b""
        if mine is not None and is_there:
            position = self._lanes[mine.lane][1].position()
            message = self._message(mine.lane, mine.number + 1, position)
        answers = zip(self._ranks, self._sync.exchange(is_there, message), strict=True)
        return min((seat for seat, has_item in answers if not has_item), default=None)

    def _fetch(self, item: _Item) -> bool:
        if item not in self._fetched:
            if item.lane not in self._lanes:
                count, position = self._known[item.lane]
                if shared := self.settings.runner.shared:
                    shared.lanes.add(self.start.consumer(item.lane))
                needed = len(self._ends) // math.gcd(len(self._ends), self._seats)
                self._lanes[item.lane] = count, self._open_lane(item.lane, position, needed)
            first, lane = self._lanes[item.lane]
            self._fetched[item] = lane.item(item.number - first), lane.take_counts()
        return self._fetched[item][0] is not NOTHING

    def _seats_served(self, items: int) -> int:
        """How many seats get an item in a step that has so many, once ranks are evened out."""
        world, tail = self.settings.consumer.world, self.settings.tail
        if not (spare := items % world) or tail == "keep":
            return items
        if tail == "repeat":
            return items - spare + world
        if not self.settings.consumer.worker:
            self._report.notes["tail_dropped"] = spare
            report_tail(spare, sum(self._dealt) + items, "steps")
        return items - spare

    def _from_the_start(self, number: int) -> Any:
        self._report.notes["tail_repeated"] = 1
        start = replace(self.start, lanes=(LanePosition(),) * len(self._ends), turn=0)
        alone = replace(self.settings, consumer=WHOLE, sync=None, runner=Runner())
        with contextlib.closing(DealtLanes(self.graph, start, alone).records()) as items:
            return next(itertools.islice(itertools.cycle(items), number, None))

    @property
    def delivered(self) -> int:
        return self._steps

    def position(self) -> Position:
        lanes = []
        for number, dealt in enumerate(self._dealt):
            if number in self._lanes:
                first, lane = self._lanes[number]
                if self._known[number][0] <= first + lane.passed <= dealt:
                    self._known[number] = first + lane.passed, lane.position()
            if not self.has_ended and dealt < self._ends[number]:
                lanes.append(self._position_of(number, dealt))
            elif not dealt and self.start.lanes[number] == LanePosition() and mix_of(self.graph):
                lanes.append(LanePosition(bookmark=Bookmark(None)).ended())  # it gave nothing
            else:
                lanes.append(self._known[number][1].ended())
        return replace(self.start, lanes=tuple(lanes), turn=self._turn)


def explain_lanes(graph: Node, consumer: Consumer, lanes: int | None) -> list[str]:
    """The graph's plan for one lane, and what dealing the lanes costs."""
    if lanes is None or graph.has_one_order:
        return graph.explain(consumer)
    lines = [*graph.explain(Consumer(0, lanes)), f"{lanes} lanes: their items are dealt in turn"]
    seats = consumer.world * consumer.workers
    is_told = graph.has_certain_steps or consumer.workers == 1
    run = lanes // math.gcd(lanes, seats) if is_told else lanes
    if run > 1 and any("repeats" in line for line in lines):
        lines.append("  what consumers repeat above, the lanes of one process do once between them")
    if run * seats > lanes:
        lines.append(f"  repeats: each consumer runs {run} lanes, and keeps a part of each")
    return lines
