"""The source behind every `read_` function: files, each with a format that cuts and parses it."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import pyarrow as pa

from shardpipe.data.block import BLOCK_BYTES, EMPTY, Block
from shardpipe.data.meaning import agreed
from shardpipe.data.origins import Origins, Place
from shardpipe.engine.protocols.inputs import MovableInputs
from shardpipe.engine.protocols.source import LongPiece, OriginLookup, Source, piece_parts
from shardpipe.engine.protocols.stage import StageContext
from shardpipe.errors import Reject
from shardpipe.storage.inputs import InputFile

TOO_LONG = "too long"
BAD_ENCODING = "bad encoding"


class Piece(ABC):
    """A picklable part of a file, read or not, that a worker turns into a block."""

    @abstractmethod
    def load(self, context: StageContext) -> Block: ...


@dataclass(frozen=True)
class Loaded(Piece):
    """Records of a format that can only be parsed in order."""

    block: Block

    @property
    def nbytes(self) -> int:
        return self.block.nbytes

    def load(self, context: StageContext) -> Block:
        return self.block


@dataclass(frozen=True)
class Unreadable(Piece):
    """Records that are lost, or a whole file."""

    origins: Origins
    reason: str
    detail: str

    @classmethod
    def file(cls, file: InputFile, reject: Reject) -> Unreadable:
        return cls(Origins.at(Place(file.name, ""), [0]), reject.reason, reject.detail)

    def load(self, context: StageContext) -> Block:
        context.drop(self.origins, self.reason, self.detail)
        return EMPTY


class FileFormat(ABC):
    """How to read one kind of file. A frozen dataclass, whose fields are the user's options."""

    suffixes: ClassVar[tuple[str, ...]]
    reads_out_of_order: ClassVar[bool] = False
    """Such a file is unpacked from a zip archive before it is read."""
    is_last_resort: ClassVar[bool] = False
    """In a folder, such files are read only if it has no other data."""

    def share_columns(self, partition: dict[str, Any]) -> tuple[FileFormat, dict[str, Any]]:
        """How to read a file whose path stands for some columns, and which of those to add."""
        return self, partition

    def arrow_schema(self, file: InputFile) -> pa.Schema | None:
        """The types and metadata that a file states, if it does."""
        return None

    def origin_lookups(self, files: Sequence[InputFile]) -> Mapping[str, OriginLookup]:
        """By name, those of the files that are shards of a dataset with stored origins."""
        return {}

    def splits(self, file: InputFile) -> Sequence[Any]:
        """What can be read on its own, such as row groups. `None` is the whole file."""
        return (None,)

    @abstractmethod
    def pieces(self, file: InputFile, split: Any) -> Iterable[Piece]:
        """A `Reject` raised here counts against the file."""


@dataclass(frozen=True)
class _InPartition(Piece):
    """Its records get the columns that the file's path stands for, unless they have them."""

    piece: Piece
    columns: dict[str, Any]

    def __str__(self) -> str:
        return str(self.piece)

    def load(self, context: StageContext) -> Block:
        block = self.piece.load(context)
        if isinstance(block.data, dict):
            added = {
                x: [value] * len(block) for x, value in self.columns.items() if x not in block.data
            }
            return Block(block.data | added, block.origins)
        return Block([self._extended(record, context) for record in block.data], block.origins)

    def _extended(self, record: Any, context: StageContext) -> Any:
        if isinstance(record, dict):
            return record | {name: x for name, x in self.columns.items() if name not in record}
        context.note("records that are no dict, and so lack their partition columns")
        return record


class _LongInPartition(_InPartition, LongPiece):
    def parts(self) -> Iterator[Piece]:
        return (_InPartition(part, self.columns) for part in piece_parts(self.piece))


@dataclass
class Chosen:
    """The files that a `read_` function was given."""

    files: dict[InputFile, FileFormat] = field(default_factory=dict)
    roots: list[str] = field(default_factory=list)
    """The paths that an output must not overlap."""
    places: list[str] = field(default_factory=list)
    """What the files' names are relative to."""
    partitions: dict[InputFile, dict[str, Any]] = field(default_factory=dict)
    """The columns that a file's path stands for."""
    dead_files: list[str] = field(default_factory=list)
    """The names of those that were left out, since they hold no live rows."""


class Split(NamedTuple):
    file: InputFile
    format: FileFormat
    extent: Any
    """One of the format's `splits`."""
    partition: dict[str, Any] | None = None

    def __str__(self) -> str:
        return self.file.name


class FileSource(Source):
    def __init__(self, name: str, chosen: Chosen) -> None:
        files = self._files = chosen.files
        self._name, self._roots, self._partitions = name, chosen.roots, chosen.partitions
        self._dead_files, self._places = chosen.dead_files, chosen.places
        self.options = list({id(kind): kind for kind in files.values()}.values())
        names = [file.name for file in files]
        if names != sorted(names, key=lambda name: name.split("/")):
            self.order = names  # `inputs` is compared without regard to order

    @property
    def name(self) -> str:
        return self._name

    @property
    def seekable(self) -> bool:
        return all(it.extent is not None or it.file.size() <= BLOCK_BYTES for it in self.splits())

    def splits(self) -> list[Split]:
        splits = []
        for file, kind in self._files.items():
            if partition := self._partitions.get(file):
                kind, partition = kind.share_columns(partition)
            splits += [Split(file, kind, extent, partition) for extent in kind.splits(file)]
        return splits

    def pieces(self, split: Split) -> Iterable[Piece]:
        try:
            for piece in split.format.pieces(split.file, split.extent):
                wrap = _LongInPartition if isinstance(piece, LongPiece) else _InPartition
                yield wrap(piece, split.partition) if split.partition else piece
        except Reject as reject:
            yield Unreadable.file(split.file, reject)

    @staticmethod
    def load(piece: Piece, context: StageContext) -> Block:
        return piece.load(context)

    def arrow_schema(self) -> pa.Schema | None:
        schemas = (kind.arrow_schema(file) for file, kind in self._files.items())
        return agreed(schemas, f"the files of {self._name}")

    def origin_lookups(self, places: Collection[str]) -> Mapping[str, OriginLookup]:
        lookups: dict[str, OriginLookup] = {}
        for kind in self.options:
            files = [x for x, own in self._files.items() if own is kind and x.name in places]
            lookups |= kind.origin_lookups(files)
        return lookups

    def separable_files(self) -> Collection[str]:
        return [getattr(file, "archive", file).name for file in self._files]

    def without_files(self, files: Collection[InputFile]) -> Source:
        rest = copy.copy(self)
        rest._files = {
            x: y for x, y in self._files.items() if getattr(x, "archive", x) not in files
        }
        return rest

    def inputs(self) -> dict[str, str]:
        return {file.name: file.version() for file in self._files}

    def movable_inputs(self) -> MovableInputs:
        added = (self._files[file].share_columns(x)[1] for file, x in self._partitions.items())
        return replace(
            MovableInputs.of(list(self._files), self._places),
            path_columns=sorted({name for columns in added for name in columns}),
            dead_files=self._dead_files,
        )

    def paths(self) -> Sequence[str]:
        return self._roots
