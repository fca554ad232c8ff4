import errno
import gzip
import random
import re
import tarfile
import tracemalloc

import pyarrow as pa
import pytest
import zstandard

import shardpipe as sp
from shardpipe import limits
from shardpipe.storage.inputs import LocalInput
from support.file_sources import COMPRESSORS, drain, put

NUMBERED = "".join(f"{number}\n" for number in range(1, 40_000)).encode()


def texts(pipe):
    return [record["text"] for record in pipe]


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_any_cut_gives_each_line_once_with_its_number(tmp_path, tiny_pieces, monkeypatch, suffix):
    monkeypatch.setattr(limits, "RECORD_BYTES", 50)
    rng = random.Random(0)
    for case in range(40):
        sizes = rng.choices([0, 0, 1, 7, 14, 15, 16, 17, 33, 50, 51, 90], k=rng.randint(1, 12))
        lines = ["".join(rng.choices("abc", k=size)) for size in sizes]
        data, path = "\n".join(lines).encode(), tmp_path / f"{case}.txt{suffix}"
        frames = (data[at : at + 9] for at in range(0, len(data) + 1, 9))
        path.write_bytes(b"".join(map(COMPRESSORS[suffix], frames)))
        outcome = drain(sp.read_text(path))
        kept = {at: line for at, line in enumerate(lines, 1) if 0 < len(line) <= 50}
        assert (outcome.numbers, texts(outcome.records)) == (list(kept), list(kept.values()))
        assert outcome.rejects == [("too long", at) for at, n in enumerate(sizes, 1) if n > 50]


def test_any_cut_gives_the_same_paragraphs(tmp_path, tiny_pieces):
    rng = random.Random(0)
    for case in range(40):
        text = "\n".join(rng.choices(["", " ", "a", " é b ", "c" * 20], k=20))
        outcome = drain(sp.read_text(put(tmp_path / f"{case}.md", text), by="paragraph"))
        found = list(re.finditer(r"(?m)^.*\S.*(\n.*\S.*)*", text))
        assert texts(outcome.records) == [match[0] for match in found]
        assert outcome.numbers == [text.count("\n", 0, match.start()) + 1 for match in found]


def test_line_numbers_cost_one_more_pass_and_only_when_asked(tmp_path, monkeypatch):
    path = put(tmp_path / "a.txt", ("x" * 999 + "\n") * 20_000)
    sizes, read = [], LocalInput.read

    def counted_read(*arguments):
        sizes.append(len(data := read(*arguments)))
        return data

    monkeypatch.setattr(LocalInput, "read", counted_read)
    pipe = sp.read_text(path)
    assert len(pipe.graph.source.splits()) == 10
    assert sum(1 for _ in pipe) == 20_000
    one_pass = sum(sizes)
    assert one_pass < 1.1 * 20e6
    assert drain(pipe).numbers == list(range(1, 20_001))
    assert sum(sizes) < 3 * one_pass


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_encodings_and_line_ends_read_alike(tmp_path, tiny_pieces, encoding, newline):
    text = "007\n  né 😀 \n\nNA, and a longer line\n"
    path = put(tmp_path / "a.txt", text.replace("\n", newline).encode(encoding))
    assert texts(sp.read_text(path)) == ["007", "  né 😀 ", "NA, and a longer line"]
    assert texts(sp.read_text(path, by="paragraph")) == ["007\n  né 😀 ", "NA, and a longer line"]
    assert texts(sp.read_text(path, by="file")) == [text]


@pytest.mark.parametrize("by", ["line", "paragraph"])
def test_invalid_text_is_rejected_and_never_replaced(tmp_path, by):
    path = put(tmp_path / "a.txt", b"a\r\n\ncaf\xe9\n\n\x81\n")
    outcome = drain(sp.read_text(path, by=by))
    assert texts(outcome.records) == ["a"]
    assert outcome.rejects == [("bad encoding", 3), ("bad encoding", 5)]
    outcome = drain(sp.read_text(path, by=by, encoding="cp1252"))
    assert (texts(outcome.records), outcome.rejects) == (["a", "café"], [("bad encoding", 5)])


def test_joined_and_padded_streams_are_read_whole(tmp_path):
    skippable = b"\x50\x2a\x4d\x18\x02\x00\x00\x00hi"
    checked = zstandard.ZstdCompressor(write_checksum=True).compress
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"a\nb") + gzip.compress(b"c\n") + bytes(9))
    (tmp_path / "b.txt.zst").write_bytes(skippable + checked(b"") + checked(b"d") + checked(b"e"))
    outcome = drain(sp.read_text(tmp_path))
    assert (texts(outcome.records), outcome.rejects) == (["a", "bc", "de"], [])


