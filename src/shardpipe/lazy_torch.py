"""torch, for the modules that `shardpipe tokenize` and `shardpipe verify` load.

Importing torch takes longer than tokenizing 100 MB, and those commands make no tensors. So they
call `defer` first, and `from shardpipe.lazy_torch import torch` then gives a stand-in that imports
it on first use. In any other program these names are torch's own objects.
"""

from __future__ import annotations

import importlib
import operator
import sys
from typing import TYPE_CHECKING, Any, Generic, TypeVar

if TYPE_CHECKING:
    import torch as torch
    from torch.utils.data import Dataset as Dataset
    from torch.utils.data import IterableDataset as IterableDataset

Record = TypeVar("Record")

_PATHS = {"Dataset": "utils.data.Dataset", "IterableDataset": "utils.data.IterableDataset"}
_CHECKED_CLASSES = ("Tensor", "dtype", "device", "Generator", "nn.Module")
_is_deferred = False


def defer() -> None:
    """For a process whose pipes and readers never meet a `DataLoader`, so need not be datasets."""
    global _is_deferred
    _is_deferred = not is_imported()


def is_deferred() -> bool:
    return _is_deferred


def is_imported() -> bool:
    return "torch" in sys.modules


def worker_info() -> Any:
    """What torch says of this process if it is a `DataLoader` worker, and otherwise None."""
    return _real("utils.data").get_worker_info() if is_imported() else None


def _real(path: str) -> Any:
    return operator.attrgetter(path)(importlib.import_module("torch"))


class _CheckedClass(type):
    """Stands for a class in `isinstance`. No value is of that class until torch is imported."""

    def __instancecheck__(cls, value: object) -> bool:
        return is_imported() and isinstance(value, _real(cls.__name__))


class _DeferredModule:
    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix
        self._stand_ins: dict[str, Any] = {}
        for path in _CHECKED_CLASSES:
            if path.startswith(prefix):
                name, dot, _ = path.removeprefix(prefix).partition(".")
                stand_in = _DeferredModule(f"{name}.") if dot else _CheckedClass(path, (), {})
                self._stand_ins[name] = stand_in

    def __getattr__(self, name: str) -> Any:
        if name in self._stand_ins and not is_imported():
            return self._stand_ins[name]
        setattr(self, name, value := _real(self._prefix + name))
        return value


class _PlainBase(Generic[Record]):
    pass


def _resolve(name: str) -> Any:
    if name == "torch":
        return _DeferredModule() if _is_deferred else importlib.import_module("torch")
    if name in _PATHS:
        return _PlainBase if _is_deferred else _real(_PATHS[name])
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


if not TYPE_CHECKING:
    __getattr__ = _resolve
