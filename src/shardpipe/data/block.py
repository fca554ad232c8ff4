"""The unit that moves through the engine."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import compress
from operator import length_hint
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipe.data import dotted
from shardpipe.data.columns import (
    Column,
    Columns,
    Indices,
    column_values,
    columns_to_records,
    concat_columns,
    slice_column,
    take_column,
    weigh,
)
from shardpipe.data.origins import Origins
from shardpipe.errors import SchemaError

BLOCK_BYTES = 4 * 2**20
"""What sources and stages aim at for one block."""

NO_PYTHON_VALUE = (OverflowError, ValueError, KeyError)
"""What Arrow raises for a value that has no Python form."""


class Block:
    """Consecutive records with their origins: a list of any objects, or named columns.

    Treat it as immutable: slices and copies share its data.
    """

    __slots__ = ("data", "origins")

    def __init__(self, data: list[Any] | Columns, origins: Origins) -> None:
        self.data = data
        self.origins = origins

    @classmethod
    def concat(cls, blocks: Sequence[Block]) -> Block:
        blocks = [block for block in blocks if len(block)]
        if len(blocks) < 2:
            return blocks[0] if blocks else EMPTY
        origins = Origins.concat([block.origins for block in blocks])
        tables = [block.data for block in blocks if isinstance(block.data, dict)]
        if len(tables) == len(blocks) and all(list(table) == list(tables[0]) for table in tables):
            joined = {name: concat_columns([table[name] for table in tables]) for name in tables[0]}
            return Block(joined, origins)
        return Block([record for block in blocks for record in block.records()], origins)

    def __len__(self) -> int:
        return len(self.origins)

    @property
    def nbytes(self) -> int:
        return weigh(self.data, depth=5)

    def records(self) -> list[Any]:
        if isinstance(self.data, list):
            return self.data
        try:
            return columns_to_records(self.data) if self.data else [{} for _ in range(len(self))]
        except NO_PYTHON_VALUE:
            self._refuse_unfit_value(self.data)
            raise

    def _refuse_unfit_value(self, columns: Columns) -> None:
        """Arrow holds values that Python cannot, such as a date after the year 9999."""
        for name, column in columns.items():
            for index in range(len(self)):
                try:
                    column_values(slice_column(column, index, index + 1))
                except NO_PYTHON_VALUE as error:
                    raise SchemaError(
                        f"{self.origins[index]} has a value in {name!r} that Python cannot hold "
                        f"({error}). Leave the field out with columns= or select() (--fields)."
                    ) from None

    def iterate(self) -> Iterator[Any]:
        """The records, from an iterator that knows how many are left."""
        return iter(self.records())

    def columns(self) -> Columns:
        """Every field as a column. Records must be dicts with the same fields."""
        if isinstance(self.data, dict):
            return self.data
        for index, record in enumerate(self.data):
            if not isinstance(record, Mapping):
                raise self._not_a_dict(index, record)
            if record.keys() != self.data[0].keys():
                raise SchemaError(
                    f"{self.origins[index]} has the fields {list(record)}, but {self.origins[0]} "
                    f"has {list(self.data[0])}. Give all records the same fields with .map()."
                )
        names = self.data[0] if self.data else ()
        return {name: [record[name] for record in self.data] for name in names}

    def column(self, name: str) -> Column:
        """One field, or a member such as "metadata.url", which every record must have."""
        if isinstance(self.data, dict):
            return self.data[name] if name in self.data else self._member_column(self.data, name)
        for index, record in enumerate(self.data):
            if not isinstance(record, Mapping):
                raise self._not_a_dict(index, record)
            if name not in record:
                return self._members(self.data, name)
        return [record[name] for record in self.data]

    def _member_column(self, columns: Columns, name: str) -> Column:
        fields = dict(dotted.cuts(name, columns))
        if not fields:
            raise self._no_field(0, name, columns)
        for field, rest in fields.items():
            if (found := dotted.arrow_member(columns[field], rest)) is not None:
                return found
        return self._members(columns_to_records({x: columns[x] for x in fields}), name)

    def _members(self, records: list[Any], name: str) -> list[Any]:
        values = [dotted.value_at(record, name) for record in records]
        for index in (at for at, value in enumerate(values) if value is dotted.MISSING):
            if not isinstance(records[index], Mapping):
                raise self._not_a_dict(index, records[index])
            # Any other absent member may be misspelt, and as a null would make all keys equal.
            if not dotted.leads_into_empty(records[index], name):
                raise self._no_field(index, name, records[index])
            values[index] = None
        return values

    def slice(self, start: int, stop: int) -> Block:
        if start == 0 and stop >= len(self):
            return self
        origins = self.origins.take(slice(start, stop))
        if isinstance(self.data, list):
            return Block(self.data[start:stop], origins)
        columns = {name: slice_column(column, start, stop) for name, column in self.data.items()}
        return Block(columns, origins)

    def take(self, indices: Indices) -> Block:
        origins = self.origins.take(indices)
        if isinstance(self.data, list):
            return Block([self.data[index] for index in indices.tolist()], origins)
        columns = {name: take_column(column, indices) for name, column in self.data.items()}
        return Block(columns, origins)

    def where(self, keep: NDArray[np.bool_]) -> Block:
        if keep.all():
            return self
        indices = np.flatnonzero(keep)
        if isinstance(self.data, list):
            return Block(list(compress(self.data, keep.tobytes())), self.origins.take(indices))
        return self.take(indices)

    def _not_a_dict(self, index: int, record: object) -> SchemaError:
        return SchemaError(
            f"{self.origins[index]} is a {type(record).__name__}, where a dict of fields is "
            "needed. Wrap it first, as in .map(lambda value: {'name': value})."
        )

    def _no_field(self, index: int, name: str, record: Mapping[str, Any]) -> SchemaError:
        known = f"Its fields are {list(record)}"
        if isinstance(inner := record.get(field := dotted.field_of(name, record) or name), Mapping):
            known = (
                f"The members of {field!r} are {list(inner)}. Check the spelling, or if only some "
                "records have this member, set it to None in the others with .map()"
            )
        return SchemaError(f"{self.origins[index]} has no field {name!r}. {known}.")


class DeferredBlock(Block):
    """Records that grow when they are made, as token batches do when their ids become int64.

    A consumer makes each as it takes it, in memory that is still in its cache. Any other use makes
    them all. `nbytes` is what they hold until then.
    """

    __slots__ = ("_first", "_made", "_make", "_nbytes")

    def __init__(
        self, make: Callable[[int], Any], origins: Origins, nbytes: int, first: int = 0
    ) -> None:
        self._make, self.origins, self._nbytes, self._first = make, origins, nbytes, first
        self._made: list[Any] | None = None

    @property
    def data(self) -> list[Any]:  # type: ignore[override]
        if self._made is None:
            self._made = list(self.iterate())
        return self._made

    @property
    def nbytes(self) -> int:
        return self._nbytes if self._made is None else super().nbytes

    def slice(self, start: int, stop: int) -> Block:
        if self._made is not None or (start == 0 and stop >= len(self)):
            return super().slice(start, stop)
        origins = self.origins.take(slice(start, stop))
        share = self._nbytes * len(origins) // max(len(self), 1)
        return DeferredBlock(self._make, origins, share, self._first + start)

    def iterate(self) -> Iterator[Any]:
        if self._made is not None:
            return iter(self._made)
        return _Making(self._make, range(self._first, self._first + len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Block, (self.data, self.origins)


class _Making(Iterator[Any]):
    def __init__(self, make: Callable[[int], Any], numbers: range) -> None:
        self._make, self._numbers = make, iter(numbers)

    def __next__(self) -> Any:
        return self._make(next(self._numbers))

    def __length_hint__(self) -> int:
        return length_hint(self._numbers)


EMPTY = Block([], Origins.concat([]))
