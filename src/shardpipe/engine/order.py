"""Rows that can be read in any order, and the order in which an epoch reads them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from shardpipe import _native
from shardpipe.columns import Columns, Indices, offsets_of

_SHARDS_AT_ONCE = 4


@dataclass(frozen=True, eq=False)
class Locality:
    """Runs of rows that are decoded together, and runs of those that are fetched together.

    Each array holds row numbers from 0 to the number of rows; shard edges are block edges too.
    """

    block_edges: Indices
    shard_edges: Indices | None = None


class IndexedRows(ABC):
    """What the engine needs to stream a reader."""

    @property
    @abstractmethod
    def location(self) -> str:
        """Names the rows in errors and rejects."""

    @property
    @abstractmethod
    def row_bytes(self) -> int:
        """Roughly what a row takes in memory, to size blocks and windows by."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, indices: Indices) -> Columns | list[Any]:
        """The rows at valid, non-negative indices, in that order. Called from many threads."""

    @abstractmethod
    def identity(self) -> dict[str, str]:
        """Changes when the data does, and preferably not when it moves."""

    def locality(self) -> Locality | None:
        """None where one row is cheap to read alone."""
        return None

    def prefetch(self, indices: Indices) -> None:  # noqa: B027
        """A hint that these rows come next. It must return at once."""

    def paths(self) -> Sequence[str]:
        """The files and folders that an output must not overlap."""
        return ()


def derive_seed(*numbers: int) -> int:
    return xxhash.xxh3_64_intdigest(repr(numbers).encode())


def permutation(size: int, seed: int) -> Indices:
    return _native.permute(np.arange(size, dtype=np.int64), size, seed)


@dataclass(frozen=True)
class RowOrder:
    """Stored order, or a full permutation in constant memory."""

    rows: int
    seed: int | None

    def at(self, positions: Indices) -> Indices:
        return positions if self.seed is None else _native.permute(positions, self.rows, self.seed)


class WindowOrder:
    """Blocks in a random order, cut into windows, each of which is shuffled in turn.

    A block is decoded by one window, or by two if it lies on their edge.
    """

    def __init__(self, locality: Locality, window_rows: int, seed: int) -> None:
        self._window_rows, self._seed = window_rows, seed
        edges = locality.block_edges
        blocks = permutation(len(edges) - 1, derive_seed(seed, -1))
        if (shard_edges := locality.shard_edges) is not None:
            # Only a few shards are in use at a time, so that a small cache fetches each once.
            shards = np.searchsorted(shard_edges, edges[blocks], side="right") - 1
            turns = permutation(len(shard_edges), derive_seed(seed, -2))[shards] // _SHARDS_AT_ONCE
            blocks = blocks[np.argsort(turns, kind="stable")]
        self._first_rows = edges[blocks]
        self._first_positions = offsets_of(np.diff(edges)[blocks])

    def at(self, positions: Indices) -> Indices:
        """The rows at positions that all lie in one window."""
        window = int(positions[0]) // self._window_rows
        start = window * self._window_rows
        size = min(self._window_rows, int(self._first_positions[-1]) - start)
        mixed = start + _native.permute(positions - start, size, derive_seed(self._seed, window))
        blocks = np.searchsorted(self._first_positions, mixed, side="right") - 1
        return self._first_rows[blocks] + mixed - self._first_positions[blocks]
