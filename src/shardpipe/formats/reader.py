"""What all readers share: indexing, streaming, the manifest, and lazily opened files."""

from __future__ import annotations

import copy
import inspect
import operator
import warnings
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, TypeVar, overload

import numpy as np
import pyarrow as pa

from shardpipe.arguments import byte_size, whole_number
from shardpipe.data.block import NO_PYTHON_VALUE, Block
from shardpipe.data.choice import Scalars, as_chosen, column_names, needed_fields
from shardpipe.data.columns import Columns, Indices, columns_to_records, weigh
from shardpipe.data.fields import Field
from shardpipe.data.meaning import class_names
from shardpipe.data.origins import Origin, Origins, Place
from shardpipe.data.runs import group_by_run as group_by_run
from shardpipe.engine.identity.folder_files import files_under
from shardpipe.engine.identity.inputs import InputIdentity
from shardpipe.engine.identity.values import Digest, Fingerprint
from shardpipe.engine.identity.version_1 import describe
from shardpipe.engine.nodes.indexed import WINDOW_BYTES, IndexedNode, Stream
from shardpipe.engine.protocols.indexed_rows import Locality
from shardpipe.engine.protocols.inputs import MovableInputs
from shardpipe.engine.protocols.source import Source
from shardpipe.errors import InputError, NoInputError, ShardpipeWarning, UsageError
from shardpipe.formats.dataset_files import DatasetFiles
from shardpipe.formats.lineage.stored import StoredOrigins
from shardpipe.formats.manifest import (
    Manifest,
    manifest_names,
    open_dataset,
    read_manifest,
)
from shardpipe.formats.scan import Scan
from shardpipe.formats.views.episode_ends import (
    USUAL_FIELDS,
    ends_by_field,
    warn_of_joined_episodes,
)
from shardpipe.formats.views.rows import Rows
from shardpipe.formats.views.runs import Runs
from shardpipe.formats.views.verbs import ViewVerbs
from shardpipe.lazy_torch import Dataset
from shardpipe.storage.folder import Folder
from shardpipe.storage.local.disk import sum_bytes
from shardpipe.storage.locate import PathLike
from shardpipe.storage.output.workspace import refuse_unfinished
from shardpipe.streams.pipe import Pipe

Handle = TypeVar("Handle")

_WEIGHED_ROWS = 8
_SEARCHED_ROWS = 256


