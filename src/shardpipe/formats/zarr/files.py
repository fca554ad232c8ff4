"""The chunk files of a group, checked against its manifest if it has one."""

from __future__ import annotations

import mmap
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipe import _native
from shardpipe.errors import DamagedDataError
from shardpipe.formats.dataset_files import DatasetFiles
from shardpipe.formats.manifest import Manifest, read_manifest
from shardpipe.formats.zarr.chunks import ChunkCodec
from shardpipe.formats.zarr.hierarchy import ARRAY_DOCUMENTS
from shardpipe.storage.local.disk import FileSum, sum_bytes
from shardpipe.storage.zip_folder import ZipFolder

_MAPPED_BYTES = 2**20
_CHUNK_OF_ROWS = re.compile(r"(.+)/(?:c\.)?(\d{1,15})(?:\.0)*")


class ChunkFiles:
    """It keeps the manifest's checksums as one table an array, and pickles without them."""

    def __init__(self, files: DatasetFiles, manifest: Manifest | None) -> None:
        self._files, self.folder = files, files.folder
        files.listed = {}  # it has an entry for each chunk
        self.owner = object()
        """Makes the group's arrays count as one dataset in the budget of decoded bytes."""
        self._checksum = manifest and manifest.checksum
        self._manifest_name = manifest and manifest.name
        self._tables = None if manifest is None else _tables_of(manifest)
        # An append gives a group of less than one chunk another chunk size.
        size = manifest.settings.get("chunk_size") if manifest else None
        self._outlives_append = bool(manifest and type(size) is int and manifest.rows >= size)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_tables": None}

    def witness(self, array: str, keys: Iterable[str | None]) -> str | None:
        """Stamp the first of an array's files that exists, if no checksums guard its chunks.

        There are too many chunks to stamp them all. Whoever replaces the array replaces this too.
        """
        if self._manifest_name is not None or self.folder.is_remote:
            return None
        names = (f"{array}/{key}" for key in keys if key)
        name = next((name for name in names if self.folder.size(name) is not None), None)
        self._files.stamp([name] if name else [])
        return name

    def check(self, witness: str | None) -> None:
        """Call it after a read, to learn whether the array was replaced before it."""
        if witness is not None:
            self._files.check_version(witness)

    def check_metadata(self, manifest: Manifest) -> None:
        """Refuse arrays that are gone, or are no longer what the manifest describes."""
        documents = ARRAY_DOCUMENTS.values()
        arrays = {*manifest.fields, *manifest.settings.get("copied", ())}
        for name, expected in manifest.other_files.items():
            path, base = posixpath.split(name)
            if path in arrays and base in documents:
                self._read_checked(name, expected)

    def decode_natively(
        self,
        array: str,
        codec: ChunkCodec,
        chunks: Sequence[int],
        targets: list[NDArray[Any]],
        threads: int,
    ) -> list[bool]:
        """Read, check and decode local chunks in one call. False leaves one to `read_chunk`."""
        folder, paths, sums = self.folder.show(array), [], []
        for chunk in chunks:
            paths.append(f"{folder}/{codec.key(chunk)}")
            sums.append(self._listed(array, chunk))
        return _native.read_zarr_chunks(paths, sums, targets, codec.compressor is not None, threads)

    def read_chunk(self, array: str, key: str, chunk: int) -> Any:
        """A chunk of whole rows. Only in another tool's array may it be missing, and so None."""
        if (expected := self._expected(array, chunk)) is None:
            return self.read(f"{array}/{key}")
        if expected["size"] < _MAPPED_BYTES and not self.folder.is_remote:
            data = _native.read_sized_file(self.folder.show(f"{array}/{key}"), expected["size"])
            if data is not None and sum_bytes(data) == expected:
                return data
        try:
            return self._read_checked(f"{array}/{key}", expected)
        except DamagedDataError:
            if (latest := self._files.latest()) is None or latest.checksum == self._checksum:
                raise
        self._follow(latest)  # an append has filled up the last chunk
        return self.read_chunk(array, key, chunk)

    def _follow(self, latest: Manifest | None) -> None:
        if latest is None or not self._outlives_append:
            raise self._files.changed()
        self._tables, self._checksum = _tables_of(latest), latest.checksum

    def prefetch(self, chunks: Iterable[tuple[str, str, int]]) -> None:
        self.folder.prefetch((f"{x}/{key}", self._expected(x, chunk)) for x, key, chunk in chunks)

    def _expected(self, array: str, chunk: int) -> FileSum | None:
        listed = self._listed(array, chunk)
        return None if listed is None else {"size": listed[0], "xxh3": f"{listed[1]:016x}"}

    def _listed(self, array: str, chunk: int) -> tuple[int, int] | None:
        if self._tables is None and self._manifest_name:
            manifest = read_manifest(self.folder, self._manifest_name)
            if manifest is None or manifest.checksum != self._checksum:
                self._follow(self._files.latest())
            else:
                self._tables = _tables_of(manifest)
        table = (self._tables or {}).get(array)
        if table is None or chunk >= len(table):
            return None
        return table.item(chunk, 0), table.item(chunk, 1)

    def read(self, name: str, expected: FileSum | None = None) -> Any:
        """A file's bytes, or None if it is missing. A large one is mapped, to take no memory."""
        if isinstance(self.folder, ZipFolder):  # a copy in the cache would gain nothing
            return None if self.folder.size(name) is None else self.folder.read_bytes(name)
        if self.folder.is_remote and expected is None and self.folder.size(name) is None:
            return None
        try:
            # The checksum covers the size, which a local folder would look up once more.
            path = self.folder.fetch(name, expected if self.folder.is_remote else None)
            descriptor = os.open(path, os.O_RDONLY)
        except FileNotFoundError:
            if self.folder.is_remote:  # it was there just now
                raise
            return None
        try:
            size = os.fstat(descriptor).st_size
            if size < _MAPPED_BYTES:
                return os.read(descriptor, size)
            return mmap.mmap(descriptor, size, access=mmap.ACCESS_READ)
        finally:
            os.close(descriptor)

    def _read_checked(self, name: str, expected: FileSum) -> Any:
        data = self.read(name, expected)
        if data is None or sum_bytes(data) != expected:
            self._files.check_version(name)
            fault = "is missing" if data is None else "does not match its size and checksum"
            raise DamagedDataError(
                f"{self.folder.show(name)} {fault}. Copy it again, or convert the data again. "
                f"If you changed the group on purpose, delete its {self._manifest_name}."
            )
        return data


def _tables_of(manifest: Manifest) -> dict[str, NDArray[np.uint64]]:
    """For each array that shardpipe chunked, the size and checksum of each chunk in order."""
    rows: dict[str, list[tuple[int, int, int]]] = defaultdict(list)
    for name, file in manifest.files.items():
        if match := _CHUNK_OF_ROWS.fullmatch(name):
            rows[match[1]].append((int(match[2]), file["size"], int(file["xxh3"], 16)))
    return {name: np.array(sorted(chunks), np.uint64)[:, 1:] for name, chunks in rows.items()}
