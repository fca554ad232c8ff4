"""From a path or a URL to the folder that it names."""

from __future__ import annotations

import os
from typing import TypeAlias

from shardpipe.storage.folder import Folder, LocalFolder, SingleFile

PathLike: TypeAlias = "str | os.PathLike[str]"


def open_folder(path: PathLike | Folder) -> Folder:
    if isinstance(path, Folder):
        return path
    return SingleFile(path) if os.path.isfile(os.path.expanduser(path)) else LocalFolder(path)