class Reader(Dataset[dict[str, Any]], ViewVerbs["Reader"]):
    """A stored dataset as a map-style `Dataset` of dict records.

    It pickles small, and opens files when a process first needs them. A subclass sets `fields`,
    defines `detect`, `__len__` and `take`, and reaches its files through `open_file`.
    """

    format: ClassVar[str]
    format_version: ClassVar[int] = 1
    fields: dict[str, Field]
    other_arrays: Collection[str] = ()
    """The names of stored arrays that are not rows, and that a copy of the rows leaves behind."""
    _is_converted_whole: ClassVar[bool] = False
    """`convert` picks fields after reading, since `columns` would move a released scan's cuts."""
    _reads_rows_alone = False
    """Whether a row is worth reading without its block, though `locality` says that it has one."""
    _columns: tuple[str, ...] | None = None
    _scalars: Scalars = "tensor"
    _needed: dict[str, Field] | None = None
    _has_unchecked_members = False

    def __init__(self, path: PathLike | Folder, *, part: str = "") -> None:
        """`part` picks one of several datasets in a folder, by its manifest's name."""
        self.folder = open_dataset(path)
        # This comes first, since files that are half moved into place would look damaged.
        refuse_unfinished(self.folder.address, part, is_readable=True)
        self.manifest = self._find_manifest(part)
        """None where another tool wrote the data."""
        self._dataset_files = DatasetFiles(self.folder, self.manifest)
        if self.manifest is None and not self.detect(self.folder):
            refuse_unfinished(self.folder.address, part, is_readable=False)
            found = ", ".join(self.folder.names()[:5])
            raise (InputError if found else NoInputError)(
                f"{self.location} holds no {self.format} dataset: "
                + (f"it has {found}" if found else "it is missing or empty")
            )

    @classmethod
    @abstractmethod
    def detect(cls, folder: Folder) -> bool:
        """Whether a folder with no manifest looks like this format."""

    @classmethod
    def splits(cls, path: PathLike | Folder) -> list[str]:
        """The values that the reader's argument `split` can have there, if it has one."""
        return []

    def _find_manifest(self, part: str) -> Manifest | None:
        names = [f"shardpipe_{part}.json"] if part else manifest_names(self.folder)
        for name in names:
            manifest = read_manifest(self.folder, name)
            if manifest is not None and manifest.format == self.format:
                if manifest.format_version > self.format_version:
                    raise InputError(
                        f"{self.location} was written by a newer shardpipe. Upgrade to read it."
                    )
                return manifest
        return None

    def choose_fields(self, columns: Sequence[str] | None, scalars: Scalars = "tensor") -> None:
        """Apply `sp.open`'s `columns` and `scalars`. Call it once, after `fields` is set."""
        if scalars not in ("tensor", "python"):
            raise UsageError(f'scalars must be "tensor" or "python", not {scalars!r}')
        self._scalars = scalars
        # An empty dataset has no fields, so that any column would be refused.
        if (names := column_names(columns)) is not None and (self.fields or not names):
            self._columns, self._needed = names, needed_fields(self.fields, names, self.location)
            self.fields = {name: self.fields.get(name, Field("json")) for name in names}
            self._has_unchecked_members = self.fields.keys() != self._needed.keys()

    def _choose_later(self, columns: Sequence[str] | None, scalars: Scalars) -> None:
        """`choose_fields` for a reader that is made already, whatever its class."""
        takes_columns = "columns" in inspect.signature(type(self)).parameters
        if columns is not None and not takes_columns and "take" not in vars(self):
            # Its `take` may count on `fields` being all that are stored.
            vars(self)["take"] = copy.copy(self).take
        self.choose_fields(columns, scalars)

    def _with_fields(self, names: Sequence[str]) -> Rows:
        chosen = copy.deepcopy(self)  # with caches of its own, which hold only some fields
        vars(chosen).pop("row_bytes", None)
        chosen.fields = self.needed_fields
        chosen._choose_later(names, self._scalars)
        return chosen

    def _episode_ends(self, field: str | None) -> Indices | None:
        if (ends := self._own_episode_ends(field)) is not None:
            return ends
        names = [name for name in ([field] if field else USUAL_FIELDS) if name in self.fields]
        if not names:
            return None
        ends = ends_by_field(self, names[0])
        if self.manifest:
            warn_of_joined_episodes(self, names[0], ends, [x.rows for x in self.manifest.parts])
        return ends

    def _own_episode_ends(self, name: str | None) -> Indices | None:
        """Where the format stores them apart from the rows, under this name or by default."""
        return None

    def _as_reader(self, rows: Rows) -> Reader:
        return rows if isinstance(rows, Reader) else View(rows)

    def _meanings(self) -> dict[str, tuple[str, object]]:
        names = class_names(self.manifest and self.manifest.arrow_schema())
        return {x: ("class names", str(names[x])) for x in self.fields if x in names}

    @property
    def needed_fields(self) -> dict[str, Field]:
        """The stored fields that `take` must give. Any others that it gives are dropped."""
        return self.fields if self._needed is None else self._needed

    def read_rows(self, indices: Indices) -> Columns | list[Any]:
        return self._as_chosen(self.take(indices))

    def _as_chosen(self, rows: Columns | list[Any]) -> Columns | list[Any]:
        if self._has_unchecked_members:
            self._check_members()
        return as_chosen(rows, self._columns, self._scalars)

    def _check_members(self) -> None:
        """No schema lists what is inside a JSON field, so only rows can show a misspelt name."""
        self._has_unchecked_members = False
        rows = self.__getitems__(range(min(len(self), _SEARCHED_ROWS)))
        for name in self.fields:
            if name not in self.needed_fields and all(row[name] is None for row in rows):
                message = f"none of the first {len(rows)} rows of {self.location} has {name!r}"
                warnings.warn(f"{message}. Check its spelling.", ShardpipeWarning, stacklevel=2)

    def open_file(self, name: str, open_path: Callable[[Path], Handle]) -> Handle:
        """What `open_path` makes of a local path to one of the files, kept for later calls.

        The file is fetched if it is remote, and refused if the dataset was overwritten since this
        reader was made. The result counts as one open file, and must close itself when dropped.
        """
        return self._dataset_files.get(name, open_path)

    @property
    def location(self) -> str:
        return self.folder.location

    def paths(self) -> Sequence[str]:
        return (self.location,)

    @cached_property
    def row_bytes(self) -> int:
        sizes = [field.row_bytes for field in self.needed_fields.values()]
        if None not in sizes or not len(self):
            return sum(size or 0 for size in sizes)
        count = min(len(self), _WEIGHED_ROWS)
        data = self.take(np.arange(count))
        try:
            return weigh(data if isinstance(data, list) else columns_to_records(data)) // count
        except NO_PYTHON_VALUE:  # such a row can still be rejected, or copied to Parquet
            return weigh(data) // count

    def view_settings(self) -> dict[str, Any]:
        """The arguments that change which records this reader gives, if they are not default."""
        return {}

    def chosen_settings(self) -> dict[str, Any]:
        """`view_settings`, and `columns` and `scalars` if they are not default."""
        settings = dict(self.view_settings())
        if self._columns is not None:
            settings.setdefault("columns", list(self._columns))
        if self._scalars != "tensor":
            settings["scalars"] = self._scalars
        return settings

    def identity(self) -> dict[str, str]:
        if self.manifest is None:
            sizes = {name: self.folder.size(name) for name in self.folder.names()}
            versions = list(filter(None, map(self.folder.version, sizes)))
            content = describe([self.location, sizes, self.fields, *versions])
        else:
            content = describe([file["xxh3"] for file in self.manifest.files.values()])
        view = {name: describe(value) for name, value in self.chosen_settings().items()}
        data = sum_bytes(content.encode(errors="replace"))["xxh3"]
        return {"format": self.format, "rows": str(len(self)), "data": f"#{data}", **view}

    def movable_inputs(self) -> MovableInputs:
        facts = {"format": self.format, "rows": len(self), **self.chosen_settings()}
        if self.manifest is None:
            fields = {name: str(field) for name, field in self.fields.items()}
            return MovableInputs(
                self.location, {**facts, "fields": fields}, [files_under(self.folder)]
            )
        return MovableInputs(self.location, {**facts, "data": Digest(self._data_checksum)})

    @cached_property
    def _data_checksum(self) -> str:
        assert self.manifest is not None
        return self.manifest.data_checksum

    def earlier_versions(self, rows: int) -> Iterable[object]:
        return [Digest(part.follows) for part in self.manifest.parts[1:]] if self.manifest else ()

    def as_source(self) -> Source:
        """The rows in stored order, as a source that an append can leave some out of."""
        return Scan(self)

    def __fingerprint__(self) -> str:
        return describe(self.identity())

    def _movable_fingerprint(self) -> Fingerprint:
        return InputIdentity(Stream(self)).fingerprint()

    @overload
    def __getitem__(self, index: int) -> dict[str, Any]: ...

    @overload
    def __getitem__(self, index: slice) -> Reader: ...

    def __getitem__(self, index: int | slice) -> dict[str, Any] | Reader:
        """One record, or for a slice a view of those rows."""
        return self._sliced(index) if isinstance(index, slice) else self._record_at(index)

    def _record_at(self, index: int) -> dict[str, Any]:
        return self.__getitems__((index,))[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """Several rows in one read. A `DataLoader` calls this for each batch."""
        if not (wanted := self._in_range(indices)):
            return []
        return self._as_records(self.read_rows(np.array(wanted, np.int64)), wanted)

    def _in_range(self, indices: Sequence[int]) -> list[int]:
        """The same rows, counted from the start."""
        rows, wanted = len(self), []
        for index in map(operator.index, indices):
            if not -rows <= index < rows:
                raise IndexError(f"row {index} is out of range: {self.location} has {rows} rows")
            wanted.append(index % rows)
        return wanted

    def origin(self, index: int) -> Origin:
        """The raw file and line that a row came from; the first, if it holds several documents.

        Where no origins are stored, it is the dataset's own path and the row's number.
        """
        return self.origins(index)[0]

    def origins(self, index: int) -> list[Origin]:
        """The origin of each document in a row, such as a packed row or a window of tokens."""
        rows = np.array(self._in_range([index]), np.int64)
        return self.origins_of(rows).document_lists()[0]

    def origins_of(self, indices: Indices) -> Origins:
        if not hasattr(self, "_dataset_files"):  # a reader over another, with no files of its own
            return super().origins_of(indices)
        return self._stored_origins(indices)

    @cached_property
    def _stored_origins(self) -> StoredOrigins:
        has_stored_rows = self.manifest is not None and self.manifest.rows == len(self)
        return StoredOrigins(self._dataset_files, self.manifest if has_stored_rows else None)

    def _as_records(self, data: Columns | list[Any], rows: Sequence[int]) -> list[Any]:
        try:
            return data if isinstance(data, list) else columns_to_records(data)
        except NO_PYTHON_VALUE:  # a block's error names the row and the field
            return Block(data, Origins.at(Place(self.location), rows)).records()

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Every row in stored order, whatever the rank or worker."""
        step = max(1, min(2**22 // max(self.row_bytes, 1), 1024))
        for start in range(0, len(self), step):
            yield from self.__getitems__(range(start, min(start + step, len(self))))

    def stream(
        self, *, shuffle: bool = False, seed: int = 0, window: int | str | None = None
    ) -> Pipe:
        """The rows as a pipe that splits itself over ranks and workers, and resumes exactly.

        With `shuffle`, (seed, epoch) picks a full permutation. Compressed or remote data is read
        as permuted blocks instead, mixed through a `window` of so many bytes (64 MiB by default).
        """
        size = WINDOW_BYTES if window is None else byte_size("window", window)
        seed = whole_number("seed", seed, 0)
        return Pipe(IndexedNode(Stream(self, seed if shuffle else None, size)))

    def arrow_schema(self) -> pa.Schema | None:
        """The types and metadata that the dataset states, for a sink to keep what still holds."""
        return None if self.manifest is None else self.manifest.arrow_schema()

    def inspect(self, samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """JSON data that the format adds to what `shardpipe inspect` says of it and its samples."""
        return {}

    @classmethod
    def inspect_lines(cls, summary: Mapping[str, Any]) -> Iterable[str]:
        """That data as text. `summary` holds it among the members that all formats have."""
        return ()

    def close(self) -> None:
        """Let go of open files. The reader opens them again if it is used."""
        self._dataset_files.close()

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}: {field}" for name, field in self.fields.items())
        return f"{type(self).__name__}({self.location!r}, {len(self):,} rows, {{{fields}}})"

    def _repr_html_(self) -> str:
        """What a notebook shows. It reads a bounded number of rows, whatever the dataset's size."""
        from shardpipe.formats.page.document import notebook_display  # few programs need it

        return notebook_display(self)

    def _stored_readers(self, field: str | None = None) -> list[Reader]:
        """`_datasets`, but also beneath a reader that is made over another, as one of pairs is."""
        found = []
        for reader in self._datasets(field):
            has_files = hasattr(reader, "_dataset_files")
            inner = [] if has_files else [x for x in vars(reader).values() if isinstance(x, Reader)]
            for rows in inner:
                found += rows._stored_readers(field if field in rows.fields else None)
            found += [] if inner else [reader]
        return found


class View(Reader):
    """A reader over other readers: what `sp.open` of a list, a slice, `subset` or `join` gives."""

    format = "view"

    def __init__(self, rows: Rows) -> None:
        # The readers beneath have found and checked their datasets already.
        self._rows, self.fields, self.manifest = rows, rows.fields, None
        folders = [reader.folder for reader in rows._datasets()]
        self.folder = max(folders, key=lambda folder: folder.is_remote)

    @classmethod
    def detect(cls, folder: Folder) -> bool:
        return False

    @property
    def location(self) -> str:
        return self._rows.location

    @cached_property
    def row_bytes(self) -> int:
        return self._rows.row_bytes

    def __len__(self) -> int:
        return len(self._rows)

    def take(self, indices: Indices) -> Columns | list[Any]:
        return self._rows.take(indices)

    def origins_of(self, indices: Indices) -> Origins:
        return self._rows.origins_of(indices)

    def locality(self) -> Locality | None:
        return self._rows.locality()

    def prefetch(self, indices: Indices) -> None:
        if self.folder.is_remote:
            self._rows.prefetch(indices)

    def paths(self) -> Sequence[str]:
        return self._rows.paths()

    def view_settings(self) -> dict[str, Any]:
        """For a reader that is made over this one, such as that of pairs."""
        return {"of": Digest(self._movable_fingerprint().content)}

    def identity(self) -> dict[str, str]:
        return self._rows.identity()

    def movable_inputs(self) -> MovableInputs:
        return self._rows.movable_inputs() or MovableInputs(facts=self.identity())

    def arrow_schema(self) -> pa.Schema | None:
        return self._rows.arrow_schema()

    def close(self) -> None:
        self._rows.close()

    def _with_fields(self, names: Sequence[str]) -> Rows:
        return self._rows._with_fields(names)

    def _datasets(self, field: str | None = None) -> list[Any]:
        return self._rows._datasets(field)

    def _episode_ends(self, field: str | None) -> Indices | None:
        return self._rows._episode_ends(field)

    def earlier_versions(self, rows: int) -> Iterable[object]:
        return self._rows.earlier_versions(rows)

    def _stored_runs(self, field: str) -> Runs:
        return self._rows._stored_runs(field)

    def _meanings(self) -> dict[str, tuple[str, object]]:
        return self._rows._meanings()
