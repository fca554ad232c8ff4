"""The files that sources read: finding them, and getting at their bytes."""

from __future__ import annotations

import os
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import BinaryIO, Literal, TypeAlias

from shardpipe.errors import InputError, NoInputError, StorageError, UsageError
from shardpipe.storage.globs import Glob, find_expansions, has_braces, has_wildcard, split_glob
from shardpipe.storage.locate import PathLike
from shardpipe.storage.remote.cache import Cache
from shardpipe.storage.remote.file import open_remote, read_range
from shardpipe.storage.remote.search import Search
from shardpipe.storage.remote.stores import Stat
from shardpipe.storage.urls import Url, is_url
from shardpipe.stored_names import stored_as

Patterns: TypeAlias = "str | Sequence[str]"

EVERYTHING = "**/*"
_SHOWN_NAMES = 5
_SAMPLE_BYTES = 4096


@dataclass(frozen=True)
class InputFile(ABC):
    """A small, picklable, hashable handle. It holds nothing open.

    A failure to read is an `OSError` with an `errno`, which sets it apart from damaged content.
    """

    name: str
    """The absolute path or the URL, fit to show: it holds no credentials."""

    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def version(self) -> str:
        """A short text that changes when the content does."""

    def size_and_version(self) -> tuple[int, str]:
        """Both from one look at the file, where a look has a cost."""
        return self.size(), self.version()

    @abstractmethod
    def open(self) -> BinaryIO:
        """A seekable file."""

    def read(self, start: int, stop: int) -> bytes:
        """The bytes of a range; fewer only where the file ends."""
        with self.open() as file:
            file.seek(start)
            return file.read(stop - start)

    @property
    def path(self) -> str:
        """The name, with whatever it takes to open the file."""
        return self.name

    @property
    def basename(self) -> str:
        return self.name.rpartition("/")[2]


@stored_as("LocalInput")
class LocalInput(InputFile):
    def size(self) -> int:
        return self._status().st_size

    def version(self) -> str:
        return self.size_and_version()[1]

    def size_and_version(self) -> tuple[int, str]:
        status = self._status()
        return status.st_size, f"{status.st_size} bytes, modified at {status.st_mtime_ns} ns"

    def open(self) -> BinaryIO:
        return open(self.name, "rb")

    def read(self, start: int, stop: int) -> bytes:
        if stop - start > _SAMPLE_BYTES:
            return super().read(start, stop)
        # A survey takes thousands of samples, and a file object costs more than one of those.
        descriptor = os.open(self.name, os.O_RDONLY)
        try:
            return os.pread(descriptor, stop - start, start)
        finally:
            os.close(descriptor)

    def _status(self) -> os.stat_result:
        try:
            return os.stat(self.name)
        except FileNotFoundError:
            fate = "is a link to nothing" if os.path.islink(self.name) else "is gone"
            raise NoInputError(f"{self.name} {fate}. Restore it, or leave it out.") from None


@stored_as("RemoteInput")
@dataclass(frozen=True)
class RemoteInput(InputFile):
    """A file as it was when it was found."""

    stat: Stat
    url: Url = field(repr=False, compare=False)
    query: str = field(repr=False)
    """It may be all that tells two files apart."""

    @classmethod
    def at(cls, url: Url, stat: Stat) -> RemoteInput:
        return cls(str(url), stat, url, url.query)

    def size(self) -> int:
        return self.stat.size

    def version(self) -> str:
        return f"{self.stat.size} bytes, version {self.stat.version or 'unknown'}"

    def open(self) -> BinaryIO:
        return open_remote(self.url, self.stat, Cache())

    def read(self, start: int, stop: int) -> bytes:
        if self.stat.has_ranges:
            return read_range(self.url, self.stat, start, stop)
        return super().read(start, stop)

    @property
    def path(self) -> str:
        return self.url


