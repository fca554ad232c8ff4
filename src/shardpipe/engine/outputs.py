"""Picks the workspace that serves a sink's path."""

from __future__ import annotations

from shardpipe.engine.sink import Sink
from shardpipe.engine.workspace import Workspace


def workspace_for(sink: Sink, command: str | None = None) -> Workspace:
    return Workspace(sink, command)
