"""Neighbouring splits that are so small that they load as one block.

The engine's work on a block takes as long as decoding a photograph does. Where a bundle ends
follows from where it starts, so a run that resumes there makes the same ones.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from shardpipe.data.block import BLOCK_BYTES
from shardpipe.engine.protocols.consumer import SplitSlice
from shardpipe.engine.protocols.source import Source

_MOST_SPLITS = 64
_GROWTH = 8


class Bundle(NamedTuple):
    pieces: list[Any]


def most_bundled(first: int) -> int:
    """Bundles start small, so that a short input still spreads over all workers."""
    return max(1, min(first // _GROWTH, _MOST_SPLITS))


def bundle_at(
    source: Source, splits: Sequence[Any], slices: Sequence[SplitSlice], first: int
) -> Bundle | None:
    """The bundle that starts with a consumer's slice `first`, unless that split loads alone."""
    pieces, room = [], BLOCK_BYTES
    for each in slices[first : first + most_bundled(first)]:
        size = None if each.strides else source.split_bytes(splits[each.split])
        if size is None or (room := room - size) < 0:
            break
        pieces.append(splits[each.split])
    return Bundle(pieces) if len(pieces) > 1 else None
