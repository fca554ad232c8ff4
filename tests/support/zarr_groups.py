"""Zarr groups made and read with zarr-python alone, whichever version is installed."""

import numpy as np
import pytest
import zarr

HAS_V3 = not zarr.__version__.startswith("2.")
needs_v3 = pytest.mark.skipif(not HAS_V3, reason="zarr 2.18 has no format 3")
FORMATS = [2, pytest.param(3, marks=needs_v3)]


def new_group(path, zarr_format=2):
    return zarr.open_group(str(path), mode="w", **({"zarr_format": zarr_format} if HAS_V3 else {}))


def add_array(group, name, data, chunks=None, dtype=None, **options):
    """`chunks` may be a number of whole rows."""
    data = np.asarray(data, object if dtype in (str, bytes) else None)
    if not isinstance(chunks, tuple):
        chunks = tuple(max(size, 1) for size in (chunks or 7, *data.shape[1:])[: data.ndim])
    if HAS_V3 and dtype is bytes:
        dtype = zarr.dtype.VariableLengthBytes()
    create = group.create_array if HAS_V3 else group.create_dataset
    array = create(name, shape=data.shape, chunks=chunks, dtype=dtype or data.dtype, **options)
    if data.size:
        array[...] = data
    return array


def robot_arrays(rows, seed=0):
    rng = np.random.default_rng(seed)
    return {
        "action": rng.standard_normal((rows, 3, 2, 8)).astype("f4"),
        "rgb": rng.integers(0, 256, (rows, 2, 3, 8, 8), "u1"),
        "depth": rng.random((rows, 2, 8, 8)).astype("f2"),
        "number": np.arange(rows),
    }


def robot_group(path, rows=23, zarr_format=2, chunks=7):
    group, arrays = new_group(path, zarr_format), robot_arrays(rows)
    for name, data in arrays.items():
        add_array(group, name, data, chunks)
    return arrays


def members(group, prefix=""):
    """Every array under a group, by path."""
    found = {f"{prefix}{name}": array for name, array in group.arrays()}
    for name, inner in group.groups():
        found |= members(inner, f"{prefix}{name}/")
    return found


def open_arrays(path):
    return members(zarr.open_group(str(path), mode="r"))


def assert_holds(path, expected):
    arrays = open_arrays(path)
    assert arrays.keys() == expected.keys()
    for name, data in expected.items():
        found, data = np.asarray(arrays[name][...]), np.asarray(data)
        assert found.shape == data.shape, name
        if data.dtype.kind in "OUT":
            assert found.tolist() == data.tolist(), name
        else:
            assert found.dtype.newbyteorder("=") == data.dtype.newbyteorder("="), name
            assert found.astype(data.dtype).tobytes() == data.tobytes(), name
