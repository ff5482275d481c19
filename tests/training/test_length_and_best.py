"""`epochs` and `keep_best`."""

import json
import shutil

import pytest
import small_runs
import tiny

from afterword import UsageError
from afterword.runs.folder import RunFolder, saved_steps
from afterword.settings.training import HeldOutScore
from afterword.training.best import Best


@pytest.mark.parametrize(("name", "steps"), [("dapo-lora", 3), ("sft", 3), ("memory", 3)])
def test_epochs_count_passes_over_the_data(tmp_path, name, steps):
    run = small_runs.train(name, tmp_path, steps=None, epochs=1.5)
    assert run.step == run.settings["steps"] == steps


def test_an_epoch_sees_every_prompt(train):
    run = train(steps=None, epochs=1, prompts_per_step=4)
    assert run.step == 2
    assert {x.prompt for batch in run.watch.batches for x in batch} == set(tiny.PROMPTS)


def test_epochs_with_steps_are_refused(train):
    with pytest.raises(UsageError, match="steps or epochs, not both"):
        train(steps=2, epochs=1)


def test_a_run_of_epochs_resumes_and_grows(tmp_path):
    whole, out = tiny.train(tmp_path / "whole", steps=5).folder, tmp_path / "parts"
    with pytest.raises(ZeroDivisionError):
        tiny.train(
            out, steps=None, epochs=1, callbacks=[small_runs.on("on_batch", 2, small_runs.crash)]
        )
    assert tiny.train(out, steps=None, resume=True).step == 2
    assert tiny.train(out, steps=None, epochs=2, resume=True, checkpoint_every=9).step == 4
    assert "epochs" not in tiny.train(out, steps=5, resume=True).settings
    small_runs.assert_same_run(out, whole)


def scripted(scores):
    """A reward whose held-out mean is `scores[step]`."""

    def reward(prompts, completions, trainer_state):
        return [scores[trainer_state.global_step]] if prompts == ["h"] else tiny.noise(completions)

    return {"reward": reward, "eval_data": ["h"], "eval_every": 1, "keep_best": True}


def kept(out):
    return list(saved_steps(out).values()), json.loads((out / "best/state.json").read_text())[
        "step"
    ]


def test_the_best_checkpoint_outlives_pruning_and_a_resume(tmp_path, capsys):
    settings = scripted([0.1, 0.2, 0.7, None, 0.7, 0.3, 0.9, 0.1]) | {"keep_checkpoints": 1}
    run = tiny.train(tmp_path, steps=3, quiet=False, **settings)
    assert run.best == tmp_path / "best" and kept(tmp_path) == ([2, 3], 2)
    assert "step 2, with a held-out reward/mean of 0.700" in " ".join(
        capsys.readouterr().err.split()
    )
    (tmp_path / "evals.jsonl").unlink()  # the checkpoint remembers, and not the log
    tiny.train(tmp_path, steps=5, resume=True, **settings)
    assert kept(tmp_path) == ([2, 5], 2)
    tiny.train(tmp_path, steps=7, resume=True, **settings)
    assert kept(tmp_path) == ([6, 7], 6)


def test_the_lowest_loss_is_the_best(tmp_path):
    held_out = [{"prompt": "ab", "completion": "hhh"}]
    settings = {"eval_data": held_out, "eval_every": 1, "keep_checkpoints": 1, "lr": 0.02}
    run = small_runs.train("sft", tmp_path, keep_best=True, **settings)
    losses = {x["step"]: x["loss"] for x in run.evaluations[1:]}
    assert kept(tmp_path)[1] == min(losses, key=losses.get) != 4


def test_a_best_that_is_no_gain_or_is_gone_is_said_so(tmp_path, capsys):
    settings = scripted([0.9, 0.5, 0.2, 0.1])
    tiny.train(tmp_path, **settings)
    assert "better than the starting model" in " ".join(capsys.readouterr().err.split())
    shutil.rmtree(tmp_path / "checkpoints/step-000001")
    tiny.train(tmp_path, steps=3, resume=True, **settings)
    assert "is gone" in capsys.readouterr().err and kept(tmp_path)[1] == 3


@pytest.mark.parametrize(("by_stage", "step"), [(False, 1), (True, 3)])
def test_stages_with_tests_of_their_own_are_not_compared(tmp_path, by_stage, step):
    best = Best(HeldOutScore("x", True, by_stage), RunFolder(tmp_path))
    for number, (stage, score) in enumerate([(1, 0.9), (2, 0.2), (2, 0.4), (2, float("nan"))], 1):
        best.note({"step": number, "stage": stage, "x": score})
    assert best.step == step


def test_keep_best_needs_held_out_data(train):
    with pytest.raises(UsageError, match="keep_best would be ignored: it needs eval_data"):
        train(keep_best=True)
