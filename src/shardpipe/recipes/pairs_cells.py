"""The cells of a table of pairs, however they were saved: clip ids and metadata."""

from __future__ import annotations

import ast
import json
import math
import numbers
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shardpipe.errors import Reject

_EXACT_IN_FLOAT64 = 2**53
_WRAPPERS = ("array", "np.array", "np.str_")  # as NumPy prints what pandas read from Parquet


def clip_id(cell: Any) -> str:
    """An id as text. It may name a subfolder of the clips' folder, and nothing outside it."""
    is_whole_float = isinstance(cell, float) and cell.is_integer() and abs(cell) < _EXACT_IN_FLOAT64
    if is_whole_float or (isinstance(cell, numbers.Integral) and not isinstance(cell, bool)):
        return str(int(cell))
    if not isinstance(cell, str) or not (text := cell.strip()):
        raise Reject("bad_id", f"the id is {cell!r:.100}")
    if not text.isprintable() or {"", ".."}.intersection(text.replace("\\", "/").split("/")):
        raise Reject("bad_id", f"{text!r:.100} is no path inside the folder of clips")
    return text


def metadata_entries(cell: Any, keys: Sequence[str]) -> list[Any]:
    """Some entries of a dict, or of its JSON or its `repr`, as JSON data."""
    try:
        metadata = _parse(cell.strip(), keys) if isinstance(cell, str) else cell
        if isinstance(metadata, list):  # Arrow gives a map as its items
            metadata = dict(metadata)
        if not isinstance(metadata, Mapping):
            raise TypeError
        if missing := [key for key in keys if key not in metadata]:
            raise Reject("bad_metadata", f"it has no {missing[0]!r}, only {list(metadata)!s:.200}")
        return [_json_data(metadata[key]) for key in keys]
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        # Python's parser reports nesting that is too deep as a MemoryError.
        raise Reject("bad_metadata", f"{cell!r:.100} is no dict of plain values") from None


def _parse(text: str, keys: Sequence[str]) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of unknown escapes, which stay as typed
            tree = ast.parse(text, mode="eval").body
    if not isinstance(tree, ast.Dict):
        return None
    # Other entries are not evaluated, so they may be timestamps or anything else.
    entries = zip((_literal(key) for key in tree.keys if key), tree.values, strict=True)
    return {key: _literal(value) if key in keys else None for key, value in entries}


def _literal(node: ast.expr) -> Any:
    if isinstance(node, ast.Name) and node.id == "nan":
        return None
    if isinstance(node, ast.Call) and node.args and ast.unparse(node.func) in _WRAPPERS:
        return _literal(node.args[0])
    if isinstance(node, ast.List):
        return [_literal(item) for item in node.elts]
    return ast.literal_eval(node)


def _json_data(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_json_data(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _json_data(item) for key, item in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError
