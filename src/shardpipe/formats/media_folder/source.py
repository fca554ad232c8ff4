"""`read_media`: a record for each file of a folder of images, sounds or videos."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from shardpipe import limits
from shardpipe.arguments import format_bytes, one_of
from shardpipe.data.block import EMPTY, Block
from shardpipe.data.origins import Origins, Place
from shardpipe.engine.protocols.inputs import MovableInputs
from shardpipe.engine.protocols.source import Source
from shardpipe.engine.protocols.stage import RecordStage, StageContext
from shardpipe.errors import InputError, NoInputError, Reject, UsageError, warn
from shardpipe.formats.jsonl.source import parse_json
from shardpipe.formats.media_folder.layout import (
    KINDS,
    SIDECARS,
    Layout,
    classes_of,
    kind_of,
    named_files,
    only_kind,
    splits_of,
    top_folder,
    warn_of_other_classes,
    warn_of_splits_as_classes,
    warn_of_two_spellings,
)
from shardpipe.formats.media_folder.table import FILE_NAME, Metadata, table_source
from shardpipe.storage.inputs import Found, InputFile, some_of
from shardpipe.storage.locate import PathLike
from shardpipe.streams.pipe import Pipe, from_source
from shardpipe.streams.sources.csv_files import Converter
from shardpipe.streams.sources.decoding import known_encoding, to_str, whole_text
from shardpipe.streams.sources.files import Piece, Unreadable

LABEL, CLASS = "label", "class"


def read_media(
    root: PathLike,
    *,
    kind: str | None = None,
    split: str | None = None,
    classes: Sequence[str] | None = None,
    load: bool = True,
    types: Mapping[str, Converter] | None = None,
    encoding: str | None = None,
) -> Pipe:
    """A dict for each media file of a folder: its `file_name`, and its bytes under its kind.

    Class folders add `label` and `class`. Files such as a.txt and a.json beside a.jpg add `text`
    and `json`. A metadata.csv, .jsonl or .parquet with a `file_name` column adds its columns.

    Args:
        kind: "image", "audio" or "video", where the folder has several.
        split: the subfolder to read, such as "train". Labels are numbered over all splits.
        classes: the class folders, in the order of their labels. `[]` gives no labels.
        load: False gives each file's path in place of its bytes, as for long videos.
        types: for metadata.csv, as in `read_csv`. Other cells are text.
        encoding: of sidecar files and tables; by default UTF-8.
    """
    found, files = named_files(root)
    kind = only_kind(found.name, files, kind if kind is None else one_of("kind", kind, KINDS))
    encoding, chosen = known_encoding(encoding), _checked_classes(classes)
    everything = Layout.of(files, [kind])
    splits = [] if chosen and split is None else splits_of(everything.media)
    split = _chosen_split(found.name, everything.media, splits, split)
    prefix = "" if split is None else f"{split}/"
    layout = Layout.of((x for x in files if x.startswith(prefix)), [kind]) if split else everything
    # A table beside the split folders has rows for them all.
    names = layout.tables or [name for name in everything.tables if top_folder(name) is None]
    tables = {name: table_source(files[name], _checked_types(types), encoding) for name in names}
    metadata = Metadata.read(found.name, tables, everything.media) if tables else None
    if chosen is None and metadata is None:
        chosen = _found_classes(found.name, layout.media, everything.media, split)
    if others := [name for name in layout.others if kind_of(name) is None]:
        warn(f"{found.name} has files that are neither {kind} nor sidecar: {some_of(others)}.")
    roles = [x for x in SIDECARS.values() if any(x in each for each in layout.sidecars.values())]
    shape = RecordShape(kind, tuple(roles), tuple(metadata.columns if metadata else ()))
    shape.refuse_clashes(found.name, bool(chosen))
    reading = Reading(shape, load, encoding, split)
    source = MediaSource(found, files, reading, chosen or (), types)
    source.add(layout, prefix, names, metadata)
    if chosen:
        own = {folder for x in layout.media if (folder := top_folder(x[len(prefix) :]))}
        warn_of_two_spellings(found.name, chosen, own)
    pipe = from_source(source)
    return pipe.through(NumberClasses(chosen)) if chosen else pipe


def _checked_classes(classes: Any) -> tuple[str, ...] | None:
    if classes is None:
        return None
    is_list = isinstance(classes, list | tuple) and all(isinstance(x, str) for x in classes)
    if not is_list or len(set(classes)) < len(classes):
        raise UsageError(f"classes must be a list of different folder names, not {classes!r:.200}")
    return tuple(classes)


def _checked_types(types: Any) -> dict[str, Converter] | None:
    if not (types is None or (isinstance(types, Mapping) and all(map(callable, types.values())))):
        raise UsageError(f"types must be like {{'label': int}}, not {types!r}")
    return {name: convert for name, convert in (types or {}).items() if convert is not str} or None


def _chosen_split(
    location: str, media: list[str], splits: list[str], split: str | None
) -> str | None:
    if split is None and len(splits) > 1:
        raise UsageError(
            f"{location} has the splits {', '.join(splits)}. Pick one with split= (--split)."
        )
    folders = list(dict.fromkeys(filter(None, map(top_folder, media))))
    if split is not None and split not in folders:
        has = f"the folders {some_of(folders)}" if folders else "no subfolder with media"
        raise NoInputError(f"{location} has no split {split!r}. It has {has}.")
    return splits[0] if split is None and splits else split


def _found_classes(
    location: str, own: list[str], everything: list[str], split: str | None
) -> tuple[str, ...]:
    if split is None:
        if classes := classes_of(location, own):
            warn_of_other_classes(location, classes)
            warn_of_splits_as_classes(location, classes)
        return classes
    names = [name.partition("/")[2] for name in own]
    if not any(map(top_folder, names)):  # a test split often has no labels
        return ()
    # Other splits count if they have any class in common with this one.
    folders: dict[str | None, set[str]] = {}
    for name in everything:
        if folder := top_folder(name.partition("/")[2]):
            folders.setdefault(top_folder(name), set()).add(folder)
    shared = (each for each in folders.values() if each & folders[split])
    return classes_of(f"{location}/{split}", names + [f"{x}/" for each in shared for x in each])


@dataclass(frozen=True)
class RecordShape:
    kind: str
    sidecars: tuple[str, ...]
    columns: tuple[str, ...]

    def refuse_clashes(self, location: str, has_labels: bool) -> None:
        taken = {self.kind, *self.sidecars, *((LABEL, CLASS) if has_labels else ())}
        if clashes := [name for name in self.columns if name in taken]:
            raise InputError(
                f"the metadata of {location} has a column {clashes[0]!r}, and so do the records "
                "that its files make. Rename the column."
            )


@dataclass(frozen=True)
class Reading:
    shape: RecordShape
    load: bool
    encoding: str | None
    split: str | None


@dataclass(frozen=True, slots=True)
class MediaFile(Piece):
    """One file, and all that its records need. It has several if several rows name it."""

    name: str
    file: InputFile
    reading: Reading
    class_name: str | None
    sidecars: Mapping[str, InputFile]
    rows: Sequence[Mapping[str, Any]]

    def __str__(self) -> str:
        return self.file.name

    def load(self, context: StageContext) -> Block:
        shape, origins = self.reading.shape, Origins.at(Place(self.file.name, ""), [0])
        if (count := len(self.rows)) > 1:
            origins = origins.items([0] * count, range(count))
        try:
            record = {FILE_NAME: self.name, shape.kind: self._content()}
            record |= {CLASS: self.class_name} if self.class_name else {}
            record |= {role: self._sidecar(role) for role in shape.sidecars}
        except Reject as reject:
            context.drop(origins, reject.reason, reject.detail)
            return EMPTY
        for role in shape.sidecars:
            context.note(f"files with no {role} sidecar", role not in self.sidecars)
        rows = self.rows or [{}]
        return Block([record | {x: row.get(x) for x in shape.columns} for row in rows], origins)

    def _content(self) -> bytes | str:
        if not (size := self.file.size()):
            raise Reject("corrupt", "the file is empty")
        if not self.reading.load:
            return self.file.path
        if size > limits.DECODED_BYTES:
            most = format_bytes(limits.DECODED_BYTES)
            raise Reject("too_large", f"it has more than {most}. For paths, pass load=False.")
        return self.file.read(0, size)

    def _sidecar(self, role: str) -> Any:
        if (file := self.sidecars.get(role)) is None:
            return None
        try:
            data = b""
            if file.size():
                data = whole_text(file, self.reading.encoding, limits.RECORD_BYTES, "")
            if role == "json":
                return parse_json(data)
            return to_str(data).replace("\r\n", "\n").rstrip("\r\n")
        except Reject as reject:
            raise Reject(reject.reason, f"{file.basename}: {reject.detail}") from None


@dataclass(frozen=True)
class OtherClass(Piece):
    """A file outside the classes that were asked for."""

    file: InputFile

    def load(self, context: StageContext) -> Block:
        context.drop(Origins.at(Place(self.file.name, ""), [0]), "other_class", bad=False)
        return EMPTY


@dataclass(frozen=True)
class NumberClasses(RecordStage):
    """A stage apart from the source, so that an append notices when the numbers have changed."""

    classes: tuple[str, ...]

    name = "number_classes"
    one_to_one = True

    @cached_property
    def _labels(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.classes)}

    def _numbered_classes(self) -> Sequence[str]:
        return self.classes

    def apply(self, block: Block, context: StageContext) -> Iterator[Block]:
        records = [record | {LABEL: self._labels[record[CLASS]]} for record in block.records()]
        yield Block(records, block.origins)


class MediaSource(Source):
    """Each file is a split, so a `shuffle` reads them in a random order whatever its window."""

    name = "read_media"

    def __init__(
        self,
        found: Found,
        files: Mapping[str, InputFile],
        reading: Reading,
        classes: tuple[str, ...],
        types: Mapping[str, Converter] | None,
    ) -> None:
        self.kind, self.split, self.loads = reading.shape.kind, reading.split, reading.load
        self.encoding, self._classes, self.types = reading.encoding, classes, types
        self._root, self._roots, self._files = found.name, found.paths, files
        self._reading = reading
        self._pieces: list[Piece] = []
        self._inputs: list[InputFile] = []

    def add(
        self, layout: Layout, prefix: str, tables: list[str], metadata: Metadata | None
    ) -> None:
        classes, read = set(self._classes), dict.fromkeys(layout.media)
        for name in layout.media:
            file, own = self._files[name], top_folder(name[len(prefix) :]) if classes else None
            rows = metadata.rows.get(name, []) if metadata else []
            if classes and own not in classes:
                self._pieces.append(OtherClass(file))
            elif metadata and not rows:
                reject = Reject("no_metadata", f"no row of {some_of(tables)} names it")
                self._pieces.append(Unreadable.file(file, reject))
            else:
                beside = layout.sidecars.get(name, {})
                sidecars = {role: self._files[x] for role, x in beside.items()}
                self._pieces.append(MediaFile(name, file, self._reading, own, sidecars, rows))
                read |= dict.fromkeys(beside.values())
        if all(isinstance(piece, OtherClass) for piece in self._pieces):
            raise NoInputError(
                f"no file of {self._root} is in a folder of {some_of(list(self._classes))}. "
                f"It has {some_of(layout.media)}."
            )
        self._pieces += metadata.rejects if metadata else []
        read |= dict.fromkeys(tables)
        self._inputs = [file for name, file in self._files.items() if name in read]

    @property
    def has_gaps(self) -> bool:
        roles = len(self._reading.shape.sidecars)
        return any(len(piece.sidecars) < roles for piece in self._media())

    def splits(self) -> Sequence[Piece]:
        return self._pieces

    def split_bytes(self, split: Piece) -> int:
        if not isinstance(split, MediaFile):
            return 0
        size = sum(file.size() for file in (split.file, *split.sidecars.values()))
        return size * (len(split.rows) or 1)

    @staticmethod
    def load(piece: Piece, context: StageContext) -> Block:
        return piece.load(context)

    def _media(self) -> list[MediaFile]:
        return [piece for piece in self._pieces if isinstance(piece, MediaFile)]

    def separable_files(self) -> Collection[str]:
        return [x.name for piece in self._media() for x in (piece.file, *piece.sidecars.values())]

    def without_files(self, files: Collection[InputFile]) -> Source:
        old = [piece for piece in self._media() if piece.file in files]
        if late := [x.name for piece in old for x in piece.sidecars.values() if x not in files]:
            warn(
                f"not added, since the dataset holds their media already: {some_of(late)}. "
                "To store new or edited sidecars, write the dataset anew with overwrite."
            )
        rest = copy.copy(self)
        rest._pieces = [
            x for x in self._pieces if not (isinstance(x, MediaFile) and x.file in files)
        ]
        return rest

    def inputs(self) -> dict[str, str]:
        return {file.name: file.version() for file in self._inputs}

    def movable_inputs(self) -> MovableInputs:
        return MovableInputs.of(self._inputs, [self._root])

    def paths(self) -> Sequence[str]:
        return self._roots

    def length(self) -> int:
        return sum(len(piece.rows) or 1 for piece in self._media())
