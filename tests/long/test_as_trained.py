"""Every method, with and without LoRA and in each frozen precision, opens as it was trained."""

import as_trained
import pytest

METHODS = ["grpo", "ppo", "klpo", "ilql", "sft", "dpo", "reward_model", "distill", "memory"]


@pytest.mark.parametrize("holding", as_trained.HOLDINGS)
@pytest.mark.parametrize("method", METHODS)
def test_every_command_opens_the_model_that_was_trained(method, holding, model_folder, tmp_path):
    as_trained.assert_opens_as_trained(method, holding, model_folder, tmp_path)
