"""The digests below were made by the first release, as its checkpoints hold them."""

from pathlib import Path

import pandas
import pytest

from afterword.data.table import Table
from afterword.runs.migrations import accepts_digest
from afterword.settings.data import DataSettings

QUOTED = "df7837f394a1c1f30049ab8a310ad50cf3b49b0b6fbf7c1c32826079cfc0d2cb"
TABBED = "290edfd3e779f3b92e50392def62d094cefb86691ef201984349cbdb44947b20"
TRAILING = "c841b888e3ffdba8b96aee376201b3614ff6f76a67a7cc3ca354c575d766648d"
APOSTROPHES = "d3f2e6f622e1fb0f9ca3a2ce9559a0e975d2b55a4f1d0d61de33d4cccc49a854"
SPACED = "fc1f39eb577be51088e6f29f7279dfee01726b5117646b24cbe8894490da0931"
FOLDER = "68e5f952d5cc4cc6dd60f7313d98e061dedb24051f813885dc451e0ba6949be6"
FRAME = "e5dfaa20860a7be0de991c354905a8076dba17e6f04b144a0ce21b78b9ebdee9"
LINES = Table("", [{"prompt": "prompt,answer"}, {"prompt": "a,1"}]).digest()


@pytest.fixture
def accepts(tmp_path):
    def check(name, content, digest, version=1):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content.encode())
        source = str(tmp_path / Path(name).parts[0])
        return accepts_digest(digest, version, "data", source, DataSettings.parse({}))

    return check


@pytest.mark.parametrize(
    ("name", "content", "digest", "warning"),
    [
        ("a.csv", 'prompt,answer\n"a,\nb",007\nc,\n', QUOTED, None),
        ("a.txt", "good\t1\nbad\t0\n", TABBED, None),
        ("a.txt", "prompt,answer\na,1\n", LINES, "is unchanged"),
        ("d/a.csv", "prompt,answer\na,007\n", FOLDER, "is unchanged"),
        ("a.csv", "prompt,answer,\na,1,\n", TRAILING, "Cannot verify"),
        ("a.csv", "prompt,answer\n'Tis,1\nb,2\nc',3\n", APOSTROPHES, "Cannot verify"),
        ("a.csv", "prompt, answer\na, 1\n", SPACED, "Cannot verify"),
    ],
)
def test_an_unchanged_file_is_accepted(accepts, caplog, name, content, digest, warning):
    assert accepts(name, content, digest)
    said = [x.getMessage() for x in caplog.records if x.name.endswith("migrations")]
    assert [warning in x for x in said] == [True] * bool(warning)


def test_a_frame_with_a_gap_is_recognised():
    frame = pandas.DataFrame({"prompt": ["a", "b"], "n": [4, None]})
    assert accepts_digest(FRAME, 1, "data", frame, DataSettings.parse({}))
    assert not accepts_digest(FRAME, 1, "data", frame[:1], DataSettings.parse({}))


@pytest.mark.parametrize(
    ("name", "content", "digest", "version"),
    [
        ("a.csv", 'prompt,answer\n"a,\nb",008\nc,\n', QUOTED, 1),
        ("a.csv", '\ufeffprompt;answer\r\n"a,\r\nb";008\r\n;\r\n', QUOTED, 1),
        ("a.tsv", "prompt\tanswer\nit's\t008\n", QUOTED, 1),
        ("a.jsonl", '{"prompt": "a"}\n', QUOTED, 1),
        ("a.txt", "good\t1\nbad\t1\n", TABBED, 1),
        ("a.txt", "one, two\nthree\n", LINES, 1),
        ("d/a.csv", "prompt,answer\na,008\n", FOLDER, 1),
        ("a.csv", "prompt,answer,\na,2,\n", TRAILING, 2),
    ],
)
def test_a_changed_file_is_refused(accepts, name, content, digest, version):
    assert not accepts(name, content, digest, version)
