"""Each family trains, and its export is whole."""

import families
import pytest
import small_runs
import tiny
import torch

import afterword
from afterword.model.policy import Policy

MODES = {
    "full": {},
    "lora": {"lora_rank": 2},
    "nf4": {"lora_rank": 2, "frozen_precision": "nf4", "save_precision": "fp32"},
}
PLAIN_PATH = {"llama4"}  # its attention works in chunks


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", families.ALL)
def test_two_steps_and_a_whole_export(kind, mode, train, tmp_path, caplog):
    base = families.saved(kind, tmp_path / "model", torch.bfloat16)
    small = {"prompts_per_step": 2, "group_size": 2, "max_new_tokens": 3}
    small |= {"eval_data": ["ab", "c"], "eval_samples": 1, "eval_every": 2}
    rows, keep = {}, afterword.Callback()
    keep.on_evaluation = lambda run, _, trajectories: rows.update({run.step: trajectories})
    run = train(model=base, lr=0.01, callbacks=[keep], **small, **MODES[mode])
    assert run.step == 2 and run.metrics["grad_norm"] > 0 and run.metrics["mismatch/max"] < 1e-3
    assert ("slower path" in caplog.text) == (kind in PLAIN_PATH)

    before, after = small_runs.weights(tmp_path), small_runs.weights(run.folder)
    assert {k: x.shape for k, x in after.items()} == {k: x.shape for k, x in before.items()}
    changed = [name for name in before if not after[name].equal(before[name].float())]
    assert changed and not [x for x in changed if "vis" in x or "projector" in x]
    has_processor = (run.folder / "model" / "processor_config.json").exists()
    assert has_processor == (kind in families.WITH_TOWERS)

    exported = Policy(families.reopened(kind, run.folder / "model"), tiny.tokenizer(), fast=False)
    expected = torch.tensor([x for row in rows[2] for x in row.sampler_logprobs])
    # Gemma rounds its embeddings' scale to their type.
    tolerance = 0.1 if mode == "nf4" and "gemma" in kind else 1e-3
    torch.testing.assert_close(exported(rows[2]).logprobs, expected, atol=tolerance, rtol=0)
