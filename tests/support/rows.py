"""Helpers to compare what pipes give."""

import numpy as np
import torch


def plain(value):
    """A record or batch with tensors as lists, so that `==` works."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value


def drain(iterable):
    return [plain(item) for item in iterable]


def numbered(count):
    return [{"n": n} for n in range(count)]


def numbers(items):
    """The `n` of every record, out of records or batches."""
    return [n for item in items for n in np.atleast_1d(plain(item["n"])).tolist()]
