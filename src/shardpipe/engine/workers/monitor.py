"""A lock whose waiters wake only when they can go on."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import TypeVar

Answer = TypeVar("Answer")


class Monitor:
    """Use it like a `Condition` that needs no `notify`.

    Whoever lets go of it wakes one thread whose wait is over, and that one the next. Waking all,
    for each to look for itself, would make them trade the GIL at every change.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._waiters: dict[threading.Condition, Callable[[], object]] = {}
        self.sleepers: set[int] = set()
        """The threads that are waiting."""

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        try:
            self._wake_one()
        finally:
            self._lock.release()

    def wait_for(self, is_ready: Callable[[], Answer], deadline: float | None = None) -> Answer:
        """The last answer of `is_ready`. Other threads call that too, with the lock held."""
        while not (answer := is_ready()) and (deadline is None or time.monotonic() < deadline):
            self._wake_one()
            bell = threading.Condition(self._lock)
            try:
                self._waiters[bell] = is_ready
                self.sleepers.add(threading.get_ident())
                bell.wait(deadline and deadline - time.monotonic())
            finally:
                self._waiters.pop(bell, None)
                self.sleepers.discard(threading.get_ident())
        return answer

    def _wake_one(self) -> None:
        for bell, is_ready in list(self._waiters.items()):
            if is_ready():
                bell.notify()
                return
