"""Counts calls across processes, through a file."""

from pathlib import Path


class CallLog:
    """An identity function that notes each value."""

    def __init__(self, path):
        self._path = Path(path)
        self.clear()

    def __call__(self, record):
        with open(self._path, "a") as log:
            log.write(f"{record}\n")
        return record

    def calls(self):
        return self._path.read_text().splitlines()

    def clear(self):
        self._path.write_text("")
