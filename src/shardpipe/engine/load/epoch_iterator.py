"""One consumer's pass over an epoch: what both ways to read the lanes have in common."""

from __future__ import annotations

import contextlib
import itertools
import json
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from typing import Any

from shardpipe.data.block import Block
from shardpipe.data.counts import Count, Counts
from shardpipe.data.report import Report
from shardpipe.engine.identity.graph import parts_of
from shardpipe.engine.identity.history import History
from shardpipe.engine.load.bottleneck import Start, bottleneck
from shardpipe.engine.load.lane import NOTHING, Lane
from shardpipe.engine.load.position import LanePosition, Position
from shardpipe.engine.load.rounds import repeats_endlessly, uneven_rounds
from shardpipe.engine.load.step_sync import StepSync
from shardpipe.engine.protocols.consumer import Consumer
from shardpipe.engine.protocols.node import Context, Node, Runner
from shardpipe.engine.protocols.stage import RecordStage
from shardpipe.errors import warn

logger = logging.getLogger("shardpipe")

_FIRST_LOOK_STEPS = 256


@dataclass(frozen=True)
class PassSettings:
    """Who reads, and with what means."""

    consumer: Consumer
    tail: str
    runner: Runner
    history: History
    sync: StepSync | None = None
    prepare: Callable[[Block], Block] | None = None
    """Runs on each block in the background, as pinning does."""


