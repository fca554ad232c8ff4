"""Says what differs between a stored graph and the one at hand."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from shardpipe.engine.identity.causes import cause
from shardpipe.engine.identity.files import FileChange, Survey
from shardpipe.engine.identity.graph import PYTHON, GraphIdentity, StoredGraph, verb_of
from shardpipe.engine.identity.inputs import InputIdentity
from shardpipe.storage.inputs import some_of

_SHOWN_CHANGES = 5
_FUNCTIONS = ("version", "code", "collate", "dataset", "data")
_REGROUP = "regroup"
"""The stage that carries out the batch size of the next one, and that no user writes."""


class Change(NamedTuple):
    text: str
    is_certain: bool = True
    """Otherwise it may be harmless, as a new time on a file is, and only deserves a warning."""
    obstacle: str = ""
    """Why no position but the start can outlive it."""
    is_input: bool = False
    file: str | None = None
    """A file whose records have moved, so that only a position before it outlives the change."""
    is_edit: bool = False
    """A stage may now make other records of the same input."""


def listed(texts: Sequence[str]) -> str:
    """A line for each of the first few."""
    rest = [f"and {len(texts) - _SHOWN_CHANGES:,} more"] * (len(texts) > _SHOWN_CHANGES)
    return "".join(f"\n  - {text}" for text in [*texts[:_SHOWN_CHANGES], *rest])


def setting_changes(
    old: Mapping[str, str], new: Mapping[str, str], unset: str = "the default"
) -> Iterator[tuple[str, str]]:
    """The name of each setting that differs, and a few words on how."""
    for name in {**old, **new}:
        before, after = old.get(name, unset), new.get(name, unset)
        if before != after:
            is_digest = any(x.startswith(("#", "code ", "~")) for x in (before, after))
            yield (
                name,
                f"{name} " + ("changed" if is_digest else f"was {before}, and is now {after}"),
            )


def reorders(part: object, setting: str) -> bool:
    """Whether a setting decides which records are behind a position, and not what they become."""
    return getattr(part, "kind", "") not in ("record", "global") and setting not in _FUNCTIONS


def graph_changes(old: StoredGraph, identity: GraphIdentity) -> Iterator[Change]:
    new = identity.stages
    obstacle = "" if old["shape"] == new["shape"] else "the graph has another shape"
    old_verbs, verbs = ([verb_of(step["label"]) for step in each["steps"]] for each in (old, new))
    matcher = difflib.SequenceMatcher(None, old_verbs, verbs, autojunk=False)
    for tag, old_start, old_stop, start, stop in matcher.get_opcodes():
        if tag == "equal":
            for at in range(start, stop):
                step = old["steps"][at - start + old_start]
                for change in _step_changes(step, identity, at, old["python"]):
                    yield change._replace(obstacle=obstacle or change.obstacle)
            continue
        for steps, numbers, fate in (
            (old, range(old_start, old_stop), "gone"),
            (new, range(start, stop), "new"),
        ):
            for at in numbers:
                where, size = _as_written(steps, at)
                if not size or at + 1 not in numbers:
                    text = f"{where}: {size} is {fate}" if size else f"{where} is {fate}"
                    yield Change(text, obstacle=obstacle, is_edit=True)


def _as_written(graph: StoredGraph, at: int) -> tuple[str, str]:
    """A step as the user counts and calls it, and the argument if it is only that step's size."""
    labels = [step["label"] for step in graph["steps"]]
    number = 1 + sum(verb_of(label) != _REGROUP for label in labels[:at])
    if verb_of(labels[at]) != _REGROUP:
        return f"step {number} ({labels[at]})", ""
    label = labels[at + 1]
    return f"step {number} ({label})", "batch_size" if verb_of(label) == "map_model" else "size"


