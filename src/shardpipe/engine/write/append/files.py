"""Tells which of a source's files earlier parts were made from, even if they have moved."""

from __future__ import annotations

import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardpipe.engine.identity.files import Sampling, Survey, entry_of
from shardpipe.engine.protocols.inputs import FileGroup
from shardpipe.storage.inputs import InputFile

_VOTES = 8


class _Known(NamedTuple):
    """A file as it was when it was read."""

    size: int
    content: str
    """Empty if it was not looked into."""
    version: str
    sampling: Sampling


@dataclass
class FileMatch:
    """The files of one group, by what earlier parts know of them."""

    new: list[InputFile] = field(default_factory=list)
    old: list[InputFile] = field(default_factory=list)
    changed: dict[InputFile, str] = field(default_factory=dict)
    """Those whose content differs, and how."""
    touched: list[InputFile] = field(default_factory=list)
    """Those with a new time, and too large to tell more of."""
    moved: list[InputFile] = field(default_factory=list)
    """Those of `old` that were read at another place."""
    renamed: dict[InputFile, str] = field(default_factory=dict)
    """Those of `new` that are like a file which was read and is no longer listed, and its path."""


def listing(survey: Survey, files: Iterable[InputFile]) -> dict[str, Any]:
    """JSON data about some of a survey's files, for a later append to know them by."""
    chosen = list(files)
    if len(chosen) < len(survey.files):  # so that some of these are looked into
        survey = Survey.of(FileGroup(survey.root, chosen))
    entries = survey.entries.items()
    return {
        "root": survey.root,
        "sampling": list(survey.sampling),
        "files": {name: (x.size, x.content, survey.versions[name]) for name, x in entries},
    }


class KnownFiles:
    def __init__(self, listings: Iterable[Mapping[str, Any]]) -> None:
        self._roots: dict[str, dict[str, _Known]] = defaultdict(dict)
        self._by_path: dict[str, _Known] = {}
        for each in listings:
            root, sampling = each["root"], Sampling(*each["sampling"])
            for name, (size, content, version) in each["files"].items():
                known = self._by_path[_path(root, name)] = _Known(size, content, version, sampling)
                self._roots[root][name or posixpath.basename(root)] = known

    def match(self, survey: Survey, names: Iterable[str]) -> FileMatch:
        """Sort these of a survey's files."""
        paths = {name: _path(survey.root, name) for name in names}
        strangers = {x: survey.files[name] for name, x in paths.items() if x not in self._by_path}
        moved, found = dict(self._moved(strangers)), FileMatch()
        unlisted = self._unlisted(survey) if strangers else {}
        for name, path in paths.items():
            file, size = survey.files[name], survey.entries[name].size
            if (known := self._by_path.get(path) or moved.get(path)) is None:
                found.new.append(file)
                if twin := unlisted.get((size, survey.entries[name].content)):
                    found.renamed[file] = twin
            elif known.size != size:
                found.changed[file] = f"had {known.size:,} bytes, and has {size:,}"
            elif path not in moved and known.version == survey.versions[name]:
                found.old.append(file)
            elif not _is_alike(known, file):
                found.changed[file] = "has other content"
            elif path in moved or (known.content and size <= known.sampling.whole_bytes):
                found.old.append(file)
                found.moved += [file] * (path in moved)
            else:
                found.touched.append(file)
        return found

    def _unlisted(self, survey: Survey) -> dict[tuple[int, str], str]:
        """By size and content, the paths that were looked into and that the survey lacks."""
        return {
            (known.size, known.content): path
            for path, known in self._by_path.items()
            if known.content and known.size and not _has(survey, path)
        }

    def _moved(self, files: Mapping[str, InputFile]) -> Iterator[tuple[str, _Known]]:
        """A folder has moved if files of its names lie together elsewhere, and most are alike.

        Names alone prove nothing, since each day's folder may hold a `part-0.jsonl`.
        """
        by_basename = defaultdict(list)
        for path in files:
            by_basename[posixpath.basename(path)].append(path)
        for known in self._roots.values() if files else ():
            places: dict[str, dict[str, _Known]] = defaultdict(dict)
            for name, each in known.items():
                for path in by_basename.get(posixpath.basename(name), ()):
                    if path.endswith(f"/{name}"):
                        places[path.removesuffix(name)][path] = each
            for pairs in places.values():
                voters = [path for path, each in pairs.items() if each.content and each.size]
                votes = [_is_alike(pairs[path], files[path]) for path in voters[:_VOTES]]
                if votes and 2 * sum(votes) >= len(votes):
                    yield from pairs.items()


def _path(root: str, name: str) -> str:
    return f"{root}/{name}" if name else root


def _has(survey: Survey, path: str) -> bool:
    name = path.removeprefix(survey.root).lstrip("/")
    return name in survey.files and _path(survey.root, name) == path


def _is_alike(known: _Known, file: InputFile) -> bool:
    if known.size != file.size():
        return False
    if not known.content:
        return True
    return entry_of(file, known.size, "", known.sampling).content in (known.content, "")
