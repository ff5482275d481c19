"""A method from outside the package needs one line in the registry, and no edit to the core."""

import best_of_n
import pytest
import small_runs
import tiny

import afterword
from afterword.methods.registry import ALGORITHMS


@pytest.fixture(autouse=True)
def registered():
    best_of_n.register()
    yield
    del ALGORITHMS["best_of_n"]


def test_it_trains_resumes_and_evaluates(tmp_path):
    task = {"reward": tiny.share_of_a, "max_new_tokens": 6}
    held_out = ["ba", "dc", "h", "gg"]
    settings = task | {"algorithm": "best_of_n", "keep_best_n": 2, "group_size": 8, "lr": 5e-3}
    settings |= {"steps": 16, "eval_data": held_out, "eval_samples": 8, "checkpoint_every": 4}
    whole = tiny.train(tmp_path / "whole", **settings)
    crash = small_runs.on("on_batch", 7, small_runs.crash)
    with pytest.raises(ZeroDivisionError):
        tiny.train(tmp_path / "broken", **settings, callbacks=[crash])
    resumed = tiny.train(tmp_path / "broken", **settings, resume=True)
    small_runs.assert_same_run(resumed.folder, whole.folder)
    assert resumed.metrics["cloned"] == 16 * 3 * 2
    score = afterword.evaluate(model=str(resumed.folder), data=held_out, samples=8, **task)
    assert score["reward/mean"] > whole.evaluations[0]["reward/mean"] + 0.3


def test_the_command_has_its_flags(cli, model_folder, capsys):
    with pytest.raises(SystemExit):
        cli("train", "--algorithm", "best_of_n", "--help")
    assert "--keep-best-n" in capsys.readouterr().out
    flags = f"train --model {model_folder} --data prompts.jsonl --reward regex:a --out run"
    flags += " --steps 1 --max-new-tokens 4 --no-report --keep-best-n 3"
    status, _, message = cli(*flags.split())
    assert status == 2 and "--algorithm best_of_n" in message
    assert cli(*flags.split(), "--algorithm", "best_of_n")[0] == 0
    assert tiny.lines("run/metrics.jsonl")[0]["cloned"] == 8 * 3
