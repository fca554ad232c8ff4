"""The methods of a pipe that run it to look at its records, as in a notebook."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from shardpipe.arguments import whole_number
from shardpipe.data.block import Block
from shardpipe.data.report import Report
from shardpipe.engine.nodes.indexed import IndexedNode
from shardpipe.engine.protocols.node import Context, Runner
from shardpipe.engine.workers.nesting import reading_inside_engine
from shardpipe.errors import ShardpipeWarning
from shardpipe.streams import tables
from shardpipe.streams.base import BasePipe
from shardpipe.streams.stages.selecting import Take

if TYPE_CHECKING:
    import pandas as pd


class LookingVerbs(BasePipe):
    """Each sees the whole stream of the current epoch, whatever the rank, and moves no position."""

    def head(self, count: int = 5) -> list[Any]:
        """The first `count` records. It reads little further."""
        blocks = self.through(Take(whole_number("count", count, 0)))._blocks()
        return [record for block in blocks for record in block.records()]

    def count(self) -> int:
        """How many records there are. It runs the pipe, unless that is a reader's bare stream."""
        if isinstance(self.graph, IndexedNode) and not self.graph.has_maps:
            return self.graph.length()
        return sum(map(len, self._blocks()))

    def to_arrow(self) -> pa.Table:
        """All records as a table in memory. A key that a record lacks is null.

        Tensors keep their dtype: those of one shape as `pa.fixed_shape_tensor`, others as lists.
        """
        return tables.to_arrow(list(self._blocks()))

    def to_pandas(self) -> pd.DataFrame:
        """All records as a DataFrame in memory, with a NumPy array for each tensor."""
        return tables.to_pandas(list(self._blocks()))

    def _blocks(self) -> Iterator[Block]:
        report, steps = Report(), self.graph.run(Context(Runner(), self.epoch), None)
        with reading_inside_engine(), contextlib.closing(steps):
            for block, _, counts in steps:
                report.add(counts)
                if len(block):
                    yield block
        for reason, examples in report.examples.items():
            message = f"{report.rejected[reason]:,} skipped as {reason!r}, such as {examples[0]}"
            warnings.warn(f"bad records: {message}", ShardpipeWarning, stacklevel=3)
