"""Real files convert with no map: optional keys, late types, strays and metadata."""

import json
import random
import warnings
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import shardpipe as sp
from shardpipe.cli.main import main
from support.formats import FailingOnce, manifest_path
from support.skipping import needs_member_order
from support.zarr_groups import add_array, new_group

TABLES = ["lmdb", "memmap", "zarr", "parquet", "webdataset"]
SAMPLES = Path(__file__).parents[1] / "samples"
TAGGED_ROWS = [{"day": date(2024, 5, 1), "image": {"bytes": b"\xff", "path": None}}]


def plain(rows):
    return [{k: x.tolist() if torch.is_tensor(x) else x for k, x in row.items()} for row in rows]


def jsonl_files(folder, *files):
    """Each file is a block of its own."""
    folder.mkdir()
    for number, rows in enumerate(files):
        (folder / f"{number}.jsonl").write_text("".join(json.dumps(x) + "\n" for x in rows))
    return folder


def padded(rows):
    names = {name: None for row in rows for name in row}
    return [names | row for row in rows]


JSON_VALUES = [
    lambda r: r.choice(["", "é", "007"]),
    lambda r: r.randrange(-5, 5),
    lambda r: r.choice([1, 2.5]),
    lambda r: r.choice([2**62 + 1, 0.5, 2**70]),
    lambda r: r.random() < 0.5,
    lambda r: ["a"] * r.randrange(3),
    lambda r: [r.choice([1, 0.5]) for _ in range(r.randrange(3))],
    lambda r: {key: r.choice([1, "x", None]) for key in r.sample("ab$", r.randrange(3))},
    lambda r: None,
]


@pytest.mark.filterwarnings("ignore::shardpipe.ShardpipeWarning")
@pytest.mark.parametrize("seed", range(8))
def test_generated_json_comes_back_as_written(seed, tmp_path):
    r = random.Random(seed)
    makers, files = {name: r.choice(JSON_VALUES) for name in "abcde"}, []
    for _ in range(3):
        makers[r.choice("abcdef")] = r.choice(JSON_VALUES)
        rows = [{x: make(r) for x, make in makers.items() if r.random() < 0.9} for _ in range(3)]
        files.append([{"id": "x", **row} for row in rows])
    source = jsonl_files(tmp_path / "in", *files)
    for to in TABLES:
        assert not sp.convert(source, tmp_path / to, to, workers=seed % 3).rejected
        assert plain(sp.open(tmp_path / to)) == padded([x for rows in files for x in rows]), to


ARROW_VALUES = {
    pa.int8(): [1, -2],
    pa.uint64(): [2**64 - 1, 0],
    pa.float32(): [0.5, 2.0],
    pa.string(): ["a", ""],
    pa.binary(): [b"\xff", b""],
    pa.date32(): [date(1, 1, 1), date(2024, 2, 29)],
    pa.time64("us"): [time(1, 2, 3, 4)],
    pa.duration("ms"): [timedelta(-1, 2)],
    pa.timestamp("ns"): [datetime(2024, 1, 1, 1, 1, 1, 5)],
    pa.timestamp("us", "Europe/Paris"): [datetime(2024, 7, 1, tzinfo=timezone.utc)],
    pa.decimal128(20, 3): [Decimal("1.100"), Decimal("-12345678901234567.001")],
}


def arrow_column(r, depth=2):
    """A type, and a function that draws its values."""
    nesting = r.choice(["list", "struct", None, None]) if depth else None
    if nesting is None:
        type, values = r.choice(list(ARROW_VALUES.items()))
        return type, lambda nulls: r.choice(values + [None] * nulls)
    inner, draw = arrow_column(r, depth - 1)
    if nesting == "list":
        return pa.list_(inner), lambda nulls: [draw(nulls) for _ in range(r.randrange(3))]
    return pa.struct({"x": inner}), lambda nulls: r.choice([{"x": draw(nulls)}] + [None] * nulls)


