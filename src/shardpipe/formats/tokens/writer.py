"""Writes the two files of one token shard. Their bytes depend on the rows alone."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipe import _native
from shardpipe.cores import usable_cores
from shardpipe.data.block import Block
from shardpipe.data.columns import Indices, offsets_of
from shardpipe.engine.protocols.sink import Draft
from shardpipe.formats.tokens.checks import ragged
from shardpipe.formats.tokens.layout import (
    RUN_STEPS,
    Encoding,
    Runs,
    ShardIndex,
    Summary,
    ids_name,
    index_name,
)
from shardpipe.storage.local.disk import AppendFile, FileSum, make_folder, write_file

_NO_NUMBERS = np.zeros(0, np.int64)


class ShardFiles:
    """The ids go to their file frame by frame, and the index follows at the end.

    A commit leaves the index so far, and the ids that do not fill a frame yet, in a scratch log.
    """

    def __init__(self, draft: Draft, stem: str, level: int, committed: Any) -> None:
        self._folder, self._stem, self._level = draft.folder, stem, level
        self._encoding = encoding = Encoding.from_json(draft.schema)
        self._ids_name = ids_name(stem, bool(encoding.frame_tokens))
        self._log_path = draft.scratch / f"tokens-{stem.replace('/', '-')}.log"
        self._log: AppendFile | None = None
        self._threads = usable_cores()
        self._lengths, self._frame_sizes = _Table(), _Table()
        self._runs = {name: (_Table(), _Table()) for name in encoding.run_fields}
        self._tail: NDArray[Any] = np.zeros(0, encoding.dtype)
        self._tokens = 0
        make_folder((draft.folder / stem).parent)
        self._file = AppendFile(draft.folder / self._ids_name, committed and committed["ids"])
        try:
            if committed:
                self._restore(committed["log"])
        except BaseException:
            self.close()
            raise

    @property
    def _tables(self) -> list[_Table]:
        return [self._lengths, self._frame_sizes, *(x for two in self._runs.values() for x in two)]

    def append(self, block: Block) -> None:
        ids = ragged(block, "input_ids")
        self._lengths.extend(ids.lengths)
        if len(ids.values):
            for name in self._runs:
                self._add_runs(name, ragged(block, name).values)
            self._add_ids(np.ascontiguousarray(ids.values))
            self._tokens += len(ids.values)

    def _add_runs(self, name: str, flat: NDArray[Any]) -> None:
        (starts, values), step = self._runs[name], RUN_STEPS[name]
        begins = np.ones(len(flat), bool)
        begins[1:] = flat[1:] != (flat[:-1] + step if step else flat[:-1])
        if self._tokens:
            begins[0] = int(flat[0]) != values.last + step * (self._tokens - starts.last)
        firsts = np.flatnonzero(begins)
        starts.extend(firsts + self._tokens)
        values.extend(flat[firsts].astype(np.int64))

    def _add_ids(self, ids: NDArray[Any]) -> None:
        frame = self._encoding.frame_tokens
        if not frame:
            self._file.append(ids)
            return
        topping = -len(self._tail) % frame
        self._tail = np.concatenate([self._tail, ids[:topping]])
        if len(ids) >= topping:
            end = len(ids) - (len(ids) - topping) % frame
            self._add_frames(self._tail)
            self._add_frames(ids[topping:end])
            self._tail = ids[end:].copy()

    def _add_frames(self, ids: NDArray[Any]) -> None:
        if len(ids):
            frame_bytes = self._encoding.frame_tokens * ids.itemsize
            data = ids.view(np.uint8)
            frames, sizes = _native.compress_frames(
                data, frame_bytes, ids.itemsize, self._level, self._threads
            )
            self._file.append(frames)
            self._frame_sizes.extend(sizes)

    def commit(self) -> dict[str, FileSum]:
        self._log = self._log or AppendFile(self._log_path)
        news = [*(table.take_news() for table in self._tables), self._tail.astype(np.int64)]
        self._log.append(np.concatenate([np.array([len(part) for part in news]), *news]))
        return {"ids": self._file.commit(), "log": self._log.commit()}

    def _restore(self, committed: FileSum) -> None:
        self._log = AppendFile(self._log_path, committed)
        for *news, tail in _log_entries(self._log_path, len(self._tables) + 1):
            for table, numbers in zip(self._tables, news, strict=True):
                table.extend(numbers)
                table.take_news()
            self._tail = tail.astype(self._encoding.dtype)
        self._tokens = int(self._lengths.whole().sum())

    def finish(self) -> tuple[Summary, dict[str, FileSum]]:
        self._add_frames(self._tail)
        runs = {name: Runs(a.whole(), b.whole()) for name, (a, b) in self._runs.items()}
        offsets = offsets_of(self._lengths.whole())
        index = ShardIndex(self._encoding, offsets, offsets_of(self._frame_sizes.whole()), runs)
        name = index_name(self._stem)
        files = {
            self._ids_name: self._file.commit(),
            name: write_file(self._folder / name, index.encode()),
        }
        return index.summary(), files

    def close(self) -> None:
        self._file.close()
        if self._log:
            self._log.close()


class _Table:
    """A growing array that knows which part of it has not been logged."""

    def __init__(self) -> None:
        self._parts: list[Indices] = []
        self._logged = 0

    @property
    def last(self) -> int:
        return int(self._parts[-1][-1])

    def extend(self, numbers: Indices) -> None:
        if len(numbers):
            self._parts.append(numbers)

    def take_news(self) -> Indices:
        news, self._logged = self._parts[self._logged :], len(self._parts)
        return np.concatenate([_NO_NUMBERS, *news])

    def whole(self) -> Indices:
        return np.concatenate([_NO_NUMBERS, *self._parts])


def _log_entries(path: Path, arrays: int) -> Iterator[list[Indices]]:
    """Each commit wrote the lengths of some arrays, and then the arrays."""
    with open(path, "rb") as log:
        while len(sizes := np.fromfile(log, np.int64, arrays)):
            yield [np.fromfile(log, np.int64, size) for size in sizes.tolist()]
