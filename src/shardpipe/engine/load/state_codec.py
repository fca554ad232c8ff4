"""The state of a pipe or loader: a flat dict of numbers and strings.

Its keys suit `torch.distributed.checkpoint`, which loads into the keys of a fresh state, and stores
one rank's copy of a key that several have. So the keys never change, within a run or between
versions, and ranks share the position's key only where any one's position serves them all.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from shardpipe.engine.identity import version_1
from shardpipe.engine.identity.changes import (
    Change,
    folder_changes_since_version_1,
    graph_changes,
    input_changes,
)
from shardpipe.engine.identity.graph import GraphIdentity
from shardpipe.engine.identity.history import History
from shardpipe.engine.identity.positions import StoredPosition, obstacle, warn_if_edits_shift
from shardpipe.engine.load.position import UNKNOWN, Position
from shardpipe.engine.load.remixing.lanes import remixed
from shardpipe.engine.load.remixing.stored_mix import changed_mix, mix_changes, stored_mix
from shardpipe.engine.load.resizing import adopt_batch_size, resized
from shardpipe.engine.load.stored_position import decode, encode, with_lanes_in_step
from shardpipe.engine.nodes.resizing.batching import with_batch_size
from shardpipe.engine.protocols.node import Node
from shardpipe.errors import StateError

VERSION = 2

_FIX = "Build it as it was, or skip load_state_dict() and call set_epoch() to start anew."
_PERMIT = (
    "pass allow_changes=True to load_state_dict(), or call pipe.allow_changes() first if "
    "StatefulDataLoader, torch.distributed.checkpoint, accelerate or Lightning loads the state"
)


class StateCodec:
    """Writes and reads the states of one graph."""

    def __init__(self, graph: Node) -> None:
        self._graph = graph
        self._identity = GraphIdentity(graph)

    @cached_property
    def _stages(self) -> str:
        mix = stored_mix(self._graph)
        return _compact({**self._identity.stages, **({"mix": mix} if mix else {})})

    @cached_property
    def _inputs(self) -> str:
        return _compact(self._identity.stored_inputs(listed=False))

    def dump(self, position: Position, history: History, key: str, rank: int) -> dict[str, Any]:
        past = {name: value for name, value in history.stored().items() if value}
        return {
            "version": VERSION,
            "graph": f"[{self._stages},{_compact(past)}]",
            "data": self._inputs,
            "epoch": position.epoch,
            key: encode(position, rank),
        }

    def load(
        self, state: Mapping[str, Any], rank: int, layout: Position | None, allow_changes: bool
    ) -> tuple[Position, History]:
        """The position and the history to go on with, or a refusal that says what differs.

        If the position has the `layout` of this one, only the rank's own lane must stay known.
        """
        needed = {"version", "graph", "data", "epoch"}
        if not isinstance(state, Mapping) or not needed < state.keys():
            raise StateError("this is not a state from a shardpipe state_dict()")
        if state["version"] > VERSION:
            raise StateError("this state was saved by a newer shardpipe. Upgrade to load it.")
        old_size = old_mix = None
        if state["version"] == 1:
            stored = History(began_in_version_1=True).stored()
            changes = self._changes_since_version_1(state)
        else:
            stages, stored = json.loads(state["graph"])
            old_size = adopt_batch_size(stages, self._graph)
            data = json.loads(state["data"])
            if old_mix := changed_mix(stages, self._graph):
                changes = mix_changes(stages, data, self._identity)
            else:
                inputs = input_changes(data, self._identity, listed=False)
                changes = [*graph_changes(stages, self._identity), *inputs]
        stored = History().stored() | stored
        history = History.restored(stored, allow_changes=allow_changes, fix=_FIX, permit=_PERMIT)
        position = decode(state, rank)
        begun = [x for x in position.lanes if x.state is not None or x.taken or x.earlier]
        lane, is_whole = (begun or position.lanes)[0], position.consumer(0).is_whole
        at = StoredPosition(lane.state, bool(lane.taken or lane.earlier), is_whole)
        if refusal := history.refusal(changes, obstacle(changes, self._identity, at)):
            is_input = all(change.is_input for change in changes if change.is_certain)
            raise StateError(
                f"this state is from another {'dataset' if is_input else 'graph'}:{refusal}"
            )
        history.accept(changes, self._identity, "the loaded state")
        places = (StoredPosition(x.state, bool(x.taken or x.earlier)) for x in begun)
        warn_if_edits_shift(changes, places, "the loaded state", "edit between two epochs")
        if old_mix:
            graph = self._graph if old_size is None else with_batch_size(self._graph, old_size)
            only_lane = rank if layout and position.has_layout_of(layout) else None
            position = remixed(position, graph, old_mix, history, only_lane)
        if old_size is None:
            return position, history
        if history.began_in_version_1 and any(lane.phase == UNKNOWN for lane in position.lanes):
            position = with_lanes_in_step(position, with_batch_size(self._graph, old_size))
        return resized(position, self._graph, old_size), history

    def _changes_since_version_1(self, state: Mapping[str, Any]) -> list[Change]:
        """Such a state has one digest of the stages and one of the inputs, and can name nothing."""
        changes, sources = [], [each.source for each in self._identity.inputs]
        if state["graph"] != version_1.fingerprint(version_1.describe_stages(self._identity.parts)):
            is_alike = ("position" in state) == self._graph.is_indexed
            text = "a stage, an argument, a function's code or a value that it captures differs"
            changes.append(
                Change(
                    text, obstacle="" if is_alike else "the graph has another shape", is_edit=True
                )
            )
        is_same_data = state["data"] == version_1.fingerprint(version_1.describe_inputs(sources))
        changes += folder_changes_since_version_1(self._identity, is_same_data)
        if not is_same_data:
            changes.append(
                Change("an input, or the path or time of a file, differs", is_input=True)
            )
        return changes


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
