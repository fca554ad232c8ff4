"""Encoding a real corpus: a fresh tokenizer, its first pass, on every usable core.

Loading the tokenizer is not timed. Each peer gets the texts in the form that it is fastest on,
and its result is turned into flat ids only after the clock has stopped. The peers that are over ten
times slower than we are do the first tenth of the texts, unless `--whole` is given.
"""

from __future__ import annotations

import argparse
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from corpus import digest, prepared
from harness import Case, Contender, is_wanted, main, peer_python, timed

# gigatoken refuses SmolLM2, whose vocabulary lacks some bytes. It and fastokens read only BPE,
# and tiktoken has neither normalizers nor a second split.
MODELS = {
    "GPT-2": ("openai-community/gpt2", ["gigatoken", "fastokens", "tiktoken"]),
    "SmolLM2": ("HuggingFaceTB/SmolLM2-135M-Instruct", ["fastokens"]),
    "Pythia": ("EleutherAI/pythia-70m", ["gigatoken", "fastokens"]),
    "BERT (WordPiece)": ("google-bert/bert-base-uncased", []),
    "T5 (Unigram)": ("google-t5/t5-small", []),
}
SLOW = {("GPT-2", "tiktoken"), ("SmolLM2", "fastokens")}
PEER_VERSIONS = {
    "tokenizers": "1.0.0",
    "gigatoken": "0.10.0",
    "fastokens": "0.3.5",
    "tiktoken": "0.14.0",
}
GPT2_PATTERN = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"


def _column(texts: str, rows: int | None = None) -> Any:
    import pyarrow.parquet as pq

    return pq.read_table(texts)["text"][:rows]


def _digest_rows(rows: Sequence[Any], is_whole: bool = True) -> str:
    import numpy as np

    arrays = [np.asarray(row, np.uint32) for row in rows]
    return digest(np.concatenate(arrays), [len(array) for array in arrays], is_whole=is_whole)


def run_shardpipe(tokenizer: str, texts: str, arrow: bool) -> str:
    import numpy as np

    from shardpipe.text.tokenizer import Tokenizer

    loaded = Tokenizer.from_pretrained(tokenizer)
    batch = _column(texts) if arrow else _column(texts).to_pylist()
    with timed():
        ids, offsets = loaded.encode_batch(batch, add_special_tokens=False)
    return digest(ids, np.diff(offsets))


def run_tokenizers(tokenizer: str, texts: str) -> str:
    import numpy as np
    from tokenizers import Tokenizer

    loaded, batch = Tokenizer.from_file(tokenizer).compile(), _column(texts).to_pylist()
    with timed():
        rows = loaded.encode_batch(batch, add_special_tokens=False)
    return _digest_rows([np.from_dlpack(row.ids_dlpack) for row in rows])


def run_old_tokenizers(tokenizer: str, texts: str, rows: int | None) -> str:
    from tokenizers import Tokenizer

    loaded, batch = Tokenizer.from_file(tokenizer), _column(texts, rows).to_pylist()
    ids = []
    with timed():
        for at in range(0, len(batch), 1000):
            encodings = loaded.encode_batch_fast(batch[at : at + 1000], add_special_tokens=False)
            ids += [encoding.ids for encoding in encodings]
    return _digest_rows(ids, rows is None)


def run_gigatoken(tokenizer: str, texts: str) -> str:
    import awkward as ak
    from gigatoken import Tokenizer

    loaded, batch = Tokenizer(tokenizer), ak.Array(_column(texts).to_pylist())
    with timed():
        rows = loaded.encode_batch(batch)
    return digest(ak.to_numpy(ak.flatten(rows)), ak.to_numpy(ak.num(rows)))


def run_fastokens(tokenizer: str, texts: str, rows: int | None = None) -> str:
    import numpy as np
    from fastokens import Tokenizer

    loaded, batch = Tokenizer.from_file(tokenizer), _column(texts, rows).to_pylist()
    with timed():
        ids, offsets = loaded.encode_batch_flat(batch)
    lengths = np.diff(np.frombuffer(offsets, np.int64))
    return digest(np.frombuffer(ids, np.uint32), lengths, is_whole=rows is None)


def run_tiktoken(tokenizer: str, texts: str, rows: int | None) -> str:
    from tiktoken import Encoding

    # GPT-2's first 256 ids spell the bytes: the printable ones, then the rest.
    vocab = json.loads(Path(tokenizer).read_text(encoding="utf-8"))["model"]["vocab"]
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    in_order = printable + sorted(set(range(256)) - set(printable))
    byte_of = {token: in_order[id_] for token, id_ in vocab.items() if id_ < 256}
    special = {"<|endoftext|>": vocab.pop("<|endoftext|>")}
    ranks = {bytes(byte_of[char] for char in token): id_ for token, id_ in vocab.items()}
    loaded = Encoding("gpt2", pat_str=GPT2_PATTERN, mergeable_ranks=ranks, special_tokens=special)
    batch, threads = _column(texts, rows).to_pylist(), int(os.environ["RAYON_NUM_THREADS"])
    with timed():
        ids = loaded.encode_batch(batch, num_threads=threads, allowed_special="all")
    return _digest_rows(ids, rows is None)


def python_with(package: str) -> str:
    pinned = f"{package}=={PEER_VERSIONS[package]}"
    return peer_python(package, pinned, "numpy", "pyarrow", "zstandard")


def cases(options: argparse.Namespace) -> Iterator[Case]:
    from huggingface_hub import hf_hub_download

    from shardpipe.cores import usable_cores

    os.environ["RAYON_NUM_THREADS"] = str(usable_cores())
    texts = prepared(options)
    first: dict[str, Any] = {"arguments": {"rows": texts.first_rows}, "share": texts.share}
    for label, (model, peers) in MODELS.items():
        if options.only not in (title := f"encode, {label}"):
            continue
        contenders = [Contender("shardpipe, Arrow", run_shardpipe, {"arrow": True})]
        for package in ["tokenizers", *peers]:
            if is_wanted(name := f"{package} {PEER_VERSIONS[package]}", options):
                run, part = globals()[f"run_{package}"], first if (label, package) in SLOW else {}
                contenders.append(Contender(name, run, python=python_with(package), **part))
        if label == "GPT-2":
            contenders.append(Contender("tokenizers 0.23", run_old_tokenizers, **first))
            contenders.append(Contender("shardpipe, list of str", run_shardpipe, {"arrow": False}))
        arguments = {"tokenizer": hf_hub_download(model, "tokenizer.json"), "texts": texts.parquet}
        yield Case(title, texts.megabytes, "MB", contenders, arguments)


if __name__ == "__main__":
    main(cases)
