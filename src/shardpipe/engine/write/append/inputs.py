"""Narrows each source of a graph to the inputs that are not yet in the dataset."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardpipe.data.block import EMPTY, Block
from shardpipe.engine.identity.changes import listed
from shardpipe.engine.identity.files import Survey
from shardpipe.engine.identity.graph import GraphIdentity
from shardpipe.engine.identity.inputs import InputIdentity
from shardpipe.engine.identity.settings import describe
from shardpipe.engine.identity.values import digest
from shardpipe.engine.nodes.indexed import IndexedNode
from shardpipe.engine.nodes.source import SourceNode
from shardpipe.engine.protocols.inputs import MovableInputs
from shardpipe.engine.protocols.node import Node
from shardpipe.engine.protocols.source import OriginLookup, Source
from shardpipe.engine.protocols.stage import StageContext
from shardpipe.engine.write.append.files import FileMatch, KnownFiles, listing
from shardpipe.errors import UsageError, warn
from shardpipe.storage.inputs import InputFile

_OF_THE_DATA = ("rows", "data", "fields", "records")
"""The facts of a source that change with its data. The others say which view of it is read."""


@dataclass
class Narrowed:
    """One source, as far as it is new."""

    node: Node
    record: dict[str, Any] | None = None
    """What a later append will know the source by."""
    skipped: int = 0
    """How many files, or else whole sources or beginnings of them, are in the dataset."""
    is_old: bool = False
    changes: list[str] = field(default_factory=list)
    """Only `allow_changes` lets the run go on in spite of these."""


class _Rest(Source):
    """What is left of a source. Its records have the origins and the seeds that they had."""

    def __init__(self, whole: Any, rest: Source | None, first_row: int = 0) -> None:
        self._whole, self._rest, self._first_row = whole, rest, first_row
        if rest is not None:
            self.load = rest.load  # type: ignore[method-assign]

    @property
    def name(self) -> str:
        return str(self._whole.name)

    def splits(self) -> Sequence[Any]:
        splits = () if self._rest is None else self._rest.splits()
        if not (first := self._first_row):
            return splits
        return [range(max(x.start, first), x.stop) for x in splits if x.stop > first]

    def pieces(self, split: Any) -> Iterable[Any]:
        return () if self._rest is None else self._rest.pieces(split)

    def split_bytes(self, split: Any) -> int | None:
        return None if self._rest is None else self._rest.split_bytes(split)

    def load(self, piece: Any, context: StageContext) -> Block:
        return EMPTY

    def arrow_schema(self) -> Any:
        return None if self._rest is None else self._rest.arrow_schema()

    def origin_lookups(self, places: Collection[str]) -> Mapping[str, OriginLookup]:
        return {} if self._rest is None else self._rest.origin_lookups(places)

    def movable_inputs(self) -> MovableInputs | None:
        return self._whole.movable_inputs()  # type: ignore[no-any-return]


def narrow(
    node: Node,
    inputs: InputIdentity,
    identity: GraphIdentity,
    earlier: Sequence[Mapping[str, Any]],
) -> Narrowed:
    """A graph's leaf, given the records of the sources of earlier parts."""
    if not inputs.is_known:
        return Narrowed(node)
    source = inputs.source
    files = source.separable_files() if isinstance(source, Source) else source.rows.rows_by_file()
    record: dict[str, Any] = {
        "view": "files" if files is not None else _view(inputs, identity),
        "root": inputs.movable.root if inputs.movable else "",
        "facts": _facts(inputs),
        "paths": [] if files is not None else list(map(str, source.paths())),
        "rows": source.length() if isinstance(source, Source) else len(source.rows),
    }
    alike = [each for each in earlier if each["view"] == record["view"]]
    known = KnownFiles(group for each in alike for group in each.get("groups", ()))
    if files is not None:
        return _new_files(node, inputs, known, set(files), record)
    if "view" in record["facts"] and (change := _overlap_of_view(inputs, known, earlier, record)):
        return Narrowed(node, record, changes=[change])
    if inputs.surveys:
        return _whole_files(node, inputs, known, record)
    narrowed = _new_rows(node, inputs, alike, record)
    if not (narrowed.skipped or narrowed.changes) and len(record["paths"]) > 1:
        read = {path for each in earlier for path in each["paths"]}
        overlap = (path for path in record["paths"] if path in read)
        narrowed.changes = [f"{x} was read before, and is now one of several" for x in overlap]
    return narrowed


def _overlap_of_view(
    inputs: InputIdentity,
    known: KnownFiles,
    earlier: Sequence[Mapping[str, Any]],
    record: dict[str, Any],
) -> str:
    """Why some of a view's rows may be in the dataset, where nothing tells which."""
    facts = record["facts"]
    before = [each["facts"] for each in earlier if set(each["paths"]) & set(record["paths"])]
    if facts in before:
        return ""
    # Rows that were picked from a dataset are mostly picked again once it has grown.
    is_picked = "#" in facts["view"] and any(x.get("data") != facts.get("data") for x in before)
    has_old_files = any(known.match(x, x.files).old for x in inputs.surveys)
    if is_picked or (before and has_old_files):
        return f"{record['root']} may have rows that were read before. Append a slice of the others"
    return ""


