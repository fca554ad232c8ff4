"""How much text the curation stages got and kept, from each input."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from shardpipe.arguments import format_bytes
from shardpipe.data.columns import Column, Indices, column_values
from shardpipe.data.origins import Origins
from shardpipe.printing import printable
from shardpipe.stored_names import stored_as

Volumes: TypeAlias = dict[str, dict[str, int]]
"""For each source, the four `_COLUMNS`. Bytes are those of the text, in UTF-8."""

_COLUMNS = ("documents_in", "documents_kept", "bytes_in", "bytes_kept")
_MOST_SOURCES = 100
_SHOWN_SOURCES = 10
_ALL_BELOW = "*"


def text_sizes(texts: Column) -> Indices:
    """The bytes of each value that is a string, and 0 for any other."""
    if (
        isinstance(texts, pa.Array)
        and len(texts)
        and texts.type in (pa.string(), pa.large_string())
    ):
        width, first = np.int32 if texts.type == pa.string() else np.int64, texts.offset
        offsets = np.frombuffer(texts.buffers()[1], width, first + len(texts) + 1)[first:]
        found: Indices = np.subtract(offsets[1:], offsets[:-1], dtype=np.int64)
        if texts.null_count:  # a null may still have bytes
            found[texts.is_null().to_numpy(zero_copy_only=False)] = 0
        return found
    strings = (x if isinstance(x, str) else "" for x in column_values(texts))
    sizes = [len(x) if x.isascii() else len(x.encode(errors="replace")) for x in strings]
    return np.array(sizes, np.int64)


@stored_as("TextSizes")
class TextSizes(NamedTuple):
    """The source and the bytes of each record of a block, for a driver that sees no records."""

    sources: tuple[str, ...]
    which: Indices
    sizes: Indices

    @classmethod
    def of(cls, origins: Origins, sizes: Indices) -> TextSizes:
        used, which = np.unique(origins.table[:, 0], return_inverse=True)
        sources = tuple(origins.places[at].source for at in used.tolist())
        return cls(sources, which.astype(np.min_scalar_type(len(used))), sizes)

    def volumes(self, kept: Indices, new_sizes: Indices | None = None) -> Volumes:
        """If the `kept` rows were edited, they have `new_sizes`."""
        kept_sizes = self.sizes[kept] if new_sizes is None else new_sizes
        totals = [
            np.bincount(which, weights, len(self.sources)).astype(np.int64).tolist()
            for which, weights in (
                (self.which, None),
                (self.which[kept], None),
                (self.which, self.sizes),
                (self.which[kept], kept_sizes),
            )
        ]
        volumes: Volumes = {}
        for source, *numbers in zip(self.sources, *totals, strict=True):
            _add(volumes, source, dict(zip(_COLUMNS, numbers, strict=True)))
        return volumes


def summed(*parts: Volumes) -> Volumes:
    """Past 100 sources they are counted by folder, as "crawl/*", so that a report stays small."""
    entries = [entry for part in parts for entry in part.items()]
    folded = (source.count("/") for source, _ in entries if source.endswith(_ALL_BELOW))
    depth = min(folded, default=None)
    while len(total := _by_folder(entries, depth)) > _MOST_SOURCES:
        depth = max(source.count("/") for source in total) if depth is None else depth - 1
    return total


def _by_folder(entries: list[tuple[str, dict[str, int]]], depth: int | None) -> Volumes:
    total: Volumes = {}
    for source, numbers in entries:
        if depth is not None and source.count("/") >= depth:
            source = "/".join([*source.split("/")[:depth], _ALL_BELOW])
        _add(total, source, numbers)
    return total


def _add(total: Volumes, source: str, numbers: Mapping[str, int]) -> None:
    earlier = total.get(source, {})
    total[source] = {name: earlier.get(name, 0) + numbers[name] for name in _COLUMNS}


def volume_lines(stages: Mapping[str, Volumes]) -> list[str]:
    """A line for each stage, and below it one for each of its largest sources."""
    lines = []
    for stage, volumes in stages.items():
        (total,) = _by_folder(list(volumes.items()), 0).values()
        lines.append(f"  {stage} kept {_in_words(total)}")
        largest = sorted(volumes, key=lambda source: -volumes[source]["bytes_in"])
        for source in sorted(largest[:_SHOWN_SOURCES]) if len(volumes) > 1 else ():
            lines.append(f"      {printable(source)}: {_in_words(volumes[source])}")
        if len(volumes) > _SHOWN_SOURCES:
            lines.append(f"      and {len(volumes) - _SHOWN_SOURCES} more, which --json lists")
    return lines


def _in_words(numbers: Mapping[str, int]) -> str:
    return (
        f"{numbers['documents_kept']:,} of {numbers['documents_in']:,} documents, "
        f"{format_bytes(numbers['bytes_kept'])} of {format_bytes(numbers['bytes_in'])}"
    )
