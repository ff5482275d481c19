"""Every method, with and without LoRA and in each frozen precision, opens as it was trained."""

import as_trained
import pytest
import tiny

METHODS = ["grpo", "ppo", "klpo", "ilql", "sft", "dpo", "reward_model", "distill", "memory"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    for part in (tiny.model(num_hidden_layers=1), tiny.tokenizer()):
        part.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("holding", as_trained.HOLDINGS)
@pytest.mark.parametrize("method", METHODS)
def test_every_command_opens_the_model_that_was_trained(method, holding, base, tmp_path):
    as_trained.assert_opens_as_trained(method, holding, base, tmp_path)
