"""The engine's examples run, and under torchrun give the gradient of one process."""

import re
import subprocess
from pathlib import Path

import chats
import pytest
import safetensors.torch
import tiny
import torch
from test_processes import TORCHRUN

EXAMPLES = Path(__file__).parents[2] / "examples"
CLASSIFIER = "lambda texts, **_: [{'label': 'POSITIVE', 'score': x} for x in tiny.noise(texts)]"


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("model"), chats.tokenizer("smollm2", "<|im_end|>")
    for part in (tokenizer, chats.model(tokenizer)):
        part.save_pretrained(folder)
    return folder


def own_loop(model, settings=""):
    """The example for three steps, with a tiny model and a reward that needs none."""
    code = (EXAMPLES / "own_loop.py").read_text().replace("= 40,", "= 3,")
    code = code.replace(
        '"distilbert/distilgpt2"',
        f"{str(model)!r}, device='cpu', precision='fp32', lr=1e-5{settings}",
    )
    return "import tiny\n" + re.sub(r"pipeline\(.*?\)", CLASSIFIER, code, flags=re.DOTALL)


def outcome(printed, folder):
    numbers = [float(x) for x in re.findall(r"\d\.\d+", printed)]
    return numbers, safetensors.torch.load_file(folder / "runs/own_loop/model.safetensors")


def test_own_loop_under_torchrun_equals_one_process(chat_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(tiny.__file__).parent), prepend=":")
    exec(own_loop(chat_model), {})
    numbers, weights = outcome(capsys.readouterr().out, tmp_path)
    sharded = own_loop(chat_model, ", shard=True").replace("runs/", "sharded/runs/")
    (tmp_path / "loop.py").write_text(
        own_loop(chat_model).replace("runs/", "whole/runs/") + sharded
    )
    printed = subprocess.check_output([*TORCHRUN, "loop.py"], text=True, timeout=300)
    assert len(numbers) == 6
    for name in ("whole", "sharded"):
        theirs, their_weights = outcome(printed, tmp_path / name)
        assert theirs == pytest.approx(2 * numbers, abs=2e-4)
        torch.testing.assert_close(their_weights, weights, atol=2e-5, rtol=0)


def test_two_turns_runs(chat_model, capsys):
    code = (EXAMPLES / "two_turns.py").read_text().replace("range(1, 16)", "range(1, 3)")
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(chat_model)), {})
    assert capsys.readouterr().out.count("reward") == 2