@dataclass(frozen=True)
class Found:
    """What a path, a glob or a list of them names."""

    kind: Literal["file", "folder", "glob"]
    name: str
    files: list[InputFile]
    """Never empty. Lists and ranges keep their order; all else is sorted by path components."""
    roots: list[str] = field(default_factory=list)
    """The folder, and the links in it. A glob has none, so that an output may sit beside it."""
    spelled: list[InputFile] = field(default_factory=list)
    """The files that a pattern gives by name or by suffix, as `{a,b}.zip` and `*.zip` do."""
    base: str = ""
    """The folder in which a glob starts."""

    @property
    def places(self) -> list[str]:
        """What the files' names are relative to, which must not change as more files arrive."""
        return [self.base] if self.base else self.paths

    @property
    def paths(self) -> list[str]:
        """What an output must not overlap."""
        return self.roots or [file.name for file in self.files]


def find_inputs(path: PathLike | Sequence[PathLike], pattern: Patterns = EVERYTHING) -> Found:
    """A file, the matches of a glob, or the files of a folder that match any of the patterns.

    Each path of a list must name something, and so must each member of a range in braces.
    """
    patterns = [pattern] if isinstance(pattern, str) else pattern
    is_list = isinstance(patterns, Sequence) and all(isinstance(x, str) for x in patterns)
    if not is_list or not patterns:
        raise UsageError(f"expected a pattern, as in **/*.pt, or a list of them, not {pattern!r}")
    if not isinstance(path, list | tuple) or not path:
        return _find(path, patterns)
    found = [_find(each, patterns) for each in path]
    return _joined(some_of([each.name for each in found]), found)


def _find(path: object, patterns: Sequence[str]) -> Found:
    given = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(given, str) or not given:
        raise UsageError(f"expected the path of a file or a folder, or a glob, not {path!r}")
    given = Url(given) if is_url(given) else os.path.expanduser(given)
    finder = _RemoteFinder(given, patterns) if isinstance(given, Url) else _LocalFinder(patterns)
    if os.path.exists(given) or not has_braces(given):
        return finder.find(given)
    try:
        return _joined(str(given), find_expansions([given], finder.find, finder.expect))
    except NoInputError as missing:
        try:
            return finder.find(given)  # the braces may be part of a name
        except (NoInputError, StorageError):
            raise missing from None


def _joined(name: str, found: list[Found]) -> Found:
    files = list(dict.fromkeys(file for each in found for file in each.files))
    spelled = [x for each in found for x in (each.files if each.kind == "file" else each.spelled)]
    if not any(each.kind == "folder" for each in found):
        return Found("glob", name, files, spelled=spelled)
    roots = [*dict.fromkeys(x for each in found for x in each.paths)]
    return Found("folder", name, files, roots, spelled)


