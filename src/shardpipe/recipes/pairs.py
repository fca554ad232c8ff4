"""The `pairs` recipe: a table of preference pairs and their `.npz` clips, to memmap files."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import shardpipe as sp
from shardpipe.engine.identity.version_1 import digest
from shardpipe.engine.protocols.inputs import FileGroup, MovableInputs
from shardpipe.recipes.pairs_cells import clip_id, metadata_entries
from shardpipe.recipes.pairs_clips import LoadClips, Pair, clip_path
from shardpipe.recipes.pairs_settings import PairSettings
from shardpipe.recipes.pairs_table import Row, file_version, open_table, read_rows
from shardpipe.storage.inputs import InputFile, LocalInput, RemoteInput
from shardpipe.storage.locate import PathLike, open_folder
from shardpipe.storage.remote import client as remote
from shardpipe.storage.remote.stores import Stat
from shardpipe.storage.urls import path_or_url

if TYPE_CHECKING:
    from typing_extensions import Unpack

_PAIRS_PER_SPLIT = 8


def pairs(
    table: PathLike,
    npz_dir: PathLike,
    out_dir: PathLike,
    *,
    split: str = "val",
    settings: PairSettings | None = None,
    overwrite: bool = False,
    append: bool = False,
    **options: Unpack[sp.WriteOptions],
) -> sp.Report:
    """Store rows 2k and 2k + 1 of `table` as the positive and the negative of a pair.

    A fault in either row or clip rejects both, so that even rows of the output are positives.
    `table` is Parquet, CSV, JSON Lines, or a pandas `.pkl`, which is unpickled and so can run code.
    """
    settings = settings or PairSettings()
    sink = sp.MemmapSink(out_dir, split, overwrite=overwrite, append=append)
    folder = open_folder(npz_dir := path_or_url(npz_dir))
    clips = folder.address
    if isinstance(clips, sp.Url):
        is_folder = clips.is_web or bool(folder.names())  # a web server need not list it
    else:
        is_folder = os.path.isdir(clips)
    if not is_folder:
        raise sp.NoInputError(f"there is no folder {npz_dir}. Name that of the clips.")
    options["allow_empty"] = False
    source = PairTable(open_table(path_or_url(table), settings), clips, settings)
    return sp.from_source(source).through(LoadClips(clips, settings)).write(sink, **options)


class _Refused(NamedTuple):
    origins: sp.Origins
    reject: sp.Reject


class PairTable(sp.Source):
    """A table as a record for each pair, so that nothing after it depends on a row's neighbour."""

    name = "pair_table"

    def __init__(self, table: sp.Source, clips: str, settings: PairSettings) -> None:
        self._table, self._clips, self._settings = table, clips, settings

    @cached_property
    def _pairs(self) -> list[Pair | _Refused]:
        rows = read_rows(self._table, self._settings)
        return [self._pair(*both) for both in itertools.zip_longest(rows[::2], rows[1::2])]

    def _pair(self, positive: Row, negative: Row | None) -> Pair | _Refused:
        if negative is None:
            return _Refused(positive.origins, sp.Reject("odd_row", "the last row has no partner"))
        origins = sp.Origins.concat([positive.origins, negative.origins])
        if lost := positive.lost or negative.lost:
            return _Refused(origins, lost)
        try:
            ids = clip_id(positive.id), clip_id(negative.id)
            keys = self._settings.prompt_key, self._settings.tags_key
            text, tags = metadata_entries(positive.metadata, keys)
            if not isinstance(text, str | None):
                raise sp.Reject("bad_metadata", f"its {keys[0]} is {text!r:.100}, not text")
        except sp.Reject as reject:
            return _Refused(origins, reject.with_traceback(None))
        return Pair(ids, text, tags, origins)

    def splits(self) -> list[list[Pair | _Refused]]:
        starts = range(0, len(self._pairs), _PAIRS_PER_SPLIT)
        return [self._pairs[start : start + _PAIRS_PER_SPLIT] for start in starts]

    @staticmethod
    def load(piece: list[Pair | _Refused], context: sp.StageContext) -> sp.Block:
        for entry in piece:
            if isinstance(entry, _Refused):
                context.drop(entry.origins, entry.reject.reason, entry.reject.detail)
        kept = [entry for entry in piece if isinstance(entry, Pair)]
        return sp.Block(kept, sp.Origins.concat([pair.origins.take(slice(1)) for pair in kept]))

    def _clip_names(self) -> Iterator[str]:
        suffixes = self._settings.semantic_suffix, self._settings.vae_suffix
        ids = (clip for pair in self._pairs if isinstance(pair, Pair) for clip in pair.ids)
        return (clip + suffix for clip in ids for suffix in suffixes)

    def movable_inputs(self) -> MovableInputs | None:
        table = self._table.movable_inputs()
        clips = FileGroup(str(self._clips), _present(self._clips, self._clip_names()))
        return table and replace(table, groups=[*table.groups, clips])

    def inputs(self) -> dict[str, str]:
        version = ""
        for found in _versions(self._clips, self._clip_names()):
            version = digest(version + found)
        return {**(self._table.inputs() or {}), str(self._clips): f"#{version}"}

    def paths(self) -> Sequence[str]:
        return [*self._table.paths(), self._clips]


def _versions(folder: str, names: Iterable[str]) -> Iterator[str]:
    if not isinstance(folder, sp.Url):
        return (file_version(clip_path(folder, name)) for name in names)
    return map(repr, _stats(folder, names))


def _stats(folder: sp.Url, names: Iterable[str]) -> Iterable[Stat | None]:
    if folder.is_web:
        return remote.each(remote.stat, map(folder.child, names))
    return map(remote.walk(folder).get, names)


def _present(folder: str, wanted: Iterable[str]) -> Iterator[InputFile]:
    names = list(dict.fromkeys(wanted))
    if isinstance(folder, sp.Url):
        found = zip(names, _stats(folder, names), strict=True)
        yield from (RemoteInput.at(folder.child(name), stat) for name, stat in found if stat)
    else:
        paths = (clip_path(folder, name) for name in names)
        yield from map(LocalInput, filter(os.path.isfile, paths))
