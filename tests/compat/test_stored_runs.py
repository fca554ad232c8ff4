"""What an earlier release left half done, this one continues."""

import json
import shutil

import pytest

import shardpipe as sp
from compat.stored_runs import PIPES, SAMPLES, conversion, shown
from support.formats import FORMATS
from support.recipe_inputs import stored_result


@pytest.mark.parametrize("name", PIPES)
def test_a_checkpoint_of_version_1_resumes_with_the_same_records(name):
    sample = json.loads((SAMPLES / "checkpoint-v1" / f"{name}.json").read_text())
    loader = sp.Loader(PIPES[name](), workers=2)
    loader.load_state_dict(sample["state"])
    assert shown(loader) == sample["rest"] != []


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_a_journal_of_version_1_is_continued(tmp_path, format):
    folder = shutil.copytree(SAMPLES / "journal-v1", tmp_path / "work")
    with pytest.raises(sp.UnfinishedError):
        sp.open(folder / format.name)
    assert 6 <= conversion(format, folder / format.name).resumed_at < 12
    conversion(format, tmp_path / "whole")
    assert stored_result(folder / format.name) == stored_result(tmp_path / "whole")
