"""Arrow types: inferring, comparing and widening them.

A type is open while part of it is unknown, because all values so far were null or empty there.
"""

from __future__ import annotations

import base64
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shardpipe.lazy_arrow import pc

NOT_ARROW = (pa.ArrowInvalid, pa.ArrowNotImplementedError, TypeError, ValueError, OverflowError)
"""What Arrow raises for values or types that it cannot convert."""

_STORED_AS = {"bfloat16": "float32", "complex64": "float32", "complex128": "float64"}
_TEXT = ("string", "large_string", "string_view")
_BYTES = ("binary", "large_binary", "binary_view")


def is_list(type: pa.DataType) -> bool:
    return isinstance(type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def of_tensor(dtype: str, axes: int) -> pa.DataType:
    """Nested lists, one level for each axis and one more for (real, imaginary)."""
    type = pa.from_numpy_dtype(np.dtype(_STORED_AS.get(dtype, dtype)))
    for _ in range(axes + dtype.startswith("complex")):
        type = pa.list_(type)
    return type


def storage(type: pa.DataType) -> pa.DataType:
    """The type that holds the values of an extension or a dictionary."""
    return type.value_type if pa.types.is_dictionary(type) else getattr(type, "storage_type", type)


def extension_metadata(type: pa.DataType) -> dict[bytes, bytes]:
    """What marks a column of the storage type as one of an extension that Python code defines."""
    if not isinstance(type, pa.ExtensionType):
        return {}
    name, content = type.extension_name.encode(), type.__arrow_ext_serialize__()
    return {b"ARROW:extension:name": name, b"ARROW:extension:metadata": content}


def _leaves(type: pa.DataType) -> Iterator[pa.DataType]:
    type = storage(type)
    if not pa.types.is_nested(type):
        yield type
    for index in range(type.num_fields):
        yield from _leaves(type.field(index).type)


def is_json(type: pa.DataType) -> bool:
    """Whether JSON holds its Python values."""
    tests = (is_text, pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean)
    return all(pa.types.is_null(x) or any(test(x) for test in tests) for x in _leaves(type))


def may_overflow(type: pa.DataType) -> bool:
    """Whether Python's types hold only some of its values."""
    return any(map(pa.types.is_temporal, _leaves(type)))


def is_text(type: pa.DataType) -> bool:
    return str(type) in _TEXT


def is_bytes(type: pa.DataType) -> bool:
    return str(type) in _BYTES or pa.types.is_fixed_size_binary(type)


def holds(type: pa.DataType, kind: type) -> bool:
    """Whether a type is, or has within it, one of a class such as `pa.StructType`."""
    inner = (type.field(index).type for index in range(type.num_fields))
    return isinstance(type, kind) or any(holds(child, kind) for child in inner)


def is_open(type: pa.DataType) -> bool:
    inner = (type.field(index).type for index in range(type.num_fields))
    return pa.types.is_null(type) or any(map(is_open, inner))


def settle(known: pa.Field, found: pa.Field) -> pa.Field:
    """`known`, with its open parts taken from `found`."""
    if pa.types.is_null(known.type):
        return found.with_name(known.name)
    if not is_open(known.type):
        return known
    if is_list(known.type) and is_list(found.type):
        return known.with_type(pa.list_(settle(known.type.value_field, found.type.value_field)))
    if pa.types.is_struct(known.type) and pa.types.is_struct(found.type):
        members = {member.name: member for member in found.type}
        settled = [settle(member, members.get(member.name, member)) for member in known.type]
        return known.with_type(pa.struct(settled))
    return known


def fits(found: pa.DataType, known: pa.DataType) -> bool:
    """Whether a checked cast to `known` keeps what values of the type `found` mean."""
    if found == known or pa.types.is_null(found):
        return True
    if is_list(found) and is_list(known):
        return fits(found.value_type, known.value_type)
    if pa.types.is_struct(found) and pa.types.is_struct(known):
        members = {member.name: member.type for member in known}
        return all(x.name in members and fits(x.type, members[x.name]) for x in found)
    if pa.types.is_integer(found):
        return bool(pa.types.is_integer(known) or pa.types.is_float64(known))
    if pa.types.is_floating(found):
        return bool(pa.types.is_floating(known) and known.bit_width > found.bit_width)
    if pa.types.is_map(found) and pa.types.is_map(known):
        return fits(found.key_type, known.key_type) and fits(found.item_type, known.item_type)
    if pa.types.is_timestamp(found):
        return bool(pa.types.is_timestamp(known) and known.tz == found.tz)
    kinds = (is_text, is_bytes, pa.types.is_decimal, pa.types.is_time, pa.types.is_duration)
    return any(is_kind(found) and is_kind(known) for is_kind in kinds)


def cast(array: pa.Array, type: pa.DataType) -> pa.Array:
    """A checked cast between types that `fits` accepts."""
    if pa.types.is_null(array.type):
        return pa.nulls(len(array), type)
    if array.type != type and holds(type, pa.StructType):
        values = array.to_pylist()  # older Arrow cannot add or reorder members
        array = pa.array(values, _precise(type, values))
    return array.cast(type)


def plain(array: pa.Array) -> pa.Array:
    """An array without the in-memory encodings that only some Arrow functions accept."""
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if str(array.type) in ("string_view", "binary_view"):
        return array.cast(pa.large_string() if is_text(array.type) else pa.large_binary())
    return array


def unify(found: Sequence[pa.DataType | None]) -> pa.DataType | None:
    """The type that all of these fit, if there is one."""
    if not found or any(type is None for type in found):
        return None if found else pa.null()
    with contextlib.suppress(*NOT_ARROW):
        schemas = [pa.schema({"": type}) for type in found]
        (common,) = pa.unify_schemas(schemas, promote_options="permissive").types
        for candidate in (common, pa.float64()):
            if all(fits(type, candidate) for type in found):
                return candidate
    return None


def from_values(values: list[Any]) -> pa.Array:
    kinds = set(map(type, values)) - {type(None)}
    if len(kinds) > 1 and kinds & {bool, str} and not all(issubclass(x, str) for x in kinds):
        raise TypeError("Arrow would turn one kind of value into the other")
    return array_of(values)


def array_of(values: list[Any]) -> pa.Array:
    """`pa.array`, which alone would cut nanoseconds and infer no unsigned integer."""
    try:
        array = pa.array(values)
    except (OverflowError, pa.ArrowInvalid):
        wanted, leaves = pa.uint64(), values
        while (kinds := set(map(type, leaves)) - {type(None)}) == {list}:
            wanted, leaves = pa.list_(wanted), _items(leaves)
        if kinds != {int}:
            raise
        return pa.array(values, wanted)
    precise = _precise(array.type, values)
    return array if precise == array.type else pa.array(values, precise)


def _items(lists: list[Any]) -> list[Any]:
    return [item for items in lists if items is not None for item in items]


def _precise(type: pa.DataType, values: list[Any]) -> pa.DataType:
    """`type`, with units of time that are fine enough for these Python values."""
    if not may_overflow(type):
        return type
    if pa.types.is_map(type):
        pairs = _items(values)
        keys = _precise(type.key_type, [key for key, _ in pairs])
        return pa.map_(keys, _precise(type.item_type, [item for _, item in pairs]))
    if is_list(type):
        return pa.list_(_precise(type.value_type, _items(values)))
    if pa.types.is_struct(type):
        members = {x.name: [row.get(x.name) for row in values if row] for x in type}
        return pa.struct([x.with_type(_precise(x.type, members[x.name])) for x in type])
    is_stamp = pa.types.is_timestamp(type)
    if not (is_stamp or pa.types.is_duration(type)) or type.unit == "ns":
        return type
    attribute = "nanosecond" if is_stamp else "nanoseconds"  # of pandas' Timestamp and Timedelta
    unit = "ns" if any(getattr(value, attribute, 0) > 0 for value in values) else "us"
    return pa.timestamp(unit, type.tz) if is_stamp else pa.duration(unit)


def integer_range(array: pa.Array) -> tuple[int, int]:
    """The least and the greatest of 0 and the integers in a column, or in its nested lists."""
    while is_list(array.type) and not pa.types.is_map(array.type):
        array = array.flatten()
    if not pa.types.is_integer(array.type):
        return 0, 0
    ends = pc.min_max(array).as_py()
    return min(ends["min"] or 0, 0), max(ends["max"] or 0, 0)


def unsigned(type: pa.DataType) -> pa.DataType | None:
    """Integers, or nested lists of them, as uint64. Other types have no such form."""
    if is_list(type):
        inner = unsigned(type.value_type)
        return None if inner is None else pa.list_(inner)
    return pa.uint64() if pa.types.is_integer(type) else None


def infer(values: list[Any]) -> pa.DataType | None:
    """The type for Python values, or None if they are better stored as JSON.

    In a struct each dict comes back with the keys of all the others. So dicts are structs only
    if JSON cannot hold them, and they are all alike.
    """
    found = from_values(values).type
    if holds(found, pa.StructType) and (is_json(found) or exactly(values, found) is None):
        return None
    return found


def exactly(values: list[Any], type: pa.DataType) -> pa.Array | None:
    """Python values as an array of a type, if they come back from it as they are."""
    with contextlib.suppress(*NOT_ARROW, KeyError, RuntimeError):
        array = pa.array(values, type)
        back = array.to_pylist()
        if back == values or repr(back) == repr(values):  # NaN is not equal to itself
            return array
    return None


def has_surrogate(value: Any) -> bool:
    """Whether a text, or one in nested lists, has half of a surrogate pair."""
    if isinstance(value, list):
        return any(map(has_surrogate, value))
    try:
        return isinstance(value, str) and not value.isascii() and not value.encode()
    except UnicodeEncodeError:
        return True


def without_surrogates(values: list[Any]) -> list[Any]:
    return [value for value in values if not has_surrogate(value)]


def dump(schema: pa.Schema) -> str:
    return base64.b64encode(schema.serialize()).decode()


def load(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))
