"""Rechunk and shuffle a robot dataset once, then train on whole chunks.

    python recipes/train_zarr_chunks.py [--src episodes.zarr]

Without --src it makes a tiny group. The three lines under "In place of" are all that an existing
trainer needs.
"""

import argparse
import tempfile
from pathlib import Path

import torch

import shardpipe as sp


def make_demo_group(path: Path) -> Path:
    def step(number: int) -> dict[str, torch.Tensor]:
        rgb = torch.full((2, 3, 8, 8), number * 4, dtype=torch.uint8)
        return {"action": torch.full((4, 2, 8), number / 64), "rgb": rgb}

    sp.from_iterable(range(62)).map(step).write(sp.ZarrSink(path, chunk_size=32))
    return path


def train(path: Path, epochs: int, batch_size: int) -> None:
    # In place of the trainer's own dataset and collate function. DataLoader(chunks, n,
    # shuffle=True, collate_fn=chunks.collate) gives batches of the same kind.
    chunks = sp.ZarrReader(path, chunks=True, drop_last=True)
    chunks_per_batch = max(batch_size // chunks.chunk_size, 1)
    batches = chunks.stream(shuffle=True).batch(chunks_per_batch, collate=chunks.collate)

    torch.manual_seed(0)
    policy = torch.nn.Linear(1, chunks[0]["action"][0].numel())
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.05)
    for epoch in range(epochs):
        batches.set_epoch(epoch)
        losses = []
        for batch in batches:
            brightness = batch["rgb"].flatten(1).float().mean(1, keepdim=True) / 255
            loss = torch.nn.functional.mse_loss(policy(brightness), batch["action"].flatten(1))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        print(f"epoch {epoch}: loss {sum(losses) / len(losses):.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--src", type=Path, help="a zarr group with action and rgb")
    parser.add_argument("--tgt", type=Path, help="keep the rechunked group here, and reuse it")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=16, help="in rows")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        target = args.tgt or Path(folder, "shuffled.zarr")
        if not target.exists():
            source = args.src or make_demo_group(Path(folder, "episodes.zarr"))
            sp.rechunk(source, target, chunk_size=4, shuffle=True)
        train(target, args.epochs, args.batch_size)


if __name__ == "__main__":
    main()
