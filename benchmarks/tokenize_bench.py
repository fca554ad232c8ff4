"""`shardpipe tokenize`, from Parquet and from JSON Lines to zstd shards of whole documents.

Every contender reads, cleans, encodes with GPT-2, appends EOS, compresses at level 3, and syncs
its shards and their row offsets. Loading the tokenizer is not timed.
"""

from __future__ import annotations

import argparse
import hashlib
import io
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from corpus import corpus
from encode import PEER_VERSIONS
from harness import OUTPUT, WORK, Case, Contender, main, peer_python, timed

MODEL, EOS = "openai-community/gpt2", 50256
SHARD_ROWS = 10_000
JSON_BLOCK_BYTES = 8 * 2**20
UNWANTED = "[\x00-\x08\x0b-\x1f\x7f-\x9f\ufeff]"


def _digest() -> str:
    import zstandard

    digest = hashlib.sha256()
    for path in sorted(OUTPUT.glob("shard_*.bin.zst")):
        with zstandard.ZstdDecompressor().stream_reader(
            io.BytesIO(path.read_bytes()), read_across_frames=True
        ) as ids:
            digest.update(ids.read())
    return digest.hexdigest()


def _write_shard(number: int, ids: Any, lengths: Any) -> None:
    import numpy as np
    import zstandard

    contents = {".bin.zst": zstandard.compress(ids, 3), ".idx": np.cumsum(lengths).tobytes()}
    for suffix, data in contents.items():
        with open(OUTPUT / f"shard_{number:05d}{suffix}", "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())


def run_shardpipe(tokenizer: str, texts: str) -> str:
    import shardpipe as sp
    from shardpipe import TokenSink, read_corpus, tokenize  # noqa: F401

    loaded = sp.Tokenizer.from_pretrained(tokenizer)
    with timed():
        tokenize(texts, loaded, OUTPUT, max_length=0, batch_size=SHARD_ROWS, progress=False)
    return _digest()


def run_plain_script(tokenizer: str, texts: str) -> str:
    """A loop over batches. `tokenizers` itself spreads each batch over the cores."""
    import numpy as np
    import pyarrow.parquet as pq
    from tokenizers import Tokenizer

    def read() -> Iterator[str]:
        if texts.endswith(".parquet"):
            for batch in pq.ParquetFile(texts).iter_batches(columns=["text"]):
                yield from batch["text"].to_pylist()
        else:
            with open(texts, encoding="utf-8") as lines:
                yield from (json.loads(line)["text"] for line in lines)

    loaded, unwanted = Tokenizer.from_file(tokenizer), re.compile(UNWANTED)
    loaded.encode_special_tokens = True
    with timed():
        OUTPUT.mkdir()
        lines = (text.replace("\r\n", "\n").replace("\r", "\n") for text in read())
        cleaned = filter(None, (unwanted.sub("", text).strip() for text in lines))
        batches = iter(lambda: list(itertools.islice(cleaned, SHARD_ROWS)), [])
        for number, batch in enumerate(batches):
            rows = [[*encoding.ids, EOS] for encoding in loaded.encode_batch_fast(batch)]
            ids = np.fromiter(itertools.chain.from_iterable(rows), np.uint16)
            _write_shard(number, ids, [len(row) for row in rows])
    return _digest()


def _by_hand(texts: str, encode: Callable[[Any], tuple[Any, Any]]) -> str:
    """Arrow reads and cleans, the peer encodes, and a pool keeps every core busy with shards."""
    import numpy as np
    import pyarrow.compute as pc
    import pyarrow.json as pj
    import pyarrow.parquet as pq
    import zstandard  # noqa: F401

    def clean(column: Any) -> Any:
        # One search is cheaper than two replacements, and few texts need them.
        is_dirty = pc.match_substring_regex(column, UNWANTED)
        dirty = pc.replace_substring_regex(column.filter(is_dirty), "\r\n?", "\n")
        dirty = pc.replace_substring_regex(dirty, UNWANTED, "")
        column = pc.replace_with_mask(column, is_dirty, dirty) if len(dirty) else column
        column = pc.utf8_trim_whitespace(column)
        is_filled = pc.greater(pc.binary_length(column), 0)
        return column if pc.all(is_filled).as_py() else column.filter(is_filled)

    def convert(number: int, batch: Any) -> None:
        ids, lengths = encode(clean(batch["text"]))
        _write_shard(number, np.insert(ids.astype(np.uint16), np.cumsum(lengths), EOS), lengths + 1)

    with timed(), ThreadPoolExecutor(int(os.environ["RAYON_NUM_THREADS"])) as pool:
        OUTPUT.mkdir()
        if texts.endswith(".parquet"):
            batches = pq.ParquetFile(texts).iter_batches(SHARD_ROWS // 2, columns=["text"])
        else:
            batches = pj.open_json(texts, pj.ReadOptions(block_size=JSON_BLOCK_BYTES))
        list(pool.map(convert, itertools.count(), batches))
    return _digest()


def run_tokenizers(tokenizer: str, texts: str) -> str:
    import numpy as np
    from tokenizers import Tokenizer

    def encode(column: Any) -> tuple[Any, Any]:
        encodings = loaded.encode_batch(column.to_pylist(), add_special_tokens=False)
        rows = [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]
        return np.concatenate(rows), np.array([len(row) for row in rows])

    loaded = Tokenizer.from_file(tokenizer).compile()
    return _by_hand(texts, encode)


def run_gigatoken(tokenizer: str, texts: str, own_threads: bool) -> str:
    import awkward as ak
    from gigatoken import Tokenizer

    def encode(column: Any) -> tuple[Any, Any]:
        strings = ak.to_packed(ak.drop_none(ak.from_arrow(column)))
        rows = loaded.encode_batch(strings, parallel=own_threads)
        return ak.to_numpy(ak.flatten(rows)), ak.to_numpy(ak.num(rows))

    loaded = Tokenizer(tokenizer)
    return _by_hand(texts, encode)


def _peer(package: str, variant: str = "", **arguments: Any) -> Contender:
    pinned = f"{package}=={PEER_VERSIONS[package]}"
    python = peer_python(f"{package}-zstd", pinned, "numpy", "pyarrow", "zstandard")
    name = f"by hand, {pinned.replace('==', ' ')}{variant}"
    return Contender(name, globals()[f"run_{package}"], arguments, python)


def _inputs(source: Path, scale: float) -> tuple[dict[str, Path], float]:
    """The first `scale` of the corpus in both formats, and its megabytes of text."""
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    table = pq.read_table(source, columns=["text"])
    table = table.slice(0, max(1, int(len(table) * scale)))
    (folder := WORK / "tokenize").mkdir(exist_ok=True)
    paths = {"Parquet": folder / "corpus.parquet", "JSON Lines": folder / "corpus.jsonl"}
    pq.write_table(table, paths["Parquet"], row_group_size=5000)
    with open(paths["JSON Lines"], "w", encoding="utf-8") as lines:
        lines.writelines(f"{json.dumps(row, ensure_ascii=False)}\n" for row in table.to_pylist())
    return paths, pc.sum(pc.binary_length(table["text"])).as_py() / 1e6


def cases(options: argparse.Namespace) -> Iterator[Case]:
    import shardpipe as sp
    from shardpipe.cores import usable_cores

    os.environ["RAYON_NUM_THREADS"] = str(usable_cores())
    paths, megabytes = _inputs(options.corpus or corpus(), options.scale)
    tokenizer = WORK / "tokenize" / "tokenizer.json"
    tokenizer.write_text(sp.Tokenizer.from_pretrained(MODEL).to_json(), encoding="utf-8")
    tokenizer.with_name("config.json").write_text(json.dumps({"eos_token_id": EOS}))
    contenders = [
        Contender("shardpipe", run_shardpipe),
        _peer("tokenizers"),
        _peer("gigatoken", own_threads=True),
        _peer("gigatoken", " serial", own_threads=False),
        Contender("plain script, tokenizers 0.23", run_plain_script),
    ]
    for label, path in paths.items():
        arguments = {"tokenizer": str(tokenizer), "texts": str(path)}
        yield Case(f"tokenize, {label}", megabytes, "MB", contenders, arguments)


if __name__ == "__main__":
    main(cases)
