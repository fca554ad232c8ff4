"""Train a small language model on several ranks, and survive being killed.

    shardpipe tokenize --dataset corpus/ --tokenizer openai-community/gpt2 --output-dir tokens
    torchrun --nproc-per-node 2 recipes/train_language_model.py tokens run/

Run the second command again after a crash: it ends with the same weights as an unbroken run.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import shardpipe as sp


class TinyLanguageModel(nn.Module):
    def __init__(self, vocabulary: int, width: int = 32) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.recur = nn.GRU(width, width, batch_first=True)
        self.predict = nn.Linear(width, vocabulary)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        logits = self.predict(self.recur(self.embed(ids[:, :-1]))[0])
        return nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())


def save(state: dict, path: Path) -> None:
    torch.save(state, path.with_suffix(".draft"))
    os.replace(path.with_suffix(".draft"), path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tokens")
    parser.add_argument("run", type=Path)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--context", type=int, default=64)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--save-every", type=int, default=10)
    args = parser.parse_args()

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    documents = sp.open(args.tokens)
    windows = documents.windows(args.context).stream(shuffle=True, seed=0)
    loader = sp.Loader(windows.batch(args.batch_size, drop_last=True), workers=2)
    model = nn.parallel.DistributedDataParallel(TinyLanguageModel(documents.tokenizer.vocab_size))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    # A reader's stream has the same state on every rank, so one checkpoint serves them all.
    parts, step = {"model": model, "optimizer": optimizer, "loader": loader}, 0
    args.run.mkdir(parents=True, exist_ok=True)
    if (latest := args.run / "latest.pt").exists():
        saved = torch.load(latest, weights_only=True)
        step = saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    for epoch in range(loader.epoch, args.epochs):
        loader.set_epoch(epoch)
        for batch in loader:
            loss = model(batch["input_ids"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if dist.get_rank() == 0 and step % args.save_every == 0:
                save({"step": step, **{name: x.state_dict() for name, x in parts.items()}}, latest)
                print(f"epoch {epoch}, step {step}: loss {loss.item():.3f}", flush=True)

    if dist.get_rank() == 0:
        save(model.module.state_dict(), args.run / "weights.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
