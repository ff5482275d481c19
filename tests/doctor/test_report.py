import json
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

HOSTILE = "</script><img src=x onerror=alert(1)> \x1b[31m [bold]b[/bold] {{ 7 * 7 }} " + "w" * 300


@pytest.fixture
def report(cli):
    tiny.train("run", steps=8, reward=[tiny.noise, "regex:a"], kl_coef=0.1, report=True)
    assert Path("run/report.html").exists()
    hostile = {"prompt": HOSTILE, "completion": f"<think>a plan</think>{HOSTILE}"}
    lines = [json.dumps(line | hostile) + "\n" for line in tiny.lines("run/samples.jsonl")]
    Path("run/samples.jsonl").write_text("".join(lines))
    cli("doctor", "run")
    return Path("run/report.html").resolve()


def test_long_episodes_stay_under_five_megabytes_and_text_stays_data(cli, report):
    episode = {"messages": [{"role": "assistant", "content": HOSTILE * 20}] * 40}
    lines = [json.dumps(line | episode) + "\n" for line in tiny.lines("run/samples.jsonl")]
    Path("run/samples.jsonl").write_text("".join(lines))
    assert cli("doctor", "run")[0] == 0
    assert 1e6 < report.stat().st_size < 5e6
    assert "onerror" in report.read_text() and "<img" not in report.read_text()


def test_ten_thousand_steps_stay_under_five_megabytes(cli, report):
    lines = tiny.lines("run/metrics.jsonl")
    long = (json.dumps(lines[step % 8] | {"step": step}) + "\n" for step in range(1, 10_001))
    Path("run/metrics.jsonl").write_text("".join(long))
    assert cli("doctor", "run")[0] == 0
    assert "10000 steps" in report.read_text() and report.stat().st_size < 5e6


def test_wandb_and_trackio_offline(tmp_path, monkeypatch):
    pytest.importorskip("wandb")
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HF_HUB_OFFLINE": "1"}
    for name, value in (offline | {"TRACKIO_DIR": tmp_path / "trackio"}).items():
        monkeypatch.setenv(name, str(value))
    script = f"import tiny; tiny.train({str(tmp_path / 'run')!r}, trackers=['wandb', 'trackio'])"
    subprocess.run(
        [sys.executable, "-c", script], cwd=Path(tiny.__file__).parent, check=True, timeout=200
    )
    for pattern in ("run/wandb/offline-*/*.wandb", "trackio/afterword.db*"):
        assert any(b"reward/mean" in file.read_bytes() for file in tmp_path.glob(pattern))
