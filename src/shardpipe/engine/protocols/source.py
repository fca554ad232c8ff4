"""What the engine needs from a source."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import pyarrow as pa

from shardpipe.data.block import BLOCK_BYTES, Block
from shardpipe.data.columns import Indices, weigh
from shardpipe.data.origins import Origins, Place
from shardpipe.engine.protocols.inputs import MovableInputs
from shardpipe.engine.protocols.stage import StageContext
from shardpipe.storage.inputs import InputFile

OriginLookup: TypeAlias = Callable[[Indices], Origins]
"""Gives the stored origins of some rows of a place."""

_MAX_BLOCK_ROWS = 1024


class Source(ABC):
    """An ordered list of splits, each made of pieces, each of which loads as one block.

    Splits are dealt to consumers. A split's pieces are listed in order on one thread, which
    should be cheap; they are loaded on many. All cuts depend on the input alone.
    Public attributes are settings, and part of the fingerprint.
    """

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def seekable(self) -> bool:
        """False if a resume must read a split of unbounded size again from its start."""
        return True

    @property
    def has_gaps(self) -> bool:
        """Whether some records are known to have None in a field where others have a value."""
        return False

    @abstractmethod
    def splits(self) -> Sequence[Any]:
        """Asked once a run. Each split is picklable."""

    def pieces(self, split: Any) -> Iterable[Any]:
        """The picklable pieces of a split. By default the split is its only piece."""
        return (split,)

    def split_bytes(self, split: Any) -> int | None:
        """The size of a split that is its own only piece. Small neighbours then share a block."""
        return None

    @abstractmethod
    def load(self, piece: Any, context: StageContext) -> Block:
        """Read a piece. Records that cannot be decoded go to `context.drop`."""

    def inputs(self) -> dict[str, str] | None:
        """Each input's name and version, such as size and time; None if they cannot be known.

        Knowing them lets consumers share a dedup index, and promises that the source ends.
        """
        return None

    def movable_inputs(self) -> MovableInputs | None:
        """The inputs apart from where they lie. Without it, `inputs` is compared as it is."""
        return None

    def arrow_schema(self) -> pa.Schema | None:
        """The types and metadata that the input states, for a sink to keep what still holds."""
        return None

    def origin_lookups(self, places: Collection[str]) -> Mapping[str, OriginLookup]:
        """Of the places with these names, those that are stored data with origins of its own."""
        return {}

    def separable_files(self) -> Collection[str] | None:
        """The names of the files that it reads, if `without_files` can leave any of them out."""
        return None

    def without_files(self, files: Collection[InputFile]) -> Source:
        """For an append: a source that gives the records of the other files as this one does."""
        raise NotImplementedError

    def earlier_versions(self, rows: int) -> Iterable[object]:
        """What one of its facts may have been when it had only its first `rows` records.

        An append then leaves those out. For that, its splits must be ranges of record numbers.
        """
        return ()

    def as_stored(self) -> Source:
        """The source that a write with no stage reads: one that leaves its media encoded."""
        return self

    def paths(self) -> Sequence[str]:
        """The files and folders that an output must not overlap."""
        return ()

    def length(self) -> int | None:
        return None


class LongPiece(ABC):
    """A piece that one worker reads a part at a time, and takes each through the stages.

    The parts reuse one another's memory, and are still in the CPU's cache for the stages.
    """

    @abstractmethod
    def parts(self) -> Iterator[Any]:
        """Smaller pieces with the same records, which `Source.load` takes."""


def piece_parts(piece: Any) -> Iterable[Any]:
    return piece.parts() if isinstance(piece, LongPiece) else (piece,)


class RecordSource(Source):
    """The simplest source to write: list the splits, and yield the records of one."""

    @abstractmethod
    def read(self, split: Any) -> Iterable[Any]:
        """The split's records, in the same order every time."""

    def place(self, split: Any) -> Place:
        """How errors and rejects name the split."""
        return Place(f"{self.name}({split})")

    def pieces(self, split: Any) -> Iterator[Block]:
        records, place = iter(self.read(split)), self.place(split)
        start, size = 0, 1
        while rows := list(itertools.islice(records, size)):
            yield Block(rows, Origins.at(place, range(start, start + len(rows))))
            start += len(rows)
            # Blocks start small, so that few slow records still spread over all workers.
            fitting = BLOCK_BYTES * len(rows) // weigh(rows)
            size = max(1, min(start // 16, fitting, _MAX_BLOCK_ROWS))

    @staticmethod
    def load(piece: Block, context: StageContext) -> Block:
        # Static, so that worker processes get blocks and never the source, which may not pickle.
        return piece
