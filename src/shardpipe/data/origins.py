"""Where records came from.

Each record has one origin of its own, which names it in errors and seeds its random draws. One that
was made of several, as a batch or a packed row is, also lists those as its members.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from shardpipe.data.columns import Indices, offsets_of
from shardpipe.data.runs import inverse_of, runs_from
from shardpipe.stored_names import stored_as

_PLACE, _ROW, _ITEM = range(3)
NESTED = 2**31  # items of items are numbered above this, and not shown
_START, _STOP, _IS_BATCH = range(3)


@stored_as("Origin")
@dataclass(frozen=True)
class Origin:
    """One record's source, its line or row there, and which item of a `flat_map` it is."""

    source: str
    unit: str = ""
    index: int = 0
    item: int | None = None
    id: str | int | None = field(default=None, repr=False)
    """The record's own id, in a run that was given an `id_field`."""
    among: int | None = None
    """Set where a function got so many records at once, from this one on, and may have used any."""

    def __str__(self) -> str:
        return ", ".join(
            str(value) if name == "source" else f"{name} {value}"
            for name, value in self.to_dict().items()
        )

    def to_dict(self) -> dict[str, str | int]:
        position = {self.unit: self.index} if self.unit else {}
        item = {} if self.item is None else {"item": self.item}
        own_id = {} if self.id is None else {"id": self.id}
        among = {} if self.among is None else {"among": self.among}
        return {"source": self.source, **position, **item, **own_id, **among}


class LineRange(NamedTuple):
    """Bytes of a text file, and how many newlines they hold."""

    start: int
    stop: int
    newlines: int


@stored_as("Place")
@dataclass(frozen=True)
class Place:
    """A file or other source, and what its records are called: "row", "line", or "" for itself.

    Subclass it where a record's number is costly to work out: training asks only for rejects.
    Its `repr` seeds random stages, so it must be the same in every process.
    """

    source: str
    unit: str = "row"
    seed_name: str = field(default="", repr=False, kw_only=True)
    """If set, it takes the place of `source` in seeds, so that they survive a move of the data."""

    def origin(self, row: int) -> Origin:
        return Origin(self.source, self.unit, row)

    @property
    def line_range(self) -> LineRange | None:
        """Set if a record's line is its row plus the number of newlines before this range."""
        return None


@dataclass(frozen=True)
class Anchor:
    """Stands for the location of an input in the seeds of its records."""

    root: str
    name: str

    def place(self, place: Place) -> Place:
        # Several times as fast as `replace`, which shows where each path is a block.
        anchored = object.__new__(type(place))
        vars(anchored).update(
            vars(place), seed_name=self.name + place.source.removeprefix(self.root)
        )
        return anchored


@stored_as("Members")
class Members(NamedTuple):
    """What some records were made of. Slices of those records share `origins`."""

    origins: Origins
    spans: Indices
    """For each record: where its members start and stop, and whether they are a batch's rows."""

    @classmethod
    def between(cls, origins: Origins, offsets: Indices, is_batch: Any = False) -> Members:
        spans = np.empty((len(offsets) - 1, 3), np.int64)
        spans[:, _START], spans[:, _STOP], spans[:, _IS_BATCH] = offsets[:-1], offsets[1:], is_batch
        return cls(origins, spans)

    @classmethod
    def concat(cls, parts: Sequence[Members]) -> Members:
        origins = Origins.concat([part.in_order() for part in parts])
        spans = np.concatenate([part.spans for part in parts])
        return cls.between(origins, offsets_of(cls(origins, spans).counts), spans[:, _IS_BATCH])

    @property
    def counts(self) -> Indices:
        return self.spans[:, _STOP] - self.spans[:, _START]

    def in_order(self) -> Origins:
        """The members of one record after those of another."""
        starts, stops = self.spans[:, _START], self.spans[:, _STOP]
        if len(starts) and (starts[1:] == stops[:-1]).all():
            return self.origins.take(slice(starts[0], stops[-1]))
        return self.origins.take(runs_from(starts, stops - starts))


