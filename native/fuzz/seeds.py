"""Writes small valid inputs for each fuzz target to corpus/, with each format's own library."""

import io
import itertools
import json
import struct
import tempfile
from pathlib import Path

import lmdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import zstandard
from numcodecs import Blosc
from tokenizers import Tokenizer, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

from support.tokenizer_parity import LLAMA3, O200K, QWEN2, byte_level, generated_texts, train

CORPUS = Path(__file__).parent / "corpus"


def blosc():
    for codec in ("lz4", "zstd"):
        for dtype in ("u1", "u2", "f4", "f8", "c16", "S3"):
            for level, shuffle, block in ((0, 0, 0), (1, 0, 256), (1, 1, 256), (5, 1, 0)):
                yield Blosc(codec, level, shuffle, block).encode((np.arange(600) % 7).astype(dtype))
        yield Blosc(codec, 1, 1, 2**16).encode(np.zeros(70_000, "u4"))
    rng = np.random.default_rng(0)
    for gap in (150, 400):  # noise between short repeats, which has a decoder of its own
        noise = rng.integers(0, 256, (20, gap), "u1")
        noise[:, -12:] = 7
        yield Blosc("lz4hc", 5, 0).encode(noise)


def csv():
    for end in ("\n", "\r\n"):
        yield end.join(['1,"é, ""x""\ny",', "", 'a"b,,""', '2,"cut']).encode()


def json_lines():
    yield json.dumps({"text": 'a "long"\ttext \\ of many windows\n' * 20}).encode()
    for escapes in (True, False):
        for text in generated_texts(10):
            rows = [{"text": x, "n": [1.5, {"a": "]"}], "ok": None} for x in (text, None, "")]
            yield "\r\n\n".join(json.dumps(row, ensure_ascii=escapes) for row in rows).encode()


def lmdb_files():
    for rows, size in ((0, 0), (3, 10), (2, 5000), (120, 30)):
        with tempfile.TemporaryDirectory() as folder:
            with lmdb.open(folder) as store, store.begin(write=True) as transaction:
                for row in range(rows):
                    transaction.put(b"x_%d_data" % row, bytes([row]) * size)
            yield Path(folder, "data.mdb").read_bytes()


def parquet_chunks():
    """The rows, whether they may be null, and a column chunk."""
    texts = [" " * 90, "abc" * 30, *generated_texts(6)] * 2
    for version, has_nulls, dictionary in itertools.product(("1.0", "2.0"), (0, 1), (False, True)):
        schema = pa.schema([pa.field("text", pa.string(), has_nulls)])
        table = pa.table({"text": texts + [None] * has_nulls}, schema)
        options = {"data_page_version": version, "use_dictionary": dictionary}
        pq.write_table(table, file := io.BytesIO(), write_statistics=dictionary, **options)
        size = pq.read_metadata(file).row_group(0).column(0).total_compressed_size
        yield bytes([len(table), has_nulls]) + file.getvalue()[4 : 4 + size]


def token_frames():
    ids = np.arange(450, dtype="<u2") % 11
    compress = zstandard.ZstdCompressor(write_checksum=True).compress
    frames = [compress(ids[start : start + 100]) for start in range(0, len(ids), 100)]
    offsets = np.cumsum([0, *map(len, frames)])
    for frame_tokens, file in ((100, b"".join(frames)), (0, ids.tobytes())):
        yield struct.pack("<12h", len(ids), frame_tokens, *offsets, 90, 310, 420, 450) + file


def zip_files():
    for array in (np.arange(10, dtype="u1"), np.ones((5, 2), "f4"), np.ones((2, 1, 3), "i8")):
        for save in (np.savez, np.savez_compressed):
            save(file := io.BytesIO(), w=array[:1], x=array)
            yield file.getvalue()
    torch.save({"x": torch.ones(2)}, file := io.BytesIO())
    yield file.getvalue()


def pipelines():
    """A model, a pre-tokenizer and a normalizer for each way through the engines."""
    yield models.BPE(), pre.ByteLevel(add_prefix_space=False), None
    yield models.BPE(), pre.ByteLevel(add_prefix_space=True), normalizers.NFC()
    for regex in (LLAMA3, QWEN2, O200K):
        yield models.BPE(), byte_level(regex), None
    yield models.BPE(), pre.Sequence([pre.Digits(True), pre.ByteLevel(False)]), None
    yield models.BPE(unk_token="<unk>"), pre.Metaspace(), normalizers.NFKC()
    yield models.WordPiece(unk_token="<unk>"), pre.BertPreTokenizer(), normalizers.BertNormalizer()
    yield models.Unigram(), pre.Sequence([pre.WhitespaceSplit(), pre.Metaspace()]), None


def tokenizer_json():
    """Tiny ones, so that most mutations hit a setting and not the vocabulary."""
    for model, pre_tokenizer, normalizer in pipelines():
        tokenizer = Tokenizer(model)
        tokenizer.pre_tokenizer, tokenizer.normalizer = pre_tokenizer, normalizer
        tokenizer.post_processor = processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", 1)]
        )
        trainer = getattr(trainers, type(model).__name__.replace("BPE", "Bpe") + "Trainer")
        settings = {"special_tokens": ["<unk>", "<s>"], "vocab_size": 20, "show_progress": False}
        tokenizer.train_from_iterator(["the hen then"], trainer(**settings))
        yield tokenizer.to_str().encode()


def tokenizer_encode():
    trained = [train(*pipeline).to_str() for pipeline in pipelines()]
    (CORPUS / "tokenizers.jsonl").write_text("\n".join(trained), encoding="utf-8")
    for number, text in enumerate(generated_texts(200, extra=["<s>", "</s>"])):
        yield bytes([number]) + text.encode()


SEEDS = {
    "blosc": blosc,
    "csv": csv,
    "json_lines": json_lines,
    "lmdb": lmdb_files,
    "parquet": parquet_chunks,
    "token_frames": token_frames,
    "tokenizer_encode": tokenizer_encode,
    "tokenizer_json": tokenizer_json,
    "zip": zip_files,
}

if __name__ == "__main__":
    for target, seeds in SEEDS.items():
        (CORPUS / target).mkdir(parents=True, exist_ok=True)
        for number, seed in enumerate(seeds()):
            (CORPUS / target / f"seed-{number}").write_bytes(seed)
