"""Encoding a real corpus: a fresh tokenizer, its first pass, on every usable core.

Loading the tokenizer is not timed. Each peer gets the texts in the form that it is fastest on,
and its result is turned into flat ids only after the clock has stopped.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from corpus import corpus
from harness import Case, Contender, main, peer_python, timed

# gigatoken refuses SmolLM2, whose vocabulary lacks some bytes. It and fastokens read only BPE,
# and tiktoken has neither normalizers nor a second split.
MODELS = {
    "GPT-2": ("openai-community/gpt2", ["gigatoken", "fastokens", "tiktoken"]),
    "SmolLM2": ("HuggingFaceTB/SmolLM2-135M-Instruct", ["fastokens"]),
    "Pythia": ("EleutherAI/pythia-70m", ["gigatoken", "fastokens"]),
    "BERT (WordPiece)": ("google-bert/bert-base-uncased", []),
    "T5 (Unigram)": ("google-t5/t5-small", []),
}
PEER_VERSIONS = {
    "tokenizers": "1.0.0",
    "gigatoken": "0.10.0",
    "fastokens": "0.3.5",
    "tiktoken": "0.14.0",
}
GPT2_PATTERN = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"


def _column(texts: str) -> Any:
    import pyarrow.parquet as pq

    return pq.read_table(texts, columns=["text"])["text"]


def _digest(ids: Any, lengths: Any) -> str:
    import numpy as np

    digest = hashlib.sha256(np.ascontiguousarray(ids, np.uint32))
    digest.update(np.ascontiguousarray(lengths, np.int64))
    return digest.hexdigest()


def _digest_rows(rows: Sequence[Any]) -> str:
    import numpy as np

    arrays = [np.asarray(getattr(row, "ids", row), np.uint32) for row in rows]
    return _digest(np.concatenate(arrays), [len(array) for array in arrays])


def run_shardpipe(tokenizer: str, texts: str, arrow: bool) -> str:
    import numpy as np

    from shardpipe.text.tokenizer import Tokenizer

    loaded = Tokenizer.from_pretrained(tokenizer)
    batch = _column(texts) if arrow else _column(texts).to_pylist()
    with timed():
        ids, offsets = loaded.encode_batch(batch, add_special_tokens=False)
    return _digest(ids, np.diff(offsets))


def run_tokenizers(tokenizer: str, texts: str) -> str:
    from tokenizers import Tokenizer

    loaded, batch = Tokenizer.from_file(tokenizer).compile(), _column(texts).to_pylist()
    with timed():
        rows = loaded.encode_batch(batch, add_special_tokens=False)
    return _digest_rows(rows)


def run_old_tokenizers(tokenizer: str, texts: str) -> str:
    from tokenizers import Tokenizer

    loaded, batch = Tokenizer.from_file(tokenizer), _column(texts).to_pylist()
    rows = []
    with timed():
        for at in range(0, len(batch), 1000):
            encodings = loaded.encode_batch_fast(batch[at : at + 1000], add_special_tokens=False)
            rows += [encoding.ids for encoding in encodings]
    return _digest_rows(rows)


def run_gigatoken(tokenizer: str, texts: str) -> str:
    import awkward as ak
    from gigatoken import Tokenizer

    loaded, batch = Tokenizer(tokenizer), ak.Array(_column(texts).to_pylist())
    with timed():
        rows = loaded.encode_batch(batch)
    return _digest(ak.to_numpy(ak.flatten(rows)), ak.to_numpy(ak.num(rows)))


def run_fastokens(tokenizer: str, texts: str) -> str:
    import numpy as np
    from fastokens import Tokenizer

    loaded, batch = Tokenizer.from_file(tokenizer), _column(texts).to_pylist()
    with timed():
        ids, offsets = loaded.encode_batch_flat(batch)
    return _digest(np.frombuffer(ids, np.uint32), np.diff(np.frombuffer(offsets, np.int64)))


def run_tiktoken(tokenizer: str, texts: str) -> str:
    from tiktoken import Encoding

    # GPT-2's first 256 ids spell the bytes: the printable ones, then the rest.
    vocab = json.loads(Path(tokenizer).read_text(encoding="utf-8"))["model"]["vocab"]
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    in_order = printable + sorted(set(range(256)) - set(printable))
    byte_of = {token: in_order[id_] for token, id_ in vocab.items() if id_ < 256}
    special = {"<|endoftext|>": vocab.pop("<|endoftext|>")}
    ranks = {bytes(byte_of[char] for char in token): id_ for token, id_ in vocab.items()}
    loaded = Encoding("gpt2", pat_str=GPT2_PATTERN, mergeable_ranks=ranks, special_tokens=special)
    batch, threads = _column(texts).to_pylist(), int(os.environ["RAYON_NUM_THREADS"])
    with timed():
        rows = loaded.encode_batch(batch, num_threads=threads, allowed_special="all")
    return _digest_rows(rows)


def _peer(package: str) -> Contender:
    version = PEER_VERSIONS[package]
    python = peer_python(package, f"{package}=={version}", "numpy", "pyarrow")
    return Contender(f"{package} {version}", globals()[f"run_{package}"], python=python)


def cases(options: argparse.Namespace) -> Iterator[Case]:
    import pyarrow.compute as pc
    from huggingface_hub import hf_hub_download

    from shardpipe.cores import usable_cores

    os.environ["RAYON_NUM_THREADS"] = str(usable_cores())
    texts = str(options.corpus or corpus())
    megabytes = pc.sum(pc.binary_length(_column(texts))).as_py() / 1e6
    for label, (model, peers) in MODELS.items():
        contenders = [
            Contender("shardpipe, Arrow", run_shardpipe, {"arrow": True}),
            Contender("shardpipe, list of str", run_shardpipe, {"arrow": False}),
            *map(_peer, ["tokenizers", *peers]),
        ]
        if label == "GPT-2":
            contenders.append(Contender("tokenizers 0.23", run_old_tokenizers))
        arguments = {"tokenizer": hf_hub_download(model, "tokenizer.json"), "texts": texts}
        yield Case(f"encode, {label}", megabytes, "MB", contenders, arguments)


if __name__ == "__main__":
    main(cases)
