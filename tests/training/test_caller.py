"""The calling program is left as it was found, and a faulty model gets a clear error."""

import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import transformers
from small_runs import crash, on

import afterword
from afterword import UsageError


def process_state():
    generators = (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(),
    )
    return generators, dict(os.environ), transformers.logging.is_progress_bar_enabled()


def test_generators_and_settings_are_left_as_found(train, model_folder, tmp_path):
    transformers.logging.enable_progress_bar()
    common = {"model": model_folder, "data": tiny.PROMPTS, "max_new_tokens": 2}
    before = process_state()
    run = train(**common, lora_rank=2, steps=1)
    with pytest.raises(ZeroDivisionError):
        train(**common, callbacks=[on("on_batch", 1, crash)])
    afterword.generate(**common | {"model": run.folder / "adapter"})
    afterword.evaluate(**common, reward=tiny.noise)
    afterword.collect(**common, reward=tiny.noise, steps=1, out=tmp_path / "store")
    assert process_state() == before


def test_the_first_use_of_a_name_draws_no_random_number():
    code = "import afterword, random; state = random.getstate(); afterword.train\n"
    code += "assert state == random.getstate()"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_importing_sets_no_environment_variable():
    code = "import os; a = {**os.environ}; import afterword.cli.main; assert a == {**os.environ}"
    clean = {name: x for name, x in os.environ.items() if not name.startswith("THP_")}
    subprocess.run([sys.executable, "-c", code], check=True, env=clean)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_training_works_whatever_the_autograd_mode(train, model_folder, mode):
    with mode():
        assert train(model=model_folder, steps=1).metrics["grad_norm"] > 0
        assert not torch.is_grad_enabled()


def test_a_model_made_for_inference_is_refused(train):
    with torch.inference_mode(), pytest.raises(UsageError, match="inference_mode"):
        train(model=tiny.model())


def fails_in_the_last_evaluation(prompts, completions, trainer_state):
    return crash() if trainer_state.global_step == 2 else tiny.noise(completions)


@pytest.mark.parametrize(
    "settings",
    [
        {"lora_rank": 2, "max_prompt_tokens": 1},
        {"lora_rank": 2, "callbacks": [on("on_batch", 2, crash)]},
        {"lora_rank": 2, "reward": fails_in_the_last_evaluation, "eval_data": ["a"]},
        {"max_prompt_tokens": 1},
    ],
)
def test_a_refused_or_failed_run_leaves_a_live_model_as_it_was(train, settings):
    model, untouched = (tiny.model().bfloat16().train() for _ in "12")
    with pytest.raises((UsageError, ZeroDivisionError)):
        train(model=model, **settings)
    torch.testing.assert_close(model.state_dict(), untouched.state_dict(), atol=0, rtol=0)
    assert vars(model).keys() == vars(untouched).keys() and model.training
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_memory_rl_leaves_a_live_model_trainable(train):
    train(model=(model := tiny.model()), memory=True, data=tiny.EPISODES, steps=1)
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_each_lora_target_must_name_a_layer(train):
    with pytest.raises(UsageError, match=r"'v_prj'.*Did you mean 'v_proj'"):
        train(lora_rank=2, lora_targets=["q_proj", "v_prj"])


def test_a_token_that_the_model_lacks(train):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<tool>"])
    assert train(tokenizer=tokenizer, steps=1).step == 1  # harmless while no text has it
    with pytest.raises(UsageError, match=r"<tool>.*resize_token_embeddings"):
        train(tokenizer=tokenizer, data=["a<tool>"])
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    with pytest.raises(UsageError, match=r"<end>.*resize_token_embeddings"):
        train(tokenizer=tokenizer)


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", None, "model.safetensors is cut off"),
        ("model.safetensors", POINTER, "git lfs pull"),
        ("tokenizer.json", POINTER, "git lfs pull"),
    ],
)
def test_a_model_file_that_is_not_whole(cli, model_folder, name, content, message):
    file = Path(shutil.copytree(model_folder, "copy"), name)
    file.write_bytes(content or file.read_bytes()[:-100])
    status, _, err = cli("generate", "--model", "copy", "--prompt", "a")
    assert status == 2 and message in err


def test_epochs_are_not_taken_for_update_epochs(cli, train):
    with pytest.raises(UsageError, match="Did you mean 'epochs'"):
        train(num_train_epochs=3)
    assert "Did you mean '--epochs'" in cli("train", "--num-train-epochs", 3)[2]


def test_the_help_gives_memory_rls_learning_rate(cli, capsys):
    with pytest.raises(SystemExit):
        cli("train", "--help")
    assert "In Memory RL it is 1e-3" in " ".join(capsys.readouterr().out.split())


def test_evaluating_with_a_random_reward_leaves_the_generators(model_folder):
    def reward(completions):
        return torch.rand(len(completions))

    before = torch.get_rng_state()
    afterword.evaluate(model=model_folder, data=tiny.PROMPTS, reward=reward, max_new_tokens=2)
    assert torch.equal(torch.get_rng_state(), before)
