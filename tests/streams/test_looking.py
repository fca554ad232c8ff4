"""head, count, skip, to_arrow and to_pandas, and dotted names."""

import itertools
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import shardpipe as sp
from shardpipe.cli.main import main
from support.skipping import needs_member_order

PAGES = [
    {"id": n, "meta": {"url": f"u{n % 3}", "body": "w " * (n + 1), "ids": [1] * (9 - n), "x": n}}
    for n in range(9)
]
FORMS = {
    "records": lambda: sp.from_iterable(PAGES),
    "structs": lambda: sp.from_iterable(pa.Table.from_pylist(PAGES)),
    "lists": lambda: sp.from_iterable(PAGES).select("id", "meta"),
}


@pytest.fixture(params=FORMS)
def pages(request):
    return FORMS[request.param]()


def test_they_see_the_whole_stream_on_any_rank(tmp_path):
    sp.from_iterable(PAGES).write(sp.LMDBSink(tmp_path))
    stream = sp.open(tmp_path, scalars="python").stream()
    for whole in (stream, stream.map(dict), sp.from_iterable(PAGES)):
        pipe = whole.shard(1, 2)
        assert pipe.head(2) == PAGES[:2]
        assert pipe.count() == len(pipe.to_pandas()) == 9
        assert pipe.to_arrow().to_pylist() == PAGES
    assert stream.batch(2).count() == 5


def test_head_ends_an_endless_pipe_and_bad_records_are_warned_of(tmp_path):
    assert sp.from_iterable(itertools.count).head() == [0, 1, 2, 3, 4]
    (tmp_path / "a.jsonl").write_text('{"a": 1}\n{broken\n')
    with pytest.warns(sp.ShardpipeWarning, match="1 skipped as 'bad JSON'.*line 2"):
        assert sp.read_jsonl(tmp_path).count() == 1


def test_tensors_keep_their_dtype_and_shape():
    records = [
        {
            "image": torch.full((2, 3), n, dtype=torch.uint8),
            "ragged": torch.ones(n + 1, 2, dtype=torch.bfloat16),
            "score": torch.tensor(n / 2),
        }
        for n in range(3)
    ]
    pipe = sp.from_iterable(records)
    table, frame = pipe.to_arrow(), pipe.to_pandas()
    images = table["image"].combine_chunks().to_numpy_ndarray()
    assert images.dtype == np.uint8 and images.tolist() == [x["image"].tolist() for x in records]
    assert table["ragged"].type == pa.list_(pa.list_(pa.float32()))
    assert table["score"].type == pa.float32() and frame["score"].dtype == np.float32
    assert frame["image"][2].dtype == np.uint8 and frame["image"][2].tolist() == [[2] * 3] * 2
    assert [x.shape for x in frame["ragged"]] == [(1, 2), (2, 2), (3, 2)]


def test_optional_keys_large_ids_and_plain_values():
    pipe = sp.from_iterable([{"id": 2**60 + 1}, {"text": "a"}])
    assert pipe.to_arrow().to_pydict() == {"id": [2**60 + 1, None], "text": [None, "a"]}
    assert list(pipe.to_pandas()["id"]) == [2**60 + 1, None]
    assert list(sp.from_iterable([1, "a"]).to_pandas()["value"]) == [1, "a"]
    with pytest.raises(sp.SchemaError, match=r"field 'value'.*to_pandas"):
        sp.from_iterable([1, "a"]).to_arrow()
    assert len(sp.from_iterable([]).to_arrow()) == len(sp.from_iterable([]).to_pandas()) == 0


def test_skip_is_global_and_counted(tmp_path):
    pipe = sp.from_iterable(PAGES).skip(4)
    ranks = [[x["id"] for x in pipe.shard(rank, 2, tail="keep")] for rank in range(2)]
    assert ranks == [[4, 6, 8], [5, 7]]
    report = pipe.write(sp.JSONLSink(tmp_path), strict=True)
    assert (report.read, report.written, report.rejected) == (9, 5, {"skipped": 4})
    assert pipe.skip(99).count() == 0


@pytest.mark.parametrize("stop", [0, 1, 30])
def test_skip_resumes_without_skipping_again(stop):
    first, second = (sp.from_iterable(range(300)).skip(100) for _ in range(2))
    seen = list(itertools.islice(iter(first), stop))
    second.load_state_dict(first.state_dict())
    assert seen + list(second) == list(range(100, 300))


def test_stages_take_dotted_names(pages):
    assert [x["id"] for x in pages.dedup("meta.url")] == [0, 1, 2]
    assert pages.dedup(["meta.url", "id"]).count() == 9
    assert pages.select("meta.url").head(1) == [{"meta.url": "u0"}]
    splits = pages.split_by("meta.url", val_fraction=0.5).select("meta.url", "split")
    assert splits.dedup().count() == 3
    (text,) = pages.to_text("meta.body", keep=["meta.url"]).head(1)
    assert text == {"text": "w ", "meta.url": "u0"}
    ids = [x["id"] for x in pages.bucket(3, field="meta.ids")]
    assert sorted(sorted(ids[at : at + 3]) for at in (0, 3, 6)) == [[0, 1, 2], [3, 4, 5], [6, 7, 8]]
    cast = pages.cast({"meta.x": "float16"}).head()[2]
    assert list(cast) == ["id", "meta"] and cast["meta"]["x"].dtype == torch.float16
    assert type(PAGES[2]["meta"]["x"]) is int


@needs_member_order
def test_a_misspelt_member_is_an_error_that_lists_the_others(pages):
    with pytest.raises(sp.SchemaError, match=r"no field 'meta.uri'.*'meta' are \['url'"):
        pages.dedup("meta.uri").count()


def test_a_real_field_comes_first_and_inside_a_null_is_null():
    records = [{"a.b": 1, "a": {"b": 2}}, {"a": {"b": 3}}, {"a": None}]
    assert [x["a.b"] for x in sp.from_iterable(records).select("a.b")] == [1, 3, None]
    structs = sp.from_iterable(pa.Table.from_pylist(records[1:]))
    assert [x["a.b"] for x in structs.select("a.b")] == [3, None]


def test_commands_and_corpora_take_dotted_names(tmp_path):
    pq.write_table(pa.Table.from_pylist(PAGES), table := tmp_path / "a.parquet")
    (lines := tmp_path / "a.jsonl").write_text("".join(json.dumps(x) + "\n" for x in PAGES))
    for source in (table, lines):
        out = f"{source}.out"
        assert main(["convert", str(source), out, "--to", "jsonl", "--fields", "id,meta.url"]) == 0
        assert sp.read_jsonl(out).head(2)[1] == {"id": 1, "meta.url": "u1"}
        chosen = {"field": "meta.body", "keep": ["meta.url"]}
        texts = sp.read_corpus(source, **chosen).to_text(**chosen)
        assert texts.head(1) == [{"text": "w ", "meta.url": "u0"}]


def test_inside_an_empty_object_is_null():
    records = [{"a": {"b": {"c": 1}}}, {"a": {}}, {"a": {"b": {}}}, {"a": None}]
    pipe = sp.from_iterable(records)
    assert [x["a.b.c"] for x in pipe.select("a.b.c")] == [1, None, None, None]
    nulls = sp.from_iterable([records[0], *[{"a": None}] * 3])
    assert pipe.dedup("a.b.c").count() == nulls.dedup("a.b.c").count()
    with pytest.raises(sp.SchemaError, match=r"Check the spelling.*\.map\(\)"):
        pipe.dedup("a.x").count()
