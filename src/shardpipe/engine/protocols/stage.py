"""The three kinds of stage. The engine plans from the kind alone."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipe.data.block import Block
from shardpipe.data.columns import Indices
from shardpipe.data.counts import Count, Dropped
from shardpipe.data.origins import Origin, Origins
from shardpipe.data.volumes import TextSizes
from shardpipe.errors import ShardpipeError, StageError


class StageContext:
    """A source's or stage's line to the run: the epoch, randomness, and the report."""

    def __init__(self, label: str, kind: str, epoch: int) -> None:
        self.epoch = epoch
        self.count = Count(label, kind)

    def drop(self, origins: Origins, reason: str, detail: str = "", *, bad: bool = True) -> None:
        """Account for records that are not passed on. Every one of them must come here."""
        if len(origins):
            self.count.dropped.append(Dropped(origins, reason, detail, bad))

    def keep(
        self, block: Block, keep: NDArray[np.bool_], reason: str, *, bad: bool = True
    ) -> Block:
        """The records marked in `keep`; the others are dropped."""
        if keep.all():
            return block
        self.drop(block.origins.take(np.flatnonzero(~keep)), reason, bad=bad)
        return block.where(keep)

    def note(self, name: str, count: int = 1) -> None:
        """Count something done to records that are kept, such as truncation."""
        if count:
            self.count.notes[name] = self.count.notes.get(name, 0) + int(count)

    def rng(self, seed: int, *more: int) -> np.random.Generator:
        """A generator seeded by (seed, epoch, more): an origin's id, or a window's number."""
        return np.random.default_rng([seed, self.epoch, *more])

    def failure(self, error: Exception, where: object) -> StageError:
        """The error to raise when a record's processing raised `error`."""
        kind = "" if isinstance(error, ShardpipeError) else f"{type(error).__name__}: "
        return StageError(f"stage {self.count.stage} failed on {where}: {kind}{error}")

    @contextlib.contextmanager
    def error_context(self, where: object) -> Iterator[None]:
        """Name the stage and `where` in any error that is not one of ours."""
        try:
            yield
        except ShardpipeError as error:
            if not isinstance(error, StageError) and self.count.kind != "source":
                error.args = (f"stage {self.count.stage}: {error}",)
            raise
        except Exception as error:
            raise self.failure(error, where) from error

    blaming = error_context  # its name in the first release

    def flush(self) -> Count:
        count, self.count = self.count, Count(self.count.stage, self.count.kind)
        return count


class Stage:
    """A deterministic, picklable step of a graph that keeps no state of its own.

    Its public attributes are its settings, and part of the graph's fingerprint. In a dataclass,
    those left at their default are not, so a new setting does not void older checkpoints.
    """

    kind: ClassVar[str]
    cluster_obstacle: ClassVar[str] = ""
    """Why the stage must be refused on a cluster, if its kind does not say."""

    @property
    def name(self) -> str:
        """What reports, errors and `explain()` call it."""
        return type(self).__name__

    @property
    def varies_by_epoch(self) -> bool:
        return getattr(self, "seed", None) is not None

    @property
    def uses_gpu(self) -> bool:
        """Its tasks on a cluster must hold a GPU, if there are any."""
        return False

    def _numbered_classes(self) -> Sequence[str]:
        """The names that its labels 0, 1, 2, ... stand for. An append must keep their meaning."""
        return ()

    def length(self, rows: int) -> int | None:
        """How many records come out of `rows` good ones, if that is known."""
        return None


class RecordStage(Stage, ABC):
    """Treats each record on its own. Such stages are fused, and run on many blocks at once."""

    kind = "record"
    one_to_one: ClassVar[bool] = False
    """Each record gives one with the same origin, or is dropped. An indexed stream stays so."""
    keeps_origins: ClassVar[bool] = True
    """An output's origin does not depend on the other records of its block."""

    @abstractmethod
    def apply(self, block: Block, context: StageContext) -> Iterable[Block]:
        """The output for a non-empty block, in several blocks if it is large."""

    def length(self, rows: int) -> int | None:
        return rows if self.one_to_one else None


class Drained(NamedTuple):
    """A window's output, how many leading records it is done with, and a note for the next."""

    block: Block
    used: int
    memo: Any = None


class WindowStage(Stage, ABC):
    """Arranges runs of neighbouring records. Each consumer has its own window.

    The output must not depend on how the input was cut into blocks. The engine checkpoints the
    position of the first unused record and the memo, which must be small JSON data.
    """

    kind = "window"
    keeps_records: ClassVar[bool] = False
    """It only reorders: the same records come out whichever consumer has them."""
    only_cuts: ClassVar[bool] = False
    """It passes on the records as they came, in other blocks, and never looks at one."""

    @property
    def window_rows(self) -> int:
        """`drain` is not called with fewer records, except at the end."""
        return 1

    @property
    def block_rows(self) -> int | None:
        """The size of the blocks that the next stage gets, where it matters."""
        return None

    @property
    def split_seed(self) -> int | None:
        """Set by a shuffle, to have the source's splits read in a random order too."""
        return None

    @abstractmethod
    def drain(self, window: Block, memo: Any, last: bool, context: StageContext) -> Drained:
        """Give all the output that `window` settles. When `last`, use every record."""

    def starts(self, window: Block, memo: Any, outputs: int) -> tuple[Indices, Indices] | None:
        """For each output of `drain`, the record where it starts and the tokens of that before it.

        Define it if the stage keeps the order, and its memo is such a number of tokens or None.
        A mix before the stage can then change at any output, and not only between windows.
        """
        return None

    def measure(self, block: Block) -> NDArray[Any] | None:
        """A small value for each record of a non-empty block, if `foresee` needs one."""
        return None

    def foresee(self, rows: int, measures: Any, memo: Any) -> tuple[int, Any]:
        """The `used` and the `memo` that `drain` gives for a window that is not the last.

        Define it to run on a cluster, whose driver plans all windows without seeing a record.
        """
        raise NotImplementedError