class _Finder(ABC):
    """Finds the inputs of one call, on a disk or in a store."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = patterns

    @abstractmethod
    def find(self, path: str) -> Found:
        """What one path or glob names. Braces are plain characters here."""

    @abstractmethod
    def _file(self, path: str) -> InputFile | None: ...

    @abstractmethod
    def _matching(self, folder: str, pattern: str) -> Found: ...

    def expect(self, paths: list[str]) -> None:  # noqa: B027
        """A hint that all these are looked for next."""

    def _glob(self, name: str, folder: str, pattern: str) -> Found:
        try:
            files = self._matching(folder, pattern).files
        except NoInputError as missing:
            try:
                self._matching(folder, f"{pattern}/{EVERYTHING}")
            except (NoInputError, StorageError, OSError):
                raise missing from None
            raise NoInputError(
                f"{name} matches only folders, and a glob picks files. "
                f"For the files in them, use '{name.rstrip('/')}/{EVERYTHING}'."
            ) from None
        return Found(
            "glob", name, files, spelled=[] if pattern.endswith("*") else files, base=folder
        )

    def _in_folder(self, folder: str) -> Found:
        if len(self._patterns) == 1 and not has_braces(self._patterns[0]):
            return self._matching(folder, self._patterns[0])

        def child(name: str) -> str:
            Glob.parse(name)  # refuses a name that leads out of the folder
            return f"{folder.rstrip('/')}/{posixpath.normpath(name)}"

        def find(pattern: str) -> Found:
            if not has_wildcard(pattern) and (file := self._file(child(pattern))):
                return Found("folder", folder, [file], [folder])
            return self._matching(folder, pattern)

        found = find_expansions(self._patterns, find, lambda x: self.expect([*map(child, x)]))
        joined = _joined(folder, found)
        joined.files.sort(key=lambda file: file.name.split("/"))
        return joined


class _LocalFinder(_Finder):
    def find(self, path: str) -> Found:
        if file := self._file(name := _absolute(path)):
            return Found("file", name, [file])
        if os.path.isdir(name):
            return self._in_folder(name)
        if os.path.exists(name):
            raise InputError(
                f"{name} is a pipe or a device, which cannot be read twice. Save it first."
            )
        folder, pattern = split_glob(path)
        if not pattern or not os.path.isdir(folder := _absolute(folder)):
            raise NoInputError(f"{name} does not exist. {_contents(name)}")
        return self._glob(name, folder, pattern)

    def _file(self, path: str) -> InputFile | None:
        return LocalInput(path) if os.path.isfile(path) else None

    def _matching(self, folder: str, pattern: str) -> Found:
        walk = _Walk(folder, pattern)
        return Found("folder", folder, walk.files, [folder, *walk.links])


class _RemoteFinder(_Finder):
    def __init__(self, url: Url, patterns: Sequence[str]) -> None:
        super().__init__(patterns)
        self._at, self._search = url.at, Search()

    def expect(self, paths: list[str]) -> None:
        self._search.expect([*map(self._at, paths)])

    def find(self, path: str) -> Found:
        folder, pattern = split_glob(path)
        if "*" not in pattern and (file := self._file(path)):
            return Found("file", str(path), [file])
        if pattern and folder.count("/") > 2:
            return self._glob(str(path), folder, pattern)
        return self._in_folder(path.rstrip("/"))

    def _file(self, path: str) -> InputFile | None:
        stat = self._search.stat(url := self._at(path))
        return None if stat is None else RemoteInput.at(url, stat)

    def _matching(self, folder: str, pattern: str) -> Found:
        root = self._at(folder)
        if pairs := self._search.files(root, Glob.parse(pattern)):
            return Found("folder", folder, [RemoteInput.at(*pair) for pair in pairs], [folder])
        if names := self._search.listing(root).names:
            raise NoInputError(f"no file in {root} matches {pattern}. It holds {some_of(names)}.")
        unlisted = ", or is a folder with no index page: name its files" if root.is_web else ""
        raise NoInputError(f"{root} does not exist{unlisted}.")


def some_of(names: list[str]) -> str:
    """The first few names, for a message."""
    rest = len(names) - _SHOWN_NAMES
    return ", ".join(names[:_SHOWN_NAMES]) + (f" and {rest:,} more" if rest > 0 else "")


def _absolute(path: str) -> str:
    # After a link, `..` does not lead back to where the link is.
    return os.path.realpath(path) if ".." in path.split("/") else os.path.abspath(path)


def _contents(path: str) -> str:
    """What the nearest folder at or above a path holds."""
    while not os.path.isdir(path):
        path = os.path.dirname(path)
    names = sorted(os.listdir(path))
    return f"{path} holds {some_of(names)}." if names else f"{path} is empty."


class _Walk:
    """A search of a local folder. It follows links, and enters each folder once."""

    def __init__(self, folder: str, pattern: str) -> None:
        self.links: list[str] = []
        self._entered: set[tuple[int, int, Glob]] = set()
        self.files = list(self._matches(folder, Glob.parse(pattern)))
        if not self.files:
            raise NoInputError(f"no file in {folder} matches {pattern}. {_contents(folder)}")

    def _matches(self, folder: str, glob: Glob) -> Iterator[InputFile]:
        status = os.stat(folder)
        if (visit := (status.st_dev, status.st_ino, glob)) in self._entered:
            return
        self._entered.add(visit)
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            is_link = entry.is_symlink()
            # A broken link counts as a file, so that lost data is an error and not a gap.
            is_broken = is_link and not os.path.exists(entry.path)
            if is_broken or entry.is_file():
                if not glob.matches(entry.name):
                    continue
                yield LocalInput(entry.path)
            elif entry.is_dir() and (inner := glob.inside(entry.name)):
                yield from self._matches(entry.path, inner)
            else:
                continue
            if is_link:
                self.links.append(entry.path)