def _facts(inputs: InputIdentity) -> dict[str, str]:
    if inputs.own_versions is not None:
        return {name: str(version) for name, version in inputs.own_versions.items()}
    return {name: fact.content for name, fact in inputs.facts.items()}


def _view(inputs: InputIdentity, identity: GraphIdentity) -> str:
    """Sources are compared only with those that have the same view."""
    steps = [step["settings"] for step in identity.stages["steps"]]
    if inputs.movable is not None and inputs.movable.root:
        view = {name: x for name, x in _facts(inputs).items() if name not in _OF_THE_DATA}
        own = next(at for at, (_, part) in enumerate(identity.parts) if part is inputs.source)
        return digest(json.dumps(view or steps[own], sort_keys=True))
    # Records in memory may only be the numbers from which the stages make the real ones.
    return digest(json.dumps(steps, sort_keys=True))


def _new_files(
    node: Node, inputs: InputIdentity, known: KnownFiles, files: set[str], record: dict[str, Any]
) -> Narrowed:
    survey = inputs.surveys[0]
    found = known.match(survey, [name for name, x in survey.files.items() if x.name in files])
    record["groups"] = [listing(survey, _to_record(found))]
    if twins := [f"{file.name} is like {old}" for file, old in found.renamed.items()]:
        warn(
            "files that count as new have the content of files that the dataset holds, so their "
            f"records are added again, unless dedup drops them:{listed(twins)}\nTo have a moved "
            "file left out, keep its name below the input folder."
        )
    if not (old := {*found.old, *found.touched}):
        return Narrowed(node, record, changes=_changes(found))
    is_old = not (found.new or found.changed)
    rest = None if is_old else _in_order(node).without_files(old)
    return Narrowed(_with_source(node, rest), record, len(old), is_old, _changes(found))


def _whole_files(
    node: Node, inputs: InputIdentity, known: KnownFiles, record: dict[str, Any]
) -> Narrowed:
    """A source that reads all its files or none. Its first group decides, and names the others."""
    surveys: Sequence[Survey] = inputs.surveys
    first = known.match(surveys[0], surveys[0].files)
    record["groups"] = [listing(survey, survey.files.values()) for survey in surveys]
    if not (first.old or first.touched or first.changed):
        return Narrowed(node, record)
    matches = [first, *(known.match(survey, survey.files) for survey in surveys[1:])]
    changes = [change for found in matches for change in _changes(found)]
    changes += [
        f"{file.name} is new, but {inputs.source.name} can only read it with the old files"
        for file in first.new
    ]
    if first.new or first.changed:
        return Narrowed(node, record, changes=changes)
    return Narrowed(_with_source(node, None), record, len(surveys[0].files), True, changes)


def _new_rows(
    node: Node, inputs: InputIdentity, alike: Sequence[Mapping[str, Any]], record: dict[str, Any]
) -> Narrowed:
    """A source that is known by checksums, such as a dataset or a list."""
    if any(each["facts"] == record["facts"] for each in alike):
        return Narrowed(_with_source(node, None), record, 1, True)
    source, rows = inputs.source, record["rows"] or 0
    grown = source if isinstance(source, Source) else source.rows
    for each in sorted(alike, key=lambda x: -(x["rows"] or 0)):
        if each["rows"] is not None and each["rows"] <= rows:
            versions = map(describe, grown.earlier_versions(each["rows"]))
            if any(version in each["facts"].values() for version in versions):
                rest = _with_source(node, _in_order(node), each["rows"])
                return Narrowed(rest, record, 1, each["rows"] == rows)
    if record["root"]:
        names = {each["root"] for each in alike} & {record["root"]}
        return Narrowed(node, record, changes=[f"{name} has other rows" for name in names])
    own = inputs.own_versions or {}
    names = {x for each in alike for x in each["facts"] if x in own and "/" in x}
    changes = [f"{x} was read before, and {source.name} cannot leave it out" for x in sorted(names)]
    return Narrowed(node, record, changes=changes)


def _to_record(found: FileMatch) -> list[InputFile]:
    return [*found.new, *found.changed, *found.touched, *found.moved]


def _changes(found: FileMatch) -> list[str]:
    touched = (f"{file.name} has a new time, and may have other content" for file in found.touched)
    return [*(f"{file.name} {how}" for file, how in found.changed.items()), *touched]


def _in_order(node: Node) -> Source:
    if isinstance(node, SourceNode):
        return node.source
    assert isinstance(node, IndexedNode)
    if node.stream.seed is not None or node.batching or type(node) is not IndexedNode:
        raise UsageError(
            f"{node.stream.rows.location} has grown since it was last read, and a shuffled, "
            "sampled or batched stream cannot leave out its old rows. Stream a slice of the others."
        )
    source: Source = node.stream.rows.as_source()  # type: ignore[attr-defined]
    return source


def _with_source(node: Node, rest: Source | None, first_row: int = 0) -> Node:
    if isinstance(node, SourceNode):
        return SourceNode(_Rest(node.source, rest, first_row), node.chain)
    assert isinstance(node, IndexedNode)
    return SourceNode(_Rest(node.stream, rest, first_row), node.before)
