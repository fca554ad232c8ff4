"""Plans the part that a conversion makes: a dataset's first, or the next."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any

import zstandard

from shardpipe.engine.identity.changes import graph_changes, listed
from shardpipe.engine.identity.graph import GraphIdentity
from shardpipe.engine.nodes.chain_node import ChainNode
from shardpipe.engine.nodes.concat import ConcatNode
from shardpipe.engine.nodes.global_node import GlobalNode
from shardpipe.engine.nodes.permute.node import PermuteNode
from shardpipe.engine.nodes.planner import attach
from shardpipe.engine.nodes.window import WindowNode
from shardpipe.engine.nodes.zip import ZipNode
from shardpipe.engine.protocols.node import Node
from shardpipe.engine.protocols.sink import Sink, sidecar_path
from shardpipe.engine.protocols.stage import Stage
from shardpipe.engine.protocols.stored import StoredDataset
from shardpipe.engine.write.append.dedup_keys import DedupKeys
from shardpipe.engine.write.append.inputs import Narrowed, narrow
from shardpipe.engine.write.append.models import PartModels
from shardpipe.engine.write.append.padding import PadAbsent
from shardpipe.errors import InputError, SchemaError, StateError, UsageError, warn
from shardpipe.storage.local.disk import replace_file

ALREADY_IN = "inputs already in the dataset"

_INPUTS = "inputs"
_VERSION = 1
_READ_ALL = (ChainNode, WindowNode, PermuteNode, ConcatNode, GlobalNode)
_ALLOW = "allow_changes=True (--allow-changes)"


class NewPart:
    """Make it with the output locked. It refuses what would not fit the stored rows."""

    def __init__(
        self, identity: GraphIdentity, sink: Sink, scratch: Path, *, allow_changes: bool
    ) -> None:
        self._identity, self._path, self._allow_changes = identity, sink.path, allow_changes
        stored, self.sink = sink.continued(allow_changes) if sink.append else (None, sink)
        self.changes: list[str] = []
        """What `allow_changes` let the run go on in spite of."""
        self._earlier = [] if stored is None else list(self._records(stored, scratch))
        self._keys = DedupKeys(identity, stored, scratch)
        self._models = PartModels(stored, scratch)
        self._sources: list[Narrowed] = []
        self._is_cut = False
        stages = (part for _, part in identity.parts if isinstance(part, Stage))
        self._classes = [list(names) for x in stages if (names := x._numbered_classes())]
        self.graph = self._rebuilt(identity.graph, is_read_whole=True, is_last=True)
        if optional := self.sink._optional_fields:
            self.graph = attach(self.graph, PadAbsent(tuple(optional)))
        self.skipped = sum(source.skipped for source in self._sources)
        self.notes = {ALREADY_IN: self.skipped} if self.skipped else {}
        self.is_empty = all(source.is_old for source in self._sources)
        if stored is not None:
            self._pin(stored, scratch)
            self._check(stored)
        self._keys.remove_others()
        record = {
            "version": _VERSION,
            "sources": [x.record for x in self._sources if x.record],
            "graph": identity.stages,
            "is_cut": self._is_cut,
            **({"classes": self._classes} if self._classes else {}),
        }
        data = zstandard.compress(json.dumps(record).encode())
        sidecar_path(scratch, _INPUTS).write_bytes(data)  # every run writes it again

    def store_models(self, models: Mapping[str, str]) -> list[str]:
        """Call it once all rows are made. It returns how the models differ from the last ones."""
        if (changes := self._models.store(models)) and not self._allow_changes:
            warn(f"{self._path} gets rows of another model than its older rows:{listed(changes)}")
        return changes

    def _records(self, stored: StoredDataset, scratch: Path) -> Iterator[dict[str, Any]]:
        for part in range(len(stored.part_rows)):
            if path := stored.sidecar(part, _INPUTS, scratch):
                record = json.loads(zstandard.decompress(path.read_bytes()))
                if record["version"] > _VERSION:
                    raise InputError(f"a newer shardpipe wrote {self._path}. Upgrade to add to it.")
                yield record

    def _rebuilt(self, node: Node, *, is_read_whole: bool, is_last: bool) -> Node:
        if not node.inputs:
            source = node.operators()[0][1]
            inputs = next(each for each in self._identity.inputs if each.source is source)
            earlier = [source for record in self._earlier for source in record["sources"]]
            self._sources.append(narrow(node, inputs, self._identity, earlier))
            self._is_cut |= not is_read_whole
            return self._sources[-1].node
        has_limit = isinstance(node, GlobalNode) and node.stage.limit is not None
        reads_all = is_read_whole and isinstance(node, _READ_ALL) and not has_limit
        keeps_records = is_last and isinstance(node, GlobalNode | PermuteNode | ConcatNode)
        before = len(self._sources)
        node = _with_inputs(
            node, lambda x: self._rebuilt(x, is_read_whole=reads_all, is_last=keeps_records)
        )
        if isinstance(node, ZipNode):
            self._check_zipped(self._sources[before:])
        if isinstance(node, GlobalNode) and node.stage.keyed:
            return self._keys.attached(node, is_read_whole=is_read_whole, is_last=is_last)
        return node

    def _check_zipped(self, sources: Sequence[Narrowed]) -> None:
        if len({(bool(source.skipped), source.is_old) for source in sources}) > 1:
            raise UsageError(
                f"only some inputs of zip are in {self._path} already, so leaving those out "
                "would pair the wrong records. Give zip the new inputs alone."
            )

    def _pin(self, stored: StoredDataset, scratch: Path) -> None:
        """The work so far holds row numbers that follow this version of the dataset."""
        if not (pin := scratch / "appends-to").exists():
            replace_file(pin, stored.version.encode())
        elif pin.read_text() != stored.version:
            raise StateError(
                f"{self._path} was replaced after this append began. "
                f"Delete {scratch.parent} to start the append again."
            )

    def _check(self, stored: StoredDataset) -> None:
        if changes := [change for source in self._sources for change in source.changes]:
            self._refuse(
                InputError,
                "was made from inputs that have changed since",
                changes,
                "Restore them, leave them out, or write the dataset anew with overwrite. With "
                f"{_ALLOW}, an input with other content is added again beside its old rows, and "
                "one with only a new time is skipped.",
            )
        if self._earlier:
            self._compare_classes()
            self._compare_stages(self._earlier[-1]["graph"])
        if self._keys.unknown and not self.is_empty:
            self._refuse(
                StateError,
                "cannot be checked for duplicates",
                list(dict.fromkeys(self._keys.unknown)),
                "Dedup with the key and settings that it was made with, or by a field that it "
                f"stores, or pass {_ALLOW} to leave those rows out of the comparison.",
            )
        if len(self._earlier) < len(stored.part_rows) and not self.skipped:
            warn(
                f"an older shardpipe began {self._path} without listing its inputs, so all inputs "
                "count as new. Any that it already holds are added again, unless dedup drops them."
            )
        if self.skipped and any(record["is_cut"] for record in self._earlier):
            warn(
                f"an earlier write to {self._path} may have stopped before the end of its inputs, "
                "as take, zip and mix can. They count as read, so their other rows are not added."
            )

    def _compare_classes(self) -> None:
        """With every part, since the last may have had only the first few classes."""
        # A list that this run repeats is one source of several, and means what it did.
        stored = [names for record in self._earlier for names in record.get("classes", ())]
        clashes = [
            (old, new)
            for new in self._classes
            for old in stored
            if old not in self._classes and old[: len(new)] != new[: len(old)]
        ]
        if clashes and not self.is_empty:
            old, new = max(clashes, key=lambda pair: len(pair[0]))
            pairs = enumerate(zip(old, new, strict=False))
            changes = [f"label {n} was {x!r}, and is now {y!r}" for n, (x, y) in pairs if x != y]
            both = list(dict.fromkeys(old + new))
            shown = both if len(both) <= 20 else "[...], the stored ones and then the new"
            fix = (
                f"Give read_media classes={shown} (convert --classes), or write the dataset anew "
                f"with overwrite. If the labels are not used, pass {_ALLOW}."
            )
            self._refuse(UsageError, "would give one label to two classes", changes, fix)

    def _compare_stages(self, old: Any) -> None:
        before, now = _tokenizers(old), _tokenizers(self._identity.stages)
        if before and now and before.keys() != now.keys():
            label = next(iter({x: y for x, y in now.items() if x not in before}.values() or [""]))
            change = f"{label or 'the pipe'} has another tokenizer than the stored rows had"
            fix = f"Use that one, or another output. If both give the same ids, pass {_ALLOW}."
            self._refuse(SchemaError, "would hold ids of two tokenizers", [change], fix)
        # Where records come from memory, other stages may be all that makes them new.
        if all(source.record and source.record["root"] for source in self._sources):
            sources = tuple(f"({each.source.name})" for each in self._identity.inputs)
            found = (x.text for x in graph_changes(old, self._identity) if x.is_certain)
            if changes := [x for x in found if not any(name in x for name in sources)]:
                self.changes += changes
                if not self._allow_changes:
                    warn(
                        f"the rows in {self._path} stay as other stages made them, and their "
                        f"inputs are not read again:{listed(changes)}"
                    )

    def _refuse(self, kind: type[Exception], what: str, changes: list[str], fix: str) -> None:
        if not self._allow_changes:
            raise kind(f"nothing was appended, since {self._path} {what}:{listed(changes)}\n{fix}")
        self.changes += changes


def _tokenizers(graph: Mapping[str, Any]) -> dict[str, str]:
    """The label of a stage that uses each."""
    steps = (step for step in graph["steps"] if "tokenizer" in step["settings"])
    return {step["settings"]["tokenizer"]: step["label"] for step in steps}


def _with_inputs(node: Node, change: Callable[[Node], Node]) -> Node:
    def changed(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(changed, value))
        return change(value) if isinstance(value, Node) else value

    assert is_dataclass(node)
    return replace(node, **{x.name: changed(getattr(node, x.name)) for x in fields(node) if x.init})
