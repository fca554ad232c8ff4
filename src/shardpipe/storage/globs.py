"""Glob patterns, matched one path component at a time so that a search skips whole folders."""

from __future__ import annotations

import fnmatch
import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass

from shardpipe.errors import UsageError

_WILDCARD = re.compile(r"[*?\[]")
_SUFFIXES = re.compile(r"(\.\w+)*\Z")
_NEVER_DATA = re.compile(r"\._|\.shardpipe-work|\..+\.shardpipe(\.|\Z)")
_ANY_DEPTH = "**"


def split_glob(path: str) -> tuple[str, str]:
    """The folder before the first wildcard, and the pattern within it; "" if there is none."""
    if (wildcard := _WILDCARD.search(path)) is None:
        return path, ""
    cut = path.rfind("/", 0, wildcard.start()) + 1
    return path[:cut], path[cut:]


@dataclass(frozen=True)
class Glob:
    """The ways in which the rest of a path may match. It is false if there is none.

    `**` is any number of folders. A file's suffixes match in any letter case. A hidden name
    matches only a component that starts with a dot.
    """

    rests: frozenset[tuple[str, ...]]

    @classmethod
    def parse(cls, pattern: str) -> Glob:
        parts = tuple(part for part in pattern.split("/") if part not in ("", "."))
        if not parts or pattern.startswith("/") or ".." in parts:
            raise UsageError(f"expected a pattern within a folder, as in **/*.pt, not {pattern!r}")
        return cls._of([(*parts, "*") if parts[-1] == _ANY_DEPTH else parts])

    @classmethod
    def _of(cls, rests: Iterable[tuple[str, ...]]) -> Glob:
        ways = set()
        for rest in rests:
            while rest[0] == _ANY_DEPTH:
                ways.add(rest)
                rest = rest[1:]
            ways.add(rest)
        return cls(frozenset(ways))

    def __bool__(self) -> bool:
        return bool(self.rests)

    @property
    def has_any_depth(self) -> bool:
        return any(rest[0] == _ANY_DEPTH for rest in self.rests)

    def matches(self, file: str) -> bool:
        return any(len(rest) == 1 and _fits(file, _any_case(rest[0])) for rest in self.rests)

    def inside(self, folder: str) -> Glob:
        entering = (rest for rest in self.rests if len(rest) > 1 and _fits(folder, rest[0]))
        return self._of(rest if rest[0] == _ANY_DEPTH else rest[1:] for rest in entering)


def _fits(name: str, part: str) -> bool:
    if name.startswith(".") and (not part.startswith(".") or _NEVER_DATA.match(name)):
        return False
    return fnmatch.fnmatchcase(name, part)


@functools.lru_cache
def _any_case(part: str) -> str:
    def either_case(letter: re.Match[str]) -> str:
        return f"[{letter[0].lower()}{letter[0].upper()}]"

    return _SUFFIXES.sub(lambda suffixes: re.sub("[a-zA-Z]", either_case, suffixes[0]), part)