@pytest.mark.parametrize("seed", range(8))
def test_generated_parquet_comes_back_as_written(seed, tmp_path):
    r, rows = random.Random(seed), []
    columns = {name: arrow_column(r) for name in "abcde"}
    (tmp_path / "in").mkdir()
    for nulls in range(2):
        data = {x: pa.array([draw(nulls) for _ in range(4)], t) for x, (t, draw) in columns.items()}
        table = pa.table({"id": ["x"] * 4, **data})
        pq.write_table(table, tmp_path / "in" / f"{nulls}.parquet")
        rows += table.to_pylist()
    lists = [name for name, (type, _) in columns.items() if pa.types.is_list(type)]
    for to in TABLES:
        options = {"as_json": lists} if to == "zarr" else {}
        sp.convert(tmp_path / "in", tmp_path / to, to, sink_options=options)
        assert plain(sp.open(tmp_path / to)) == rows, to
    sp.read_parquet(tmp_path / "in").write(sp.ParquetSink(tmp_path / "streamed"), scan=True)
    sp.read_parquet(tmp_path / "in").write(sp.LMDBSink(tmp_path / "lmdb-streamed"), scan=True)
    assert pq.read_table(tmp_path / "streamed").to_pylist() == rows
    assert plain(sp.open(tmp_path / "lmdb-streamed")) == rows


@pytest.mark.parametrize("to", ["lmdb", "parquet"])
@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("bad", [{"text": 1984}, {"text": "\ud83d"}, {"n": 2**70}, None])
def test_a_lone_bad_value_is_a_reject_with_its_line(to, is_late, bad, tmp_path):
    good = [{"text": f'"{row}"', "n": row} for row in range(12)]
    odd = [bad and good[0] | bad]
    source = jsonl_files(tmp_path / "in", *([good, odd] if is_late else [odd + good]))
    report = sp.convert(source, tmp_path / "out", to)
    assert (report.read, report.written) == (13, 12)
    (reject,) = map(json.loads, Path(report.rejects_file).read_text().splitlines())
    assert f"{int(is_late)}.jsonl" in str(reject) and reject["line"] == 1
    assert sp.open(tmp_path / "out").fields["text"] == sp.Field("text")
    assert plain(sp.open(tmp_path / "out")) == good


def test_a_nested_surrogate_is_a_reject_only_where_it_cannot_be_stored(tmp_path):
    source = jsonl_files(tmp_path / "in", [{"tags": ["a"]}, {"tags": ["b", "\ud83d"]}])
    for to, written in {"parquet": 1, "jsonl": 1, "lmdb": 2}.items():
        assert sp.convert(source, tmp_path / to, to).written == written
    assert pq.read_table(tmp_path / "parquet").to_pylist() == [{"tags": ["a"]}]


def test_flags_keep_strays_and_choose_optional_fields(tmp_path, capsys):
    rows = [{"title": "a"}] * 12 + [{"title": 1984, "late": "x", "other": 1}]
    command = [
        "convert",
        str(jsonl_files(tmp_path / "in", rows)),
        str(tmp_path / "out"),
        "--to=zarr",
    ]
    assert main([*command, "--fields=title,lat"]) == 1
    assert "no field 'lat'" in capsys.readouterr().err
    assert main([*command, "--fields=title,late", "--as-json=title", "--scan"]) == 0
    assert list(sp.open(tmp_path / "out"))[11:] == padded([rows[0], {"title": 1984, "late": "x"}])


def test_write_names_the_option_and_a_scanned_run_resumes(tmp_path):
    rows = [{"n": 1}] * 4 + [{"n": 2.5, "late": "x"}, {"n": 3}]
    source = sp.from_iterable(rows)
    with pytest.raises(sp.SchemaError, match=r"row 4.*scan=True"):
        source.write(sp.LMDBSink(tmp_path / "out"))
    options = {"scan": True, "workers": 0, "commit_interval": 0}
    with pytest.raises(sp.StageError):
        source.map(FailingOnce(len(rows) + 3)).write(sp.LMDBSink(tmp_path / "out"), **options)
    resumed = source.map(FailingOnce()).write(sp.LMDBSink(tmp_path / "out"), **options)
    assert resumed.resumed_at == 3
    assert resumed == source.map(FailingOnce()).write(sp.LMDBSink(tmp_path / "whole"), scan="auto")
    assert plain(sp.open(tmp_path / "out")) == plain(sp.open(tmp_path / "whole")) == padded(rows)