@stored_as("Origins")
class Origins:
    """The origins of a block's records, as one integer table: a place, a row and an item for each.

    An item is 0 for none, its number plus 1, or minus the count that `Origin.among` shows.
    """

    __slots__ = ("_members", "_places", "_table")

    def __init__(
        self, places: tuple[Place, ...], table: Indices, members: Members | None = None
    ) -> None:
        self._places = places
        self._table = table
        self._members = members

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        self._members = None  # which the spills of the first release lack
        for name, value in state[1].items():
            setattr(self, name, value)

    @classmethod
    def at(cls, place: Place, rows: range | Sequence[int] | Indices) -> Origins:
        table = np.zeros((len(rows), 3), np.int64)
        if isinstance(rows, range):
            rows = np.arange(rows.start, rows.stop, rows.step)
        table[:, _ROW] = rows
        return cls((place,), table)

    @classmethod
    def concat(cls, parts: Sequence[Origins]) -> Origins:
        joined = Origins._concat_tables(parts)
        if any(part._members for part in parts):
            joined._members = Members.concat([part._members_or_self() for part in parts])
        if not any(type(part) is OriginsWithIds for part in parts):
            return joined
        ids = [getattr(part, "record_ids", np.full(len(part), None)) for part in parts]
        return OriginsWithIds(joined, np.concatenate(ids))

    @classmethod
    def _concat_tables(cls, parts: Sequence[Origins]) -> Origins:
        if parts and all(part._places == parts[0]._places for part in parts):
            return cls(parts[0]._places, np.concatenate([part._table for part in parts]))
        numbers: dict[Place, int] = {}
        if parts and all(len(part._places) == 1 and len(part) for part in parts):
            table = np.concatenate([part._table for part in parts])
            places = [numbers.setdefault(part._places[0], len(numbers)) for part in parts]
            table[:, _PLACE] = np.repeat(places, list(map(len, parts)))
            return cls(tuple(numbers), table)
        tables = [np.zeros((0, 3), np.int64)]
        for part in parts:
            used, which = np.unique(part._table[:, _PLACE], return_inverse=True)
            renumbered = [numbers.setdefault(part._places[at], len(numbers)) for at in used]
            tables.append(part._table.copy())
            tables[-1][:, _PLACE] = np.array(renumbered, np.int64)[which]
        return cls(tuple(numbers), np.concatenate(tables))

    @property
    def places(self) -> tuple[Place, ...]:
        return self._places

    @property
    def table(self) -> Indices:
        return self._table

    @property
    def rows(self) -> Indices:
        return self._table[:, _ROW]

    @property
    def has_items(self) -> bool:
        return bool(self._table[:, _ITEM].any())

    def anchored(self, anchor: Anchor | None) -> Origins:
        if anchor is None:
            return self
        return Origins(tuple(map(anchor.place, self._places)), self._table, self._members)

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, index: int) -> Origin:
        place, row, item = self._table[index].tolist()
        origin: Origin = self._places[place].origin(row)
        if item < 0:
            return replace(origin, among=-item)
        return replace(origin, item=item - 1) if 0 < item < NESTED else origin

    def __iter__(self) -> Iterator[Origin]:
        return (self[index] for index in range(len(self)))

    def __str__(self) -> str:
        if len(self) < 2:
            return str(self[0]) if len(self) else "no record"
        return f"the {len(self)} records from {self[0]} to {self[-1]}"

    def take(self, indices: Indices | Sequence[int] | slice) -> Origins:
        members = self._members
        indices = indices if isinstance(indices, slice) else np.asarray(indices, np.int64)
        members = members and Members(members.origins, _rows_of(members.spans, indices))
        return Origins(self._places, _rows_of(self._table, indices), members)

    def items(self, parents: Sequence[int] | Indices, numbers: Sequence[int] | Indices) -> Origins:
        """Origins for records made from others: item `numbers[i]` of record `parents[i]`."""
        table = self._table.take(np.asarray(parents, np.int64), axis=0)
        start: Any = 1
        if self.has_items:
            nested = scramble(table[:, _ITEM].astype(np.uint64)) >> np.uint64(2) | np.uint64(NESTED)
            start = np.where(table[:, _ITEM] > 0, nested.astype(np.int64), 1)
        table[:, _ITEM] = start + np.asarray(numbers, np.int64)
        items = Origins(self._places, table)
        return items if self._members is None else items.made_from(self.rows_at(parents))

    def grouped(self, offsets: Indices, *, is_batch: bool = False) -> Origins:
        """A record for each run between neighbouring offsets, named after its first member."""
        return self.take(offsets[:-1])._with(Members.between(self, offsets, is_batch))

    def made_from(self, others: Origins) -> Origins:
        """These origins, for records that each hold what the same record of `others` does."""
        return self._with(others._members_or_self())

    def _with(self, members: Members) -> Origins:
        return Origins(self._places, self._table, members)

    def _members_or_self(self) -> Members:
        return self._members or Members.between(self, np.arange(len(self) + 1))

    def any_of(self, counts: Indices) -> Origins:
        """Each record as the first of so many, of which it is unknown which were used."""
        documents, offsets = self.documents()
        table = documents._table[offsets[:-1]]
        table[:, _ITEM] = -counts
        both = Origins.concat([self, Origins(documents._places, table)])
        return both.take(np.arange(len(self)) + len(self) * (counts > 1))

    @property
    def batch_sizes(self) -> Indices:
        """The rows of each record that is a batch, and 0 for any other."""
        members = self._members_or_self()
        return members.counts * members.spans[:, _IS_BATCH]

    def rows_at(self, batches: Sequence[int] | Indices, rows: Indices | None = None) -> Origins:
        """Row `rows[i]` of record `batches[i]`, or any of its rows where that is -1 or not given.

        A record that is no batch stands for itself.
        """
        records = self.take(batches)
        sizes = records.batch_sizes
        if records._members is None or not sizes.any():
            return records
        is_batch, known = sizes > 0, np.full(len(sizes), -1) if rows is None else rows
        members, spans = records._members
        found = members.take((spans[:, _START] + np.maximum(known, 0))[is_batch])
        found = found.any_of(np.where(known < 0, sizes, 1)[is_batch])
        slots = [np.flatnonzero(is_batch), np.flatnonzero(~is_batch)]
        return Origins.concat([found, records.take(slots[1])]).take(inverse_of(slots))

    def documents(self) -> tuple[Origins, Indices]:
        """The source records that these hold, in order, and the offsets of each record's share."""
        if self._members is None:
            return self, np.arange(len(self) + 1)
        documents, offsets = self._members.in_order().documents()
        return documents, offsets[offsets_of(self._members.counts)]

    def document_lists(self) -> list[list[Origin]]:
        """The same as objects. A document whose pieces follow one another is listed once."""
        documents, offsets = self.documents()
        found, spans = list(documents), itertools.pairwise(offsets.tolist())
        return [[origin for origin, _ in itertools.groupby(found[a:b])] for a, b in spans]

    def ids(self) -> NDArray[np.uint64]:
        """A 64-bit hash of each origin, whatever block or process the record is in."""
        used, which = np.unique(self._table[:, _PLACE], return_inverse=True)
        names = [_seed_text(self._places[at]).encode(errors="replace") for at in used]
        ids = np.array([xxhash.xxh3_64_intdigest(name) for name in names], np.uint64)[which]
        for column in (_ROW, _ITEM):
            ids = scramble(ids ^ self._table[:, column].astype(np.uint64))
        return ids


