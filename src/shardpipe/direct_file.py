"""Large files that are written once and read once, past the page cache.

Filling the cache costs a copy and a fresh page for every 4 KB, and pushes the input out.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import mmap
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from shardpipe.buffers import recycled_array
from shardpipe.disk import AppendFile, FileSum, naming
from shardpipe.errors import DamagedDataError

BUFFER_BYTES = 4 * 2**20

_DIRECT: int = getattr(os, "O_DIRECT", 0)
_BLOCK = 4096  # a direct transfer needs its memory, offset and size aligned to this
_HUGE_PAGE = 2**21
_SMALLEST_DIRECT = 2**18
_SLOW_BYTES_A_SECOND = 300e6
_GRACE_SECONDS = 0.5


class DirectFile(AppendFile):
    """An `AppendFile` with a buffer. What was appended can be read after `flush` or `commit`.

    It uses the cache after all where the file system has no direct I/O, and on a disk so slow
    that reading the file back would cost more than the cache does.
    """

    def __init__(
        self, path: Path, committed: FileSum | None = None, buffer_bytes: int = BUFFER_BYTES
    ) -> None:
        self._buffer = _new_buffer(max(buffer_bytes, _SMALLEST_DIRECT))
        super().__init__(path, committed)
        self._start = self._stop = self.size % _BLOCK  # its blocks line up with the file's
        self._may_bypass, self._has_bypassed = True, False
        self._spare_seconds = _GRACE_SECONDS

    @property
    def is_direct(self) -> bool:
        """Whether its latest large write went past the cache."""
        return self._may_bypass and self._has_bypassed

    def _write(self, data: memoryview) -> None:
        rest = np.frombuffer(data, np.uint8)
        while len(rest):
            count = min(len(rest), len(self._buffer) - self._stop)
            self._buffer[self._stop : self._stop + count] = rest[:count]
            self._stop, rest = self._stop + count, rest[count:]
            if self._stop == len(self._buffer):
                self.flush()

    def flush(self) -> None:
        start, stop, data = self._start, self._stop, self._buffer.data
        low, high = start + -start % _BLOCK, stop - stop % _BLOCK
        if self._may_bypass and high - low >= _SMALLEST_DIRECT:
            super()._write(data[start:low])
            start = low + self._write_direct(data[low:high])
        super()._write(data[start:stop])
        self._start = self._stop = stop % _BLOCK

    def _write_direct(self, data: memoryview) -> int:
        descriptor, began = self._file.fileno(), time.monotonic()
        is_set = _set_direct(descriptor, True)
        count = _transfer(self.path, os.write, descriptor, data) if is_set else 0
        _set_direct(descriptor, False)
        self._spare_seconds += count / _SLOW_BYTES_A_SECOND - (time.monotonic() - began)
        self._may_bypass, self._has_bypassed = count > 0 and self._spare_seconds > 0, True
        return count

    def commit(self) -> FileSum:
        self.flush()
        return super().commit()


class DirectReader:
    """Reads a `DirectFile` the way it was written. Many threads may read at once."""

    def __init__(self, file: DirectFile) -> None:
        self._file = file
        with contextlib.ExitStack() as files:
            self._cached = files.enter_context(open(file.path, "rb", buffering=0)).fileno()
            self._direct = files.enter_context(open(file.path, "rb", buffering=0)).fileno()
            _set_direct(self._direct, True)
            self._files = files.pop_all()

    def read(self, offset: int, size: int) -> memoryview:
        """Bytes in memory of their own."""
        memory = recycled_array([size + 3 * _BLOCK], np.dtype(np.uint8))
        return self._read_into(_aligned(memory, _BLOCK), offset, size)

    def _read_into(self, buffer: NDArray[np.uint8], offset: int, size: int) -> memoryview:
        path, skipped = self._file.path, offset % _BLOCK
        first, needed = offset - skipped, skipped + size
        blocks, filled = buffer[: needed + -needed % _BLOCK].data, 0
        if self._file.is_direct:
            filled = _transfer(path, os.preadv, self._direct, [blocks], first)
        while filled < needed:
            with naming(path):
                count = os.preadv(self._cached, [blocks[filled:]], first + filled)
            if not count:
                raise DamagedDataError(f"{path} was cut short while it was in use")
            filled += count
        return blocks[skipped:needed]

    def checksum(self) -> FileSum:
        """Of what the file holds now, even if a part of it was overwritten."""
        size, buffers = self._file.size, [_new_buffer(BUFFER_BYTES), _new_buffer(BUFFER_BYTES)]

        def piece(start: int) -> memoryview:
            buffers.reverse()
            return self._read_into(buffers[0], start, min(BUFFER_BYTES, size - start))

        hasher, current = xxhash.xxh3_64(), piece(0)
        with ThreadPoolExecutor(1, "shardpipe-disk") as thread:
            for start in range(BUFFER_BYTES, size, BUFFER_BYTES):
                coming = thread.submit(piece, start)
                hasher.update(current)
                current = coming.result()
        hasher.update(current)
        return {"size": size, "xxh3": hasher.hexdigest()}

    def close(self) -> None:
        self._files.close()


def _set_direct(descriptor: int, is_direct: bool) -> bool:
    """Whether the system has direct I/O for this file."""
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & ~_DIRECT
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | _DIRECT * is_direct)
    except OSError:
        return False
    return bool(_DIRECT)


def _transfer(path: Path, call: Callable[..., int], *arguments: object) -> int:
    """The bytes that a direct read or write moved: none if it needs another alignment."""
    try:
        with naming(path):
            return call(*arguments)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return 0


def _new_buffer(size: int) -> NDArray[np.uint8]:
    """Whole blocks, on huge pages if they fill one: scattered pages make many small requests."""
    memory = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    if size >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return _aligned(np.frombuffer(memory, np.uint8), _HUGE_PAGE)[: size - size % _BLOCK]


def _aligned(memory: NDArray[np.uint8], alignment: int) -> NDArray[np.uint8]:
    return memory[-memory.ctypes.data % alignment :]
