"""Two parts of pyarrow that take long to import, and that many a `shardpipe tokenize` never uses.

Where torch is deferred, so are they. Any other program gets them at once: it may fork, and a child
would wait for ever for an import that another thread had begun.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from shardpipe import lazy_torch

if TYPE_CHECKING:
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

__all__ = ["pc", "pq"]

_PATHS = {"pc": "pyarrow.compute", "pq": "pyarrow.parquet"}


class _DeferredModule:
    def __init__(self, path: str) -> None:
        self._path = path

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module(self._path), name)


def _resolve(name: str) -> Any:
    if name not in _PATHS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return (_DeferredModule if lazy_torch.is_deferred() else importlib.import_module)(_PATHS[name])


if not TYPE_CHECKING:
    __getattr__ = _resolve
