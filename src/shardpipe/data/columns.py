"""Columns: the form in which many small records move without a Python object for each."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardpipe import _native
from shardpipe.data.buffers import recycled_array
from shardpipe.data.pieced import PiecedArray, native_source
from shardpipe.data.raw_tensors import is_raw, tensor_bytes, tensor_over
from shardpipe.lazy_torch import torch
from shardpipe.stored_names import stored_as

Indices: TypeAlias = NDArray[np.int64]

_SAMPLED_ITEMS = 8
_MOST_SPLICED = 24
_OBJECT_BYTES = 64
_STRINGS = (str, bytes)
_SCALARS = (int, float, type(None))


def offsets_of(lengths: Sequence[int] | NDArray[Any]) -> Indices:
    """The boundaries of consecutive runs: a leading 0, then the running total."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.asarray(lengths).cumsum(out=offsets[1:])
    return offsets


def joined_spans(
    arrays: Sequence[NDArray[Any] | PiecedArray], which: Indices, starts: Indices, stops: Indices
) -> NDArray[Any]:
    """Each `arrays[which[i]][starts[i]:stops[i]]`, end to end. The arrays have one dtype."""
    joined = recycled_array([int((stops - starts).sum())], arrays[0].dtype)
    plain = [(x.view(np.uint8), len(x), 0, which[:0]) for x in map(np.ascontiguousarray, arrays)]
    _native.gather_ids(plain, (which, starts, stops), joined.itemsize, joined.view(np.uint8))
    return joined


def joined_bytes(parts: Sequence[Any]) -> NDArray[np.uint8]:
    """Like `b"".join`, but into recycled memory and without the GIL."""
    arrays = [np.frombuffer(part, np.uint8) for part in parts]
    sizes = np.array(list(map(len, arrays)), np.int64)
    return joined_spans(arrays, np.arange(len(arrays)), np.zeros_like(sizes), sizes)


class RowPlaces(NamedTuple):
    """Row i begins at `arrays[which[i]][starts[i]]`. The arrays have one dtype."""

    arrays: tuple[NDArray[Any] | PiecedArray, ...]
    which: Indices
    starts: Indices

    def of(self, rows: Indices | slice) -> RowPlaces:
        return RowPlaces(self.arrays, self.which[rows], self.starts[rows])


@stored_as("Ragged")
@dataclass(frozen=True, eq=False)
class Ragged:
    """Rows of token ids, or the like: row i is `values[offsets[i]:offsets[i + 1]]`.

    `offsets` runs from 0 to `len(values)`. Values stay narrow; a record sees an int64 tensor.
    """

    values: NDArray[Any]
    offsets: Indices

    @classmethod
    def concat(cls, parts: Sequence[Ragged]) -> Ragged:
        offsets = offsets_of(np.concatenate([part.lengths for part in parts]))
        if len(parts) <= _MOST_SPLICED and (places := _joined_places(parts)):
            return Spliced(places, offsets)
        arrays = [part.values for part in parts]
        values = recycled_array([int(offsets[-1])], np.result_type(*{x.dtype for x in arrays}))
        return cls(np.concatenate(arrays, out=values), offsets)

    @property
    def _places(self) -> RowPlaces:
        starts = self.offsets[:-1].astype(np.int64, copy=False)
        return RowPlaces((self.values,), np.zeros(len(starts), np.int64), starts)

    @property
    def lengths(self) -> Indices:
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.offsets.nbytes

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def slice(self, start: int, stop: int) -> Ragged:
        offsets = self.offsets[start : stop + 1]
        return Ragged(self.values[offsets[0] : offsets[-1]], offsets - offsets[0])

    def take(self, indices: Indices) -> Ragged:
        starts, stops = self.offsets[indices], self.offsets[indices + 1]
        starts, stops = starts.astype(np.int64, copy=False), stops.astype(np.int64, copy=False)
        values = joined_spans([self.values], np.zeros_like(starts), starts, stops)
        return Ragged(values, offsets_of(stops - starts))

    def recut(self, edges: Indices) -> Ragged:
        """The values from each edge to the next, as rows."""
        return Ragged(self.values[edges[0] : edges[-1]], edges - edges[0])

    def parts(self, rows: Indices, skipped: Indices, sizes: Indices) -> Ragged:
        """Row i is `sizes[i]` values of row `rows[i]`, after its first `skipped[i]`."""
        arrays, which, starts = self._places.of(rows)
        return Spliced(RowPlaces(arrays, which, starts + skipped), offsets_of(sizes))

    def table_maker(self) -> Callable[[int, int], NDArray[np.int64]]:
        """For rows of one length: what makes those from a start to a stop a new int64 table."""
        (arrays, which, starts), width = self._places, int(self.offsets[1])
        return _native.TableMaker(list(map(native_source, arrays)), which, starts, width)

    def tolist(self) -> list[torch.Tensor]:
        # One copy a row: a view would drag the whole block along when it is pickled or kept.
        spans = itertools.pairwise(self.offsets.tolist())
        return [torch.from_numpy(self.values[a:b].astype(np.int64)) for a, b in spans]


