"""Settings of the whole process, for a command that makes no tensors and runs no user's code."""

from __future__ import annotations

import atexit
import gc
import os

from shardpipe import lazy_torch

_OBJECTS_BETWEEN_SWEEPS = 50_000  # the default of 700 sweeps what the imports make, many times
_LIBRARY_DEFAULTS = {
    # Arrow's own allocator hands back the pages of each row group, and has new ones zeroed.
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    # NumPy would start a thread for each core, which spins for work that never comes.
    "OPENBLAS_NUM_THREADS": "1",
}


def lighten() -> None:
    """Call it before NumPy and Arrow are imported, in a process that ends with the command."""
    lazy_torch.defer()
    for name, value in _LIBRARY_DEFAULTS.items():
        os.environ.setdefault(name, value)
    gc.set_threshold(_OBJECTS_BETWEEN_SWEEPS)
    atexit.register(_skip_last_sweep)


def _skip_last_sweep() -> None:
    """Python would take every module apart. Some that come with torch complain if it does not."""
    if not lazy_torch.is_imported():
        gc.freeze()