def test_structs_and_maps_survive_a_map(tmp_path):
    tags = pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8()))
    pq.write_table(pa.table({"meta": [{"url": "u"}], "tags": tags}), tmp_path / "in.parquet")
    sp.read_parquet(tmp_path / "in.parquet").map(dict).write(sp.ParquetSink(tmp_path / "out"))
    assert pq.read_table(tmp_path / "out") == pq.read_table(tmp_path / "in.parquet")


def test_a_column_of_json_text_stays_one(tmp_path):
    sp.from_iterable([{"meta": {"url": "u"}}]).write(sp.ParquetSink(tmp_path / "a"))
    sp.read_parquet(tmp_path / "a").filter(bool).write(sp.ParquetSink(tmp_path / "b"))
    assert list(sp.open(tmp_path / "b")) == [{"meta": {"url": "u"}}]


@pytest.mark.parametrize("way", ["convert", "map", "lmdb", "dataset", "stream"])
def test_datasets_loads_the_output_with_its_features(way, tmp_path):
    import datasets

    features = datasets.Features(
        image=datasets.Image(),
        label=datasets.ClassLabel(names=["cat", "dog"]),
        grid=datasets.Array2D((1, 2), "float32"),
    )
    rows = [{"image": {"bytes": b"\xff", "path": "a.jpg"}, "label": 1, "grid": [[1.0, 2.0]]}]
    source, out, cache = tmp_path / "in.parquet", tmp_path / "out", str(tmp_path / "cache")
    stored = datasets.Dataset.from_list(rows).data.table.cast(features.arrow_schema)
    pq.write_table(stored, source)
    if way == "lmdb":
        sp.convert(source, source := tmp_path / "lmdb", "lmdb")
    if way in ("convert", "lmdb"):
        sp.convert(source, out, "parquet")
    elif way == "map":
        sp.read_parquet(source).map(dict).write(sp.ParquetSink(out))
    else:
        options = {"data_files": str(source), "cache_dir": cache, "streaming": way == "stream"}
        sp.read_huggingface("parquet", **options).write(sp.ParquetSink(out))
    assert datasets.load_dataset(str(out), split="train", cache_dir=cache).features == features
    assert plain(sp.open(out)) == rows


def test_files_that_disagree_on_a_meaning_lose_it_with_a_warning(tmp_path):
    for unit in "ab":
        schema = pa.schema([pa.field("x", pa.int64(), metadata={"unit": unit})])
        pq.write_table(pa.table({"x": [1]}, schema), tmp_path / f"{unit}.parquet")
    sp.convert(tmp_path / "a.parquet", tmp_path / "one", "parquet")
    assert pq.read_table(tmp_path / "one").field("x").metadata[b"unit"] == b"a"
    with pytest.warns(sp.ShardpipeWarning, match="differ in their metadata"):
        sp.convert(tmp_path / "?.parquet", tmp_path / "both", "parquet")
    assert b"unit" not in (pq.read_table(tmp_path / "both").field("x").metadata or {})


def test_a_null_fill_value_stays_null_and_index_array_is_a_flag(tmp_path):
    root = new_group(tmp_path / "in")
    add_array(root, "label", np.array([0, 1, 0]), fill_value=None)
    add_array(root, "ends", np.array([3]))
    paths = [str(tmp_path / "in"), str(tmp_path / "out")]
    assert main(["convert", *paths, "--to=zarr", "--index_array=label"]) == 0
    assert json.loads((tmp_path / "out/label/.zarray").read_text())["fill_value"] is None


def test_only_a_tagged_field_needs_version_2(tmp_path):
    assert list(sp.open(SAMPLES / "manifest-v2", verify=True)) == TAGGED_ROWS
    for version, rows in {1: [{"a": {"b": 1}}], 2: TAGGED_ROWS}.items():
        sp.from_iterable(rows).write(sp.MemmapSink(out := tmp_path / str(version)))
        assert json.loads(manifest_path(out).read_text())["version"] == version


