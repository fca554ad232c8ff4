"""`shardpipe tokenize` on the large corpus, from Parquet and compressed JSON Lines to zstd shards.

Every contender imports its libraries, loads the tokenizer, reads, cleans, encodes, appends EOS,
compresses at level 3, and syncs its shards and their row offsets. All of that is timed.
"""

from __future__ import annotations

import argparse
import compileall
import json
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from corpus import digest, large_corpus, prepared, stored
from encode import PEER_VERSIONS, awkward_ids, awkward_strings, python_with
from harness import OUTPUT, Case, Contender, is_wanted, main, timed
from vocabularies import tokenizer_file

MODELS = {"Qwen 2": "uint32", "GPT-2": "uint16"}
SUFFIXES = [".parquet", ".jsonl.gz", ".jsonl.zst"]
PARQUET_ROWS = 1000
JSON_BLOCK_BYTES = 8 * 2**20
UNWANTED = "[\x00-\x08\x0b-\x1f\x7f-\x9f\ufeff]"


def _digest(lengths: Any, dtype: str) -> str:
    import numpy as np
    import zstandard

    ids = np.empty(lengths.sum(), dtype)
    rest = memoryview(ids).cast("B")
    for path in sorted(OUTPUT.glob("*.bin.zst")):
        with zstandard.open(path) as frames:
            while size := frames.readinto(rest):
                rest = rest[size:]
    return digest(ids, lengths)


def run_shardpipe(tokenizer: str, texts: str, dtype: str) -> str:
    with timed():
        from shardpipe.cli.main import main as command

        flags = {"dataset": texts, "tokenizer": tokenizer, "output-dir": OUTPUT, "max-length": 0}
        sys.argv[1:] = ["tokenize", *(f"--{flag}={value}" for flag, value in flags.items())]
        if status := command():
            sys.exit(status)
    import shardpipe as sp

    return _digest(sp.open(OUTPUT).lengths, dtype)


def _by_hand(
    tokenizer: str, texts: str, dtype: str, encode: Callable[[Any], tuple[Any, Any]]
) -> None:
    """Arrow cleans, and the peer encodes."""
    import numpy as np
    import pyarrow.compute as pc

    def clean(column: Any) -> Any:
        # One search is cheaper than two replacements, and few texts need them.
        is_dirty = pc.match_substring_regex(column, UNWANTED)
        dirty = pc.replace_substring_regex(column.filter(is_dirty), "\r\n?", "\n")
        dirty = pc.replace_substring_regex(dirty, UNWANTED, "")
        column = pc.replace_with_mask(column, is_dirty, dirty) if len(dirty) else column
        column = pc.utf8_trim_whitespace(column)
        is_filled = pc.greater(pc.binary_length(column), 0)
        return column if pc.all(is_filled).as_py() else column.filter(is_filled)

    def documents(column: Any) -> tuple[Any, Any]:
        ids, lengths = encode(clean(column))
        return np.insert(ids.astype(dtype, copy=False), np.cumsum(lengths), eos), lengths + 1

    eos = json.loads(Path(tokenizer).with_name("config.json").read_text())["eos_token_id"]
    _convert_files(texts, documents)


def _convert_files(texts: str, documents: Callable[[Any], tuple[Any, Any]]) -> None:
    """Each core reads a file of its own, and stores the ids and lengths of its `documents`."""
    import numpy as np
    import pyarrow.json as pj
    import pyarrow.parquet as pq
    import zstandard

    def convert(path: Path) -> None:
        if path.suffix == ".parquet":
            batches = pq.ParquetFile(path).iter_batches(PARQUET_ROWS, columns=["text"])
        else:
            batches = pj.open_json(path, pj.ReadOptions(block_size=JSON_BLOCK_BYTES))
        stem = OUTPUT / path.name
        with open(f"{stem}.bin.zst", "wb") as shard, open(f"{stem}.lengths", "wb") as index:
            for batch in batches:
                ids, lengths = documents(batch["text"])
                shard.write(zstandard.compress(ids, 3))
                index.write(lengths.astype(np.int64))
            for file in shard, index:
                file.flush()
                os.fsync(file.fileno())

    OUTPUT.mkdir()
    with ThreadPoolExecutor(int(os.environ["RAYON_NUM_THREADS"])) as pool:
        list(pool.map(convert, sorted(Path(texts).iterdir())))