class BatchingStage(WindowStage):
    """Makes one record of every `size` records. An indexed stream runs it in parallel."""

    size: int
    drop_last: bool

    @abstractmethod
    def combine(self, block: Block, offsets: Sequence[int], context: StageContext) -> list[Any]:
        """One batch for each run of records between neighbouring offsets."""

    @property
    def window_rows(self) -> int:
        return self.size

    def length(self, rows: int) -> int:
        return rows // self.size if self.drop_last else -(-rows // self.size)

    def batches(self, block: Block, offsets: Indices, context: StageContext) -> Block:
        """The batches as a block, each named after its first record."""
        batches = self.combine(block, offsets.tolist(), context) if len(block) else []
        return Block(batches, block.origins.grouped(offsets, is_batch=True))

    def drain(self, window: Block, memo: Any, last: bool, context: StageContext) -> Drained:
        rows = len(window)
        end = rows if last and not self.drop_last else rows - rows % self.size
        if last:
            context.drop(window.origins.take(slice(end, rows)), "drop_last", bad=False)
        offsets = np.append(np.arange(0, end, self.size), end)
        return Drained(self.batches(window.slice(0, end), offsets, context), rows if last else end)

    def starts(self, window: Block, memo: None, outputs: int) -> tuple[Indices, Indices]:
        return np.arange(outputs) * self.size, np.zeros(outputs, np.int64)

    def foresee(self, rows: int, measures: None, memo: None) -> tuple[int, None]:
        return rows - rows % self.size, None


class GroupingStage(WindowStage):
    """Makes one record of several that are in the same group, and need not be neighbours.

    The engine keeps an open batch for each group, and calls `drain` with one that is closed.
    """

    drop_last: bool

    @property
    @abstractmethod
    def max_groups(self) -> int:
        """How many batches may be open at once."""

    @abstractmethod
    def too_many_groups(self, origin: Origin) -> str:
        """The error message for the record that would open one more."""

    @abstractmethod
    def groups(self, block: Block, context: StageContext) -> Iterable[tuple[int, Hashable, float]]:
        """The index, the group and the cost of each record, in order. It drops all others."""

    @abstractmethod
    def fits(self, rows: int, largest: float, total: float) -> bool:
        """Whether a batch may have so many records, with such a largest cost and total."""

    @abstractmethod
    def combine(self, rows: Block, context: StageContext) -> Any:
        """One batch."""

    def drain(self, window: Block, memo: Any, last: bool, context: StageContext) -> Drained:
        origins = window.origins.grouped(np.array([0, len(window)]), is_batch=True)
        return Drained(Block([self.combine(window, context)], origins), len(window))


class Keyed(NamedTuple):
    """Records with their keys, and the sizes of their texts if the report is to count those."""

    block: Block
    keys: NDArray[np.uint64]
    text_sizes: TextSizes | None = None


class GlobalStage(Stage):
    """Decides once for all consumers: the first record of each key stays, up to a limit.

    A record may have several keys. It then stays only if no earlier record had any of them.
    """

    kind = "global"
    keyed: ClassVar[bool] = False
    limit: int | None = None
    skips_first: int = 0
    """How many records to leave out at the start, in a stage that has no keys."""
    key_words: ClassVar[int] = 2
    """The 64-bit words in one key: 1 or 2."""
    duplicate_reason: ClassVar[str] = "duplicate"
    names_matches: ClassVar[bool] = False
    """Its rejects say which record they matched, even without `trace_duplicates`."""

    @property
    def row_words(self) -> int:
        """The words in all keys of one record."""
        return self.key_words

    @property
    def key_fields(self) -> tuple[str, ...] | None:
        """The fields that the keys are made of, if they are known."""
        return None

    @property
    def key_memory(self) -> int | None:
        """The bytes that the keys may take before they spill; by default those of the run."""
        return None

    def keys(self, block: Block, context: StageContext) -> NDArray[np.uint64]:
        """Digests of the records, shaped (records, row_words). Runs on many blocks at once."""
        raise NotImplementedError(f"{self.name} is keyed, so it must define keys()")

    def with_keys(self, block: Block, context: StageContext) -> Keyed:
        """Override it to drop the bad records, of which no keys can be made."""
        return Keyed(block, self.keys(block, context))
