"""A tour: two conversions, then training from the shards and from the live graph."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

import shardpipe as sp
from shardpipe.recipes import demo_inputs

_STEPS = 30
_CONTEXT = 128
_BATCH = 16


def demo(folder: Path) -> None:
    """Run the tour in an empty folder, and print what each part did."""
    print("1. Generated .pt files to sharded LMDB. One repeats a prompt, and one is cut short.")
    demo_inputs.write_latents(folder / "pt")
    shape = demo_inputs.LATENT_SHAPE
    print(sp.lmdb_shards(folder / "pt", folder / "latents", shape=shape, num_shards=4))

    print("\n2. Python's standard library to token shards.")
    texts = demo_inputs.standard_library()
    tokenizer = demo_inputs.word_tokenizer(texts)
    documents = texts.clean_text().tokenize(tokenizer)
    print(documents.write(sp.TokenSink(folder / "tokens", tokenizer, rows_per_shard=50)))

    print(f"\n3. Tiny models, trained for {_STEPS} steps each.")
    latents = sp.open(folder / "latents").stream(shuffle=True).repeat().batch(4)
    _train("latents, from LMDB", sp.Loader(latents), _LatentModel)
    rows = sp.TokenReader(folder / "tokens").windows(_CONTEXT).stream(shuffle=True).batch(_BATCH)
    _train("text, from the shards", sp.Loader(rows), lambda: _TextModel(tokenizer.vocab_size))
    packed = documents.pack(_CONTEXT + 1).shuffle(1000).batch(_BATCH)
    live: DataLoader[Any] = DataLoader(packed, batch_size=None)
    _train("text, from the live graph", live, lambda: _TextModel(tokenizer.vocab_size))


class _LatentModel(nn.Module):
    """Predicts each frame from the one before."""

    def __init__(self) -> None:
        super().__init__()
        channels = demo_inputs.LATENT_SHAPE[2]
        self.predict = nn.Linear(channels, channels)

    def forward(self, batch: dict[str, Any]) -> torch.Tensor:
        frames = batch["latents"].float().movedim(2, -1)
        return nn.functional.mse_loss(self.predict(frames[:, :-1]), frames[:, 1:])


class _TextModel(nn.Module):
    """Predicts each token from the one before."""

    def __init__(self, vocabulary: int, width: int = 32) -> None:
        super().__init__()
        self.predict = nn.Sequential(nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary))

    def forward(self, batch: dict[str, Any]) -> torch.Tensor:
        ids = batch["input_ids"]
        logits = self.predict(ids[:, :-1])
        return nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())


def _train(title: str, batches: Iterable[dict[str, Any]], build: Callable[[], nn.Module]) -> None:
    torch.manual_seed(0)
    model = build()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    losses, rows, started = [], 0, time.perf_counter()
    for batch in itertools.islice(batches, _STEPS):
        loss = model(batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        rows += len(next(iter(batch.values())))
    rate = rows / (time.perf_counter() - started)
    print(f"  {title:<27}loss {losses[0]:.2f} > {losses[-1]:.2f}, {rows} rows ({rate:,.0f} rows/s)")
