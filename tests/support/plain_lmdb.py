"""LMDB stores written and read with the `lmdb` package alone, and `.pt` files to convert."""

from pathlib import Path

import lmdb
import numpy as np
import torch


def write_entries(path, entries, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with lmdb.open(str(path), map_size=2**28, sync=False, **options) as store:  # noqa: SIM117
        with store.begin(write=True) as transaction:
            for key, value in entries.items():
                transaction.put(key.encode() if isinstance(key, str) else key, value)


def read_entries(path):
    with lmdb.open(str(path), readonly=True, lock=False) as store, store.begin() as transaction:
        return {key.decode(): value for key, value in transaction.cursor()}


def trainer_entries(numbers, shape=(2, 3), *, shape_under_prompts=False):
    """Rows as the trainers' own scripts store them. Each is filled with its number."""
    entries = {}
    for row, number in enumerate(numbers):
        entries[f"latents_{row}_data"] = np.full(shape, number, np.float16).tobytes()
        entries[f"prompts_{row}_data"] = f"prompt {number} é".encode()
    sizes = " ".join(map(str, (len(numbers), *shape))).encode()
    count = sizes if shape_under_prompts else str(len(numbers)).encode()
    return {**entries, "latents_shape": sizes, "prompts_shape": count}


def trainer_record(number, shape=(2, 3)):
    return {"latents": torch.full(shape, number, dtype=torch.half), "prompts": f"prompt {number} é"}


def numbers_of(records):
    """The number of each record, once its latents and its prompt are seen to agree."""
    numbers = []
    for record in records:
        numbers.append(int(record["prompts"].split()[1]))
        assert record["latents"].dtype == torch.float16
        assert (record["latents"] == numbers[-1]).all()
    return numbers


def save_files(folder, contents):
    for name, content in contents.items():
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)
    return folder