def times_table(nanoseconds):
    stamp, span = pa.timestamp("ns", "Europe/Paris"), pa.duration("ns")
    stamps = [1_700_000_000 * 10**9 + x for x in nanoseconds]
    old = datetime(1, 1, 1)
    event = pa.struct({"at": stamp, "spans": pa.list_(span), "old": pa.timestamp("us")})
    columns = {
        "stamp": pa.array(stamps, stamp),
        "span": pa.array(nanoseconds, span),
        "stamps": pa.array([[x, None] for x in stamps], pa.list_(stamp)),
        "event": pa.array([{"at": x, "spans": [x], "old": old} for x in stamps], event),
    }
    return pa.table(columns)


@pytest.mark.parametrize("to", ["lmdb", "jsonl"])
@needs_member_order
def test_nanoseconds_come_back_to_parquet(to, tmp_path):
    table = times_table([0, 1500, -1, 123_456_789])
    pq.write_table(table, tmp_path / "in.parquet")
    sp.convert(tmp_path / "in.parquet", tmp_path / to, to)
    sp.convert(tmp_path / to, tmp_path / "out", "parquet")
    assert pq.read_table(tmp_path / "out") == table


@pytest.mark.parametrize(
    "name", ["stamp", "span", "stamps", pytest.param("event", marks=needs_member_order)]
)
def test_late_nanoseconds_need_a_scan_and_are_not_cut(name, tmp_path):
    table = times_table([1000] * 4 + [1500]).select([name])
    source = sp.from_iterable(table.to_pylist())
    with pytest.raises(sp.SchemaError, match=r"row 4.*scan=True"):
        source.write(sp.ParquetSink(tmp_path / "out"))
    source.write(sp.ParquetSink(tmp_path / "out"), scan="auto")
    assert pq.read_table(tmp_path / "out") == table


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("nest", [lambda x: x, lambda x: [x, 1]])
def test_unsigned_hashes_are_uint64(is_late, nest, tmp_path, recwarn):
    small, large = [{"h": nest(x)} for x in range(12)], [{"h": nest(2**63 + 5)}, {"h": None}]
    source = jsonl_files(tmp_path / "in", *([small, large] if is_late else [large + small]))
    rows = small + large if is_late else large + small
    for to in TABLES:
        assert not sp.convert(source, tmp_path / to, to).rejected
        assert plain(sp.open(tmp_path / to)) == rows, to
    table = pq.read_table(tmp_path / "parquet")
    assert table.schema.types[0] in (pa.uint64(), pa.list_(pa.uint64()))
    assert table.to_pylist() == rows
    assert not [x for x in recwarn if x.category is sp.ShardpipeWarning]


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize(
    "values",
    [
        [-1, 2**63],
        [2**63, 0.5],
        [[2**63], [-1]],
        [[0.5], [2**63]],
        [2**70, 2**71],
        [None, 2**70],
        [[1], ["a"]],
        [None, {"a": 1}],
    ],
)
def test_any_column_that_becomes_json_text_is_warned_of(values, is_late, tmp_path):
    rows = [{"x": value} for value in values]
    source = jsonl_files(tmp_path / "in", *([rows[:1], rows[1:]] if is_late else [rows]))
    with pytest.warns(sp.ShardpipeWarning, match="'x'.*JSON text.*--as-json x"):
        sp.convert(source, tmp_path / "out", "parquet")
    assert list(sp.open(tmp_path / "out")) == rows
    with warnings.catch_warnings():
        warnings.simplefilter("error", sp.ShardpipeWarning)
        sp.convert(source, tmp_path / "asked", "parquet", sink_options={"as_json": ["x"]})
        sp.convert(tmp_path / "out", tmp_path / "copy", "parquet")


def rejects_of(report):
    return [json.loads(line) for line in Path(report.rejects_file).read_text().splitlines()]


