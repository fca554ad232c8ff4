"""A corpus by the name that a user gives it: files, or a Hugging Face dataset."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pyarrow as pa

from shardpipe.data.block import Block
from shardpipe.data.dotted import field_of
from shardpipe.data.report import UNUSED
from shardpipe.engine.protocols.stage import StageContext
from shardpipe.errors import MissingExtraError, NoInputError, ShardpipeWarning, UsageError
from shardpipe.formats.parquet.source import Parquet, RowGroup
from shardpipe.formats.read_files import FileOptions, file_formats
from shardpipe.lazy_arrow import pq
from shardpipe.storage.inputs import InputFile, some_of
from shardpipe.storage.urls import path_or_url
from shardpipe.stored_names import stored_as
from shardpipe.streams.pipe import Pipe, from_source
from shardpipe.streams.sources.choosing import PACKED_SUFFIXES, Paths, as_list, choose_files
from shardpipe.streams.sources.files import FileFormat, FileSource, Loaded, Piece, Unreadable
from shardpipe.streams.sources.huggingface import read_huggingface
from shardpipe.text.schemas import needed_fields, text_fields, unused_field

if TYPE_CHECKING:
    from typing_extensions import Unpack

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SPLIT_NAME = re.compile(r"(?<![a-z])(train|test|val|valid|validation|dev|eval)(?![a-z])")
_PART_BYTES = 2 * 2**20
_SAVED_DATASET_FILES = ("state.json", "dataset_dict.json")


def read_corpus(
    dataset: Paths,
    *,
    field: str | None = None,
    keep: Iterable[str] = (),
    split: str | None = None,
    config: str | None = None,
    trust_remote_code: bool = False,
    **options: Unpack[FileOptions],
) -> Pipe:
    """Records for `to_text`: from a file, a folder or a glob, or else a Hugging Face dataset.

    Of Parquet files it reads only the columns that `to_text(field, keep=keep)` may use. A folder
    is read whole, unless `config` or `split` asks for a part: then `datasets` opens it. The default
    split of a Hugging Face dataset is "train". `options` are those of `read_files`. A list of any
    of these is read in its order.
    """
    kept = (keep,) if isinstance(keep, str) else tuple(keep)
    formats = [
        TextParquet(part_bytes=_PART_BYTES, field=field, keep=kept),
        *(format for format in file_formats(options) if not isinstance(format, Parquet)),
    ]
    given = as_list(dataset)
    names = list(map(path_or_url, given))
    is_on_hub = any(isinstance(x, str) and _may_be_on_hub(path_or_url(x), formats) for x in given)
    is_saved = any(os.path.isfile(f"{x}/{file}") for x in names for file in _SAVED_DATASET_FILES)
    if len(given) > 1 and (is_on_hub or is_saved or (split, config) != (None, None)):
        first, *rest = (
            read_corpus(
                each,
                field=field,
                keep=kept,
                split=split,
                config=config,
                trust_remote_code=trust_remote_code,
                **options,
            )
            for each in given
        )
        return first.concat(*rest)
    name = names[0]  # only a single input can go to `datasets` from here on
    wants_part = split not in (None, "train") or config is not None

    def from_datasets() -> Pipe:
        if options:
            raise UsageError(
                f"{name} is opened by the datasets library, which does not take "
                f"{', '.join(options)}. Leave that out, or name the files themselves."
            )
        return read_huggingface(
            name, config=config, split=split or "train", trust_remote_code=trust_remote_code
        )

    if is_on_hub:
        try:
            return from_datasets()
        except UsageError:
            raise
        except MissingExtraError as error:
            raise MissingExtraError(f"{name} is no file or folder here, and {error}") from error
        except Exception as error:  # what the hub's HTTP client raises differs by version
            raise NoInputError(
                f"{name} is no file or folder in {os.getcwd()}, and it could not be read from the "
                f"Hugging Face hub ({' '.join(str(error).split()):.500}). Check the path or name."
            ) from error
    if is_saved or (wants_part and os.path.isdir(name)):
        return from_datasets()
    chosen = choose_files(names, formats)
    if wants_part:
        raise UsageError(
            f"{name} names files, which have no splits or subsets. Leave out --split and --config."
        )
    for folder in filter(os.path.isdir, names):
        if not (held_out := _held_out(chosen.files, folder)):
            continue
        if split is not None:
            return from_datasets()
        warnings.warn(
            f"{folder} is read whole, with {some_of(held_out)}. "
            "For its training data alone, pass --split train.",
            ShardpipeWarning,
            stacklevel=2,
        )
    return from_source(FileSource("read_corpus", chosen))


def _held_out(files: Iterable[InputFile], folder: str) -> list[str]:
    """The files that are named for another split, in a folder where some are named for train."""
    names = [os.path.relpath(file.name, folder) for file in files]
    names = [name for name in names if not name.startswith("../")]
    splits = {name: set(_SPLIT_NAME.findall(name.lower())) for name in names}
    if not any("train" in found for found in splits.values()):
        return []
    return [name for name, found in splits.items() if found - {"train"}]


def _may_be_on_hub(name: str, formats: Sequence[FileFormat]) -> bool:
    suffixes = (*PACKED_SUFFIXES, *(suffix for kind in formats for suffix in kind.suffixes))
    is_local = os.path.lexists(name.partition("/")[0]) or name.lower().endswith(suffixes)
    return bool(_HUB_NAME.fullmatch(name)) and not is_local


@stored_as("TextParquet")
@dataclass(frozen=True)
class TextParquet(Parquet):
    """Chooses each file's columns from its own schema."""

    field: str | None = None
    keep: tuple[str, ...] = ()

    def splits(self, file: InputFile) -> Sequence[RowGroup | Unreadable]:
        try:
            with file.open() as stream:
                schema = pq.read_schema(stream)
        except (pa.ArrowException, OSError, UnicodeDecodeError):
            return super().splits(file)  # which tells damage from a failing disk
        is_chat = any(x.name == self.field and pa.types.is_nested(x.type) for x in schema)
        used = needed_fields(schema.names, self.field, is_chat=is_chat)
        if not used:  # all columns are read, so that the rejects can list them
            return Parquet().splits(file)
        kept = filter(None, (field_of(name, schema.names) for name in self.keep))
        columns = tuple(dict.fromkeys([*used, *kept]))
        others = tuple(x.name for x in schema if x.name not in columns and _is_text(x.type))
        unread = text_fields(others) if self.field is None else ()
        return [
            _PartlyRead(**vars(split), unread=unread) if isinstance(split, RowGroup) else split
            for split in Parquet(columns).splits(file)
        ]


def _is_text(kind: pa.DataType) -> bool:
    return str(getattr(kind, "value_type", kind)) in ("string", "large_string", "string_view")


@dataclass(frozen=True)
class _PartlyRead(RowGroup):
    """A row group that counts, for each of its rows, the columns of text that are not read."""

    unread: tuple[str, ...] = ()

    def read(self, block_rows: int) -> Iterator[Piece]:
        for piece in super().read(block_rows):
            yield _Noted(piece.block, self.unread) if isinstance(piece, Loaded) else piece


@dataclass(frozen=True)
class _Noted(Loaded):
    unread: tuple[str, ...]

    def load(self, context: StageContext) -> Block:
        for name in self.unread:
            context.note(UNUSED + unused_field(name), len(self.block))
        return self.block
