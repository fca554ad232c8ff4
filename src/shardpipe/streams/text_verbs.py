"""The methods of a pipe that turn text into batches of tokens."""

from shardpipe.streams.base import BasePipe


class TextVerbs(BasePipe):
    pass
