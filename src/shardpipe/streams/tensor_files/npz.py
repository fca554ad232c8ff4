"""Reads the leading rows of an array in an `.npz` file, and no more of it."""

from __future__ import annotations

import errno
import math
import os
import sys
import zipfile
import zlib
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from shardpipe import _native, limits
from shardpipe.arguments import whole_number
from shardpipe.errors import InputError
from shardpipe.storage.remote import client as remote
from shardpipe.storage.remote.cache import Cache
from shardpipe.storage.remote.file import open_remote
from shardpipe.storage.urls import Url, is_url
from shardpipe.storage.zips import open_member, read_directory
from shardpipe.streams.tensor_files.numpy_file import read_header

_CHUNK_BYTES = 2**20
_BEST_RATIOS = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError, OverflowError)


def load_npz_rows(
    path: str | os.PathLike[str], member: str, rows: int | None = None, *, check_crc: bool = False
) -> NDArray[Any]:
    """`np.load(path)[member][:rows]`, in C order and native byte order, without reading the rest.

    Only arrays of numbers are read, so nothing is ever unpickled. A file that is no `.npz`, lacks
    the member or is damaged raises `InputError`.

    Args:
        rows: how many at most; by default all.
        check_crc: read the whole member, since only then can the zip's checksum be checked.
    """
    limit = sys.maxsize if rows is None else min(whole_number("rows", rows, 0), sys.maxsize)
    name = Url(path) if isinstance(path, str) and is_url(path) else os.fspath(path)
    if not (check_crc or is_url(name)) and (array := _read_usual(name, member, limit)) is not None:
        return array
    try:
        with _open(name) as file:
            info = _find_member(file, member)
            stream = open_member(file, info, check_crc=check_crc)
            array = _read_rows(stream, info.file_size, limit)
            while check_crc and stream.read(_CHUNK_BYTES):
                pass
            return array
    except (*_DAMAGE, OSError) as error:
        if isinstance(error, OSError) and error.errno not in (errno.EINVAL, errno.EISDIR):
            raise  # the disk is at fault, not the file
        cause = str(error) or "it is cut short"
        raise InputError(f"cannot read {member!r} of {name}: {cause}") from None


def _read_usual(path: str | os.PathLike[str], member: str, limit: int) -> NDArray[Any] | None:
    """A sound file of NumPy's, in one native call. `zipfile` is slower to open and inflate it."""
    if not member.isascii() or sys.byteorder != "little":
        return None
    if found := _native.npz_leading_rows(os.fspath(path), member, limit, limits.DECODED_BYTES):
        dtype, shape, data = found
        return data.view(dtype).reshape(shape)
    return None


def _open(name: str) -> IO[bytes]:
    if not isinstance(name, Url):
        return open(name, "rb")
    if (stat := remote.stat(name)) is None:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(name))
    return open_remote(name, stat, Cache())


def _find_member(file: IO[bytes], name: str) -> zipfile.ZipInfo:
    size, members = file.seek(0, os.SEEK_END), read_directory(file)
    if (info := members.get(name) or members.get(f"{name}.npy")) is None:
        raise ValueError(f"its members are {[x.removesuffix('.npy') for x in members][:20]}")
    if (ratio := _BEST_RATIOS.get(info.compress_type)) is None:
        raise ValueError("it is compressed in a way that NumPy does not write")
    # Nothing is allocated on the word of a header that the file is too small to back.
    is_inside = 0 <= info.header_offset <= size - info.compress_size
    if not is_inside or info.file_size > info.compress_size * ratio:
        raise ValueError("the file is smaller than its directory says")
    return info


def _read_rows(stream: IO[bytes], member_size: int, limit: int) -> NDArray[Any]:
    shape, is_fortran, dtype = read_header(stream)
    if dtype.kind not in "biufc":
        raise ValueError(f"it is no array of numbers, but of {dtype}")
    if stream.tell() + math.prod(shape) * dtype.itemsize != member_size:
        raise ValueError(f"its {member_size:,} bytes are no {dtype} array of shape {shape}")
    kept = (min(limit, shape[0]), *shape[1:]) if shape else ()
    if (size := math.prod(kept) * dtype.itemsize) > limits.DECODED_BYTES:
        raise ValueError(f"{size:,} bytes are past the limit of {limits.DECODED_BYTES:,}")
    data = np.empty(size, np.uint8)
    # In Fortran order, the leading rows are the start of each column's run of bytes.
    is_strided = is_fortran and size and kept != shape
    runs = data.reshape(-1, kept[0] * dtype.itemsize) if is_strided else data[None]
    for run in runs:
        for start in range(0, len(run), _CHUNK_BYTES):
            chunk = run[start : start + _CHUNK_BYTES]
            if len(read := stream.read(len(chunk))) < len(chunk):
                raise EOFError
            chunk.data[:] = read
        if is_strided:
            stream.seek(shape[0] * dtype.itemsize - len(run), os.SEEK_CUR)
    array = data.view(dtype).reshape(kept, order="F" if is_fortran else "C")
    return array.astype(dtype.newbyteorder("="), order="C", copy=False)
