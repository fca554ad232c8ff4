"""What the demo converts, made with no download: latents, source code and a tokenizer."""

from __future__ import annotations

import re
import sysconfig
from collections import Counter
from pathlib import Path

import torch

import shardpipe as sp

LATENT_SHAPE = (1, 21, 16, 15, 26)

_FILES = 60
_WORDS = 400


def write_latents(folder: Path) -> None:
    """`.pt` files of {prompt: latents}, with the faults of real ones: a repeat and a cut file."""
    folder.mkdir(parents=True)
    noise = torch.Generator().manual_seed(0)
    prompts = [*(f"a video of scene {n}" for n in range(_FILES - 1)), "a video of scene 0"]
    for number, prompt in enumerate(prompts):
        latents = 1 + torch.randn(LATENT_SHAPE, generator=noise) / 4
        torch.save({prompt: latents}, folder / f"{number:03}.pt")
    cut = folder / "007.pt"
    cut.write_bytes(cut.read_bytes()[:1000])


def standard_library() -> sp.Pipe:
    """A record for each top-level module of Python's standard library."""
    return sp.read_text(Path(sysconfig.get_path("stdlib"), "*.py"), by="file")


def word_tokenizer(texts: sp.Pipe) -> sp.Tokenizer:
    """Byte-level BPE whose merges spell out the commonest words, letter by letter."""
    words = Counter(
        word for record in texts.take(20) for word in re.findall(r" ?[a-z]+| +", record["text"])
    )
    # GPT-2's spelling of the 256 bytes, in which a space is Ġ.
    tokens = dict.fromkeys(map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)]))
    merges = []
    for word, _ in words.most_common(_WORDS):
        word = word.replace(" ", "Ġ")
        for end in range(2, len(word) + 1):
            if word[:end] not in tokens:
                tokens[word[:end]] = None
                merges.append((word[: end - 1], word[end - 1]))
    vocab = {token: id_ for id_, token in enumerate([*tokens, "<EOS>"])}
    return sp.Tokenizer(vocab, merges, name="demo")
