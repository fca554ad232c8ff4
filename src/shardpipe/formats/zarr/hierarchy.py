"""The metadata files of a group and of all that is under it.

They are listed here, since zarr-python gives up on a whole group over one array it cannot open.
"""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardpipe import limits
from shardpipe.errors import DamagedDataError, InputError, SchemaError
from shardpipe.storage.folder import Folder

ARRAY_DOCUMENTS = {2: ".zarray", 3: "zarr.json"}
METADATA_NAMES = (".zarray", ".zgroup", ".zattrs", ".zmetadata", "zarr.json")
_CHUNK_KEY = re.compile(r"c|(c[./])?\d+([./]\d+)*")


@dataclass
class Hierarchy:
    """Members by their path from the root group, which is ""."""

    zarr_format: int
    attributes: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Of each group and array."""
    arrays: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Each array's metadata."""
    is_consolidated: bool = False

    @classmethod
    def read(cls, folder: Folder) -> Hierarchy:
        hierarchy = cls(2 if folder.size("zarr.json") is None else 3)
        hierarchy._read_member(folder, "")
        if "" in hierarchy.arrays:
            raise InputError(
                f"{folder.location} is one zarr array, not a group. Name the group that holds it."
            )
        if not hierarchy.attributes:
            raise DamagedDataError(f"{folder.show('.zgroup')} or its zarr.json is missing")
        return hierarchy

    def _read_member(self, folder: Folder, path: str) -> None:
        def load(name: str) -> dict[str, Any] | None:
            return _read_document(folder, posixpath.join(path, name))

        if self.zarr_format == 3:
            document = load("zarr.json")
            is_group = document is not None and document.get("node_type") == "group"
            attributes = document and document.get("attributes")
            is_consolidated = bool(document and document.get("consolidated_metadata"))
        else:
            document = load(".zarray")
            is_group = document is None and load(".zgroup") is not None
            attributes = load(".zattrs")
            is_consolidated = not path and folder.size(".zmetadata") is not None
        if is_group:
            self.attributes[path] = attributes or {}
            self.is_consolidated |= is_consolidated
            for name in folder.names(path):
                if posixpath.basename(name) not in METADATA_NAMES:
                    self._read_member(folder, name)
        elif document is not None:
            self.attributes[path], self.arrays[path] = attributes or {}, document

    def add_array(self, path: str, document: dict[str, Any], attributes: dict[str, Any]) -> None:
        for parent in _parents(path):
            self.attributes.setdefault(parent, {})
        self.attributes[path], self.arrays[path] = attributes, document

    def files(self) -> dict[str, bytes]:
        """Every metadata file by its path."""
        documents = self._v2_documents() if self.zarr_format == 2 else self._v3_documents()
        return {name: json.dumps(x, indent=2).encode() for name, x in documents.items()}

    def _v2_documents(self) -> dict[str, Any]:
        documents = {}
        for path, attributes in self.attributes.items():
            name = ".zarray" if path in self.arrays else ".zgroup"
            documents[posixpath.join(path, name)] = self.arrays.get(path, {"zarr_format": 2})
            if attributes:
                documents[posixpath.join(path, ".zattrs")] = attributes
        if self.is_consolidated:
            documents[".zmetadata"] = {"metadata": {**documents}, "zarr_consolidated_format": 1}
        return documents

    def _v3_documents(self) -> dict[str, Any]:
        group = {"zarr_format": 3, "node_type": "group"}
        members = {
            path: {**self.arrays.get(path, group), "attributes": attributes}
            for path, attributes in self.attributes.items()
        }
        if self.is_consolidated:
            below = {path: member for path, member in members.items() if path}
            summary = {"kind": "inline", "must_understand": False, "metadata": below}
            members[""]["consolidated_metadata"] = summary
        return {posixpath.join(path, "zarr.json"): member for path, member in members.items()}


def _read_document(folder: Folder, name: str) -> dict[str, Any] | None:
    if (size := folder.size(name)) is None:
        return None
    try:
        if size > limits.RECORD_BYTES:
            raise ValueError(f"it has {size:,} bytes")
        document = json.loads(folder.read_bytes(name))
        if not isinstance(document, dict):
            raise ValueError("it is no JSON object")
    except (ValueError, RecursionError) as error:
        raise DamagedDataError(
            f"{folder.show(name)} is not zarr metadata ({error}). Copy it again."
        ) from error
    return document


def _parents(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[:count]) for count in range(len(parts))]


def check_array_path(path: str, arrays: Collection[str]) -> None:
    """Refuse a field's name that cannot be a path in a group with these arrays."""
    for part in path.split("/"):
        is_odd = not part.strip(".") or re.search(r"[\\\0]", part)
        if is_odd or part in METADATA_NAMES or len(part.encode(errors="replace")) > 255:
            raise SchemaError(f"{part!r} cannot be the name of a zarr array or group")
    if clash := next((parent for parent in _parents(path) if parent in arrays), None):
        raise SchemaError(f"it would lie inside the array {clash!r}")


def zarr_files(names: Sequence[str]) -> list[str]:
    """Those of a folder's files that are zarr's: metadata, and chunk keys under an array."""
    split = [posixpath.split(name) for name in names]
    members = {path for path, name in split if name in (".zarray", ".zgroup", "zarr.json")}
    groups = {parent for path in members for parent in _parents(path) if path}
    arrays = members - groups - {path for path, name in split if name == ".zgroup"}

    def is_zarr(name: str) -> bool:
        path, base = posixpath.split(name)
        if base in METADATA_NAMES:
            return path in members and members.issuperset(_parents(path))
        array = next((parent for parent in _parents(name) if parent in arrays), None)
        if not array or not members.issuperset(_parents(array)):
            return False
        return bool(_CHUNK_KEY.fullmatch(name[len(array) + 1 :]))

    return [name for name in names if is_zarr(name)]