@pytest.mark.parametrize(
    "column",
    [
        pa.array([0, 2**30, 1], pa.date32()),
        pa.array([0, 2**62, 1], pa.timestamp("us")),
        pa.array([[0], [1, 2**62], []], pa.list_(pa.duration("s"))),
        pa.array([0, 1500, 1000], pa.time64("ns")),
    ],
    ids=lambda column: str(column.type),
)
def test_a_time_beyond_python_is_a_reject_except_in_parquet(column, tmp_path):
    table, source = pa.table({"id": ["a", "b", "c"], "x": column}), tmp_path / "in.parquet"
    pq.write_table(table, source)
    for to in ["lmdb", "memmap", "zarr", "webdataset", "jsonl"]:
        (reject,) = rejects_of(sp.convert(source, tmp_path / to, to))
        assert reject["reason"] == "out of range" and reject["row"] == 1, to
        assert list(sp.open(tmp_path / to)) == table.take([0, 2]).to_pylist()
    assert not sp.convert(source, tmp_path / "parquet", "parquet").rejected
    assert pq.read_table(tmp_path / "parquet") == table


@pytest.mark.parametrize("scan", [False, True])
@pytest.mark.parametrize("at", [0, 30])
@pytest.mark.parametrize("sink", [sp.LMDBSink, sp.ParquetSink])
def test_a_lone_record_that_is_no_dict_is_a_reject(sink, at, scan, tmp_path):
    rows = [{"text": str(row)} for row in range(30)]
    source = sp.read_jsonl(jsonl_files(tmp_path / "in", [*rows[:at], ["a list"], *rows[at:]]))
    (reject,) = rejects_of(source.write(sink(tmp_path / "out"), scan=scan))
    assert (reject["reason"], reject["line"]) == ("not a dict", at + 1)
    assert list(sp.open(tmp_path / "out")) == rows


@pytest.mark.parametrize("decodes", [False, True])
@pytest.mark.parametrize("way", ["convert", "lmdb", "dataset", "stream"])
def test_audio_stays_encoded_and_keeps_its_feature(way, decodes, tmp_path):
    import datasets

    features = datasets.Features(audio=datasets.Audio(sampling_rate=8000, decode=decodes))
    (file := tmp_path / "b.wav").write_bytes(b"RIFF\xfe")
    rows = [{"audio": {"bytes": b"RIFF\xff", "path": "a.wav"}}, {"audio": None}]
    given = [*rows, {"audio": {"bytes": None, "path": str(file)}}]
    source, out, cache = tmp_path / "in.parquet", tmp_path / "out", str(tmp_path / "cache")
    pq.write_table(pa.Table.from_pylist(given, features.arrow_schema), source)
    if way == "lmdb":
        sp.convert(source, source := tmp_path / "lmdb", "lmdb")
    if way in ("convert", "lmdb"):
        sp.convert(source, out, "parquet")
    else:
        options = {"data_files": str(source), "cache_dir": cache, "streaming": way == "stream"}
        sp.read_huggingface("parquet", decode=False, **options).write(sp.ParquetSink(out))
        if decodes:  # what would have been decoded from a file is copied from it
            given = [*rows, {"audio": {"bytes": b"RIFF\xfe", "path": "b.wav"}}]
    assert datasets.load_dataset(str(out), split="train", cache_dir=cache).features == features
    assert list(sp.open(out)) == given


@pytest.mark.parametrize("to", [*TABLES, "jsonl"])
def test_a_readers_stream_keeps_the_meaning(to, tmp_path):
    import datasets

    features = datasets.Features(
        image=datasets.Image(), label=datasets.ClassLabel(names=["a", "b"])
    )
    rows = [{"image": {"bytes": b"\xff", "path": None}, "label": 1}]
    pq.write_table(pa.Table.from_pylist(rows, features.arrow_schema), tmp_path / "in.parquet")
    sp.convert(tmp_path / "in.parquet", tmp_path / to, to)
    sp.open(tmp_path / to).stream(shuffle=True).write(sp.ParquetSink(tmp_path / "out"))
    assert datasets.Features.from_arrow_schema(pq.read_table(tmp_path / "out").schema) == features
