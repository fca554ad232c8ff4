"""Long texts in Snappy pages are decoded in Rust. Nothing may tell that from Arrow's decoding."""

import io
import itertools
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardpipe as sp
from shardpipe.formats import corpus
from shardpipe.formats.parquet import documents, row_groups
from shardpipe.formats.parquet import source as parquet_files
from support.file_sources import drain


@pytest.fixture
def in_rust(monkeypatch):
    """For each row group, whether it was."""
    outcomes = []

    def watched(*arguments):
        outcomes.append((blocks := documents.document_blocks(*arguments)) is not None)
        return blocks

    monkeypatch.setattr(row_groups, "document_blocks", watched)
    return outcomes


def text(rng, parts):
    """Literals of every length, and copies that are near, far and overlapping."""
    made = ""
    for _ in range(parts):
        start = rng.randrange(len(made) + 1)
        made += rng.choice(
            [
                rng.randbytes(rng.choice([1, 4, 30, 31, 200])).hex(),
                made[start : start + rng.randrange(100)],
                rng.choice([" ", "é", "中", "abcdefg"]) * rng.randrange(80),
            ]
        )
    return made


def written(table, **options):
    pq.write_table(table, file := io.BytesIO(), **{"compression": "snappy", **options})
    return file.getvalue()


def random_file(rng):
    rows, columns, fields = rng.choice([1, 7, 9, 70, 300]), [], []
    for name in ("text", "title")[: rng.randint(1, 2)]:
        nulls = rng.choice([None, 0, 0.3])
        values = [text(rng, rng.choice([0, 3, 30])) for _ in range(rows)]
        values = [None if rng.random() < (nulls or 0) else x for x in values]
        values[0] = rng.randbytes(max(100 * rows, rng.choice([0, 70_000]))).hex()
        repeated = rng.randrange(rows)
        values[repeated + 1 : repeated + 20] = ["again"] * len(values[repeated + 1 : repeated + 20])
        kind = rng.choice([pa.string(), pa.large_string()])
        columns.append(values)
        fields.append(pa.field(name, kind, nulls is not None, {"of": name}))
    return written(
        pa.table(columns, schema=pa.schema(fields, {"made": "here"})),
        version=rng.choice(["1.0", "2.6"]),
        data_page_version=rng.choice(["1.0", "2.0"]),
        use_dictionary=rng.random() < 0.7,
        dictionary_pagesize_limit=rng.choice([1000, 2**20]),
        data_page_size=rng.choice([1000, 2**20]),
        write_batch_size=rng.choice([3, 1024]),
        write_statistics=rng.random() < 0.5,
        write_page_checksum=rng.random() < 0.5,
    )


@pytest.mark.parametrize("seed", range(60))
def test_the_blocks_are_those_of_arrow(seed, in_rust, monkeypatch):
    monkeypatch.setattr(documents, "_MOST_STORED_SHARE", 2)
    data, rows = random_file(rng := random.Random(seed)), rng.choice([1, 16, 1000])
    file, fields = pq.ParquetFile(pa.BufferReader(data)), rng.choice([None, ["text"]])
    expected = list(file.iter_batches(rows, columns=fields))
    decoder = row_groups.GroupDecoder(pa.BufferReader(data), file.metadata, 0, fields)
    blocks = list(decoder.blocks(rows))
    assert (in_rust, blocks) == ([True], expected)
    assert blocks[0].schema.equals(expected[0].schema, check_metadata=True)
    # Blocks are cut by their weight, and saved states count them.
    assert [block.nbytes for block in blocks] == [block.nbytes for block in expected]


LONG = [text(random.Random(n), 20) for n in range(40)]


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"text": LONG}, {"compression": "zstd"}),
        ({"text": LONG}, {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}),
        ({"text": LONG, "n": range(40)}, {}),
        ({"text": [[x] for x in LONG]}, {}),
        ({"text": [x.encode() for x in LONG]}, {}),
        ({"text": pa.array(LONG).dictionary_encode()}, {}),
        ({"text": LONG * 3}, {}),
        ({"text": [random.Random(n).randbytes(500).hex() for n in range(40)]}, {}),
    ],
)
def test_other_kinds_of_group_are_left_to_arrow(columns, options, in_rust, tmp_path):
    (path := tmp_path / "a.parquet").write_bytes(written(table := pa.table(columns), **options))
    assert list(sp.read_parquet(path)) == table.to_pylist()
    assert set(in_rust) == {False}


def test_a_corpus_is_decoded_in_rust_and_a_state_does_not_depend_on_that(
    in_rust, tmp_path, monkeypatch
):
    monkeypatch.setattr(corpus, "_PART_BYTES", 3000)
    table = pa.table({"n": range(40), "text": LONG})
    (path := tmp_path / "a.parquet").write_bytes(written(table, row_group_size=20))
    first, resumed = sp.read_corpus(path), sp.read_corpus(path)
    with monkeypatch.context() as patch:
        patch.setattr(row_groups, "document_blocks", lambda *_: None)
        head = list(itertools.islice(first, 27))
    resumed.load_state_dict(first.state_dict())
    parquet_files._sampled_row_bytes.cache_clear()
    assert [row["text"] for row in (*head, *resumed)] == LONG
    assert set(in_rust) == {True}


@pytest.mark.parametrize("page_version", ["1.0", "2.0"])
@pytest.mark.parametrize("checksums", [False, True])
def test_a_flipped_bit_has_the_same_outcome_as_with_arrow(
    page_version, checksums, in_rust, tmp_path, monkeypatch
):
    table = pa.table({"text": ["é" * 400, None, "abc" * 200, " " * 300, "", "abc" * 200, "x"]})
    options = {"dictionary_pagesize_limit": 1000, "write_batch_size": 3, "write_statistics": False}
    data = written(table, data_page_version=page_version, write_page_checksum=checksums, **options)
    size = pq.read_metadata(io.BytesIO(data)).row_group(0).column(0).total_compressed_size
    for at in range(4, 4 + size):
        (damaged := bytearray(data))[at] ^= 1 << random.Random(at).randrange(8)
        (path := tmp_path / f"{at}.parquet").write_bytes(damaged)
        ours = drain(sp.read_parquet(path))
        with monkeypatch.context() as patch:
            patch.setattr(row_groups, "document_blocks", lambda *_: None)
            arrows = drain(sp.read_parquet(path))
        assert (ours.records, ours.rejects) == (arrows.records, arrows.rejects), at
    assert set(in_rust) == {False, True}
