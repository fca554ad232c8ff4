"""Whether a position still has a meaning after some changes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from shardpipe.engine.identity.changes import Change
from shardpipe.engine.identity.graph import GraphIdentity
from shardpipe.engine.protocols.bundles import most_bundled
from shardpipe.engine.protocols.stage import GlobalStage, RecordStage, WindowStage
from shardpipe.errors import warn


class StoredPosition(NamedTuple):
    state: Any
    """The graph's state. None is the start."""
    is_within_block: bool = False
    """Some records after `state` were delivered too."""
    is_whole: bool = True
    """One consumer read all splits. Among several, a split more or less deals all anew."""


def obstacle(changes: Sequence[Change], identity: GraphIdentity, at: StoredPosition) -> str:
    """Why the run cannot go on from there; empty if it can."""
    if at.state is None and not at.is_within_block:
        return ""
    if reason := next((change.obstacle for change in changes if change.obstacle), ""):
        return reason
    files = [change.file for change in changes if change.file is not None]
    if not files:
        return ""
    read = _files_read(identity, at)
    if read is None:
        return (
            "files were added, removed or resized, and they are shuffled, mixed or dealt to "
            "several ranks, workers or lanes, so the position would point at other records"
        )
    for file in files:
        if file in read or (read and file.split("/") < read[-1].split("/")):
            return f"{file} is not after the position"
    return ""


def warn_if_edits_shift(
    changes: Sequence[Change], places: Iterable[StoredPosition], what: str, fix: str
) -> None:
    is_edited = any(change.is_edit and change.is_certain for change in changes)
    if is_edited and any(at.is_within_block or _counts_outputs(at.state) for at in places):
        warn(
            f"{what} goes on within a block of input, such as a row group, by counting what the "
            "stages made of it before the edit. If they now keep other records or make other "
            "numbers of tokens, up to a few blocks in each lane are skipped or repeated. "
            f"To avoid that, {fix}."
        )


def _counts_outputs(state: Any) -> bool:
    """Whether a window, at any depth, holds records that a resume must make again."""
    if isinstance(state, list):
        return any(map(_counts_outputs, state))
    if not isinstance(state, dict):
        return False
    return bool(state.get("used") or state.get("held")) or _counts_outputs([*state.values()])


def _files_read(identity: GraphIdentity, at: StoredPosition) -> list[str] | None:
    """The files that a position has touched, if a source is read in order and once."""
    if not at.is_whole or not all(_keeps_split_order(part) for _, part in identity.parts[1:]):
        return None
    source = identity.inputs[0].source
    splits = source.splits()
    # Any node above the source may have passed on a part of the next block.
    is_exact = not at.is_within_block and "portion" in at.state
    passed, steps = _reach(at.state, len(splits))
    is_bundled = any(source.split_bytes(split) is not None for split in splits)
    for _ in range(steps + (1 if is_exact else 2)):
        passed += most_bundled(passed) if is_bundled else 1
    names = [getattr(getattr(split, "file", split), "name", None) for split in splits[:passed]]
    return None if None in names else [str(name) for name in names]


def _keeps_split_order(part: Any) -> bool:
    if isinstance(part, WindowStage):
        return part.split_seed is None
    return isinstance(part, RecordStage | GlobalStage)


def _reach(state: Any, splits: int) -> tuple[int, int]:
    """How many splits the source is past, and how many steps from there the windows hold."""
    if not isinstance(state, dict):
        return 0, 0
    if state.get("ended"):
        return splits, 0
    passed, steps = _reach(state.get("feed") or state.get("input"), splits)
    return passed + state.get("portion", 0), steps + state.get("held", 0)
