"""Tables and paperwork that describe the data of a folder, and are no part of it."""

from __future__ import annotations

import contextlib
import posixpath
import re
from collections.abc import Sequence

import pyarrow as pa

from shardpipe.lazy_arrow import pq
from shardpipe.storage.folder import Folder

_PAPERWORK = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog|dataset_?card)([-_][^.]*)?"
    r"(\.(md|markdown|rst|txt|cff))?"
    r"|(dataset_infos?|dataset_dict|state|croissant)\.json"
    r"|_success|_(common_)?metadata"
)
_SIDE_TABLE = re.compile(r"(metadata|manifest|index|stats|statistics)\.(csv|tsv|jsonl|parquet)")
_SIDE_JSON = re.compile(
    r"(meta(data)?|manifest|index|(.+_)?stats|statistics|schema|info|config)\.json"
)
_SIDE_FOLDER = re.compile(r"meta(data)?/")
_TAR = re.compile(r"(.+?)\.(tar(\.\w+)?|tgz)", re.IGNORECASE)
_SHARD_NUMBERS = re.compile(r"[^/]*=[^/]*/|[0-9a-f-]{8,}|\d+")
_MOST_COMPARED = 16


def is_paperwork(name: str) -> bool:
    return bool(_PAPERWORK.fullmatch(posixpath.basename(name).lower()))


def side_tables(names: Sequence[str]) -> list[str]:
    """Those that their names give away, provided that other data is there."""
    has_data_folder = any(name.startswith("data/") for name in names)
    found = [x for x in names if has_side_name(x) or (has_data_folder and _SIDE_FOLDER.match(x))]
    if not (suffixes := {posixpath.splitext(name)[1] for name in set(names) - set(found)}):
        return []
    # Among JSON documents, one that is called index.json is just another.
    return [x for x in found if not (x.endswith(".json") and ".json" in suffixes)]


def has_side_name(name: str) -> bool:
    last = posixpath.basename(name).lower()
    return bool(_SIDE_TABLE.fullmatch(last) or _SIDE_JSON.fullmatch(last))


def tar_stem(name: str) -> str | None:
    """The name of a tar file without its suffixes; None for any other file."""
    return match[1] if (match := _TAR.fullmatch(name)) else None


def describe_tars(folder: Folder, names: Sequence[str]) -> bool:
    """Whether all these files only describe tar files beside them, as img2dataset's do."""
    stems: dict[str, set[str]] = {}
    for name in names:
        parent, last = posixpath.split(name)
        if parent not in stems:
            lasts = map(posixpath.basename, folder.names(parent))
            stems[parent] = set(filter(None, map(tar_stem, lasts)))
        is_twin = last.removesuffix(".parquet") in stems[parent]
        if not (is_twin or (stems[parent] and has_side_name(name))):
            return False
    return bool(names)


def unlike_tables(folder: Folder, names: Sequence[str]) -> tuple[str, str] | None:
    """Two Parquet files that share under half of their columns. Numbered files count as one."""
    tables = (name for name in reversed(names) if name.lower().endswith(".parquet"))
    samples = sorted({_SHARD_NUMBERS.sub("", name): name for name in tables}.values())
    columns: dict[str, set[str]] = {}
    for name in samples[:_MOST_COMPARED] if len(samples) > 1 else ():
        # Damage is reported when the file is read.
        with contextlib.suppress(pa.ArrowException, OSError, ValueError), folder.open(name) as file:
            columns[name] = set(pq.read_schema(file).names)
    for name, own in columns.items():
        first, usual = next(iter(columns.items()))
        if 2 * len(own & usual) < len(own | usual):
            return first, name
    return None
