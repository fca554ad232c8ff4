"""The methods of a pipe that load, cast and compute tensors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from shardpipe.errors import SchemaError, UsageError
from shardpipe.formats.fields import dtype_name
from shardpipe.streams.base import BasePipe
from shardpipe.streams.stages.casting import Cast
from shardpipe.streams.stages.loading import LoadNumpy, LoadTorch

if TYPE_CHECKING:
    from typing_extensions import Self


class TensorVerbs(BasePipe):
    def load_torch(self, *, weights_only: bool = True, mmap: bool = True) -> Self:
        """Replace each path with what `torch.save` put there, with its tensors on the CPU.

        Tensors, NumPy values and plain Python data load. A file that holds anything else, or is
        damaged, is a reject. `weights_only=False` unpickles anything, so a file can run code.
        Large files are mapped unless `mmap=False`, and must not change while they are in use.
        """
        return self.through(LoadTorch(weights_only, mmap))

    def load_numpy(self) -> Self:
        """Replace each path with its array (`.npy`) or its dict of arrays (`.npz`).

        A file that is damaged or holds pickled objects is a reject.
        """
        return self.through(LoadNumpy())

    def cast(
        self, dtypes: Mapping[str, object] | None = None, /, *, finite: bool = False, **more: object
    ) -> Self:
        """Make fields tensors of the given dtypes: `cast(latents="float16")`, or with a dict.

        Floats are rounded. A value that would overflow, wrap or lose its fraction rejects the
        record. NaN and infinity stay in a float field, unless `finite` makes them rejects too.
        """
        if not isinstance(dtypes, Mapping | None) or not (wanted := {**(dtypes or {}), **more}):
            raise UsageError('cast needs fields and their dtypes, as in cast(latents="float16")')
        try:
            names = tuple((field, dtype_name(dtype)) for field, dtype in wanted.items())
        except SchemaError as error:
            raise UsageError(str(error)) from None
        return self.through(Cast(names, finite))
