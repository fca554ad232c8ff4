"""Optional dependencies."""

import importlib
from typing import Any

from shardpipe.errors import MissingExtraError


def require(module: str, *, extra: str, purpose: str) -> Any:
    """Import `module`, or say which command installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{purpose} needs the {error.name or module} package. "
            f"Install it with: pip install 'shardpipe[{extra}]'"
        ) from error
