"""Arrays of token ids, positions and the like that are described, and not yet made."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipe import _native
from shardpipe.data.buffers import recycled_array

COUNTED = -1
"""In place of the number of an array, for a piece that counts."""

_NATIVE_DTYPES = set(map(np.dtype, "hHiIq"))


class PiecedArray:
    """Stands for an array of `dtype` whose piece i is `sizes[i]` long.

    The piece is copied from `arrays[which[i]]`, from `firsts[i]` on. Where `which[i]` is `COUNTED`,
    it counts on from `firsts[i]` by `step`. Any `head` replaces the first value of every piece.

    A batch is filled straight from the pieces. For other uses, `np.asarray` makes the array once.
    """

    def __init__(
        self,
        dtype: np.dtype[Any],
        arrays: Sequence[NDArray[Any] | PiecedArray],
        which: NDArray[np.int64],
        firsts: NDArray[np.int64],
        sizes: NDArray[np.int64],
        *,
        step: int = 0,
        head: int | None = None,
    ) -> None:
        self.dtype, self.itemsize = dtype, dtype.itemsize
        readable = [_readable(np.asarray(array)) for array in arrays]
        self.pieces = _native.Pieces(readable, which, firsts, sizes, step, head)
        self._array: NDArray[Any] | None = None

    @classmethod
    def counted(
        cls, firsts: NDArray[np.int64], sizes: NDArray[np.int64], step: int, limit: int
    ) -> PiecedArray:
        """Pieces that all count, in a dtype that holds `limit - 1`."""
        dtype = np.dtype(np.int16 if limit <= 2**15 else np.int32)
        return cls(dtype, (), np.full(len(sizes), COUNTED), firsts, sizes, step=step)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if (array := self._array) is None:
            array = recycled_array([len(self.pieces)], self.dtype)
            self.pieces.fill(array, self.itemsize)
            self._array = array
        return array.astype(dtype or self.dtype, copy=bool(copy))


def native_source(array: NDArray[Any] | PiecedArray) -> NDArray[Any] | _native.Pieces:
    """What the native code fills a table from."""
    return array.pieces if isinstance(array, PiecedArray) else _readable(array)


def _readable(array: NDArray[Any]) -> NDArray[Any]:
    is_fit = array.dtype in _NATIVE_DTYPES and array.flags.c_contiguous and array.flags.aligned
    return array if is_fit else array.astype(np.int64)
