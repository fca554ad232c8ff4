"""The way out to torch's DataPipes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import IterDataPipe


class PipeDataPipe(IterDataPipe[Any]):
    """Gives this consumer's records of a pipe, for DataPipe stages to go on from."""

    def __init__(self, pipe: Iterable[Any]) -> None:
        self.pipe = pipe

    def __iter__(self) -> Iterator[Any]:
        yield from self.pipe

    def sharding_filter(self, *_: Any, **__: Any) -> PipeDataPipe:
        """Does nothing: the pipe has sharded itself, and doing it twice would lose records."""
        return self

    def apply_sharding(self, instances: int, instance: int) -> None:
        """Marks this as a sharding point, so that torch refuses another one further down."""
