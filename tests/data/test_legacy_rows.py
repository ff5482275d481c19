"""The digests below were made by the first release, as its checkpoints hold them."""

from pathlib import Path

import pandas
import pytest

from afterword.data.legacy import is_legacy_digest, legacy_table
from afterword.data.table import read_table
from afterword.settings.data import DataSettings


@pytest.mark.parametrize(
    ("name", "content", "digest", "was_right"),
    [
        ("a.csv", 'prompt,answer\n"a,\nb",007\nc,\n', "df7837f394a1c1f3", True),
        ("a.txt", "good\t1\nbad\t0\n", "290edfd3e779f3b9", True),
        ("a.csv", "prompt,answer,\na,1,\n", "c841b888e3ffdba8", False),
        ("a.csv", "prompt,answer\n'Tis,1\nb,2\nc',3\n", "d3f2e6f622e1fb0f", False),
        ("a.csv", "prompt, answer\na, 1\n", "fc1f39eb577be510", False),
        ("d/a.csv", "prompt,answer\na,007\n", "68e5f952d5cc4cc6", False),
    ],
)
def test_an_unchanged_file_is_recognised(tmp_path, name, content, digest, was_right):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(content)
    source = str(tmp_path / Path(name).parts[0])
    assert legacy_table(source, None).digest().startswith(digest)
    assert read_table(source).digest().startswith(digest) == was_right


def test_a_frame_with_a_gap_is_recognised():
    frame = pandas.DataFrame({"prompt": ["a", "b"], "n": [4, None]})
    assert legacy_table(frame, None).digest().startswith("e5dfaa20860a7be0")


def test_a_changed_file_is_not_recognised(tmp_path):
    (path := tmp_path / "a.csv").write_text("prompt,answer,\na,1,\n")
    settings = DataSettings.parse({"data": path})
    digest = legacy_table(settings.data, None).digest()
    assert is_legacy_digest(digest, settings.data, settings)
    path.write_text("prompt,answer,\na,2,\n")
    assert not is_legacy_digest(digest, settings.data, settings)
