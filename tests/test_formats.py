"""What earlier releases stored must keep opening. Add fixtures; never remake one."""

import json
import re
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import tiny
import torch
from tiny import FIXTURES

import afterword
from afterword._support.formats import VERSIONS


@pytest.fixture(params=sorted(FIXTURES.iterdir()), ids=lambda path: path.name)
def stored(request, tmp_path, monkeypatch):
    """A version's folder holds only what changed in it, and is laid over the earlier ones."""
    monkeypatch.chdir(tmp_path)
    expected = {}
    for version in sorted(x for x in FIXTURES.iterdir() if x <= request.param):
        for item in version.iterdir():
            shutil.rmtree(item.name, ignore_errors=True)
        shutil.copytree(version, tmp_path, dirs_exist_ok=True)
        expected |= json.loads(Path("expected.json").read_text())
    return expected


@pytest.mark.parametrize("run", ["ppo", "klpo", "ilql", "memory"])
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


def test_a_conversation_goes_on_as_it_did_then(stored):
    model = afterword.MemoryModel("memory", max_new_tokens=4, temperature=0, precision="fp32")
    answer, state = model.reply("a?", model.load("conversation.safetensors"))
    assert answer == stored["reply"]
    assert state.flatten().tolist() == pytest.approx(stored["state"], abs=1e-4)


def resume():
    afterword.train(out="ppo", resume=True, steps=3)


def converse():
    afterword.MemoryModel("memory").load("conversation.safetensors")


READERS = {
    "run": ("ppo/config.toml", resume),
    "checkpoint": ("ppo/checkpoints/step-000002/state.json", resume),
    "store": (
        "store/store.json",
        lambda: afterword.train(model="model", rollouts="store", out="r"),
    ),
    "q_heads": (
        "ilql/q_heads.safetensors",
        lambda: afterword.generate(model="ilql", prompt="a", max_new_tokens=1),
    ),
    "memory": ("memory/memory.safetensors", converse),
    "memory_state": ("conversation.safetensors", converse),
}


@pytest.mark.parametrize("kind", [x for x in VERSIONS if x != "engine"])  # see tests/engine
def test_a_newer_version_is_refused(stored, kind):
    file, read = Path(READERS[kind][0]), READERS[kind][1]
    if file.suffix == ".safetensors":
        safetensors.torch.save_file({"x": torch.zeros(1)}, file, {"format_version": "99"})
    else:
        file.write_text(re.sub(r"(format_version\W+)\d+", r"\g<1>99", file.read_text()))
    with pytest.raises(afterword.UsageError, match=f"{kind} format 99.*Upgrade"):
        read()
