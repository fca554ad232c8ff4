import io
import shutil

import numpy as np
import pyarrow as pa
import pytest
import torch
import zstandard

import shardpipe as sp
from support.token_shards import (
    as_lists,
    contents,
    documents,
    flat_ids,
    store,
    write_with_interruptions,
)

LEVELS = pytest.mark.parametrize("level", [0, 3])


def letters(**special_ids):
    vocab = {"a": 0, "b": 1, "ab": 2, "end": 3, "fill": 4}
    return sp.Tokenizer(vocab, [("a", "b")], **special_ids)


@LEVELS
@pytest.mark.parametrize("seed", range(3))
def test_rows_come_back_in_any_order(tmp_path, small_frames, level, seed):
    rows = documents(60, 10 ** (seed + 1), seed, labels=True)
    reader = store(tmp_path / "out", rows, level=level, rows_per_shard=17)
    assert as_lists(reader) == rows
    picks = np.random.default_rng(seed).integers(0, 60, 100)
    assert as_lists(reader.__getitems__(picks)) == [rows[pick] for pick in picks]
    assert reader.lengths.tolist() == [len(row["input_ids"]) for row in rows]
    assert {value.dtype for value in reader[0].values()} == {torch.int64}


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
def test_ordinary_zstd_gives_the_flat_ids_from_checksummed_frames(tmp_path, dtype):
    ids = np.random.default_rng(0).integers(0, 1000, 700_000)
    rows = [{"input_ids": row} for row in np.split(ids, [5, 650_000])]
    store(tmp_path / "out", rows, dtype=dtype)
    data = (tmp_path / "out/shard_00000.bin.zst").read_bytes()
    stream = zstandard.ZstdDecompressor().stream_reader(io.BytesIO(data), read_across_frames=True)
    assert stream.read() == ids.astype(dtype).tobytes()
    first = zstandard.get_frame_parameters(data)
    assert first.has_checksum
    assert first.content_size == 2**15 * np.dtype(dtype).itemsize


def test_level_0_is_the_flat_ids(tmp_path):
    rows = documents(9, 50)
    store(tmp_path / "out", rows, dtype=np.uint16, level=0)
    assert np.fromfile(tmp_path / "out/shard_00000.bin", "<u2").tolist() == flat_ids(rows)


@pytest.mark.parametrize(
    "column",
    [
        lambda rows: [torch.tensor(row, dtype=torch.int32) for row in rows],
        lambda rows: [np.array(row, np.uint64) for row in rows],
        lambda rows: [np.array(row, np.float32) for row in rows],
        lambda rows: [np.array(row, ">u2") for row in rows],
        lambda rows: torch.tensor(rows),
        lambda rows: pa.array([[9], *rows])[1:],
    ],
)
def test_ids_may_come_in_any_form(tmp_path, column):
    pipe = sp.from_iterable([[1, 2], [3, 65535]])
    pipe = pipe.map_batches(lambda rows: {"input_ids": column(rows)})
    pipe.write(sp.TokenSink(tmp_path / "out", dtype="uint16"))
    assert flat_ids(as_lists(sp.open(tmp_path / "out"))) == [1, 2, 3, 65535]


def test_ids_are_rejected_and_never_wrapped(tmp_path):
    strays = [65536, 70000, -1, float("nan"), 1.5, 2**64 + 1, None]
    rows = [{"input_ids": [7, id_]} for id_ in [65535, *strays, 0]]
    report = sp.from_iterable(rows).write(sp.TokenSink(tmp_path / "out", dtype="uint16"))
    assert (report.rejected, report.notes) == ({"id_range": len(strays)}, {"tokens": 4})
    assert "the id 65536 does not fit uint16" in report.examples["id_range"][0]
    assert flat_ids(as_lists(sp.open(tmp_path / "out"))) == [7, 65535, 7, 0]
    with pytest.raises(sp.BadRecordError, match="65536"):
        sp.from_iterable(rows).write(sp.TokenSink(tmp_path / "x", dtype="uint16"), strict=True)


def test_rejecting_every_row_says_why(tmp_path):
    with pytest.raises(sp.NothingKeptError, match="id_range"):
        sp.from_iterable([{"input_ids": [-1]}]).write(sp.TokenSink(tmp_path), allow_empty=False)


