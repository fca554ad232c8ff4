"""Picks where a conversion keeps its work and which engine does it."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from shardpipe.data.report import Report
from shardpipe.data.survey import Survey
from shardpipe.engine.load.devices import note_current_gpu
from shardpipe.engine.nodes.source import SourceNode
from shardpipe.engine.protocols.node import Node
from shardpipe.engine.protocols.sink import Sink
from shardpipe.engine.write.conversion import Conversion, convert, fill_locally
from shardpipe.engine.write.engines import CLUSTER_ENGINES
from shardpipe.engine.write.options import RunSettings
from shardpipe.errors import UsageError, warn
from shardpipe.storage.local.faults import explaining_output_faults
from shardpipe.storage.output.choose import workspace_for


def write(graph: Node, epoch: int, sink: Sink, settings: RunSettings) -> Report:
    if not isinstance(sink, Sink):
        raise UsageError(f"write() takes a sink, such as sp.LMDBSink(path), not {sink!r}")
    note_current_gpu()
    if isinstance(graph, SourceNode) and not graph.chain.stages:
        graph = replace(graph, source=graph.source.as_stored())
    convert_by = partial(_convert, graph, epoch, sink, settings)
    if not settings.on_cluster:
        return convert_by(fill_locally)
    # Imported late, since a local run would spend 20 ms on them.
    from shardpipe.engine.cluster.fill import fill_on_cluster
    from shardpipe.engine.cluster.graph import refuse_unfit

    back_end = importlib.import_module(CLUSTER_ENGINES[settings.engine])
    refuse_unfit(graph, back_end.NAME)
    report: Report = back_end.run(
        graph, sink, settings, lambda tasks: convert_by(partial(fill_on_cluster, tasks))
    )
    return report


def _convert(
    graph: Node, epoch: int, sink: Sink, settings: RunSettings, fill: Callable[[Conversion], None]
) -> Report:
    """Only one process of a job comes here."""
    result: Report | Survey | None = None
    while not isinstance(result, Report):
        with explaining_output_faults(sink.path):
            workspace = workspace_for(sink, settings.command)
            result = convert(graph, epoch, sink, workspace, settings, fill, result)
    for message in result.losses(set()):
        warn(message)
    return result