def _step_changes(
    old: Mapping[str, Any], identity: GraphIdentity, at: int, python: str
) -> Iterator[Change]:
    new, (label, part) = identity.stages["steps"][at], identity.parts[at]
    step, size = _as_written(identity.stages, at)
    changes = list(setting_changes(old["settings"], new["settings"]))
    if is_labelled_anew := ("version" in old["settings"]) != ("version" in new["settings"]):
        # Only one side tells of the functions, so they cannot be said to differ.
        changes = [
            (
                name,
                f"version= was {'added' if name in new['settings'] else 'removed'}"
                if name == "version"
                else text,
            )
            for name, text in changes
            if name == "version" or not (name in _FUNCTIONS or callable(getattr(part, name, None)))
        ]
    for name, text in changes:
        if size:
            reason = f"{size} decides which records are computed together"
            yield Change(f"{step}: {size}{text.removeprefix(name)}", obstacle=reason)
            continue
        found = identity.settings[at].findings.get(name)
        if all(summaries := [each.get("names", {}).get(name) for each in (old, new)]):
            text = cause(name, *summaries)
        if python != PYTHON and found and found.has_code:
            text = (
                f"{name} cannot be compared, since Python {python} compiled it and this is "
                f"{PYTHON}. A version= on the stage lets later checkpoints fit every Python"
            )
        obstacle = f"{name} decides the order and the cuts of {label}" * reorders(part, name)
        is_edit = not (name == "version" and is_labelled_anew)
        yield Change(f"{step}: {text}", obstacle=obstacle, is_edit=is_edit)
    before, after = old.get("weights", [0]), new.get("weights", [0])
    # With another number of arrays, some are a cache, or a model that is loaded when first used.
    if before != after and before[0] == after[0]:
        yield Change(f"{step}: the weights or tables in a private attribute changed", is_edit=True)
    elif not changes and (before != after or old.get("private") != new.get("private")):
        text = "a private attribute, or a value that its function changes as it runs, differs"
        yield Change(f"{step}: {text}", is_certain=False)


def input_changes(
    old: Sequence[Mapping[str, Any]], identity: GraphIdentity, *, listed: bool
) -> Iterator[Change]:
    if len(old) != len(identity.inputs):
        return  # the steps say so
    for number, (before, inputs) in enumerate(zip(old, identity.inputs, strict=True), start=1):
        for change in _source_changes(before, inputs, listed):
            yield change._replace(text=f"input {number}: {change.text}", is_input=True)


def _source_changes(
    old: Mapping[str, Any], inputs: InputIdentity, listed: bool
) -> Iterator[Change]:
    new, source = inputs.stored(listed=listed), inputs.source
    facts = old.get("facts", {}), new.get("facts", {})
    # A position in a reader's stored order is a row number, however many rows follow.
    is_row_number = hasattr(source, "window_bytes") and source.seed is None
    is_cut_alike = old["length"] == new["length"] and facts[0].keys() == facts[1].keys()
    obstacle = "" if is_cut_alike or is_row_number else "the input is cut into other splits"
    for _, text in setting_changes(*facts, unset="absent"):
        yield Change(text, obstacle=obstacle)
    for _, text in setting_changes(old.get("cuts", {}), new.get("cuts", {})):
        yield Change(text, obstacle="the input is read in another order")
    if facts[0] == facts[1] and old.get("private") != new.get("private"):
        yield Change("a private attribute of a record, or a file's time, differs", is_certain=False)
    groups = old.get("groups", [])
    if len(groups) != len(inputs.surveys):
        yield Change("it has other files", obstacle="the input is cut into other splits")
        return
    for before, survey in zip(groups, inputs.surveys, strict=True):
        for found in survey.changes_since(before):
            change = file_change(survey, found)
            if not found.moves_records or is_row_number:
                yield change
            elif found.name is None:
                yield change._replace(obstacle="the files before the position may be others")
            else:
                yield change._replace(file=f"{survey.root}/{found.name}".rstrip("/"))


def folder_changes_since_version_1(identity: GraphIdentity, is_same_data: bool) -> Iterator[Change]:
    """How the same folders gave other records then. Version 1 kept its files, but no columns."""
    for number, inputs in enumerate(identity.inputs, start=1):
        if inputs.movable is None:
            continue
        earlier = f"input {number}: the shardpipe that began this run"
        if columns := inputs.movable.path_columns:
            yield Change(
                f"{earlier} gave its records no partition columns, and this one adds "
                f"{some_of(list(columns))}. To go on without them, pass a list of the files",
                is_input=True,
            )
        if (files := inputs.movable.dead_files) and not is_same_data:
            yield Change(
                f"{earlier} also read files that hold no live rows, which this one leaves out: "
                f"{some_of(list(files))}",
                obstacle="the position counts those files",
                is_input=True,
            )


def file_change(survey: Survey, change: FileChange) -> Change:
    what = change.what if change.name is None else f"{change.name or 'it'} {change.what}"
    if change.is_certain:
        return Change(f"{survey.root} changed: {what}")
    return Change(
        f"{survey.root}: {what}, with the same size, and was at most sampled", is_certain=False
    )