def _digest_by_hand(dtype: str) -> str:
    import numpy as np

    lengths = [np.fromfile(path, np.int64) for path in sorted(OUTPUT.glob("*.lengths"))]
    return _digest(np.concatenate(lengths), dtype)


def run_tokenizers(tokenizer: str, texts: str, dtype: str) -> str:
    def encode(column: Any) -> tuple[Any, Any]:
        encodings = loaded.encode_batch(column.to_pylist(), add_special_tokens=False)
        rows = [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]
        return np.concatenate(rows), np.array([len(row) for row in rows])

    with timed():
        import numpy as np
        from tokenizers import Tokenizer

        loaded = Tokenizer.from_file(tokenizer).compile()
        _by_hand(tokenizer, texts, dtype, encode)
    return _digest_by_hand(dtype)


def run_gigatoken(tokenizer: str, texts: str, dtype: str, own_threads: bool) -> str:
    def encode(column: Any) -> tuple[Any, Any]:
        return awkward_ids(loaded.encode_batch(awkward_strings(column), parallel=own_threads))

    with timed():
        from gigatoken import Tokenizer

        loaded = Tokenizer(tokenizer)
        _by_hand(tokenizer, texts, dtype, encode)
    return _digest_by_hand(dtype)


def _our_documents(tokenizer: str) -> Callable[[Any], tuple[Any, Any]]:
    import numpy as np
    import pyarrow.compute as pc

    from shardpipe import lazy_torch

    lazy_torch.defer()
    from shardpipe.text.cleaning import clean_texts
    from shardpipe.text.tokenizer import Tokenizer

    def documents(column: Any) -> tuple[Any, Any]:
        column = clean_texts(column)
        is_filled = pc.binary_length(column).to_numpy() > 0
        column = column if is_filled.all() else column.filter(is_filled)
        ids, offsets = loaded.encode_documents(column, threads=1)[:2]
        return ids, np.diff(offsets)

    loaded = Tokenizer.from_pretrained(tokenizer)
    return documents


def run_floor(tokenizer: str, texts: str, dtype: str) -> str:
    """The same loop over our own cleaning and encoding, with no engine round them."""
    with timed():
        _convert_files(texts, _our_documents(tokenizer))
    return _digest_by_hand(dtype)


def run_without_encoding(tokenizer: str, texts: str, dtype: str) -> str:
    """The loop with its ids at hand. It only reads, compresses and syncs, and imports nothing."""

    def name_of(column: Any) -> tuple[int, str]:
        return len(column), column[0].as_py()

    def remembered(column: Any) -> tuple[Any, Any]:
        return made.setdefault(name_of(column), documents(column))

    documents, made = _our_documents(tokenizer), {}
    _convert_files(texts, remembered)
    shutil.rmtree(OUTPUT)
    with timed():
        _convert_files(texts, lambda column: made[name_of(column)])
    return _digest_by_hand(dtype)


def _peers(options: argparse.Namespace) -> Iterator[Contender]:
    variants: list[tuple[str, str, dict[str, Any]]] = [
        ("tokenizers", "", {}),
        ("gigatoken", " parallel", {"own_threads": True}),
        ("gigatoken", " serial", {"own_threads": False}),
    ]
    for package, variant, arguments in variants:
        if is_wanted(name := f"by hand, {package} {PEER_VERSIONS[package]}{variant}", options):
            yield Contender(name, globals()[f"run_{package}"], arguments, python_with(package))


def cases(options: argparse.Namespace) -> Iterator[Case]:
    import shardpipe
    from shardpipe.cores import usable_cores

    compileall.compile_dir(shardpipe.__path__[0], quiet=1)  # as pip has done for the peers
    os.environ["RAYON_NUM_THREADS"] = str(usable_cores())
    for label, dtype in MODELS.items():
        for suffix in SUFFIXES:
            if options.only in (title := f"tokenize, {label}, {suffix}"):
                texts = prepared(options.corpus or large_corpus(), options)
                contenders = [Contender("shardpipe", run_shardpipe), *_peers(options)]
                contenders.append(Contender("floor, by hand with our tokenizer", run_floor))
                contenders.append(Contender("floor, with no encoding", run_without_encoding))
                files = {"tokenizer": tokenizer_file(label), "texts": str(stored(texts, suffix))}
                yield Case(title, texts.megabytes, "MB", contenders, {**files, "dtype": dtype})


if __name__ == "__main__":
    main(cases)
