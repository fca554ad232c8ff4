"""How long each source and stage takes. The clock is read once a block, never once a record.

With trivial stages a block takes under a millisecond, in which a wrapping generator or a
`contextmanager` shows. So the timed code calls these functions itself.
"""

from __future__ import annotations

import threading
from dataclasses import dataclass
from time import perf_counter, process_time

_FIRST_SAMPLED, _SAMPLE_EVERY = 16, 13


class _Charged(threading.local):
    seconds = 0.0
    """All that `charge_since` has given on this thread."""


_charged = _Charged()


def clock() -> float:
    """A thread's own clock. It skips the time that was charged, such as that of a node's input."""
    return perf_counter() - _charged.seconds


def charge_since(started: float) -> float:
    """The seconds since this thread's `clock` gave `started`. No caller further out counts them."""
    charged = _charged.seconds
    seconds = perf_counter() - charged - started
    _charged.seconds = charged + seconds
    return seconds


@dataclass
class Waits:
    """The time for which a training loop stood still, which is that inside `with`."""

    seconds: float = 0.0
    count: int = 0
    sampled_seconds: float = 0.0
    cpu_seconds: float = 0.0
    """What all threads of this process computed in the waits that were sampled."""
    _started: float = 0.0
    _cpu: float | None = None

    def __enter__(self) -> None:
        self._started, self.count = perf_counter(), self.count + 1
        is_sampled = self.count <= _FIRST_SAMPLED or not self.count % _SAMPLE_EVERY
        # Linux may give the core away when the CPU clock is read, while this thread has the GIL.
        self._cpu = process_time() if is_sampled else None

    def __exit__(self, *_: object) -> None:
        self.seconds += (seconds := perf_counter() - self._started)
        if self._cpu is not None:
            self.cpu_seconds += process_time() - self._cpu
            self.sampled_seconds += seconds
