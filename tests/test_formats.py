"""What earlier releases stored must keep opening. Add fixtures; never remake one."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import tiny
import torch

import afterword
from afterword.formats import VERSIONS

FIXTURES = Path(__file__).with_name("fixtures")


@pytest.fixture(params=sorted(FIXTURES.iterdir()), ids=lambda path: path.name)
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("run", ["ppo", "klpo", "ilql"])
def test_a_run_resumes_to_what_it_gave_then(stored, run):
    metrics = afterword.train(out=run, resume=True, steps=3).metrics
    assert [line["step"] for line in tiny.lines(f"{run}/metrics.jsonl")] == [1, 2, 3]
    assert {name: metrics[name] for name in stored[run]} == pytest.approx(
        stored[run], rel=1e-3, abs=1e-6
    )


def test_guided_decoding_gives_what_it_gave_then(stored):
    lines = afterword.generate(
        model="ilql", prompt="a", guidance=50, samples=4, max_new_tokens=4, precision="fp32"
    )
    assert [line["completion"] for line in lines] == stored["guided"]


def test_a_store_verifies_and_trains(stored):
    run = afterword.train(
        model="model", rollouts="store", steps=1, out="run", precision="fp32", report=False
    )
    assert run.metrics["grad_norm"] == pytest.approx(stored["store"], rel=1e-3)


@pytest.mark.parametrize("kind", VERSIONS)
def test_a_newer_version_is_refused(stored, kind):
    def rewrite(file):
        text = Path(file).read_text()
        Path(file).write_text(
            text.replace('"format_version": 1', '"format_version": 99').replace(
                "format_version = 1", "format_version = 99"
            )
        )

    if kind == "q_heads":
        safetensors.torch.save_file(
            {"x": torch.zeros(1)}, "ilql/q_heads.safetensors", {"format_version": "99"}
        )
    else:
        rewrite(
            {
                "run": "ppo/config.toml",
                "checkpoint": "ppo/checkpoints/step-000002/state.json",
                "store": "store/store.json",
            }[kind]
        )
    with pytest.raises(afterword.UsageError, match=f"{kind} format 99.*Upgrade"):
        if kind == "q_heads":
            afterword.generate(model="ilql", prompt="a", max_new_tokens=1)
        elif kind == "store":
            afterword.train(model="model", rollouts="store", out="run")
        else:
            afterword.train(out="ppo", resume=True, steps=3)
