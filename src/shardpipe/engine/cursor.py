"""The one mutable part of a pipe or loader: its epoch, and where its latest pass is."""

from __future__ import annotations

from collections.abc import Mapping
from multiprocessing.context import get_spawning_popen
from typing import Any

from shardpipe.arguments import whole_number
from shardpipe.engine.checkpoint import Checkpoint, Checkpoints
from shardpipe.engine.epoch import SharedEpoch
from shardpipe.engine.indexed import IndexedNode
from shardpipe.engine.node import Context, Node, Runner
from shardpipe.engine.ranks import Sharding, process_group_rank
from shardpipe.engine.reading import Position, Reading, report_tail
from shardpipe.engine.share import Share


class Cursor:
    def __init__(self, graph: Node, sharding: Sharding, epoch: int = 0) -> None:
        self.graph, self.sharding = graph, sharding
        self.epoch = SharedEpoch(epoch)
        self.reading: Reading | None = None
        self._loaded: Mapping[str, Any] | None = None
        self._checkpoints: Checkpoints | None = None
        self._parent_rank: tuple[int, int] | None = None

    @property
    def share(self) -> Share:
        return self.sharding.share(self._parent_rank)

    @property
    def tail(self) -> str:
        """How the graph itself ends across ranks. Only an indexed stream can do so evenly."""
        return self.sharding.tail if isinstance(self.graph, IndexedNode) else "keep"

    @property
    def checkpoints(self) -> Checkpoints:
        self._checkpoints = self._checkpoints or Checkpoints(self.graph)
        return self._checkpoints

    def set_epoch(self, epoch: int) -> None:
        epoch = whole_number("epoch", epoch, 0)
        if epoch != self.epoch.get():
            self.reading = self._loaded = None
        self.epoch.set(epoch)

    def load(self, state: Mapping[str, Any]) -> None:
        self.epoch.set(self.checkpoints.load(state, self.share, self.tail).epoch)
        self.reading, self._loaded = None, dict(state)

    def upcoming(self) -> Checkpoint:
        """Where the next pass starts: at a loaded state of this epoch, or at the beginning."""
        epoch, share = self.epoch.get(), self.share
        if self._loaded is not None and self._loaded["epoch"] == epoch:
            return self.checkpoints.load(self._loaded, share, self.tail)
        return Checkpoint(epoch, share, self.tail, Position(), self._is_in_step(share))

    def begin(self, runner: Runner) -> Reading:
        start = self.upcoming()
        self._loaded = None
        self.checkpoints  # noqa: B018 (its fingerprint must precede any call of a stage)
        context = Context(runner, start.epoch, start.share, tail=start.tail)
        self.reading = Reading(self.graph, context, start.position)
        if isinstance(self.graph, IndexedNode) and self.tail == "drop" and not start.share.worker:
            base = start.position.state["base"] if start.position.state else 0
            dropped = self.graph.tail_rows(start.share.world, base)
            self.reading.report.notes.update({"tail_dropped": dropped} if dropped else {})
            report_tail(dropped, len(self.graph.stream.rows), "rows")
        return self.reading

    def current(self) -> Checkpoint:
        if self.reading is None:
            return self.upcoming()
        context = self.reading.context
        self.reading.make_durable()
        is_common = self._is_in_step(context.share) and (
            context.share.world == 1 or not self.reading.report.rejected.keys() - {"drop_last"}
        )
        position = self.reading.position()
        return Checkpoint(context.epoch, context.share, context.tail, position, is_common)

    def _is_in_step(self, share: Share) -> bool:
        return isinstance(self.graph, IndexedNode) and share.workers == 1

    def __getstate__(self) -> dict[str, Any]:
        # The graph is its owner's to pickle, in a way that takes lambdas.
        rank = (process_group_rank() or self._parent_rank) if get_spawning_popen() else None
        dropped = {"graph": None, "reading": None, "_checkpoints": None}
        return {**vars(self), **dropped, "_parent_rank": rank}
