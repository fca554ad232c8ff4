"""Rechunks a zarr group for random access, and shuffles its rows if asked."""

from __future__ import annotations

import os
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

import shardpipe as sp
from shardpipe.arguments import byte_size, format_bytes, whole_number
from shardpipe.cores import usable_cores

if TYPE_CHECKING:
    from typing_extensions import Unpack

_MAX_QUEUE_BYTES = 256 * 10**6


def rechunk(
    src: str | os.PathLike[str],
    tgt: str | os.PathLike[str],
    *,
    chunk_size: int = 4,
    shuffle: bool = False,
    seed: int = 0,
    index_array: str | None = None,
    zarr_format: int | None = None,
    compressor: str = "blosc-lz4",
    level: int = 1,
    blosc_shuffle: str = "byte",
    overwrite: bool = False,
    **options: Unpack[sp.WriteOptions],
) -> sp.Report:
    """Copy the group `src` to `tgt`, with `chunk_size` rows a chunk in every array.

    With `shuffle`, one permutation drawn from `seed` reorders all arrays that have an entry for
    each row; `rechunk_order` recovers it. Other arrays are copied in order, and named in the
    report's notes. Here `memory`, 1GB by default, covers the whole run: the rest spills to disk.
    """
    seed = whole_number("seed", seed, 0)
    group = sp.ZarrReader(src, index_array=index_array)
    sink = sp.ZarrSink(
        tgt,
        chunk_size=chunk_size,
        zarr_format=zarr_format,
        compressor=compressor,
        level=level,
        blosc_shuffle=blosc_shuffle,
        like=group,
        provenance={"permute_seed": seed if shuffle else None},
        overwrite=overwrite,
    )
    memory = byte_size("memory", options.get("memory", "1GB"))
    workers, queues, held = _share_memory(group, memory, options.get("workers"))
    rows = group.scan()
    if shuffle:
        _refuse_object_rows(group)
        if all(array.slab_rows == 1 for array in group.row_arrays.values()):
            rows = group.scan(permute_seed=seed)  # each chunk is still decoded once
        else:
            rows = rows.permute(seed, memory=held)
    run: sp.WriteOptions = {"allow_empty": False, **options, "workers": workers, "memory": queues}
    report = rows.write(sink, **run)
    for name in (*group.other_arrays, *group.object_arrays):
        report.notes[f"copied in order ({name})"] = 1
    return report


def rechunk_order(tgt: str | os.PathLike[str]) -> NDArray[np.int64]:
    """For each row of a group that `rechunk` wrote, its number in the source."""
    manifest = sp.ZarrReader(tgt).manifest
    provenance: dict[str, Any] = manifest.settings.get("provenance", {}) if manifest else {}
    if manifest is None or "permute_seed" not in provenance:
        raise sp.InputError(f"{tgt} has no manifest from rechunk, so its order is not known")
    seed = provenance["permute_seed"]
    return np.arange(manifest.rows) if seed is None else sp.permuted_order(manifest.rows, seed)


def _share_memory(group: sp.ZarrReader, memory: int, workers: int | None) -> tuple[int, int, int]:
    """The workers, the bytes for queues, and the bytes that a shuffle may hold."""
    chunk = sum(min(x.slab_rows, len(x)) * x.cells.row_bytes for x in group.row_arrays.values())
    if chunk > memory:
        warnings.warn(
            f"the chunks of {group.location} are decoded {format_bytes(chunk)} at a time, so "
            f"this takes more than the {format_bytes(memory)} of memory that was asked for",
            sp.ShardpipeWarning,
            stacklevel=3,
        )
    # Each worker decodes a source chunk while the one before is being used.
    wanted = usable_cores() if workers is None else whole_number("workers", workers, 0)
    workers = min(wanted, max(memory // 2 // max(chunk, 1), 1))
    queues = min(max(memory // 4, 1), _MAX_QUEUE_BYTES)
    return workers, queues, max(memory - queues - workers * chunk, memory // 4, 1)


def _refuse_object_rows(group: sp.ZarrReader) -> None:
    for name in group.object_arrays:
        if group.hierarchy.arrays[name].get("shape", [])[:1] == [len(group)]:
            raise sp.InputError(
                f"{group.location}/{name} has an entry for each row, but holds Python objects, "
                "which are never decoded and so cannot be shuffled with the others. "
                "Store it as text, or move it out of the group."
            )
