"""What the first release left half done on a cluster, this one continues."""

import json

import pytest

from compat import released_runs as released


@pytest.mark.parametrize("name", released.ON_RAY)
def test_an_unfinished_conversion_of_the_release_is_continued(host, tmp_path, name):
    if name in ("ray-spilling", "ray-tensors"):
        pytest.importorskip("numpy._core", reason="NumPy 2 pickled the rows in this sample's spill")
    released.unpack(name, tmp_path)
    assert list(tmp_path.glob(".out*/scratch/replies-*"))
    with released.inputs_in_place():
        host.call(lambda _: released.conversion(name)(tmp_path / "out", engine="ray"))
    expected = json.loads((released.FOLDER / f"{name}.json").read_text())
    assert released.result_of(tmp_path / "out") == expected