@stored_as("OriginsWithIds")
class OriginsWithIds(Origins):
    """Origins that carry each record's own id, which so outlasts the field that it came from."""

    __slots__ = ("record_ids",)

    def __init__(self, origins: Origins, record_ids: NDArray[np.object_]) -> None:
        super().__init__(origins._places, origins._table, origins._members)
        self.record_ids = record_ids

    def __getitem__(self, index: int) -> Origin:
        return replace(super().__getitem__(index), id=self.record_ids[index])

    def take(self, indices: Indices | Sequence[int] | slice) -> Origins:
        rows = indices if isinstance(indices, slice) else np.asarray(indices, np.int64)
        return OriginsWithIds(super().take(rows), self.record_ids[rows])

    def items(self, parents: Sequence[int] | Indices, numbers: Sequence[int] | Indices) -> Origins:
        ids = self.record_ids[np.asarray(parents, np.int64)]
        return OriginsWithIds(super().items(parents, numbers), ids)

    def _with(self, members: Members) -> Origins:
        return OriginsWithIds(super()._with(members), self.record_ids)


def _rows_of(table: Indices, indices: Indices | slice) -> Indices:
    return table[indices] if isinstance(indices, slice) else table.take(indices, axis=0)


def _seed_text(place: Place) -> str:
    return repr(replace(place, source=place.seed_name) if place.seed_name else place)


def scramble(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Scramble 64-bit integers one to one (the SplitMix64 finaliser)."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
