"""All calls into zarr-python, whose versions 2.18 and 3 differ. It is imported when needed."""

from __future__ import annotations

import importlib
import json
import warnings
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any

import numcodecs
import numpy as np

from shardpipe.errors import MissingExtraError
from shardpipe.formats.zarr.cells import Cells
from shardpipe.formats.zarr.compression import Compression


def _zarr() -> Any:
    return importlib.import_module("zarr")


def _is_version_2() -> bool:
    return bool(_zarr().__version__.startswith("2."))


def require_format(zarr_format: int, location: str) -> None:
    if zarr_format == 3 and _is_version_2():
        raise MissingExtraError(
            f"{location} needs zarr format 3, which zarr {_zarr().__version__} lacks. "
            "Use format 2, or upgrade with: pip install 'zarr>=3.1'"
        )


class _ReadOnlyFiles(MutableMapping[str, Any]):
    """Both versions take a mapping as their store."""

    def __init__(self, read: Callable[[str], Any], wrap: Callable[[Any], Any]) -> None:
        self._read, self._wrap = read, wrap

    def __getitem__(self, key: str) -> Any:
        if (data := self._read(key)) is None:
            raise KeyError(key)
        return self._wrap(data)

    def __setitem__(self, key: str, value: Any) -> None:
        raise PermissionError(key)

    def __delitem__(self, key: str) -> None:
        raise PermissionError(key)

    def __iter__(self) -> Iterator[str]:
        return iter(())

    def __len__(self) -> int:
        return 0


def open_array(read: Callable[[str], Any], zarr_format: int) -> Any:
    """The array whose files `read` gives by their keys, or None for those that are missing."""
    zarr = _zarr()
    if _is_version_2():
        return zarr.Array(_ReadOnlyFiles(read, lambda data: data), read_only=True)
    buffer = zarr.core.buffer.default_buffer_prototype().buffer
    store = zarr.storage.MemoryStore(_ReadOnlyFiles(read, buffer.from_bytes), read_only=True)
    return zarr.open_array(store, mode="r", zarr_format=zarr_format)


def create_array(
    cells: Cells,
    chunks: Sequence[int],
    compression: Compression,
    zarr_format: int,
    *,
    shape: Sequence[int],
    fill_value: Any = None,
    dimension_names: Sequence[str | None] | None = None,
    scalar: Any = None,
) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The metadata of a new array, and for a 0-d one the chunk that holds `scalar`."""
    if fill_value is None and not cells.dtype.hasobject:
        fill_value = np.zeros(1, cells.dtype)[0]  # without one, zarr 2.18 reads garbage in gaps
    layout = {"shape": tuple(shape), "chunks": tuple(chunks), "fill_value": fill_value}
    files: dict[str, Any] = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that bytes and fixed strings are v3 extensions
        if _is_version_2():
            array = _create_with_2(files, cells, compression, layout)
        else:
            array = _create_with_3(files, cells, compression, layout, zarr_format, dimension_names)
        if not shape:
            array[()] = scalar
    found = {key: bytes(x) if _is_version_2() else x.to_bytes() for key, x in files.items()}
    found.pop(".zattrs", None)
    return json.loads(found.pop(".zarray" if zarr_format == 2 else "zarr.json")), found


def _v2_compressor(compression: Compression) -> Any:
    config = compression.v2_config()
    return config and numcodecs.get_codec(config)


def _create_with_2(
    files: dict[str, Any], cells: Cells, compression: Compression, layout: dict[str, Any]
) -> Any:
    dtype: Any = cells.dtype
    if dtype.hasobject:
        dtype = bytes if cells.content == "bytes" else str
        fill_value = layout["fill_value"]
        layout = {**layout, "fill_value": fill_value if isinstance(fill_value, str) else ""}
    return _zarr().create(
        store=files, dtype=dtype, compressor=_v2_compressor(compression), **layout
    )


def _create_with_3(
    files: dict[str, Any],
    cells: Cells,
    compression: Compression,
    layout: dict[str, Any],
    zarr_format: int,
    dimension_names: Sequence[str | None] | None,
) -> Any:
    zarr = _zarr()
    dtype: Any = cells.dtype
    if dtype.hasobject:
        is_bytes = cells.content == "bytes"
        dtype = zarr.dtype.VariableLengthBytes() if is_bytes else str
        layout = {**layout, "fill_value": layout["fill_value"] or (b"" if is_bytes else "")}
    if zarr_format == 2:
        options = {"compressors": _v2_compressor(compression), "order": "C"}
    else:
        codec = compression.v3_config()
        keys = {"name": "default", "separator": "."}
        options = {"compressors": codec and [codec], "chunk_key_encoding": keys}
        options["dimension_names"] = dimension_names
    return zarr.create_array(
        zarr.storage.MemoryStore(files),
        dtype=dtype,
        zarr_format=zarr_format,
        config={"write_empty_chunks": True},
        **layout,
        **options,
    )
