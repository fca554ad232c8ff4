import os

import pyarrow as pa
import pytest

needs_member_order = pytest.mark.skipif(
    pa.array([{"b": 0, "a": 0}]).type[0].name != "b",
    reason="this pyarrow sorts the members of the structs that it infers",
)


def skip_unless_in_ci(reason):
    """For a test that lacks a program. CI installs them all, so there it is a failure."""
    is_ci = os.environ.get("CI", "").lower() not in ("", "0", "false")
    (pytest.fail if is_ci else pytest.skip)(reason)
