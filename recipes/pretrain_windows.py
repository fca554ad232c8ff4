"""Pretraining on windows of token shards: convert once, and choose the context length later.

    python recipes/pretrain_windows.py --shards shards --length 64

If --shards does not exist, it is made from the bytes of some of Python's own source. For real
data, make it with `shardpipe tokenize --max-length 0 --val-fraction 0.01`.
"""

import argparse
import itertools
import sysconfig
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import nn

import shardpipe as sp

WIDTH, HEADS = 32, 2
END_OF_DOCUMENT = 256


def to_document(path):
    ids = np.append(np.fromfile(path, np.uint8).astype(np.uint16), END_OF_DOCUMENT)
    is_held_out = zlib.crc32(Path(path).name.encode()) % 8 == 0
    return {"input_ids": ids, "split": "val" if is_held_out else "train"}


def convert(shards):
    files = sp.list_files(sysconfig.get_path("stdlib"), "[a-d]*.py")
    print(files.map(to_document).write(sp.TokenSink(shards, dtype="uint16", split_field="split")))


class TinyModel(nn.Module):
    def __init__(self, vocab_size, length):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab_size, WIDTH), nn.Embedding(length, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0.0, batch_first=True)
        self.head = nn.Linear(WIDTH, vocab_size)

    def forward(self, ids, positions, documents):
        """Each token attends to the earlier ones of its own document."""
        visible = (documents[:, :, None] == documents[:, None, :]).tril()
        states = self.tokens(ids) + self.positions(positions)
        return self.head(self.layer(states, ~visible.repeat_interleave(HEADS, 0)))


def loss_of(model, batch):
    ids, positions, documents = batch["input_ids"], batch["position_ids"], batch["document_ids"]
    # A window has one extra token, so the targets are a shifted view of it.
    logits = model(ids[:, :-1], positions[:, :-1], documents[:, :-1])
    targets = ids[:, 1:].masked_fill(documents[:, 1:] != documents[:, :-1], -100)
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


@torch.no_grad()
def evaluate(model, batches):
    return float(np.mean([loss_of(model, batch).item() for batch in itertools.islice(batches, 4)]))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shards", type=Path, default=Path("shards"))
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args(argv)
    if not options.shards.exists():
        convert(options.shards)

    train, val = (sp.open(options.shards, split) for split in ("train", "val"))
    windows = train.windows(options.length, boundaries=True)
    held_out = val.windows(options.length, boundaries=True).stream().batch(options.batch)
    print(windows)

    torch.manual_seed(0)
    vocab_size = train.tokenizer.vocab_size if train.tokenizer else END_OF_DOCUMENT + 1
    model = TinyModel(vocab_size, options.length)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    before = evaluate(model, held_out)
    with sp.Loader(windows.stream(shuffle=True).batch(options.batch), workers=1) as loader:
        for batch in itertools.islice(loader, options.steps):
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            optimizer.step()
    after = evaluate(model, held_out)
    print(f"validation loss: {before:.2f} before, {after:.2f} after")
    return before, after


if __name__ == "__main__":
    main()
