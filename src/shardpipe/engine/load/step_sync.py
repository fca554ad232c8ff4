"""What ranks tell each other before each step: whether they have an item, and where they are."""

from __future__ import annotations

import contextlib
import logging
import time
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np

from shardpipe.engine.load.lane import NOTHING
from shardpipe.engine.load.ranks import job_timeout, process_group_rank
from shardpipe.errors import WorkerError, warn
from shardpipe.lazy_torch import torch

logger = logging.getLogger("shardpipe")

_FAILED = -1
_INLINE_BYTES = 64
_COUNTING_SECONDS = 30
_TOLERATED_TAIL = 0.05
_own_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
"""By the job's group, and no longer than it lives. A group that outlives `destroy_process_group`
keeps its threads, and one of those aborts the process if it frees a tensor as Python exits."""
_latest_sent: list[Any] = []
"""To free a tensor, gloo's thread needs the GIL, which torch 2.6 holds as it ends that thread."""


def can_sync() -> bool:
    rank = process_group_rank()
    return rank is not None and rank[1] > 1


def _own_group() -> Any:
    """Gloo, so that it needs no device and never mixes with the model's collectives."""
    world = torch.distributed.group.WORLD
    if world not in _own_groups:
        _own_groups[world] = torch.distributed.new_group(backend="gloo", timeout=job_timeout())
    return _own_groups[world]


class StepSync:
    """The exchanges of one pass. Every rank of the group must iterate, and stop at one step."""

    def __init__(self, tail: str, group: Any = None, *, is_repeating: bool = False) -> None:
        self._tail = tail
        self._find_group = weakref.ref(group or _own_group())
        self.is_repeating = is_repeating
        """This rank has seen all of its records, and is going round again."""
        self.steps = 0
        self.hear: Callable[[bytes], None] = lambda message: None
        """Gets the messages of all ranks."""
        self.notes: dict[str, int] = {}
        self.waited = 0.0
        """The seconds spent in exchanges, which last until the slowest rank has its item."""

    @property
    def _group(self) -> Any:
        if (group := self._find_group()) is None:
            raise RuntimeError("the process group was destroyed during this pass")
        return group

    def even_out(
        self,
        items: Iterator[Any],
        restart: Callable[[], Iterator[Any]],
        tell: Callable[[], bytes] = bytes,
    ) -> Generator[Any, None, None]:
        """As many items as every other rank gets. `tell` gives the message that goes with one."""
        while True:
            item = NOTHING if self.is_repeating else self._next(items)
            have_items = self.exchange(item is not NOTHING, b"" if item is NOTHING else tell())
            if not any(have_items):
                return
            if not all(have_items):
                if self._tail == "drop":
                    self._count_tail((item is not NOTHING) + _count(items))
                    return
                if item is NOTHING:
                    item, items = self._go_round(items, restart)
                item = self._lend(item, tell())
            self.steps += 1
            yield item

    @contextlib.contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """Tell the other ranks of an error, since they would wait for this one."""
        try:
            yield
        except Exception:
            with contextlib.suppress(RuntimeError):
                self.exchange(_FAILED)
            raise

    def _next(self, items: Iterator[Any]) -> Any:
        with self.sharing_errors():
            return next(items, NOTHING)

    def _go_round(
        self, items: Iterator[Any], restart: Callable[[], Iterator[Any]]
    ) -> tuple[Any, Iterator[Any]]:
        self.notes["tail_repeated"] = self.notes.get("tail_repeated", 0) + 1
        self.is_repeating = True
        if (item := self._next(items)) is NOTHING:
            items = restart()
            item = self._next(items)
        return item, items

    def _lend(self, item: Any, message: bytes) -> Any:
        """Give a copy of one rank's item to the ranks that have no records at all."""
        have_items = self.exchange(item is not NOTHING, message)
        if all(have_items):
            return item
        lender = torch.distributed.get_global_rank(self._group, have_items.index(1))
        box = [item if lender == torch.distributed.get_rank() else None]
        torch.distributed.broadcast_object_list(box, lender, self._group)
        return box[0] if item is NOTHING else item

    def _count_tail(self, left: int) -> None:
        counts = self.exchange(left)
        self.notes["tail_dropped"] = sum(counts)
        report_tail(sum(counts), sum(counts) + self.steps * len(counts), "steps")

    def exchange(self, number: int, message: bytes = b"") -> list[int]:
        """Every rank's number. A message that is too long to ride along takes a second round."""
        head = np.array([number, len(message)], np.int64).tobytes()
        rows = self._gather(head + message[:_INLINE_BYTES], len(head) + _INLINE_BYTES)
        numbers, sizes = np.ascontiguousarray(rows[:, : len(head)]).view(np.int64).T.tolist()
        if _FAILED in numbers:
            if number == _FAILED:
                return []
            raise WorkerError(f"loading failed on rank {numbers.index(_FAILED)}; see its error")
        is_long = max(sizes) > _INLINE_BYTES
        messages = self._gather(message, max(sizes)) if is_long else rows[:, len(head) :]
        for row, size in zip(messages, sizes, strict=True):
            if size:
                self.hear(row[:size].tobytes())
        return list(numbers)

    def _gather(self, data: bytes, width: int) -> np.ndarray[Any, Any]:
        """A row of bytes from each rank."""
        rows = np.zeros(
            (torch.distributed.get_world_size(self._group), -(-width // 8) * 8), np.uint8
        )
        rows[torch.distributed.get_rank(self._group), : len(data)] = np.frombuffer(data, np.uint8)
        started = time.perf_counter()
        _latest_sent[:] = [tensor := torch.from_numpy(rows.view(np.int64))]
        torch.distributed.all_reduce(tensor, group=self._group)
        self.waited += time.perf_counter() - started
        return rows


def _count(items: Iterator[Any]) -> int:
    """How many items are left, or as many as could be counted while the other ranks wait."""
    count, deadline = 0, time.monotonic() + _COUNTING_SECONDS
    while time.monotonic() < deadline and next(items, NOTHING) is not NOTHING:
        count += 1
    return count


def report_tail(dropped: int, total: int, unit: str) -> None:
    """Say what was left out so that ranks end together; loudly if it is much."""
    message = f"{dropped:,} of {total:,} {unit} are left out of this epoch, so that all ranks end"
    if dropped > _TOLERATED_TAIL * total:
        fix = 'together. To miss none, pass tail="repeat"; for evaluation, tail="keep".'
        warn(f"{message} {fix}")
    elif dropped:
        logger.info("%s together", message)
