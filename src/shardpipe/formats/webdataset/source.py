"""WebDataset tar files, read in order."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO

from shardpipe.data.block import BLOCK_BYTES, EMPTY, Block
from shardpipe.data.origins import Origins, Place
from shardpipe.data.report import DAMAGED
from shardpipe.engine.protocols.source import OriginLookup
from shardpipe.engine.protocols.stage import StageContext
from shardpipe.errors import NoInputError, Reject
from shardpipe.formats.lineage.shards import shard_lookups
from shardpipe.formats.webdataset.irregularities import Irregularities, Watcher
from shardpipe.formats.webdataset.layout import (
    COMPRESSED_SUFFIXES,
    Decoder,
    FieldSuffixes,
    Sample,
    watched_samples,
)
from shardpipe.formats.webdataset.tar import BLOCK, Archive, TarError
from shardpipe.storage.inputs import InputFile, some_of
from shardpipe.stored_names import stored_as
from shardpipe.streams.pipe import Pipe, from_source
from shardpipe.streams.sources.choosing import Paths, find_each, live_inputs
from shardpipe.streams.sources.decompression import MAGIC_BYTES, decompressed, is_compressed
from shardpipe.streams.sources.files import Chosen, FileFormat, FileSource, Piece

_MOST_PIECE_ROWS = 1024


def read_webdataset(paths: Paths, *, decode: bool = True, unpickle: bool = False) -> Pipe:
    """A dict for each sample of tar files, which may be compressed.

    Our own shards give back the records that were written. Other samples have `__key__` and a
    field for each file's suffix, such as `jpg` or `caption.txt`.

    Args:
        paths: a file, a folder, a glob or a list of them.
        decode: False gives every member as bytes. Otherwise text, class numbers, JSON and `.npy`
            are decoded, and anything else, such as an image, is bytes.
        unpickle: also load `.pyd`, `.pkl` and `.pth` members, which can run any code.
    """
    kind = WebDataset(Decoder(decode, unpickle))
    chosen = Chosen()
    for found in find_each(paths):
        tars = [file for file in found.files if file.name.lower().endswith(kind.suffixes)]
        if not tars and found.kind != "file":
            raise NoInputError(
                f"{found.name} has no file that ends in {', '.join(kind.suffixes)}. "
                f"It has {some_of([file.basename for file in found.files])}."
            )
        chosen.files |= dict.fromkeys(live_inputs(found, tars or found.files), kind)
        chosen.roots += found.roots or [file.name for file in tars or found.files]
        chosen.places += found.places
    return from_source(FileSource("read_webdataset", chosen))


@stored_as("WebDataset")
@dataclass(frozen=True)
class WebDataset(FileFormat):
    decoder: Decoder

    suffixes = (".tar", *COMPRESSED_SUFFIXES)

    def origin_lookups(self, files: Sequence[InputFile]) -> Mapping[str, OriginLookup]:
        return shard_lookups(files)

    def pieces(self, file: InputFile, split: None) -> Iterator[Piece]:
        waiting: list[Sample] = []
        suffixes, row, size, problem = None, 0, 0, None
        watcher = Watcher()
        try:
            with _open(file) as stream:
                archive = Archive(stream)
                for sample in watched_samples(archive, watcher, read=True):
                    if not row and not waiting:
                        suffixes = FieldSuffixes.from_comment(archive.comment)
                    waiting.append(sample)
                    size += sum(BLOCK + len(content) for content in sample.contents)
                    if size >= BLOCK_BYTES or len(waiting) == _MOST_PIECE_ROWS:
                        yield _Samples(file.name, row, waiting, suffixes, self.decoder)
                        waiting, row, size = [], row + len(waiting), 0
        except TarError as error:
            problem = Reject(DAMAGED, f"{error}, and the rest is lost. Copy it again.")
        except Reject as reject:
            problem = reject
        if waiting:
            yield _Samples(file.name, row, waiting, suffixes, self.decoder)
        if problem:
            raise problem
        if (irregularities := watcher.finish()).found:
            irregularities.warn(file.name)
            yield _Counted(irregularities)


@dataclass(frozen=True)
class _Counted(Piece):
    """No records; it puts an archive's irregularities into the report."""

    irregularities: Irregularities

    def load(self, context: StageContext) -> Block:
        for kind, (count, _) in self.irregularities.found.items():
            context.note(kind, count)
        return EMPTY


@dataclass(frozen=True, repr=False)
class _Samples(Piece):
    file: str
    first_row: int
    samples: list[Sample]
    suffixes: FieldSuffixes | None
    decoder: Decoder

    def __str__(self) -> str:
        return f"{self.file}, from sample {self.first_row}"

    @property
    def nbytes(self) -> int:
        return sum(len(content) for sample in self.samples for content in sample.contents)

    def load(self, context: StageContext) -> Block:
        place, records, rows = Place(self.file, "sample"), [], []
        for row, sample in enumerate(self.samples, self.first_row):
            try:
                records.append(self.decoder.record(sample, sample.contents, self.suffixes))
                rows.append(row)
            except ValueError as error:
                context.drop(Origins.at(place, [row]), "bad member", str(error))
        return Block(records, Origins.at(place, rows))


@contextlib.contextmanager
def _open(file: InputFile) -> Iterator[IO[bytes]]:
    if is_compressed(file.read(0, MAGIC_BYTES)):
        with contextlib.closing(decompressed(file)) as chunks:
            yield _Forward(chunks)  # type: ignore[misc]
    else:
        with file.open() as stream:
            yield stream


class _Forward:
    """Chunks as a file that seeks forward, and whose reads may be short."""

    def __init__(self, chunks: Generator[bytes, None, None]) -> None:
        self._chunks, self._chunk, self._position = chunks, io.BytesIO(), 0

    def read(self, size: int) -> bytes:
        if not (data := self._chunk.read(size)):
            self._chunk = io.BytesIO(next(self._chunks, b""))
            data = self._chunk.read(size)
        self._position += len(data)
        return data

    def seek(self, offset: int) -> None:
        while self._position < offset and self.read(offset - self._position):
            pass
