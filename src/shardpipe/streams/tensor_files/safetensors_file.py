"""Files in the safetensors format: loaded whole, or read as rows along their first axis."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

from shardpipe.data.block import BLOCK_BYTES, Block
from shardpipe.data.origins import Origins, Place
from shardpipe.data.report import DAMAGED
from shardpipe.engine.protocols.stage import StageContext
from shardpipe.errors import InputError, Reject
from shardpipe.extras import require
from shardpipe.lazy_torch import torch
from shardpipe.storage.inputs import InputFile
from shardpipe.storage.locate import open_folder
from shardpipe.stored_names import stored_as
from shardpipe.streams.sources.files import FileFormat, Piece, Unreadable
from shardpipe.streams.sources.zip_members import ZipMember

_require = functools.partial(require, extra="safetensors", purpose="a .safetensors file")


def read_safetensors(file: IO[bytes]) -> dict[str, torch.Tensor]:
    """The tensors of a file, sorted by name."""
    return dict(sorted(_require("safetensors.torch").load(file.read()).items()))


@stored_as("SafetensorRows")
@dataclass(frozen=True)
class SafetensorRows(FileFormat):
    """Each tensor is a field, and row i has the entry i of each."""

    suffixes = (".safetensors",)
    reads_out_of_order = True
    is_last_resort = True

    def splits(self, file: InputFile) -> Sequence[Piece]:
        try:
            with _open(file) as tensors:
                shapes = {name: tensors.get_slice(name).get_shape() for name in tensors.keys()}  # noqa: SIM118
        except Reject as reject:
            return [Unreadable.file(file, reject)]
        if len(lengths := {tuple(shape[:1]) for shape in shapes.values()}) > 1 or () in lengths:
            raise InputError(
                f"{file.name} is no table, since its tensors differ in length: {shapes!s:.200}. "
                "To read each file as one record, use sp.list_files(...).load_safetensors()."
            )
        rows = range(lengths.pop()[0] if lengths else 0)
        size = max(1, BLOCK_BYTES * len(rows) // file.size())
        return [_Slices(file, rows[start : start + size]) for start in rows[::size]]

    def pieces(self, file: InputFile, split: Piece) -> tuple[Piece]:
        return (split,)


@dataclass(frozen=True)
class _Slices(Piece):
    file: InputFile
    rows: range

    def load(self, context: StageContext) -> Block:
        rows = slice(self.rows.start, self.rows.stop)
        with _open(self.file) as tensors:
            columns = {x: tensors.get_slice(x)[rows].clone() for x in sorted(tensors.keys())}
        return Block(columns, Origins.at(Place(self.file.name), self.rows))


@contextlib.contextmanager
def _open(file: InputFile) -> Iterator[Any]:
    """The library needs a path, so a file that has none is copied into the cache."""
    library = _require("safetensors")
    if isinstance(file, ZipMember):
        path = file.folder.fetch(file.member)
    else:
        folder = open_folder(file.path)
        path = folder.fetch(folder.names()[0])
    try:
        with library.safe_open(path, "pt") as tensors:
            yield tensors
    except library.SafetensorError as error:
        raise Reject(DAMAGED, f"not valid safetensors ({error}). Copy the file again.") from None
