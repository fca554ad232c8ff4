"""From the spans of characters that a model should learn, to its labels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipe.text.cleaning import clean_texts
from shardpipe.text.templates import Span

IGNORED = -100
"""The label of a token that is no target, which torch's cross entropy skips."""


def spans_after_cleaning(text: str, cleaned: str, spans: Sequence[Span]) -> list[Span]:
    """Where `spans` of `text` lie in its cleaned form. Those cleaned away are left out."""
    if text == cleaned:
        return list(spans)
    # The full stop keeps the end of each prefix from being trimmed.
    prefixes = clean_texts([f"{text[:edge]}." for span in spans for edge in span]).to_pylist()
    edges = [min(len(prefix) - 1, len(cleaned)) for prefix in prefixes]
    return [(start, end) for start, end in zip(edges[::2], edges[1::2], strict=True) if start < end]


def in_spans(starts: NDArray[Any], ends: NDArray[Any], spans: Sequence[Span]) -> NDArray[np.bool_]:
    """For each token, whether any of its characters is in a span."""
    inside = np.zeros(len(starts), bool)
    for start, end in spans:
        inside |= (ends > start) & (starts < end)
    return inside


def labels_of(ids: NDArray[Any], is_target: NDArray[np.bool_]) -> NDArray[Any]:
    """Each target's id, and `IGNORED` elsewhere, in a signed type that holds the ids."""
    labels = ids.astype(np.int32 if ids.itemsize < 4 else np.int64)
    labels[~is_target] = IGNORED
    return labels


def has_target(labels: NDArray[Any], offsets: NDArray[np.int64]) -> NDArray[np.bool_]:
    """For each row, whether it has a target past its first token, which nothing predicts."""
    targets = np.flatnonzero(labels != IGNORED)
    return np.searchsorted(targets, offsets[1:]) > np.searchsorted(targets, offsets[:-1] + 1)
