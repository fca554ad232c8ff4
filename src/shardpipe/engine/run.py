"""Picks where a conversion keeps its work and which engine does it."""

from __future__ import annotations

from shardpipe.engine.conversion import convert, fill_locally
from shardpipe.engine.node import Node
from shardpipe.engine.options import RunSettings
from shardpipe.engine.outputs import workspace_for
from shardpipe.engine.report import Report
from shardpipe.engine.sink import Sink
from shardpipe.errors import UsageError


def write(graph: Node, epoch: int, sink: Sink, settings: RunSettings) -> Report:
    if not isinstance(sink, Sink):
        raise UsageError(f"write() takes a sink, such as sp.LMDBSink(path), not {sink!r}")
    return convert(graph, epoch, workspace_for(sink, settings.command), settings, fill_locally)