def test_the_default_dtype_is_wide(tmp_path):
    rows = [{"input_ids": [65536, 2**32 - 1], "labels": [-100, 2**32 - 1]}]
    assert as_lists(store(tmp_path / "out", rows)) == rows


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"input_ids": [1], "text": "a"}], r"\['text'\], which this format cannot hold"),
        ([{"ids": [1]}], "no field 'input_ids'"),
        ([{"input_ids": "text"}], "it is str, not one row of integers"),
        ([{"input_ids": ["1"]}], "not one row of integers"),
        ([{"input_ids": [[1, 2]]}], r"int64 \(1, 2\)"),
        ([{"input_ids": [1, 2], "labels": [2, -100]}], "holds 2; expected the id at the same"),
        ([{"input_ids": [1, 2], "labels": [1]}], "2 input_ids but 1 labels"),
        ([{"input_ids": [1], "attention_mask": [2]}], "expected 0 or 1"),
        ([{"input_ids": [1], "position_ids": [0.5]}], "expected whole numbers"),
        ([{"input_ids": [1]}] * 300 + [{"input_ids": [1], "labels": [1]}], "the same fields"),
    ],
)
def test_what_cannot_be_stored_is_refused(tmp_path, rows, message):
    with pytest.raises(sp.SchemaError, match=message):
        store(tmp_path / "out", rows)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dtype": "int64"}, "uint16, uint32"),
        ({"dtype": "wide"}, "uint16 or uint32"),
        ({"level": 23}, "level"),
        ({"layout": "rows"}, "layout"),
        ({"layout": "padded", "pad_id": 0}, "length"),
        ({"layout": "padded", "length": 4, "tokenizer": letters()}, "--pad-token"),
        ({"layout": "padded", "length": 4, "pad_id": 2**16, "dtype": "uint16"}, "does not fit"),
        ({"tokenizer": letters(), "dtype": "uint32"}, "gives uint16"),
        ({"split_field": "labels"}, "a field of its own"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(sp.UsageError, match=message):
        sp.TokenSink("out", **settings)


def test_padding_is_stored_and_masked_even_where_the_text_holds_the_pad_id(tmp_path):
    rows = [{"input_ids": ids, "labels": ids} for ids in ([3, 1, 3], [], [1] * 5, [2] * 4)]
    sink = sp.TokenSink(tmp_path / "out", letters(eos_id=3), layout="padded", length=4, level=0)
    report = sp.from_iterable(rows).write(sink)
    assert (report.rejected, report.notes) == ({"too_long": 1}, {"tokens": 7})
    reader = sp.open(tmp_path / "out")
    assert as_lists(reader) == [
        {"input_ids": [3, 1, 3, 3], "labels": [3, 1, 3, -100], "attention_mask": [1, 1, 1, 0]},
        {"input_ids": [3] * 4, "labels": [-100] * 4, "attention_mask": [0] * 4},
        {"input_ids": [2] * 4, "labels": [2] * 4, "attention_mask": [1] * 4},
    ]
    assert reader.lengths.tolist() == [3, 0, 4]
    assert reader.fields["input_ids"].shape == (4,)
    assert (tmp_path / "out/shard_00000.bin").stat().st_size == 3 * 4 * 2


@pytest.mark.parametrize("again", [{}, {"layout": "padded", "length": 30, "pad_id": 1}])
def test_token_to_token_conversion_is_faithful(tmp_path, again):
    rows = documents(40, 30, labels=True)
    padded = store(tmp_path / "a", rows, layout="padded", length=30, pad_id=0, rows_per_shard=9)
    padded.stream().write(sp.TokenSink(tmp_path / "b", **again))
    copy = sp.open(tmp_path / "b")
    assert as_lists(copy) == as_lists(padded)
    assert copy.lengths.tolist() == [len(row["input_ids"]) for row in rows]


def test_left_padding_survives(tmp_path):
    rows = [{"input_ids": [0, 0, 5], "attention_mask": [0, 0, 1]}] * 2
    reader = store(tmp_path / "out", rows)
    assert (as_lists(reader), reader.lengths.tolist()) == (rows, [1, 1])


def test_best_fit_packing_survives(tmp_path):
    pipe = sp.from_iterable(documents(80, 40, labels=True)).pack_documents(32)
    pipe.write(sp.TokenSink(tmp_path / "out", layout="packed", rows_per_shard=7))
    assert as_lists(sp.open(tmp_path / "out")) == as_lists(pipe)


def with_splits(rows):
    return [{**row, "split": "train" if at % 7 else "val"} for at, row in enumerate(rows)]


def test_one_pass_writes_both_splits(tmp_path):
    rows, out = documents(30, 20), tmp_path / "out"
    train = store(out, with_splits(rows), split_field="split", rows_per_shard=4)
    assert as_lists(train) == [row for at, row in enumerate(rows) if at % 7]
    assert as_lists(sp.open(out, "val")) == as_lists(sp.open(out / "val")) == rows[::7]
    assert sp.TokenReader.splits(out) == ["train", "val"]
    assert train.identity() != sp.open(out, "val").identity()
    (out / "shardpipe.json").unlink()
    assert as_lists(sp.open(out, "val")) == rows[::7]


def test_unknown_splits(tmp_path):
    with pytest.raises(sp.SchemaError, match="'test'"):
        store(tmp_path / "out", [{"input_ids": [1], "part": "test"}], split_field="part")
    store(tmp_path / "out", [{"input_ids": [1]}])
    assert sp.TokenReader.splits(tmp_path / "out") == ["train"]
    with pytest.raises(sp.UsageError, match="no split 'val'"):
        sp.open(tmp_path / "out", "val")


@LEVELS
def test_the_bytes_depend_on_neither_blocks_nor_resumes(tmp_path, small_frames, level):
    rows = documents(50, 90, labels=True)
    rows = with_splits([{**row, "position_ids": range(len(row["labels"]))} for row in rows])
    settings = {"level": level, "rows_per_shard": 20, "split_field": "split"}
    whole = sp.from_iterable([rows]).flat_map(list).write(sp.TokenSink(tmp_path / "a", **settings))
    report = write_with_interruptions(rows, sp.TokenSink(tmp_path / "b", **settings), [5, 13, 44])
    assert report.resumed_at > 40
    assert report.notes == whole.notes
    assert contents(tmp_path / "b") == contents(tmp_path / "a")


@LEVELS
def test_no_rows(tmp_path, level):
    reader = store(tmp_path / "out", [], level=level)
    assert (len(reader), reader.lengths.tolist(), len(reader.windows(4))) == (0, [], 0)
    assert list(reader.stream(shuffle=True).batch(2)) == []


def test_overwrite_removes_surplus_shards_and_nothing_else(tmp_path):
    out = tmp_path / "out"
    store(out, with_splits(documents(9, 5)), rows_per_shard=2, split_field="split")
    (out / "shardpipe.json").unlink()
    (out / "notes.txt").write_text("mine")
    store(out, documents(1, 5), level=0, overwrite=True)
    assert sorted(contents(out)) == ["notes.txt", "shard_00000.bin", "shard_00000.index"]


def test_the_tokenizer_travels_with_the_shards(tmp_path):
    tokenizer = letters(eos_id=3, pad_id=4)
    store(tmp_path / "out", [{"input_ids": tokenizer.encode("abba")}], tokenizer=tokenizer)
    reader = sp.open(shutil.move(tmp_path / "out", tmp_path / "moved"))
    assert (reader.dtype, reader.tokenizer.eos_id, reader.tokenizer.pad_id) == ("uint16", 3, 4)
    assert reader.tokenizer.decode(reader[0]["input_ids"]) == tokenizer.decode([2, 1, 0])
    assert store(tmp_path / "bare", documents(1, 3)).tokenizer is None


def zipf_ids(rng, count, vocabulary):
    """Phrases of a few ids, of which some are common, as in text."""
    phrases = [rng.integers(0, vocabulary, rng.integers(1, 6)) for _ in range(20_000)]
    return np.concatenate([phrases[at] for at in rng.zipf(1.1, count) % 20_000])[:count]


@pytest.mark.parametrize("vocabulary", [4, 256, 50_000, 150_000])
def test_frames_are_plain_zstd_and_about_as_small_as_its_own(tmp_path, vocabulary):
    ids = zipf_ids(np.random.default_rng(0), 5 * 2**15 + 77, vocabulary)
    dtype = "uint32" if vocabulary > 2**16 else "uint16"
    rows = [{"input_ids": row} for row in np.array_split(ids, 50)]
    sp.from_iterable(rows).write(sp.TokenSink(tmp_path / "out", dtype=dtype))
    stored, plain = tmp_path / "out" / "shard_00000.bin.zst", ids.astype(dtype)
    with zstandard.open(stored) as frames:
        assert frames.read() == plain.tobytes()
    own = [zstandard.compress(plain[at : at + 2**15], 3) for at in range(0, len(ids), 2**15)]
    assert stored.stat().st_size < 1.08 * sum(map(len, own))
