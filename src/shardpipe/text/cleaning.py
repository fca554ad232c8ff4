"""The cleaning that text gets before it is tokenized."""

from __future__ import annotations

import pyarrow as pa

from shardpipe import _native
from shardpipe.text.native_texts import Texts, call_with_texts


def clean_texts(texts: Texts) -> pa.Array:
    """Clean each text, with the GIL released, into an Arrow `large_string` array.

    CRLF and CR become LF. Byte order marks, and control characters other than tab and newline,
    are dropped. Both ends are trimmed; inner whitespace stays, since it matters in code.
    """
    data, offsets = call_with_texts(_native.clean_texts, texts)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, buffers)
