"""What `tokenize --keep` does before the text is chosen."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import shardpipe as sp
from shardpipe.data.columns import column_values
from shardpipe.data.dotted import MISSING, arrow_member, field_of, value_at
from shardpipe.engine.identity.graph import sources_of
from shardpipe.errors import warn
from shardpipe.formats.corpus import TextParquet
from shardpipe.streams.sources.files import FileSource

_SEARCHED_RECORDS = 1000


def with_kept_fields(records: sp.Pipe, names: tuple[str, ...], layout: str) -> sp.Pipe:
    """The records, which all have these fields. A name that looks misspelt is refused."""
    if not names:
        return records
    if layout == "packed":
        raise sp.UsageError(
            "--keep cannot store a document's fields with packed rows, which hold parts of many. "
            "Use --layout documents --max-length 0, and read sp.open(OUT).windows(LENGTH)."
        )
    if "text" in names:
        raise sp.UsageError(
            "--keep cannot store text. The stored tokenizer decodes it from the ids."
        )
    _warn_of_unread_columns(records, names)
    with warnings.catch_warnings():
        # The conversion reports bad records itself, and in an append these may be of old inputs.
        warnings.filterwarnings("ignore", "bad records: ", sp.ShardpipeWarning)
        first = records.head(_SEARCHED_RECORDS)
    for name in names if first else ():
        if all(value_at(record, name) is MISSING for record in first):
            found = {key: None for x in first if isinstance(x, Mapping) for key in x}
            raise sp.UsageError(
                f"--keep names {name!r}, which none of the first {len(first):,} records has. The "
                f"fields that were read are {list(found)!s:.500}; of a Parquet file, those are "
                "only the ones in use. Check the spelling, or put an input that has it first."
            )
    return records.through(_AbsentAsNone(names))


def warn_of_absent_fields(report: sp.Report, names: tuple[str, ...]) -> None:
    """In an append, the records that were searched for a name may all be old ones."""
    read = next((x.rows_in for x in report.stages if x.name == _AbsentAsNone.name), 0)
    for name in names if read else ():
        if report.notes.get(_absent(name)) == read:
            warn(
                f"--keep names {name!r}, which none of the {read:,} records of this run has, so "
                f"their rows in {report.output} store None. New inputs may name it otherwise."
            )


def _absent(name: str) -> str:
    return f"absent values of {name!r} stored as None"


def _warn_of_unread_columns(records: sp.Pipe, names: tuple[str, ...]) -> None:
    """A column that `read_corpus` skipped looks like a field that the documents lack."""
    files = [source for source in sources_of(records.graph) if isinstance(source, FileSource)]
    for kind in (kind for x in files for kind in x.options if isinstance(kind, TextParquet)):
        read = {name.partition(".")[0] for name in (*kind.keep, kind.field or "text")}
        if unread := [name for name in names if name.partition(".")[0] not in read]:
            warn(
                f"keep names {unread}, but read_corpus skips the Parquet columns that give no "
                f"text, so those would be stored as None. Pass it keep={list(names)} too."
            )
            return


@dataclass(frozen=True)
class _AbsentAsNone(sp.RecordStage):
    fields: tuple[str, ...]

    name = "keep"
    one_to_one = True

    def apply(self, block: sp.Block, context: sp.StageContext) -> Iterator[sp.Block]:
        data = block.data
        if isinstance(data, list):
            yield sp.Block([self._filled(record, context) for record in data], block.origins)
            return
        for name in self.fields:
            if (field := field_of(name, data)) is None:
                context.note(_absent(name), len(block))
                data = data | {name: [None] * len(block)}
            elif field != name and arrow_member(data[field], name[len(field) + 1 :]) is None:
                members = [value_at({field: x}, name) for x in column_values(data[field])]
                context.note(_absent(name), sum(x is MISSING for x in members))
                data = data | {name: [None if x is MISSING else x for x in members]}
        yield sp.Block(data, block.origins)

    def _filled(self, record: Any, context: sp.StageContext) -> Any:
        absent = [name for name in self.fields if value_at(record, name) is MISSING]
        if not absent or not isinstance(record, Mapping):
            return record
        for name in absent:
            context.note(_absent(name))
        return {**record, **dict.fromkeys(absent)}
