"""Identifies files by name, size and sampled content, so that they can be moved and copied.

A loader's state has no room for a list of files. It keeps two sums for each property: of a hash
h of each file's name and value, and of h times a hash x of the name alone, modulo a prime. If one
file changes, the differences of the two sums divide to give its x, and so its name.
"""

from __future__ import annotations

import functools
import heapq
import operator
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import xxhash

from shardpipe.engine.protocols.inputs import FileGroup
from shardpipe.errors import NoInputError
from shardpipe.storage.inputs import InputFile, LocalInput, RemoteInput
from shardpipe.storage.remote import client as remote

_PRIME = 2**61 - 1
_NAME_BYTES = 48
_SAMPLE_BYTES = 4096
_RECHECKED_REMOTE_FILES = 64
_WHAT = {"size": "has another size", "content": "has other content", "time": "has a new time"}


class Sampling(NamedTuple):
    """How many files are looked into, the size up to which one is read whole, or else how often."""

    files: int
    whole_bytes: int
    samples: int

    @classmethod
    def of(cls, files: Sequence[InputFile]) -> Sampling:
        if any(isinstance(file, RemoteInput) for file in files):
            return cls(4, 2**16, 3)
        return cls(256, max(2**19 // max(len(files), 1), 2**16), 8)


class Entry(NamedTuple):
    size: int
    content: str
    """Empty if the file was not looked into."""
    time: str
    """Its time or ETag. Empty if all its content was hashed, which tells more."""


class FileChange(NamedTuple):
    name: str | None
    """None where several files differ, and the sums cannot tell which."""
    what: str
    moves_records: bool = True
    is_certain: bool = True


@dataclass(frozen=True)
class Survey:
    """A group of files as they were at one moment."""

    root: str
    files: Mapping[str, InputFile]
    versions: Mapping[str, str]
    entries: Mapping[str, Entry]
    sampling: Sampling

    @classmethod
    def of(cls, group: FileGroup) -> Survey:
        files: dict[str, InputFile] = {}
        repeats = Counter[str]()
        for file in group.files:
            if (name := file.name.removeprefix(group.root).lstrip("/")) in files:
                repeats[name] += 1  # URLs may differ in their queries alone
                name = f"{name} ({repeats[name] + 1})"
            files[name] = file
        sampling = Sampling.of(list(files.values()))
        sampled = set(heapq.nsmallest(sampling.files, files, key=_number))
        versions, entries = {}, {}
        for name, file in files.items():
            size, versions[name] = file.size_and_version()
            entries[name] = entry_of(
                file, size, versions[name], sampling if name in sampled else None
            )
        return cls(group.root, files, versions, entries, sampling)

    def stored(self, *, listed: bool) -> dict[str, Any]:
        stored = {"files": len(self.entries), "sampling": list(self.sampling)}
        if listed:
            return {**stored, "list": {name: list(entry) for name, entry in self.entries.items()}}
        sums = {what: self._sums(what, self.entries) for what in _WHAT}
        return {**stored, "names": f"{_packed(self.entries):x}", **sums}

    def _sums(self, what: str, names: Iterable[str]) -> list[int]:
        plain = weighted = 0
        for name in names:
            if (value := getattr(self.entries[name], what)) != "":
                plain += (number := _number(f"{name}\0{value}"))
                weighted += number * _number(name)
        return [plain % _PRIME, weighted % _PRIME]

    def changes_since(self, old: Mapping[str, Any]) -> list[FileChange]:
        is_comparable = Sampling(*old["sampling"]) == self.sampling
        if "list" in old:
            entries = {name: Entry(*entry) for name, entry in old["list"].items()}
            return _listed_changes(entries, self.entries, is_comparable)
        if old["files"] != len(self.entries) or old["names"] != f"{_packed(self.entries):x}":
            return self._other_names(old)
        for what in _WHAT:
            if (sums := self._sums(what, self.entries)) != old[what]:
                return [_changed(self._culprit(old[what], sums), what, is_comparable)]
        return []

    def _culprit(self, old: Sequence[int], new: Sequence[int]) -> str | None:
        plain, weighted = (after - before for before, after in zip(old, new, strict=True))
        return next(
            (x for x in self.entries if (plain * _number(x) - weighted) % _PRIME == 0), None
        )

    def _other_names(self, old: Mapping[str, Any]) -> list[FileChange]:
        names, count = list(self.entries), old["files"]
        if count < len(names) and self._sums("size", names[:count]) == old["size"]:
            return [FileChange(name, "is new") for name in names[count:]]
        culprit = self._culprit(old["size"], self._sums("size", names))
        if count + 1 == len(names) and culprit is not None:
            return [FileChange(culprit, "is new")]
        if count - 1 == len(names):
            packed = (int(old["names"], 16) ^ _packed(names)).to_bytes(_NAME_BYTES, "big")
            if (name := packed.lstrip(b"\0").decode(errors="replace")).isprintable():
                # The sums cannot show that the other files are the same.
                return [FileChange(None, f"{name} is gone")]
        return [
            FileChange(
                None, f"it had {count:,} files and has {len(names):,}, and some names differ"
            )
        ]

    def changes_until_now(self) -> list[FileChange]:
        """How the same files differ by now. One that is gone was read, or failed the run."""
        old, new = {}, {}
        for name, file in self._rechecked():
            try:
                size, version = file.size_and_version()
            except (NoInputError, OSError):
                continue
            if version != self.versions[name]:
                old[name] = self.entries[name]
                sampling = self.sampling if old[name].content else None
                new[name] = entry_of(file, size, version, sampling)
        return _listed_changes(old, new, is_comparable=True)

    def _rechecked(self) -> Iterable[tuple[str, InputFile]]:
        remotes = {name: x for name, x in self.files.items() if isinstance(x, RemoteInput)}
        # Each costs a request. The largest are those that are read in several.
        names = heapq.nlargest(_RECHECKED_REMOTE_FILES, remotes, key=lambda x: remotes[x].size())
        stats = remote.each(remote.stat, [remotes[name].url for name in names]) if names else ()
        for name, stat in zip(names, stats, strict=True):
            if stat is not None:
                yield name, replace(remotes[name], stat=stat)
        yield from (each for each in self.files.items() if isinstance(each[1], LocalInput))


def _number(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass")) % _PRIME


def _packed(names: Iterable[str]) -> int:
    """The ends of all names, laid over one another, so that one that is gone can be read off."""
    ends = (name.encode(errors="surrogatepass")[-_NAME_BYTES:] for name in names)
    return functools.reduce(operator.xor, (int.from_bytes(end, "big") for end in ends), 0)


def entry_of(file: InputFile, size: int, version: str, sampling: Sampling | None) -> Entry:
    if sampling is None or not can_sample(file):
        return Entry(size, "", version)
    is_whole = size <= sampling.whole_bytes
    last, gaps = size - _SAMPLE_BYTES, sampling.samples - 1
    starts = [0] if is_whole else [last * number // gaps for number in range(gaps + 1)]
    hasher = xxhash.xxh3_64()
    try:
        for start in starts if size else ():
            hasher.update(file.read(start, size if is_whole else start + _SAMPLE_BYTES))
    except PermissionError:  # whatever reads the file says so, if anything does
        return Entry(size, "", version)
    return Entry(size, hasher.hexdigest(), "" if is_whole else version)


def can_sample(file: InputFile) -> bool:
    """Some web servers give only whole files."""
    return not isinstance(file, RemoteInput) or file.stat.has_ranges


def _changed(name: str | None, what: str, is_comparable: bool) -> FileChange:
    """Samples that were taken in another way, as of a copy in object storage, prove nothing."""
    is_certain = what == "size" or (what == "content" and is_comparable)
    text = _WHAT[what if is_certain else "time"]
    text = f"more than one file {text}" if name is None else text
    return FileChange(name, text, what == "size", is_certain)


def _listed_changes(
    old: Mapping[str, Entry], new: Mapping[str, Entry], is_comparable: bool
) -> list[FileChange]:
    changes = [FileChange(name, "is gone") for name in old if name not in new]
    for name, entry in new.items():
        if name not in old:
            changes.append(FileChange(name, "is new"))
        elif what := next((x for x in _WHAT if getattr(old[name], x) != getattr(entry, x)), None):
            is_sampled = bool(old[name].content and entry.content)
            changes.append(_changed(name, what, is_comparable and is_sampled))
    return changes
