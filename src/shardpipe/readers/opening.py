"""`sp.open`: the right reader for whatever is at a path."""

from __future__ import annotations

import importlib
import inspect
import os
from pathlib import Path
from typing import Any

from shardpipe.engine.workspace import refuse_unfinished, work_folders
from shardpipe.errors import InputError, NoInputError, UsageError
from shardpipe.formats.manifest import manifest_names, read_manifest
from shardpipe.readers.base import Reader
from shardpipe.storage.folder import Folder
from shardpipe.storage.locate import PathLike, open_folder

# In the order of detection. Each is imported only when it is needed.
READERS = {
    "parquet": "ParquetReader",
    "webdataset": "WebDatasetReader",
    "tokens": "TokenReader",
    "memmap": "MemmapReader",
    "lmdb": "LMDBReader",
    "zarr": "ZarrReader",
}
_SHOWN_NAMES = 5


def open(path: PathLike | Folder, split: str | None = None, **reader_options: Any) -> Reader:
    """A stored dataset of any format, as a map-style `Dataset` of dict records.

    `split` picks one of several datasets in a folder, such as "train". Other options go to the
    format's reader.
    """
    folder = open_folder(path)
    format = find_format(folder, split)
    if format is None:
        refuse_unfinished_parts(folder, is_readable=False)
        raise _unknown(folder)
    reader = reader_class(format)
    accepted = inspect.signature(reader).parameters
    if split is not None:
        if "split" not in accepted:
            raise UsageError(f"{folder.location} is one {format} dataset, with no split {split!r}")
        reader_options["split"] = split
    return reader(folder, **reader_options)


def reader_class(format: str) -> type[Reader]:
    module = importlib.import_module(f"shardpipe.readers.{format}")
    reader: type[Reader] = getattr(module, READERS[format])
    return reader


def find_format(folder: Folder, split: str | None = None) -> str | None:
    """The format that a manifest names, else the first whose reader knows the files."""
    for name in sorted(manifest_names(folder), key=lambda name: name != f"shardpipe_{split}.json"):
        if (manifest := read_manifest(folder, name)) is not None:
            if manifest.format not in READERS:
                raise InputError(
                    f"{folder.location} has the format {manifest.format!r}, which is not one of "
                    f"{', '.join(READERS)}. Open it with its own reader, or upgrade shardpipe."
                )
            return manifest.format
    return next((format for format in READERS if reader_class(format).detect(folder)), None)


def refuse_unfinished_parts(folder: Folder, *, is_readable: bool) -> None:
    """`refuse_unfinished` for a folder as a whole, and for every split begun in it."""
    parts = {""}
    for work in work_folders(Path(os.path.realpath(folder.location)), "\0"):
        prefix, suffix = work.name.split("\0")
        names = os.listdir(work.parent) if os.access(f"{work.parent}/", os.R_OK) else []
        begun = (name for name in names if name.startswith(prefix) and name.endswith(suffix))
        parts.update(name.removeprefix(prefix).removesuffix(suffix) for name in begun)
    for part in sorted(parts):
        refuse_unfinished(folder.location, part, is_readable=is_readable)


def _unknown(folder: Folder) -> InputError:
    names = folder.names()
    if not names:
        return NoInputError(f"{folder.location} is missing or empty")
    more = f" and {len(names) - _SHOWN_NAMES:,} more" if len(names) > _SHOWN_NAMES else ""
    return InputError(
        f"{folder.location} is not a dataset in a known format ({', '.join(READERS)}): found "
        f"{', '.join(map(repr, names[:_SHOWN_NAMES]))}{more}. Name the folder that holds the "
        "shards. JSON Lines, CSV and text are read by sp.read_files() or `shardpipe convert`."
    )
