"""A pass in which each rank reads a lane of its own."""

from __future__ import annotations

import itertools
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import Any

from shardpipe.engine.load.epoch_iterator import EpochIterator, PassSettings
from shardpipe.engine.load.position import ENDED, REPEATING, UNKNOWN, LanePosition, Position
from shardpipe.engine.load.seeking import evens_by_arithmetic, lane_lengths, with_known_lanes
from shardpipe.engine.load.step_sync import report_tail
from shardpipe.engine.protocols.node import Node


class OwnLane(EpochIterator):
    def __init__(self, graph: Node, start: Position, settings: PassSettings) -> None:
        super().__init__(graph, start, settings)
        self._rank = settings.consumer.rank
        own = start.lanes[self._rank]
        self._lane = self._open_lane(self._rank, own)
        if start.tail == "drop" and not settings.consumer.worker and own.phase != ENDED:
            dropped, rows = graph.tail_rows(len(start.lanes), own.state)
            self._report.notes.update({"tail_dropped": dropped} if dropped else {})
            report_tail(dropped, rows, "rows")
        is_evened = not settings.sync and evens_by_arithmetic(
            graph, settings.consumer, settings.tail
        )
        self._lengths = lane_lengths(graph, start) if is_evened else None

    def _items(self) -> Iterator[Any]:
        items = self._lane.items(self._account)
        if (sync := self.settings.sync) is None:
            return items if self._lengths is None else self._as_many_as_all(items, self._lengths)

        def go_round() -> Iterator[Any]:
            again = LanePosition(phase=REPEATING, bookmark=self._lane.position().bookmark)
            self._lane = self._open_lane(self._rank, again)
            self._told.clear()
            return self._lane.items(lambda counts: None)

        def tell() -> bytes:
            return self._message(self._rank, sync.steps + 1, self._own_position())

        sync.is_repeating = self.start.lanes[self._rank].phase == REPEATING
        return sync.even_out(items, go_round, tell)

    def _as_many_as_all(
        self, items: Iterator[Any], lengths: list[int]
    ) -> Generator[Any, None, None]:
        yield from itertools.islice(items, min(lengths))
        if dropped := sum(lengths) - min(lengths) * len(lengths):
            self._report.notes["tail_dropped"] = dropped
            report_tail(dropped, sum(lengths), "steps")

    @property
    def delivered(self) -> int:
        return self.settings.sync.steps if self.settings.sync else max(self._lane.passed, 0)

    def _own_position(self) -> LanePosition:
        position, sync = self._lane.position(), self.settings.sync
        return position._replace(phase=REPEATING) if sync and sync.is_repeating else position

    def _none_is_longer(self) -> bool:
        """Whether the other ranks took their last items, at the latest, as this one ran out."""
        return self.graph.is_indexed and all(
            self.graph.steps_for(self.start.consumer(number), self.start.tail, lane.state)
            <= lane.taken + self.delivered + 1
            for number, lane in enumerate(self.start.lanes)
            if lane.phase != ENDED
        )

    def position(self) -> Position:
        world, steps = len(self.start.lanes), self.delivered
        if self.settings.consumer.workers > 1:
            lanes = [LanePosition(phase=UNKNOWN)] * world
        elif not self.has_ended or world == 1:
            lanes = [self._position_of(number, steps) for number in range(world)]
        elif self.settings.sync:
            return replace(self.start, lanes=tuple(self._last_of(x, steps) for x in range(world)))
        elif self._lengths is not None or self._none_is_longer():
            after = (self._position_of(number, steps) for number in range(world))
            known = with_known_lanes(self.graph, replace(self.start, lanes=tuple(after)))
            return replace(known, lanes=tuple(lane.ended() for lane in known.lanes))
        else:  # the others may have any number of steps to go
            lanes = [LanePosition(phase=UNKNOWN)] * world
            lanes[self._rank] = self._lane.position().ended()
            return replace(self.start, lanes=tuple(lanes))
        lanes[self._rank] = self._own_position()
        return replace(self.start, lanes=tuple(lanes))
