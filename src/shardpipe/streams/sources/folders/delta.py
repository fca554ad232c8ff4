"""The log of a Delta Lake table, which says which of its Parquet files are in the table."""

from __future__ import annotations

import datetime
import decimal
import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from shardpipe.errors import InputError
from shardpipe.lazy_arrow import pq
from shardpipe.storage.folder import Folder
from shardpipe.streams.sources.folders.partitions import Parsers, Partition

LOG = "_delta_log"

_COMMIT = re.compile(r"(\d{20})\.json")
_CHECKPOINT = re.compile(r"(\d{20})\.checkpoint(?:\.\d{10}\.(\d{10}))?\.parquet")
_ACTIONS = ("protocol", "metaData", "add")
_LAST_READER_VERSION = 3
# The last two only permit something, which is refused where the table uses it.
_KNOWN_FEATURES = {"timestampNtz", "vacuumProtocolCheck", "columnMapping", "deletionVectors"}
_PARSERS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(("byte", "short", "integer", "long"), int),
    **dict.fromkeys(("float", "double"), float),
    "boolean": lambda text: text.lower() == "true",
    "date": datetime.date.fromisoformat,
    "decimal": decimal.Decimal,
}


def read_delta_log(folder: Folder, root: str) -> tuple[dict[str, Partition], Parsers]:
    """The files of the table's last version, by their paths below `root`, and its column types."""
    try:
        files: dict[str, dict[str, Any]] = {}
        latest: dict[str, Any] = {"protocol": {}, "metaData": {}}
        for actions in _versions(folder, posixpath.join(root, LOG)):
            # One commit may remove a file and add it again, in either order.
            for removed in filter(None, (action.get("remove") for action in actions)):
                files.pop(unquote(removed["path"]), None)
            for action in actions:
                latest |= {kind: action[kind] for kind in latest if action.get(kind)}
                if added := action.get("add"):
                    files[unquote(added["path"])] = added
        if not (obstacle := _obstacle(files, latest["protocol"], latest["metaData"])):
            return {name: _partition(x) for name, x in files.items()}, _parsers(latest["metaData"])
    except (ValueError, LookupError, TypeError, AttributeError, pa.ArrowException) as error:
        obstacle = f"a log that cannot be replayed ({error})"
    raise InputError(
        f"{folder.show(root).rstrip('/')} is a Delta table with {obstacle}, so its files alone do "
        "not give its rows. Export it to plain Parquet with Spark or the deltalake package."
    )


def _versions(folder: Folder, log: str) -> Iterator[list[dict[str, Any]]]:
    """The actions of the last whole checkpoint, then those of each later commit."""
    commits, checkpoints = {}, defaultdict(list)
    for name in folder.names(log):
        if match := _COMMIT.fullmatch(posixpath.basename(name)):
            commits[int(match[1])] = name
        elif match := _CHECKPOINT.fullmatch(posixpath.basename(name)):
            checkpoints[int(match[1]), int(match[2] or 1)].append(name)
    whole = [key for key, parts in checkpoints.items() if len(parts) == key[1]]
    start = max(whole, default=(-1, 0))
    for name in checkpoints[start]:
        with folder.open(name) as file:
            table = pq.ParquetFile(file)
            columns = [x for x in _ACTIONS if x in table.schema_arrow.names]
            yield table.read(columns, use_threads=False).to_pylist()
    for version in range(start[0] + 1, max([*commits, 0]) + 1):
        if version not in commits:
            raise ValueError(f"version {version} is missing")
        lines = folder.read_bytes(commits[version]).splitlines()
        yield [json.loads(line) for line in lines if line.strip()]


def _obstacle(files: dict[str, Any], protocol: dict[str, Any], metadata: dict[str, Any]) -> str:
    if (version := protocol.get("minReaderVersion", 1)) > _LAST_READER_VERSION:
        return f"reader version {version}"
    if unknown := sorted(set(protocol.get("readerFeatures") or ()) - _KNOWN_FEATURES):
        return f"the feature {unknown[0]}"
    if dict(metadata.get("configuration") or {}).get("delta.columnMapping.mode", "none") != "none":
        return "column mapping"
    if any(added.get("deletionVector") for added in files.values()):
        return "deletion vectors"
    if any(name.startswith(("/", "../")) or ":/" in name for name in files):
        return "files outside its folder"
    return ""


def _partition(added: dict[str, Any]) -> Partition:
    return {key: text or None for key, text in dict(added.get("partitionValues") or {}).items()}


def _parsers(metadata: dict[str, Any]) -> Parsers:
    """A timestamp stays text, since the log does not say in which time zone it is."""
    columns = json.loads(metadata.get("schemaString") or '{"fields": []}')["fields"]
    return {x["name"]: _PARSERS.get(str(x["type"]).partition("(")[0], str) for x in columns}
