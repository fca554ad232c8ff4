"""Reads a zarr group as rows, or as whole chunks."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from shardpipe.arguments import whole_number
from shardpipe.data.choice import Scalars
from shardpipe.data.columns import Column, Columns, Indices, concat_columns, offsets_of
from shardpipe.data.fields import Field
from shardpipe.data.origins import Origins
from shardpipe.data.runs import runs_from
from shardpipe.engine.identity.folder_files import files_under
from shardpipe.engine.identity.values import Digest
from shardpipe.engine.identity.version_1 import describe
from shardpipe.engine.protocols.indexed_rows import Locality
from shardpipe.engine.protocols.inputs import MovableInputs
from shardpipe.errors import DamagedDataError, InputError, ShardpipeWarning, UsageError
from shardpipe.formats.lineage.stored import StoredOrigins
from shardpipe.formats.manifest import Manifest
from shardpipe.formats.parallel_read import read_each, threads_for
from shardpipe.formats.reader import Reader
from shardpipe.formats.views.episode_ends import checked_ends
from shardpipe.formats.zarr.files import ChunkFiles
from shardpipe.formats.zarr.hierarchy import Hierarchy
from shardpipe.formats.zarr.library import require_format
from shardpipe.formats.zarr.source import ZarrScan, describe_files
from shardpipe.formats.zarr.stored import StoredArray, object_codec
from shardpipe.storage.folder import Folder
from shardpipe.storage.locate import PathLike
from shardpipe.streams.pipe import Pipe, from_source

_ENDS = "meta/episode_ends"


class ZarrReader(Reader):
    """The rows of a zarr group, v2 or v3: a field for each array with one entry a row.

    Arrays in nested groups are named by their path, as in "obs/rgb".

    Args:
        index_array: the array whose length is the number of rows. By default it is `action`,
            or else all arrays must share one length,
            or be under `data/` beside `meta/episode_ends`.
        chunks: make each item a whole chunk of rows, which `collate` joins into a batch.
        drop_last: with `chunks`, leave out a last chunk that is short.
        columns, scalars: as for `sp.open`.
    """

    format = "zarr"
    _is_converted_whole = True

    def __init__(
        self,
        path: PathLike | Folder,
        *,
        columns: Sequence[str] | None = None,
        scalars: Scalars = "tensor",
        index_array: str | None = None,
        chunks: bool = False,
        drop_last: bool = False,
    ) -> None:
        if drop_last and not chunks:
            raise UsageError("drop_last leaves out a short last chunk, so it needs chunks=True")
        super().__init__(path)
        self._chunks, self._drop_last = chunks, drop_last
        self._reads_rows_alone = not self.folder.is_remote
        manifest = self.manifest
        self._files = files = ChunkFiles(self._dataset_files, manifest)
        if manifest is not None:
            copied = manifest.settings.get("copied", [])
            if not isinstance(copied, list) or not all(isinstance(x, str) for x in copied):
                raise DamagedDataError(f"the manifest of {self.location} is not that of a zarr")
            files.check_metadata(manifest)
        self.hierarchy = Hierarchy.read(self.folder)
        """The group's format version, attributes and metadata."""
        require_format(self.hierarchy.zarr_format, self.location)
        arrays = self._open_arrays(files)
        self.rows, names = self._find_rows(arrays, index_array)
        self.row_arrays = {name: arrays.pop(name) for name in names}
        self.other_arrays: dict[str, StoredArray] = arrays
        """Those of another length, and 0-d ones."""
        heaviest = max(self.row_arrays.values(), key=lambda x: x.cells.row_bytes, default=None)
        self.chunk_size = 1 if heaviest is None else heaviest.slab_rows
        """The rows in a chunk of the array with the largest rows."""
        self.fields = {name: self._field(x.cells.field) for name, x in self.row_arrays.items()}
        self.choose_fields(columns, scalars)
        self._checksums = manifest and describe([x["xxh3"] for x in manifest.files.values()])
        self._data = manifest and Digest(self._data_checksum)
        # With `index_array`, the rows may be those of arrays that were only copied.
        has_origins = manifest and not manifest.fields.keys().isdisjoint(self.row_arrays)
        self._stored_origins = StoredOrigins(self._dataset_files, manifest if has_origins else None)
        del self.manifest  # it has an entry for each chunk

    @cached_property
    def manifest(self) -> Manifest | None:  # type: ignore[override]
        return self._find_manifest("")

    @property
    def _needed_arrays(self) -> dict[str, StoredArray]:
        return {name: self.row_arrays[name] for name in self.needed_fields}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "manifest"}

    @classmethod
    def detect(cls, folder: Folder) -> bool:
        return any(folder.size(name) is not None for name in (".zgroup", ".zarray", "zarr.json"))

    def _open_arrays(self, files: ChunkFiles) -> dict[str, StoredArray]:
        arrays = {}
        self.object_arrays: list[str] = []
        """Arrays of Python objects, which are never decoded."""
        for name, document in self.hierarchy.arrays.items():
            if codec := object_codec(document):
                self.object_arrays.append(name)
                warnings.warn(
                    f"{self.folder.show(name)} holds Python objects ({codec}), so it is not read",
                    ShardpipeWarning,
                    stacklevel=3,
                )
            else:
                arrays[name] = StoredArray(files, name, document, self.hierarchy.attributes[name])
        return arrays

    def _find_rows(
        self, arrays: Mapping[str, StoredArray], index_array: str | None
    ) -> tuple[int, list[str]]:
        """The number of rows, and the arrays that hold them."""
        lengths = {name: len(array) for name, array in arrays.items() if array.shape}
        if index_array is None and self.manifest is not None:
            rows, copied = self.manifest.rows, self.manifest.settings.get("copied", ())
            names = dict.fromkeys([*self.manifest.fields, *lengths])
            if rows and rows not in (size for x, size in lengths.items() if x not in copied):
                raise DamagedDataError(f"no array of {self.location} has the listed {rows} rows")
            return rows, [x for x in names if lengths.get(x) == rows and x not in copied]
        by_length = defaultdict(list)
        for name, length in lengths.items():
            by_length[length].append(name)
        found = "; ".join(f"{length} ({', '.join(names)})" for length, names in by_length.items())
        # In a Diffusion Policy buffer, the steps are under data/.
        steps = [name for name in lengths if name.startswith("data/") and _ENDS in lengths]
        usual = "action" if "action" in lengths or not steps else steps[0]
        index = usual if index_array is None else index_array.strip("/")
        if index in lengths:
            return lengths[index], by_length[lengths[index]]
        if index_array is not None:
            raise UsageError(
                f"{self.location} has no array {index_array!r} with rows. "
                f"Its arrays have the lengths {found or 'none'}."
            )
        if len(by_length.keys() - {0}) > 1:
            raise InputError(
                f"the arrays of {self.location} differ in length: {found}. "
                "Name one that has an entry for each row with --index_array (index_array=)."
            )
        rows = max(by_length, default=0)
        return rows, by_length[rows]

    def _field(self, row: Field) -> Field:
        if not self._chunks:
            return row
        if row.shape is None:
            return Field("json")
        is_even = self._drop_last or self.rows % self.chunk_size == 0
        return Field("array", row.dtype, (self.chunk_size, *row.shape) if is_even else None)

    def __len__(self) -> int:
        if not self._chunks:
            return self.rows
        return self.rows // self.chunk_size if self._drop_last else -(-self.rows // self.chunk_size)

    def take(self, indices: Indices) -> Columns | list[Any]:
        if not self._chunks:
            return {name: _rows_of(array, indices) for name, array in self._needed_arrays.items()}
        numbers = indices.tolist()
        records: list[dict[str, Column]] = [{} for _ in numbers]
        for name in self.needed_fields:
            array = self.row_arrays[name]
            for at, rows in self._chunks_of(array, numbers).items():
                records[at][name] = array.cells.to_column(rows)
        return records

    def origins_of(self, indices: Indices) -> Origins:
        if not self._chunks:
            return self._stored_origins(indices)
        firsts = indices * self.chunk_size
        counts = np.minimum(self.rows - firsts, self.chunk_size)
        return self._stored_origins(runs_from(firsts, counts)).grouped(offsets_of(counts))

    def _chunks_of(self, array: StoredArray, numbers: list[int]) -> dict[int, Any]:
        """By their place in `numbers`. Native threads decode what they can, Python's the rest."""
        size, chunks = self.chunk_size, {}
        if array.slab_rows == size:
            chunks = array.native_slabs(numbers, threads_for(len(numbers) * array.slab_bytes))
        if len(chunks) < len(numbers):
            left = [at for at in range(len(numbers)) if at not in chunks]
            spans = [(numbers[at] * size, min((numbers[at] + 1) * size, self.rows)) for at in left]
            left_bytes = len(left) * size * array.cells.row_bytes
            others = read_each(lambda span: array.read(*span), spans, left_bytes)
            chunks.update(zip(left, others, strict=True))
        return chunks

    @staticmethod
    def collate(chunks: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Concatenate chunks into one batch: for `collate_fn=` or `.batch(collate=)`."""
        return {name: concat_columns([chunk[name] for chunk in chunks]) for name in chunks[0]}

    def scan(self, *, permute_seed: int | None = None) -> Pipe:
        """Every row in stored order, cut so that workers decode different chunks, each once.

        With `permute_seed`, rows are fetched in the order that `.permute(permute_seed)` gives
        in epoch 0. Nothing is held or spilled, but a chunk is decoded for each of its rows.
        """
        seed = None if permute_seed is None else whole_number("permute_seed", permute_seed, 0)
        rows = (self.folder, self._needed_arrays, self.rows, self.chunk_size, self._stored_origins)
        return from_source(ZarrScan(*rows, seed, self._columns, self._scalars))

    def _own_episode_ends(self, name: str | None) -> Indices | None:
        names = [name] if name else [_ENDS, "episode_ends"]
        arrays = [self.other_arrays[x] for x in names if x in self.other_arrays]
        if not arrays or self._chunks:
            return None
        provenance = (self.manifest and self.manifest.settings.get("provenance")) or {}
        if provenance.get("permute_seed") is not None:
            raise InputError(
                f"{self.location} was shuffled by rechunk, so its rows are no longer episodes. "
                "Open its source: episode windows are shuffled as they are read."
            )
        (array, *_) = arrays
        ends = array.read(0, len(array)) if len(array) else np.zeros(0, np.int64)
        return checked_ends(ends, self.rows, array.location)

    def locality(self) -> Locality | None:
        if self._chunks or self.chunk_size == 1:
            return None
        return Locality(np.append(np.arange(0, self.rows, self.chunk_size), self.rows))

    def prefetch(self, indices: Indices) -> None:
        if self.folder.is_remote:
            rows = indices * self.chunk_size if self._chunks else indices
            self._files.prefetch(
                x for array in self._needed_arrays.values() for x in array.chunks(rows)
            )

    def identity(self) -> dict[str, str]:
        data = self._checksums or describe_files(self.folder, self.hierarchy.arrays, times=False)
        view = {"chunks": str(self.chunk_size)} if self._chunks else {}
        view |= {name: describe(value) for name, value in self.chosen_settings().items()}
        return {"format": self.format, "rows": str(len(self)), "data": data, **view}

    def movable_inputs(self) -> MovableInputs:
        facts = {
            "format": self.format,
            "rows": len(self),
            "chunks": self._chunks and self.chunk_size,
            "data": self._data or self.hierarchy.arrays,
            **self.chosen_settings(),
        }
        is_listed = not (self._checksums or self.folder.is_remote)
        return MovableInputs(self.location, facts, [files_under(self.folder)] * is_listed)

    def paths(self) -> Sequence[str]:
        return (self.location, *map(self.folder.show, self.hierarchy.arrays))

    def close(self) -> None:
        for array in self.row_arrays.values():
            array.forget()


def _rows_of(array: StoredArray, indices: Indices) -> Column:
    size = max(array.slab_bytes, len(indices) * array.cells.row_bytes)
    return array.cells.to_column(array.take(indices, threads_for(size)))