class EpochIterator(ABC):
    def __init__(self, graph: Node, start: Position, settings: PassSettings) -> None:
        self.graph, self.start, self.settings = graph, start, settings
        self._report = Report()
        self._warned_of: set[str] = set()
        self._open = contextlib.ExitStack()
        self._known = [(0, lane) for lane in start.lanes]
        """For each lane, a number of its items in this pass, and its position after those."""
        self._known_before: dict[int, LanePosition] = {}
        self._told: dict[int, LanePosition] = {}
        self.has_ended = False
        self.looks_back = False
        """Set it before the first item, to use `position_before_latest`."""
        self._before_latest: Position | None = None
        self._started_at: float | None = None
        self._stopped_at: float | None = None
        self._first_round: Start | None = None
        if settings.sync:
            settings.sync.hear = self._hear

    def records(self) -> Generator[Any, None, None]:
        """This consumer's items. Closing the generator stops the workers."""
        self._started_at = time.perf_counter()
        with self._open:
            self._open.callback(self._stop_clock)
            items = self._looking_back() if self.looks_back else self._items()
            with _closing(items):
                # A lane starts to run only when its first item is wanted.
                yield from itertools.islice(items, self._steps_in_a_round())
                self._first_round = Start(time.perf_counter() - self._started_at, self._waited())
                if len(self.start.lanes) > 1 and repeats_endlessly(self.graph):
                    yield from self._until_uneven(items)
                yield from items
        self.has_ended = True
        self._warn_of_losses(is_final=True)

    def _until_uneven(self, items: Iterator[Any]) -> Iterator[Any]:
        """Looks at the lanes ever more rarely. Those with no news in this pass do not count."""
        message = None
        for steps in (_FIRST_LOOK_STEPS * 3**number // 2**number for number in itertools.count()):
            before = self.delivered
            yield from itertools.islice(items, steps)
            if self.delivered == before:
                return
            self.position()  # which brings `_known` up to date
            states = [lane.state for count, lane in self._known if count]
            earlier, message = message, uneven_rounds(self.graph, states)
            if earlier and message:  # a state lags behind its lane by a window, so once is chance
                warn(message)
                return

    def _steps_in_a_round(self) -> int:
        return -(-len(self.start.lanes) // self.settings.consumer.world)

    def _waited(self) -> float:
        sync = self.settings.sync
        return self.settings.runner.waits.seconds + (sync.waited if sync else 0.0)

    def _stop_clock(self, clock: Callable[[], float] = time.perf_counter) -> None:
        """The clock is bound early, since this may run at exit, after the globals are gone."""
        self._stopped_at = clock()

    def _looking_back(self) -> Generator[Any, None, None]:
        with _closing(self._items()) as items:
            while True:
                before = self.position()
                if (item := next(items, NOTHING)) is NOTHING:
                    return
                self._before_latest = before
                yield item

    def position_before_latest(self) -> Position:
        return self._before_latest or self.position()

    @abstractmethod
    def _items(self) -> Iterator[Any]: ...

    @abstractmethod
    def position(self) -> Position:
        """The place after the latest item, with all ranks at the same step."""

    @property
    @abstractmethod
    def delivered(self) -> int: ...

    @property
    def report(self) -> Report:
        notes = {**self._report.notes, **(self.settings.sync.notes if self.settings.sync else {})}
        changes = list(self.settings.history.changes)
        report = replace(self._report, written=self.delivered, notes=notes, changes=changes)
        if self._started_at is not None:
            runner, sync = self.settings.runner, self.settings.sync
            for_ranks = sync.waited if sync else 0.0
            report.seconds = (self._stopped_at or time.perf_counter()) - self._started_at
            report.waited = self._waited()
            parts = parts_of(self.graph)
            drawing = [
                name for name, x in parts if isinstance(x, RecordStage) and x.varies_by_epoch
            ]
            report.bottleneck = bottleneck(report, runner, for_ranks, self._first_round, drawing)
        return report

    def make_durable(self) -> None:
        for prepare in list(self.settings.runner.before_checkpoint):
            with contextlib.suppress(OSError):  # without its cache, a resume replays instead
                prepare()

    def _open_lane(self, number: int, start: LanePosition, neighbours: int = 1) -> Lane:
        context = Context(
            self.settings.runner,
            self.start.epoch,
            self.start.consumer(number),
            tail=self.start.tail,
            began_in_version_1=self.settings.history.began_in_version_1,
            neighbours=neighbours,
        )
        lane = Lane(self.graph, context, start, self.settings.prepare)
        return self._open.enter_context(contextlib.closing(lane))

    def _position_of(self, number: int, items: int) -> LanePosition:
        """A lane's position after so many items, from the latest that is known of it."""
        count, position = self._known[number]
        return position.after(items - count, self.graph)

    def _last_of(self, number: int, items: int) -> LanePosition:
        """A lane that ended after so many items. There may be news of one that was left out."""
        count, position = self._known[number]
        return (position if count <= items else self._known_before[number]).ended()

    def _message(self, number: int, items: int, position: LanePosition) -> bytes:
        """News of a lane for the other ranks. Within a block, they can count, except in a mix."""
        told, self._told[number] = self._told.get(number), position
        is_same_block = told and told.state is position.state and told.phase == position.phase
        if is_same_block and told and told.taken <= position.taken and not position.bookmark:
            return b""
        return json.dumps([number, items, *position.to_json()], separators=(",", ":")).encode()

    def _hear(self, message: bytes) -> None:
        number, items, *position = json.loads(message)
        if items >= self._known[number][0]:
            self._known_before[number] = self._known[number][1]
            self._known[number] = items, LanePosition.from_json(*position)

    def _account(self, counts: Counts) -> None:
        self.settings.history.check_models(counts)
        report, known = self._report, set(self._report.examples)
        report.add(tuple(map(_as_handed_on, counts)))
        for reason in report.examples.keys() - known:
            example = report.examples[reason][0]
            logger.warning("shardpipe is skipping bad records (%s), such as %s", reason, example)
        if report.notes or report.examples:
            self._warn_of_losses(is_final=False)

    def _warn_of_losses(self, *, is_final: bool) -> None:
        for message in self._report.losses(self._warned_of, is_final=is_final):
            warn(message)


def _closing(items: Iterator[Any]) -> contextlib.AbstractContextManager[Iterator[Any]]:
    return (
        contextlib.closing(items) if isinstance(items, Generator) else contextlib.nullcontext(items)
    )


def _as_handed_on(count: Count) -> Count:
    """A pass may stop anywhere, so a record counts as in or out only once it is passed on."""
    if not (count.begun or count.unsent):
        return count
    held = count.begun + count.unsent * (count.kind == "record")
    return replace(count, rows_in=count.rows_in - held, rows_out=count.rows_out - count.unsent)