@pytest.mark.parametrize("suffix", [".gz", ".zst", ".xz", ".bz2"])
def test_a_cut_stream_keeps_its_whole_lines_and_counts_the_rest(tmp_path, suffix):
    path, data = tmp_path / f"a.txt{suffix}", COMPRESSORS[suffix](NUMBERED)
    for size in (0, 1, 5, 12, len(data) // 4, len(data) - 5, len(data) - 1):
        path.write_bytes(data[:size])
        outcome = drain(sp.read_text(path))
        assert texts(outcome.records) == NUMBERED.decode().split()[: len(outcome.records)]
        assert outcome.rejects == [("damaged file", len(outcome.records) + 1)]
    assert outcome.records


@pytest.mark.parametrize(("suffix", "size"), [(".gz", 0), (".zst", 0), (".zst", 3), (".bz2", 9)])
def test_a_file_that_ends_before_its_format_shows_is_called_cut(tmp_path, suffix, size):
    (path := tmp_path / f"a.txt{suffix}").write_bytes(COMPRESSORS[suffix](NUMBERED)[:size])
    with pytest.warns(sp.ShardpipeWarning, match="it is cut short"):
        assert list(sp.read_text(path)) == []


def test_a_write_and_a_loader_each_warn_once_of_cut_files(tmp_path):
    for name in ("a", "b"):
        (tmp_path / f"{name}.txt.gz").write_bytes(gzip.compress(NUMBERED)[:20_000])
    pipe = sp.read_text(tmp_path / "*.gz")
    for run in (lambda: pipe.write(sp.JSONLSink(tmp_path / "out")), lambda: list(pipe)):
        with pytest.warns(sp.ShardpipeWarning, match=r"rows of damaged input .*a\.txt") as caught:
            run()
        assert len(caught) == 1


@pytest.mark.parametrize(
    "compress", [gzip.compress, zstandard.ZstdCompressor(write_checksum=True).compress]
)
def test_a_wrong_checksum_stops_the_run_if_lines_were_passed_on(tmp_path, compress):
    def spoiled(text):
        data = compress(text)
        return put(tmp_path / "a.txt", data[:-1] + bytes([data[-1] ^ 1]))

    outcome = drain(sp.read_text(spoiled(b"a\nb\n")))
    assert (outcome.records, outcome.rejects) == ([], [("damaged file", 1)])
    with pytest.raises(sp.InputError, match=r"a\.txt cannot be trusted.* delete its work folder"):
        drain(sp.read_text(spoiled((b"x" * 999 + b"\n") * 4000)))


@pytest.mark.parametrize("suffix", [".gz", ".zst", ".bz2"])
def test_a_bomb_is_refused_in_little_memory(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(limits, "RECORD_BYTES", 2**21)
    monkeypatch.setattr(limits, "DECODED_BYTES", 2**25)
    path = tmp_path / f"a.txt{suffix}"
    path.write_bytes(COMPRESSORS[suffix](b"a" * 2**24) * 1000)
    tracemalloc.start()
    try:
        with pytest.raises(sp.InputError, match="has a line of more than"):
            drain(sp.read_text(path))
        assert drain(sp.read_text(path, by="file")).rejects == [("too long", 0)]
        assert tracemalloc.get_traced_memory()[1] < 10 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["a.jsonl", "a.json.gz", "a.csv.zst", "a.txt", "a.parquet"])
def test_a_failing_disk_stops_the_run(tmp_path, monkeypatch, name):
    def fail(file):
        raise OSError(errno.EIO, "Input/output error")

    pipe = sp.read_files(put(tmp_path / name, "1\n"))
    monkeypatch.setattr(LocalInput, "open", fail)
    with pytest.raises((OSError, sp.StageError), match="Input/output error"):
        list(pipe)


@pytest.mark.parametrize("suffix", [".xz", ".bz2"])
def test_a_corrupt_xz_or_bzip2_file_is_counted(tmp_path, suffix):
    data = bytearray(COMPRESSORS[suffix](b"a\nb\n" * 50))
    data[len(data) // 2] ^= 0x55
    (path := tmp_path / f"a.txt{suffix}").write_bytes(data)
    outcome = drain(sp.read_text(path))
    assert (outcome.records, outcome.rejects) == ([], [("damaged file", 1)])


def test_an_archive_is_never_read_as_text(tmp_path):
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as archive:
        archive.add(put(tmp_path / "a.txt", "a\n"))
    with pytest.raises(sp.InputError, match=r"a\.tar\.gz is a tar archive"):
        list(sp.read_text(tmp_path / "a.tar.gz"))
    with pa.output_stream(tmp_path / "b.txt.lz4") as file:
        file.write(b"a\n")
    with pytest.raises(sp.InputError, match="packed with lz4"):
        list(sp.read_text(tmp_path / "b.txt.lz4"))


def test_the_first_characters_do_not_decide_the_encoding(tmp_path):
    path = put(tmp_path / "a.txt", "“Quoted” words\n".encode("utf-16-le"))
    assert texts(sp.read_text(path)) == ["“Quoted” words"]
    assert texts(sp.read_text(put(tmp_path / "b.txt", "a\0b and more\n"))) == ["a\0b and more"]
