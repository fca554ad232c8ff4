"""Copies any readable dataset to any format that can hold it."""

from __future__ import annotations

import inspect
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import xxhash

import shardpipe as sp
from shardpipe.arguments import one_of
from shardpipe.formats.manifest import read_manifest
from shardpipe.recipes.convert_source import Part, read_parts
from shardpipe.storage.locate import PathLike, open_folder
from shardpipe.storage.urls import path_or_url

if TYPE_CHECKING:
    from typing_extensions import Unpack

SINKS = {
    "lmdb": "LMDBSink",
    "memmap": "MemmapSink",
    "zarr": "ZarrSink",
    "parquet": "ParquetSink",
    "webdataset": "WebDatasetSink",
    "tokens": "TokenSink",
    "nanogpt": "NanoGPTSink",
    "megatron": "MegatronSink",
}
_EXPORTS = ("nanogpt", "megatron")
_TOKEN_FORMATS = ("tokens", *_EXPORTS)
_MASK = "attention_mask"
_SAMPLED_ROWS = 256


def convert(
    source: PathLike | sp.Reader,
    target: PathLike,
    to: str,
    *,
    split: str | None = None,
    fields: Sequence[str] | None = None,
    source_options: Mapping[str, Any] | None = None,
    sink_options: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    **options: Unpack[sp.WriteOptions],
) -> sp.Report:
    """Store the rows of `source`, in order, in the format `to`.

    Args:
        source: what `sp.open`, `sp.read_webdataset` or `sp.read_files` reads, or a reader.
        to: "lmdb", "memmap", "zarr", "parquet", "webdataset", "tokens", "nanogpt" or "megatron".
        split: the split to read; it also names the output's, in a format that has splits. It may
            be left out for token shards that go to tokens, nanoGPT or Megatron: all are written.
        fields: the fields to keep; by default all.
        source_options: arguments of `sp.open` or `sp.read_files`, such as `shapes` or `encoding`.
        sink_options: arguments of the format's sink, such as `rows_per_shard`.
    """
    sink_class = getattr(sp, SINKS[one_of("to", to, SINKS)])
    accepted = inspect.signature(sink_class).parameters
    if unknown := [name for name in sink_options or () if name not in accepted]:
        raise sp.UsageError(f"{to} has no option {unknown[0]} (--{unknown[0].replace('_', '-')})")
    source = source if isinstance(source, sp.Reader) else path_or_url(source)
    fields = [fields] if isinstance(fields, str) else fields
    parts = read_parts(source, split, fields, dict(source_options or {}))
    if fields and to in _TOKEN_FORMATS and _loses_mask(parts[0], fields):
        fields = [*fields, _MASK]  # without it, padding would be stored as text
        parts = read_parts(source, split, fields, dict(source_options or {}))
    if split is not None and parts[0].split is None and "split" not in accepted:
        raise sp.UsageError(f"{source} has no splits. Leave the split out.")
    settings = {**_carried_over(to, parts[0], fields), **(sink_options or {})}
    options.setdefault("allow_empty", False)

    def sink_for(part: Part) -> sp.ManifestSink:
        named = {"split": split or part.split or "train"} if "split" in accepted else {}
        sink: sp.ManifestSink = sink_class(target, **named | settings, overwrite=overwrite)
        return sink

    if len(parts) == 1:
        return parts[0].pipe.write(sink_for(parts[0]), **options)
    if to in _EXPORTS:
        return _export([(part, sink_for(part)) for part in parts], options)
    if to == "tokens" and isinstance(parts[0].reader, sp.TokenReader):
        first, *rest = map(_labelled, parts)
        settings["split_field"] = "split"
        return first.concat(*rest).write(sink_for(parts[0]), **options)
    names = ", ".join(str(part.split) for part in parts)
    raise sp.UsageError(f"{source} has the splits {names}. Pick one with --split (split=).")


def _loses_mask(part: Part, fields: Sequence[str]) -> bool:
    return part.reader is not None and _MASK in part.reader.fields and _MASK not in fields


def _carried_over(to: str, part: Part, fields: Sequence[str] | None) -> dict[str, Any]:
    """The sink's arguments that keep what the source knows about itself."""
    if (reader := part.reader) is None:
        return {}
    if to in _TOKEN_FORMATS and "input_ids" not in reader.fields:
        raise sp.SchemaError(
            f"{to} holds token ids, but {reader.location} has no field input_ids, only "
            f"{list(reader.fields)}. Text becomes tokens with `shardpipe tokenize`."
        )
    if to == reader.format == "zarr" and not fields:
        return {"like": reader}
    if not fields and (left := list(getattr(reader, "other_arrays", ()))):
        message = f"the arrays {left} of {reader.location} are not rows, and are not copied"
        warnings.warn(message, sp.ShardpipeWarning, stacklevel=3)
    if to == "tokens" and isinstance(reader, sp.TokenReader):
        stored = reader.manifest.settings if reader.manifest else {}
        kept = {name: x for name, x in stored.items() if name in ("level", "length", "pad_id")}
        layout = reader.layout if kept or reader.layout != "padded" else "documents"
        return {"tokenizer": reader.tokenizer, "dtype": reader.dtype, "layout": layout, **kept}
    if to in ("lmdb", "memmap"):
        return {"ragged": [name for name in _ragged(reader) if name in (fields or [name])]}
    return {}


def _ragged(reader: sp.Reader) -> list[str]:
    names = [name for name, x in reader.fields.items() if x.kind == "array" and x.shape is None]
    if reader.manifest is not None or not names:
        return names
    # Other tools' lists have no stated length, and embeddings all have the same.
    rows = reader.__getitems__(range(min(len(reader), _SAMPLED_ROWS)))
    return [name for name in names if len({sp.Field.of(row[name]) for row in rows}) > 1]


def _labelled(part: Part) -> sp.Pipe:
    split = part.split
    return part.pipe.map_batches(
        lambda columns: {**columns, "split": [split] * len(columns["input_ids"])}, format="columns"
    )


def _export(jobs: Sequence[tuple[Part, sp.ManifestSink]], options: sp.WriteOptions) -> sp.Report:
    """Write each split in turn. One that an interrupted run has finished is kept."""
    reports = []
    for part, sink in jobs:
        try:
            reports.append(part.pipe.write(sink, **options))
        except sp.OutputExistsError:
            if sink is jobs[-1][1] or (report := _finished_earlier(part, sink)) is None:
                raise
            reports.append(report)
        options["allow_empty"] = True  # a small dataset may have no validation rows
    return replace(
        reports[-1],
        written=sum(report.written for report in reports),
        stages=[stage for report in reports for stage in report.stages],
        notes=dict(sum((Counter(report.notes) for report in reports), Counter())),
        seconds=sum(report.seconds for report in reports),
        resumed_at=sum(report.resumed_at for report in reports),
    )


def _finished_earlier(part: Part, sink: sp.ManifestSink) -> sp.Report | None:
    """The report of the split that is in the output, if it holds exactly the source's ids."""
    manifest, encoder = read_manifest(open_folder(sink.path), sink.manifest_name), sink.encoder()
    if manifest is None or encoder is None or manifest.format != sink.format:
        return None
    hasher, dtype = xxhash.xxh3_64(), manifest.fields["input_ids"].dtype
    for record in part.pipe.through(encoder).shard(0, 1):
        hasher.update(record["input_ids"].numpy().astype(dtype).data)
    if hasher.hexdigest() != manifest.files[f"{sink.part}.bin"]["xxh3"]:
        return None
    return replace(sp.Report.from_counts(manifest.report), resumed_at=manifest.rows)
