"""Arrays whose memory is used again once they are dropped.

`malloc` hands large blocks back to the kernel, and faulting them in again costs more than a copy.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipe import _native
from shardpipe.lazy_torch import torch

_SMALLEST_RECYCLED = 2**17


def recycled_array(shape: Sequence[int], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Like `np.empty`."""
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALLEST_RECYCLED or dtype.hasobject:
        return np.empty(shape, dtype)
    words: Any = _native.recycled_words(-(-size // 8))
    return np.ndarray(shape, dtype, words)


def recycled_tensor(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Like `torch.empty`, on the CPU."""
    if math.prod(shape) * dtype.itemsize < _SMALLEST_RECYCLED:
        return torch.empty(tuple(shape), dtype=dtype, device="cpu")
    bits = np.dtype("c16" if dtype.itemsize == 16 else f"i{dtype.itemsize}")
    return torch.from_numpy(recycled_array(shape, bits)).view(dtype)
