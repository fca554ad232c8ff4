"""The formats that shardpipe knows: the folders of this package, and those of installed packages.

A `Format` names its classes and functions as "module:name", so that listing the formats imports
neither torch nor any format's library.
"""

from __future__ import annotations

import functools
import importlib
import os
import pkgutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

from shardpipe.errors import MissingExtraError, ShardpipeWarning, UsageError

if TYPE_CHECKING:
    from shardpipe.storage.folder import Folder

ENTRY_POINT_GROUP = "shardpipe.formats"


@dataclass(frozen=True)
class Flag:
    """A command-line flag that sets the argument `name` of a sink or a reader.

    `parse` turns the flag's text into the value, or raises `ValueError`. With `by_field` the flag
    is repeated as FIELD=VALUE, and the argument is a dict of the parsed values.
    """

    name: str
    parse: Callable[[str], Any]
    metavar: str
    help: str
    by_field: bool = False


@dataclass(frozen=True)
class Format:
    """What `sp.open`, `convert`, `verify`, `inspect` and the command line know of a format."""

    name: str
    """In lower case. It is also the `format` of the reader and the sink."""
    _: KW_ONLY
    reader: str | None = None
    """A `Reader` class. An export to another program has none."""
    sink: str | None = None
    """A `ManifestSink` class."""
    sink_flags: Sequence[Flag] = ()
    reader_flags: Sequence[Flag] = ()
    copier: str | None = None
    """A `Copier` class, if `convert` has more to carry over than rows."""
    file_formats: str | None = None
    """A function from `FileOptions` to the `FileFormat`s that `read_files` picks by suffix."""
    read_in_order: str | None = None
    """A function of a path, and of whether the reader detects it, for files that `convert` can
    only read from start to end. It returns a pipe, or None if the path holds no such files."""
    detection_order: int = 100
    """Where a folder has no manifest, formats with a lower number are asked to detect it first."""
    manifests: Sequence[str] = ()
    """The manifest's paths, other than shardpipe.json, to try where a folder cannot be listed."""
    find_manifests: Callable[[Folder], Iterator[str]] | None = None
    """Finds a manifest whose path depends on the data."""
    markers: Sequence[str] = ()
    """Names of files that mark their folder as a dataset of this format."""
    side_files: Sequence[str] = ()
    """Names of files that the format's own library leaves beside the data, such as a lock."""

    def load(self, member: str) -> Any:
        """Import the class or function that a member, such as "reader", names."""
        if (target := getattr(self, member)) is None:
            raise UsageError(f"the format {self.name} has no {member}")
        try:
            return pkgutil.resolve_name(target)
        except ModuleNotFoundError as error:
            raise MissingExtraError(
                f"the {member} of the format {self.name} needs the module {error.name}. Install it."
            ) from error


def all_formats() -> Iterator[Format]:
    """The built-in formats, then the installed ones, which are looked up only once reached."""
    yield from _built_in()
    yield from _installed()


def format_named(name: str | None) -> Format | None:
    return next((format for format in all_formats() if format.name == name), None)


def names_with(member: str) -> list[str]:
    """The names of the formats that have a member, such as "sink"."""
    return [format.name for format in all_formats() if getattr(format, member)]


@functools.cache
def _built_in() -> list[Format]:
    """Each folder here lists its formats in `FORMATS`."""
    folders = (x.name for x in pkgutil.iter_modules([os.path.dirname(__file__)]) if x.ispkg)
    packages = (importlib.import_module(f"{__package__}.{name}") for name in folders)
    return sorted(
        (x for package in packages for x in package.FORMATS), key=lambda x: x.detection_order
    )


@functools.cache
def _installed() -> list[Format]:
    """One broken package must not stop the work on all other formats, so it is only warned of."""
    from importlib import metadata  # it is slow to import

    found: list[Format] = []
    for entry in sorted(metadata.entry_points(group=ENTRY_POINT_GROUP), key=str):
        try:
            format = entry.load()
            if not isinstance(format, Format):
                raise TypeError(f"it is a {type(format).__name__}, not an sp.Format")
            if any(format.name == other.name for other in (*_built_in(), *found)):
                raise ValueError(f"another format has the name {format.name}")
            found.append(format)
        except Exception as error:
            warnings.warn(
                f"the installed format {entry.name} ({entry.value}) is left out: {error}. "
                "Upgrade or uninstall its package.",
                ShardpipeWarning,
                stacklevel=1,
            )
    return sorted(found, key=lambda format: format.detection_order)
