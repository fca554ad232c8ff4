"""Decoded slabs that were read in part. A slab is the rows that share their chunks."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from shardpipe.cores import usable_cores

_ALWAYS_KEPT_BYTES = 16 * 2**20


@dataclass
class _Slab:
    unread: int
    rows: NDArray[Any] | None = None
    decoding: threading.Lock = field(default_factory=threading.Lock)


class SlabCache:
    """Keeps a slab until all its rows are read, so that threads reading in order decode it once.

    Reading at random leaves slabs unfinished, and the oldest of those go.
    """

    def __init__(self, slab_bytes: int) -> None:
        self._slab_bytes = slab_bytes
        self.clear()
        _all_caches.add(self)

    def clear(self) -> None:
        self._lock = threading.Lock()
        self._slabs: dict[int, _Slab] = {}
        self._limit = 0

    def get(
        self, number: int, decode: Callable[[int], NDArray[Any]], *, rows: int, wanted: int
    ) -> NDArray[Any]:
        """Slab `number`, which has `rows` rows, for a caller that reads `wanted` of them."""
        with self._lock:
            self._limit = self._limit or max(
                usable_cores() + 2, _ALWAYS_KEPT_BYTES // max(self._slab_bytes, 4096)
            )
            slab = self._slabs.pop(number, None) or _Slab(rows)
            slab.unread -= wanted
            if slab.unread > 0:
                self._slabs[number] = slab
            if len(self._slabs) > self._limit:
                del self._slabs[next(iter(self._slabs))]
        with slab.decoding:
            if slab.rows is None:
                slab.rows = decode(number)
            return slab.rows

    def __reduce__(self) -> tuple[Any, ...]:
        return SlabCache, (self._slab_bytes,)


_all_caches: weakref.WeakSet[SlabCache] = weakref.WeakSet()


def _forget_inherited() -> None:
    for cache in list(_all_caches):
        cache.clear()


os.register_at_fork(after_in_child=_forget_inherited)
