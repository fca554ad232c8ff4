"""What a conversion is making, and whether it may continue the work that it finds."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from shardpipe.engine.identity import version_1
from shardpipe.engine.identity.changes import (
    Change,
    file_change,
    folder_changes_since_version_1,
    graph_changes,
    input_changes,
    listed,
    reorders,
    setting_changes,
)
from shardpipe.engine.identity.graph import GraphIdentity, verb_of
from shardpipe.engine.identity.history import History
from shardpipe.engine.identity.positions import StoredPosition, obstacle, warn_if_edits_shift
from shardpipe.engine.identity.settings import settings_of
from shardpipe.engine.protocols.node import Node
from shardpipe.engine.protocols.sink import Sink
from shardpipe.engine.write.options import RunSettings
from shardpipe.errors import warn

_FIXED = {
    "output": "the output has another layout",
    "run": "it counts in another epoch, engine or mode",
}
_OTHER_SPLITS = "the input is cut into other splits"


class Plan:
    """`plan.json` keeps the description that a conversion began with.

    Once a run goes on with another, the journal holds that one, so both change in one commit.
    """

    def __init__(self, graph: Node, epoch: int, sink: Sink, settings: RunSettings) -> None:
        self._identity, self._sink = GraphIdentity(graph), sink
        engine = settings.engine if settings.on_cluster else "local"
        self._run = {"epoch": str(epoch), "engine": engine}
        self._run |= {"append": "True"} if sink.append else {}
        self._allow_changes = settings.allow_changes
        self._is_amended = False
        self.history = History(allow_changes=settings.allow_changes)
        self.labels: dict[str, str] = {}
        """The present label of each stage that an earlier run knew by another."""

    @property
    def identity(self) -> GraphIdentity:
        return self._identity

    @cached_property
    def description(self) -> dict[str, Any]:
        (output,) = settings_of([(self._sink, "")])
        return {
            "graph": self._identity.stages,
            "inputs": self._identity.stored_inputs(listed=True),
            "output": {"format": type(self._sink).__name__, **output.stored()["settings"]},
            "run": self._run,
        }

    def refusal(
        self, plan: Mapping[str, Any], journal: Mapping[str, Any] | None, fix: str
    ) -> str | None:
        """What keeps this run from continuing another. If nothing does, it takes over that one."""
        journal = journal or {}
        fresh = History(began_in_version_1=plan["version"] == 1).stored()
        history = History.restored(
            journal.get("history", fresh), allow_changes=self._allow_changes, fix=fix
        )
        old = journal.get("description", plan["description"])
        changes = list(self._changes(old) if "graph" in old else self._changes_since_version_1(old))
        changes += map(Change, journal.get("changed_while_read", ()))
        fixed = next((x.obstacle for x in changes if x.obstacle in _FIXED.values()), "")
        position = journal.get("position") or {}
        # A cluster's position is no state of the graph, and a complete run has none left.
        at = StoredPosition(None if journal.get("complete") else position.get("graph", {}))
        reason = (fixed or obstacle(changes, self._identity, at)) if journal else ""
        if (refusal := history.refusal(changes, reason)) is None and journal:
            what = f"the conversion into {self._sink.path}"
            history.accept(changes, self._identity, what)
            warn_if_edits_shift(changes, [at], what, "delete its work folder and start again")
            self.history, self._is_amended = history, self.description != plan["description"]
            self._follow_labels(old)
        return refusal

    def start_afresh(self) -> None:
        self.history, self._is_amended = History(allow_changes=self._allow_changes), False

    def journal_entries(self) -> dict[str, Any]:
        amended = {"description": self.description} if self._is_amended else {}
        return {"history": self.history.stored(), **amended}

    def changed_while_read(self) -> list[str]:
        """How the inputs differ from those that the run began with. Doubts are only warned of."""
        changes = []
        for inputs in self._identity.inputs:
            for survey in inputs.surveys:
                changes += [file_change(survey, x) for x in survey.changes_until_now()]
            if inputs.own_versions is not None:
                found = setting_changes(inputs.own_versions, inputs.source.inputs() or {}, "absent")
                changes += [Change(text) for _, text in found]
        if doubts := [change.text for change in changes if not change.is_certain]:
            warn(f"an input may have changed while {self._sink.path} was written:{listed(doubts)}")
        return [f"while it was read, {change.text}" for change in changes if change.is_certain]

    def _changes(self, old: Mapping[str, Any]) -> Iterator[Change]:
        yield from graph_changes(old["graph"], self._identity)
        yield from input_changes(old["inputs"], self._identity, listed=True)
        yield from _fixed_changes(old, self.description)

    def _changes_since_version_1(self, old: Mapping[str, Any]) -> Iterator[Change]:
        identity = self._identity
        steps = version_1.describe_stages(identity.parts)
        inputs = version_1.describe_inputs([each.source for each in identity.inputs])
        output = {"format": type(self._sink).__name__, **version_1.settings_of(self._sink)}
        yield from _fixed_changes(old, {"output": output, "run": self._run})
        labels = _labels_of_version_1(old)
        if list(map(verb_of, labels)) != [verb_of(label) for label, _ in identity.parts]:
            yield Change(
                f"the steps were {' > '.join(labels)}", obstacle="the graph has another shape"
            )
            return
        old_steps = (settings for name, settings in old.items() if name.startswith("step "))
        for before, (step, after), (label, part) in zip(
            old_steps, steps.items(), identity.parts, strict=True
        ):
            for name, text in setting_changes(before, after):
                # The order of files was kept as their paths, and their sizes are checked below.
                is_obstacle = reorders(part, name) and name != "order"
                yield Change(
                    f"{step}: {text}",
                    obstacle=f"{name} decides the order and the cuts of {label}" * is_obstacle,
                    is_edit=True,
                )
        is_same_data = all(old[name] == after for name, after in inputs.items())
        yield from folder_changes_since_version_1(identity, is_same_data)
        for name, after in inputs.items():
            reason = "" if _sizes(old[name]) == _sizes(after) else _OTHER_SPLITS
            for _, text in setting_changes(old[name], after, "absent"):
                yield Change(f"{name}: {text}", obstacle=reason, is_input=True)

    def _follow_labels(self, old: Mapping[str, Any]) -> None:
        labels = (
            [x["label"] for x in old["graph"]["steps"]]
            if "graph" in old
            else _labels_of_version_1(old)
        )
        present = [label for label, _ in self._identity.parts]
        if list(map(verb_of, labels)) == list(map(verb_of, present)):
            self.labels = dict(zip(labels, present, strict=True))


def _fixed_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[Change]:
    for part, reason in _FIXED.items():
        for name, text in setting_changes(old[part], new[part]):
            yield Change(f"{part}: {text}", obstacle=reason * (name != "code"))


def _labels_of_version_1(description: Mapping[str, Any]) -> list[str]:
    return [found[1] for name in description if (found := re.fullmatch(r"step \d+ \((.*)\)", name))]


def _sizes(versions: Mapping[str, str]) -> list[str]:
    """What version 1 kept of an input's cuts: the size of each file, or a number of rows."""
    return [x.partition(" bytes,")[0] for x in versions.values() if not x.startswith("#")]