class Spliced(Ragged):
    """Rows that stay in the arrays where they were read, until their `values` are asked for.

    A mix joins blocks, deals their rows and joins them again for `batch`. This way the only copy
    is the one into the batch.
    """

    _held: RowPlaces

    def __init__(self, places: RowPlaces, offsets: Indices) -> None:
        vars(self).update(_held=places, offsets=offsets)

    @property
    def _places(self) -> RowPlaces:
        return self._held

    @property
    def values(self) -> NDArray[Any]:
        return self._joined.values

    @property
    def _joined(self) -> Ragged:
        # Before Python 3.12, `cached_property` would make all threads wait for one copy.
        if (joined := vars(self).get("joined")) is None:
            joined = vars(self)["joined"] = self._copied(self._held, self.offsets)
        return cast("Ragged", joined)

    @staticmethod
    def _copied(places: RowPlaces, offsets: Indices) -> Ragged:
        return Ragged(joined_spans(*places, places.starts + np.diff(offsets)), offsets)

    @property
    def nbytes(self) -> int:
        return int(self.offsets[-1]) * self._held.arrays[0].itemsize + self.offsets.nbytes

    def slice(self, start: int, stop: int) -> Ragged:
        if "joined" in vars(self):
            return self._joined.slice(start, stop)
        offsets = self.offsets[start : stop + 1]
        return Spliced(self._held.of(slice(start, stop)), offsets - offsets[0])

    def take(self, indices: Indices) -> Ragged:
        # A few rows must not keep all the arrays alive.
        make = Spliced if len(indices) == len(self) else self._copied
        return make(self._held.of(indices), offsets_of(self.lengths[indices]))

    def recut(self, edges: Indices) -> Ragged:
        """Only a row that lies across a seam, where the values go on elsewhere, is copied."""
        (arrays, which, starts), offsets = self._held, self.offsets
        shifts = starts - offsets[:-1]
        seams = offsets[1:-1][(which[1:] != which[:-1]) | (shifts[1:] != shifts[:-1])]
        if "joined" in vars(self) or 4 * len(seams) >= len(edges) - 1:
            return super().recut(edges)
        firsts = offsets[:-1].searchsorted(edges[:-1], "right") - 1
        which, starts = which[firsts], edges[:-1] + shifts[firsts]
        is_across = seams.searchsorted(edges[:-1], "right") < seams.searchsorted(edges[1:])
        for row in np.flatnonzero(is_across).tolist():
            parts = self.slice(firsts[row], int(offsets.searchsorted(edges[row + 1])))
            start, stop = edges[row : row + 2] - offsets[firsts[row]]
            which[row], starts[row], arrays = len(arrays), 0, (*arrays, parts.values[start:stop])
        used, which = np.unique(which, return_inverse=True)
        return Spliced(RowPlaces(tuple(arrays[x] for x in used), which, starts), edges - edges[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return Ragged, (self.values, self.offsets)


class Pieced(Spliced):
    """The rows between `offsets`, which span an array that is not made yet."""

    def __init__(self, array: PiecedArray, offsets: Indices) -> None:
        starts = offsets[:-1]
        super().__init__(RowPlaces((array,), np.zeros(len(starts), np.int64), starts), offsets)

    @property
    def _joined(self) -> Ragged:
        return Ragged(np.asarray(self._held.arrays[0]), self.offsets)


def _joined_places(parts: Sequence[Ragged]) -> RowPlaces | None:
    """Where the rows of all parts lie, if that is in a few arrays of one dtype."""
    places = [part._places for part in parts]
    arrays = tuple(array for each in places for array in each.arrays)
    if len(arrays) > _MOST_SPLICED or len({array.dtype for array in arrays}) != 1:
        return None
    firsts = itertools.accumulate((len(each.arrays) for each in places), initial=0)
    which = np.concatenate(
        [each.which + first for each, first in zip(places, firsts, strict=False)]
    )
    return RowPlaces(arrays, which, np.concatenate([each.starts for each in places]))


Column: TypeAlias = "list[Any] | torch.Tensor | Ragged | pa.Array"
"""One field of many records. A tensor holds its rows along the first axis."""

Columns: TypeAlias = "dict[str, Column]"


def column_values(column: Column) -> list[Any]:
    """Each record's value."""
    if isinstance(column, list):
        return column
    if isinstance(column, torch.Tensor):
        return list(column.unbind())
    return column.tolist()


def slice_column(column: Column, start: int, stop: int) -> Column:
    return column.slice(start, stop) if isinstance(column, Ragged) else column[start:stop]


def take_column(column: Column, indices: Indices) -> Column:
    if isinstance(column, list):
        return [column[index] for index in indices.tolist()]
    if isinstance(column, torch.Tensor):
        if _is_plain(column) and len(indices):
            return _from_raw_rows(_raw_rows(column).take(indices, axis=0), column)
        return column[torch.from_numpy(indices)]
    if isinstance(column, pa.Array):
        # Given a NumPy array, pyarrow would import pandas to look at it.
        buffer = pa.py_buffer(np.ascontiguousarray(indices, np.int64))
        return column.take(pa.Array.from_buffers(pa.int64(), len(indices), [None, buffer]))
    return column.take(indices)


def _is_plain(column: torch.Tensor) -> bool:
    return is_raw(column) and column.numel() > 0


def _raw_rows(column: torch.Tensor) -> NDArray[np.uint8]:
    # NumPy copies on the calling thread. Torch gives each worker a team of threads that spin.
    return tensor_bytes(column).reshape(len(column), -1)


def _from_raw_rows(rows: NDArray[np.uint8], like: torch.Tensor) -> torch.Tensor:
    return tensor_over(rows, like.dtype, (len(rows), *like.shape[1:]))


def concat_columns(parts: Sequence[Column]) -> Column:
    """The parts end to end, as a list where their types differ."""
    same: Sequence[Any] = parts
    if len(parts) == 1:
        return parts[0]
    if len(set(map(_column_type, parts))) == 1:
        if isinstance(parts[0], Ragged):
            return Ragged.concat(same)
        if isinstance(parts[0], torch.Tensor):
            if all(map(_is_plain, same)):
                rows = [*map(_raw_rows, same)]
                joined = recycled_array((sum(map(len, rows)), rows[0].shape[1]), rows[0].dtype)
                return _from_raw_rows(np.concatenate(rows, out=joined), parts[0])
            return torch.cat(list(same))
        if isinstance(parts[0], pa.Array):
            return pa.concat_arrays(parts)
    return [value for part in parts for value in column_values(part)]


def _column_type(column: Column) -> object:
    if isinstance(column, torch.Tensor):
        return column.dtype, column.shape[1:]
    if isinstance(column, Ragged):
        return Ragged
    return column.type if isinstance(column, pa.Array) else type(column)


def columns_to_records(columns: Columns) -> list[dict[str, Any]]:
    rows = zip(*map(column_values, columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def weigh(value: Any, depth: int = 4) -> int:
    """Roughly the bytes that a value holds. Long containers are judged by a sample."""
    if isinstance(value, _STRINGS):
        return len(value) + _OBJECT_BYTES
    if isinstance(value, _SCALARS) or depth == 0:
        return _OBJECT_BYTES
    if isinstance(value, dict):
        return _weigh_items(itertools.islice(value.values(), 64), len(value), depth)
    if isinstance(value, list | tuple):
        return _weigh_items(value[:: len(value) // _SAMPLED_ITEMS + 1], len(value), depth)
    if isinstance(value, torch.Tensor):
        return value.numel() * value.element_size() + _OBJECT_BYTES
    if isinstance(size := getattr(value, "nbytes", None), int):
        return size + _OBJECT_BYTES
    return sys.getsizeof(value) + weigh(getattr(value, "__dict__", None), depth - 1)


def _weigh_items(sample: Iterable[Any], count: int, depth: int) -> int:
    sizes = [weigh(item, depth - 1) for item in sample]
    return _OBJECT_BYTES + (sum(sizes) * count // len(sizes) if sizes else 0)
