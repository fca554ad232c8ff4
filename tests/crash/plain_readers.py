"""What trainers do with an output, with no shardpipe: they must fail or see a whole dataset."""

import contextlib
import os

import lmdb
import zarr


def lmdb_rows(folder):
    is_single = os.path.exists(os.path.join(folder, "data.mdb"))
    environments = [folder] if is_single else [entry.path for entry in os.scandir(folder)]
    rows = []
    for path in sorted(map(str, environments)):
        with lmdb.open(path, readonly=True, lock=False) as environment, environment.begin() as txn:
            counts = [
                int(value.split()[0]) for key, value in txn.cursor() if key.endswith(b"_shape")
            ]
            rows.append((counts[0], list(txn.cursor())))
    if not rows:
        raise FileNotFoundError(folder)
    return rows


def zarr_rows(folder):
    group = zarr.open_group(str(folder), mode="r")
    return {name: repr(array[...].tolist()) for name, array in group.arrays()}


def plain_view(format, folder):
    """What the format's own library sees, or None if it fails or is not promised to."""
    read = {"lmdb": lmdb_rows, "zarr": zarr_rows}.get(format)
    with contextlib.suppress(lmdb.Error, OSError, ValueError, LookupError):
        return read and read(folder)
    return None
