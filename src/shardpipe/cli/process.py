"""Settings of the whole process, for a command that makes no tensors and runs no user's code."""

from __future__ import annotations

import atexit
import ctypes
import gc
import os

from shardpipe import lazy_torch

_OBJECTS_BETWEEN_SWEEPS = 250_000  # the default of 700 sweeps what the imports make, many times
_LIBRARY_DEFAULTS = {
    # Arrow's own allocator hands back the pages of each row group, and has new ones zeroed.
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    # NumPy would start a thread for each core, which spins for work that never comes.
    "OPENBLAS_NUM_THREADS": "1",
}
# glibc would hand the pages of a block back once it is written, and fault them in for the next.
_M_TOP_PAD, _M_MMAP_THRESHOLD = -2, -3
_MALLOC_SETTINGS = {_M_TOP_PAD: 64 * 2**20, _M_MMAP_THRESHOLD: 32 * 2**20}


def lighten() -> None:
    """Call it before NumPy and Arrow are imported, in a process that ends with the command."""
    lazy_torch.defer()
    for name, value in _LIBRARY_DEFAULTS.items():
        os.environ.setdefault(name, value)
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for setting in _MALLOC_SETTINGS.items():
            mallopt(*setting)
    gc.set_threshold(_OBJECTS_BETWEEN_SWEEPS)
    atexit.register(_skip_last_sweep)


def _skip_last_sweep() -> None:
    """Python would take every module apart. Some that come with torch complain if it does not."""
    if not lazy_torch.is_imported():
        gc.freeze()
