"""Row groups of long texts in Snappy pages, which Rust decodes faster than Arrow does."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import pyarrow as pa

from shardpipe import _native, limits
from shardpipe.lazy_arrow import pq
from shardpipe.streams.sources.arrow import string_array

_LEAST_ROW_BYTES = 100
_MOST_STORED_SHARE = 0.8  # Arrow is faster on pages that hardly shrank
_MOST_GROUP_BYTES = 32 * 2**20  # it is decoded whole, where Arrow would go page by page


def document_blocks(
    source: pa.NativeFile,
    chunks: Sequence[pq.ColumnChunkMetaData],
    schema: pa.Schema,
    rows: int,
    block_rows: int,
) -> Iterator[pa.RecordBatch] | None:
    """The batches that Arrow would give, or None if the chunks are of another kind or damaged."""
    size = sum(chunk.total_uncompressed_size for chunk in chunks)
    if not (
        _LEAST_ROW_BYTES * rows <= size <= _MOST_GROUP_BYTES
        and sum(chunk.total_compressed_size for chunk in chunks) <= _MOST_STORED_SHARE * size
        and len(chunks) == len(schema)
        and all(field.type in (pa.string(), pa.large_string()) for field in schema)
        and all((chunk.compression, chunk.num_values) == ("SNAPPY", rows) for chunk in chunks)
    ):
        return None
    columns = []
    for field, chunk in zip(schema, chunks, strict=True):
        # Repeats may double the texts. With more, Arrow's decoding has to be watched.
        most = min(2 * chunk.total_uncompressed_size, limits.DECODED_BYTES // len(chunks))
        start = chunk.dictionary_page_offset or chunk.data_page_offset
        if start < 0 or not 0 < chunk.total_compressed_size < min(most, source.size() - start):
            return None
        stored = source.read_at(chunk.total_compressed_size, start)
        if (texts := _native.ParquetTexts.decode(stored, rows, field.nullable, most)) is None:
            return None
        columns.append(texts)
    return (
        pa.RecordBatch.from_arrays(
            [string_array(*x.strings(first, block_rows)) for x in columns], schema=schema
        )
        for first in range(0, rows, block_rows)
    )
