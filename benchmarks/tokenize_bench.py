"""`shardpipe tokenize`, from Parquet and from JSON Lines to zstd shards of whole documents.

Every contender reads, cleans, encodes with GPT-2, appends EOS, compresses at level 3, and syncs
its shards and their row offsets. Loading the tokenizer is not timed. Our shards are read back by a
`DataLoader`. The plain script does the first tenth of the texts, unless `--whole` is given.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from corpus import digest, prepared
from encode import PEER_VERSIONS, python_with
from harness import INPUTS, OUTPUT, Case, Contender, is_wanted, main, timed

MODEL, EOS = "openai-community/gpt2", 50256
SHARD_ROWS = 10_000
JSON_BLOCK_BYTES = 8 * 2**20
UNWANTED = "[\x00-\x08\x0b-\x1f\x7f-\x9f\ufeff]"


def _digest(is_whole: bool = True) -> str:
    import numpy as np
    import zstandard

    ids = b"".join(zstandard.decompress(x.read_bytes()) for x in sorted(OUTPUT.glob("*.bin.zst")))
    ends = [np.fromfile(path, np.int64) for path in sorted(OUTPUT.glob("*.idx"))]
    lengths = np.concatenate([np.diff(each, prepend=0) for each in ends])
    return digest(np.frombuffer(ids, np.uint16), lengths, is_whole=is_whole)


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
    import torch

    import shardpipe as sp
    from shardpipe import TokenSink, read_corpus, tokenize  # noqa: F401

    loaded = sp.Tokenizer.from_pretrained(tokenizer)
    with timed():
        tokenize(texts, loaded, OUTPUT, max_length=0, batch_size=SHARD_ROWS, progress=False)
    loader = torch.utils.data.DataLoader(sp.open(OUTPUT), 1000, collate_fn=list)
    rows = [row["input_ids"] for batch in loader for row in batch]
    return digest(torch.cat(rows).numpy(), [len(row) for row in rows])


def run_plain_script(tokenizer: str, texts: str, first_rows: int | None) -> str:
    """A loop over batches. `tokenizers` itself spreads each batch over the cores."""
    import numpy as np
    import pyarrow.parquet as pq
    from tokenizers import Tokenizer

    def read() -> Iterator[str]:
        if texts.endswith(".parquet"):
            for batch in pq.ParquetFile(texts).iter_batches(1000, columns=["text"]):
                yield from batch["text"].to_pylist()
        else:
            with open(texts, encoding="utf-8") as lines:
                yield from (json.loads(line)["text"] for line in lines)

    loaded, unwanted = Tokenizer.from_file(tokenizer), re.compile(UNWANTED)
    loaded.encode_special_tokens = True
    with timed():
        OUTPUT.mkdir()
        wanted = itertools.islice(read(), first_rows)
        lines = (text.replace("\r\n", "\n").replace("\r", "\n") for text in wanted)
        cleaned = filter(None, (unwanted.sub("", text).strip() for text in lines))
        batches = iter(lambda: list(itertools.islice(cleaned, SHARD_ROWS)), [])
        for number, batch in enumerate(batches):
            rows = [[*encoding.ids, EOS] for encoding in loaded.encode_batch_fast(batch)]
            ids = np.fromiter(itertools.chain.from_iterable(rows), np.uint16)
            _write_shard(number, ids, [len(row) for row in rows])
    return _digest(first_rows is None)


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


def _peers(options: argparse.Namespace) -> Iterator[Contender]:
    variants: list[tuple[str, str, dict[str, Any]]] = [
        ("tokenizers", "", {}),
        ("gigatoken", "", {"own_threads": True}),
        ("gigatoken", " serial", {"own_threads": False}),
    ]
    for package, variant, arguments in variants:
        if is_wanted(name := f"by hand, {package} {PEER_VERSIONS[package]}{variant}", options):
            yield Contender(name, globals()[f"run_{package}"], arguments, python_with(package))


def cases(options: argparse.Namespace) -> Iterator[Case]:
    import shardpipe as sp
    from shardpipe.cores import usable_cores

    os.environ["RAYON_NUM_THREADS"] = str(usable_cores())
    texts = prepared(options)
    (folder := INPUTS / "gpt2").mkdir(exist_ok=True)
    tokenizer = folder / "tokenizer.json"
    tokenizer.write_text(sp.Tokenizer.from_pretrained(MODEL).to_json(), encoding="utf-8")
    tokenizer.with_name("config.json").write_text(json.dumps({"eos_token_id": EOS}))
    first = {"first_rows": texts.first_rows}
    contenders = [
        Contender("shardpipe", run_shardpipe),
        *_peers(options),
        Contender("plain script, tokenizers 0.23", run_plain_script, first, share=texts.share),
    ]
    for label, path in {"Parquet": texts.parquet, "JSON Lines": texts.jsonl}.items():
        arguments = {"tokenizer": str(tokenizer), "texts": path}
        yield Case(f"tokenize, {label}", texts.megabytes, "MB", contenders, arguments)


if __name__ == "__main__":
    main(cases)
