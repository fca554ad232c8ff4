"""Hands Python strings and Arrow arrays to the Rust code, without a copy where possible."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardpipe.errors import InputError, UsageError

if TYPE_CHECKING:
    import pyarrow as pa

Texts: TypeAlias = "Iterable[str] | pa.Array | pa.ChunkedArray"
ArrowChunk: TypeAlias = tuple[NDArray[np.uint8], NDArray[np.int64]]
NativeTexts: TypeAlias = tuple[list[str], list[ArrowChunk]]
T = TypeVar("T")


def call_with_texts(function: Callable[[NativeTexts], T], texts: Texts) -> T:
    """Call a Rust function on `texts`. An unusable text is an `InputError` with its position."""
    # Texts cannot be Arrow unless it is imported, and importing it is slow.
    arrow = sys.modules.get("pyarrow")
    if arrow is not None and isinstance(texts, (arrow.Array, arrow.ChunkedArray)):
        native: NativeTexts = ([], _arrow_chunks(texts))
    elif isinstance(texts, (str, bytes)) or not isinstance(texts, Iterable):
        raise UsageError(
            f"expected a sequence of texts, got one {type(texts).__name__}. Pass [text]."
        )
    else:
        native = (list(texts), [])
    try:
        return function(native)
    except (TypeError, UnicodeEncodeError):
        _check_strings(native[0])
        raise
    except ValueError as error:
        raise InputError(str(error)) from None


def _check_strings(texts: list[Any]) -> None:
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            found = "null" if text is None else f"of type {type(text).__name__}"
            raise InputError(f"text {index} is {found}, not a str. Drop or convert it.") from None
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"text {index} has the lone surrogate {text[error.start]!a} at character "
                f"{error.start}, which is not valid Unicode. Drop the text, or repair it with "
                "text.encode('utf-8', 'replace').decode()."
            ) from None


def _arrow_chunks(texts: pa.Array | pa.ChunkedArray) -> list[ArrowChunk]:
    import pyarrow as pa

    if texts.null_count:
        index = texts.is_null().to_pylist().index(True)
        raise InputError(f"text {index} is null, not a str. Drop it, or use fill_null('').")
    if not len(texts):
        return []
    value_type = texts.type.value_type if pa.types.is_dictionary(texts.type) else texts.type
    if str(value_type) not in ("string", "large_string", "string_view"):
        raise InputError(f"expected an Arrow array of strings, got one of {texts.type}. Cast it.")
    if texts.type not in (pa.string(), pa.large_string()):
        return _arrow_chunks(texts.cast(pa.large_string()))
    width = np.int32 if texts.type == pa.string() else np.int64
    chunks = []
    for chunk in texts.chunks if isinstance(texts, pa.ChunkedArray) else [texts]:
        if len(chunk):
            _, offsets, data = chunk.buffers()
            own = np.frombuffer(offsets, width, chunk.offset + len(chunk) + 1)[chunk.offset :]
            chunks.append((np.frombuffer(data or b"", np.uint8), np.require(own, np.int64, "A")))
    return chunks
