"""What the rows of an array hold, and how they become a field's values and back."""

from __future__ import annotations

import ast
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardpipe.data.columns import Column
from shardpipe.data.fields import DTYPES, Field
from shardpipe.data.raw_tensors import tensor_bytes, tensor_over
from shardpipe.errors import SchemaError

MARKER = "shardpipe_type"
"""The attribute of an array whose values zarr has no type for: "bfloat16", "json", "tagged"."""

_GUESSED_STRING_BYTES = 128


@dataclass(frozen=True)
class Cells:
    """An array's dtype and the shape of one row.

    `content` is "plain", "bfloat16" (stored as uint16), or for strings of any length, whose dtype
    is object, "text", "bytes", or "json" or "tagged" (both stored as text).
    """

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    content: str = "plain"

    @classmethod
    def of(cls, field: Field) -> Cells:
        if field.dtype is None:
            return cls(np.dtype(object), (), field.kind)
        if field.shape is None:
            raise SchemaError("its rows differ in shape, and a zarr array has one")
        if field.dtype == "bfloat16":
            return cls(np.dtype("uint16"), field.shape, "bfloat16")
        return cls(np.dtype(field.dtype), field.shape)

    @cached_property
    def field(self) -> Field:
        """Times read as int64, and dtypes that torch lacks, such as records, as their bytes."""
        if self.content == "bfloat16":
            return Field("array", "bfloat16", self.shape)
        if self.content == "tagged":
            return Field("tagged")
        if self.dtype.kind in "OUS":
            if self.shape or self.content == "json":
                return Field("json")
            return Field("bytes" if self._holds_bytes else "text")
        if self.dtype.kind in "Mm":
            return Field("array", "int64", self.shape)
        if self.dtype.name in DTYPES:
            return Field("array", self.dtype.name, self.shape)
        return Field("array", "uint8", (*self.shape, self.dtype.itemsize))

    def holds(self, field: Field) -> bool:
        """A row of several byte strings reads as a list of bytes, which plain JSON cannot hold."""
        is_list_of_bytes = field.kind == "tagged" and bool(self.shape) and self._holds_bytes
        return is_list_of_bytes or field == self.field

    @property
    def _holds_bytes(self) -> bool:
        return self.content == "bytes" or self.dtype.kind == "S"

    @cached_property
    def row_bytes(self) -> int:
        item = _GUESSED_STRING_BYTES if self.dtype.hasobject else self.dtype.itemsize
        return math.prod(self.shape) * item

    @property
    def attributes(self) -> dict[str, str]:
        return {MARKER: self.content} if self.content in ("bfloat16", "json", "tagged") else {}

    @cached_property
    def _native(self) -> np.dtype[Any]:
        return self.dtype if self.dtype.kind == "V" else self.dtype.newbyteorder("=")

    @cached_property
    def _is_torch_dtype(self) -> bool:
        return self.field.dtype == self.dtype.name

    def to_column(self, rows: NDArray[Any]) -> Column:
        """Rows as a column, which shares their memory."""
        if self._is_torch_dtype and rows.size:
            return torch.from_numpy(np.ascontiguousarray(rows, self._native))
        field = self.field
        if field.dtype is None or field.shape is None:
            if self.content in ("json", "tagged"):
                return [field.decode(text.encode()) for text in rows]
            return list(rows.tolist())
        if not rows.size:
            return torch.empty((len(rows), *field.shape), dtype=DTYPES[field.dtype])
        raw = np.ascontiguousarray(rows, self._native).reshape(-1).view(np.uint8)
        return tensor_over(raw, DTYPES[field.dtype], (len(rows), *field.shape))

    def from_tensor(self, column: torch.Tensor) -> NDArray[Any]:
        """The rows of a contiguous tensor of this field, sharing its memory."""
        shape = (len(column), *self.shape)
        if not column.numel():
            return np.empty(shape, self.dtype)
        raw = tensor_bytes(column)
        return raw.view(self._native).reshape(shape).astype(self.dtype, copy=False)

    def string_row(self, value: Any) -> Any:
        """One checked row of an array of strings, for `from_strings`."""
        if self.content in ("json", "tagged"):
            return bytes(self.field.encode(value)).decode()
        cells = np.array(value, object) if self.shape else None
        if cells is not None and cells.shape != self.shape:
            raise SchemaError(f"it has the shape {cells.shape}, but its array's is {self.shape}")
        string = Field("bytes" if self._holds_bytes else "text")
        checked = [
            string.decode(string.encode(x)) for x in ([value] if cells is None else cells.flat)
        ]
        if not self.dtype.hasobject and np.array(checked, self.dtype).tolist() != checked:
            raise SchemaError(f"it does not fit the dtype {self.dtype} of the array in `like`")
        return checked

    def from_strings(self, rows: Sequence[Any]) -> NDArray[Any]:
        return np.array(rows, self.dtype).reshape(len(rows), *self.shape)

    def blank(self, rows: int) -> NDArray[Any]:
        """Rows of zeros or empty strings."""
        if self.dtype.hasobject:
            return np.full((rows, *self.shape), b"" if self._holds_bytes else "", object)
        return np.zeros((rows, *self.shape), self.dtype)

    def to_json(self) -> dict[str, Any]:
        dtype = repr(np.lib.format.dtype_to_descr(self.dtype))
        return {"dtype": dtype, "shape": list(self.shape), "content": self.content}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Cells:
        dtype = np.lib.format.descr_to_dtype(ast.literal_eval(data["dtype"]))
        return cls(dtype, tuple(data["shape"]), data["content"])
