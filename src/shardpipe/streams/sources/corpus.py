"""A corpus by the name that a user gives it: files, or a Hugging Face dataset."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from shardpipe.arguments import one_of
from shardpipe.errors import MissingExtraError, NoInputError, UsageError
from shardpipe.storage.inputs import InputFile
from shardpipe.storage.urls import path_or_url
from shardpipe.streams.pipe import Pipe, from_source
from shardpipe.streams.sources import decompression
from shardpipe.streams.sources.choosing import choose_files
from shardpipe.streams.sources.csv_files import Csv
from shardpipe.streams.sources.files import FileFormat, FileSource, Unreadable
from shardpipe.streams.sources.huggingface import read_huggingface
from shardpipe.streams.sources.json_files import Json, JsonLines
from shardpipe.streams.sources.parquet_files import Parquet, RowGroup
from shardpipe.streams.sources.text_files import TEXT_FORMATS
from shardpipe.text.templates import known_fields, plain_fields

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SAVED_DATASET_FILES = ("state.json", "dataset_dict.json")


def read_corpus(
    dataset: str | os.PathLike[str],
    *,
    field: str | None = None,
    keep: Iterable[str] = (),
    split: str = "train",
    config: str | None = None,
    trust_remote_code: bool = False,
    text_by: str = "line",
) -> Pipe:
    """Records for `to_text`: from a file, a folder or a glob, or else a Hugging Face dataset.

    Of Parquet files it reads only the columns that `to_text(field, keep=keep)` may use. A folder
    is read whole, unless `config` or another `split` asks for a part: then `datasets` opens it.
    """
    name = path_or_url(dataset)
    text = TEXT_FORMATS[one_of("text_by", text_by, TEXT_FORMATS)](None)
    kept = (keep,) if isinstance(keep, str) else tuple(keep)
    formats = [TextParquet(field=field, keep=kept), JsonLines(), Json(), Csv(), text]
    wants_part = split != "train" or config is not None

    def from_datasets() -> Pipe:
        return read_huggingface(
            name, config=config, split=split, trust_remote_code=trust_remote_code
        )

    if isinstance(dataset, str) and _may_be_on_hub(name, formats):
        try:
            return from_datasets()
        except MissingExtraError as error:
            raise MissingExtraError(f"{name} is no file or folder here, and {error}") from error
        except Exception as error:  # what the hub's HTTP client raises differs by version
            raise NoInputError(
                f"{name} is no file or folder in {os.getcwd()}, and it could not be read from the "
                f"Hugging Face hub ({' '.join(str(error).split()):.500}). Check the path or name."
            ) from error
    is_saved = any(os.path.isfile(f"{name}/{file}") for file in _SAVED_DATASET_FILES)
    if is_saved or (wants_part and os.path.isdir(name)):
        return from_datasets()
    files, roots = choose_files(name, formats)
    if wants_part:
        raise UsageError(
            f"{name} names files, which have no splits or subsets. Leave out --split and --config."
        )
    return from_source(FileSource("read_corpus", files, roots))


def _may_be_on_hub(name: str, formats: Sequence[FileFormat]) -> bool:
    suffixes = (*decompression.SUFFIXES, *(suffix for kind in formats for suffix in kind.suffixes))
    is_local = os.path.lexists(name.partition("/")[0]) or name.lower().endswith(suffixes)
    return bool(_HUB_NAME.fullmatch(name)) and not is_local


@dataclass(frozen=True)
class TextParquet(Parquet):
    """Chooses each file's columns from its own schema."""

    field: str | None = None
    keep: tuple[str, ...] = ()

    def parts(self, file: InputFile) -> Sequence[RowGroup | Unreadable]:
        try:
            with file.open() as stream:
                names = pq.read_schema(stream).names
        except (pa.ArrowException, OSError, UnicodeDecodeError):
            return super().parts(file)  # which tells damage from a failing disk
        if self.field is not None:
            used = [self.field]
        else:
            used = plain_fields(names) or list(known_fields(names).values())
        columns = tuple(dict.fromkeys([*used, *(name for name in self.keep if name in names)]))
        # With no usable column all are read, so that the rejects can list them.
        return Parquet(columns if used else None).parts(file)
