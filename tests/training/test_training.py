"""The loop: what reaches the gradient, what is logged, and what is saved."""

import math
import subprocess
import sys

import datasets
import peft
import pytest
import tiny
import torch
import transformers

import afterword
from afterword.distributed.group import ProcessGroup
from afterword.engine.optimizer import Optimizer
from afterword.model.policy import Policy
from afterword.settings.optimizer import OptimizerSettings

TOKENS = torch.tensor([[8, 9, 10, 11]])


def test_the_gradient_is_the_written_out_loss(train):
    run = train(algorithm="grpo", steps=1, temperature=0.8, kl_coef=0)
    model, rows = tiny.model(), run.watch.batches[0]
    rewards = torch.tensor([row.reward for row in rows]).view(3, 4)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    for row, advantage in zip(rows, advantages.flatten(), strict=True):
        logits = model(torch.tensor([row.prompt_ids + row.response_ids])).logits[0]
        logprobs = (logits[len(row.prompt_ids) - 1 : -1] / 0.8).log_softmax(-1)
        picked = logprobs[range(len(logprobs)), row.response_ids]
        (-advantage * picked.mean() / len(rows)).backward()
    expected = tiny.flat_gradient(model)
    assert tiny.relative_gap(run.watch.gradients[0], expected) < 1e-5
    assert run.metrics["grad_norm"] == pytest.approx(float(expected.norm()), rel=1e-5)


@pytest.mark.parametrize("algorithm", ["dapo", "grpo", "gspo", "ppo", "rloo", "dr_grpo"])
def test_batching_and_the_path_do_not_change_the_gradient(train, algorithm):
    settings = {"algorithm": algorithm, "max_new_tokens": 16, "minibatches": 2, "update_epochs": 2}
    settings |= {"steps": 1, "lr": 1e-6 if algorithm == "gspo" else 1e-4}  # or all is clipped
    whole = train(**settings).watch
    assert len(whole.gradients) == 4
    assert len({len(row.response_ids) for row in whole.batches[0]}) > 2
    for change in ({"max_batch_tokens": 1}, {"max_batch_tokens": 40}, {"fast_path": False}):
        other = train(**settings, **change).watch
        for ours, theirs in zip(other.gradients, whole.gradients, strict=True):
            assert tiny.relative_gap(ours, theirs) < 1e-4


def test_later_minibatches_are_measured_against_the_sampling_weights(train):
    metrics = train(minibatches=3, lr=0.05, steps=1).metrics
    assert metrics["mismatch/max"] < 1e-4 and metrics["clip/fraction"] > 0.1


def test_tied_groups_are_skipped_and_still_counted(train):
    def reward(prompts, completions):
        return [x * (p == "ab") for p, x in zip(prompts, tiny.noise(completions), strict=True)]

    settings = {"reward": reward, "steps": 1, "shuffle": False}
    skipping, full = train(**settings), train(**settings, entropy_coef=1e-30)
    assert skipping.metrics["groups/tied"] == pytest.approx(2 / 3)
    assert skipping.metrics["tokens/trained"] < full.metrics["tokens/trained"]
    assert tiny.relative_gap(skipping.watch.gradients[0], full.watch.gradients[0]) < 1e-5


@pytest.mark.parametrize(
    ("settings", "passes"), [({}, 1), ({"update_epochs": 2}, 2), ({"kl_coef": 0.1}, 2)]
)
def test_no_needless_pass(train, monkeypatch, settings, passes):
    calls, forward = [], Policy.forward
    monkeypatch.setattr(Policy, "forward", lambda *a, **k: calls.append(1) or forward(*a, **k))
    train(steps=1, **settings)
    assert len(calls) == passes


@pytest.mark.parametrize("lora", [False, True])
def test_dropout_is_off(train, lora):
    model = tiny.model("gpt2", resid_pdrop=0.5, attn_pdrop=0.5, embd_pdrop=0.5)
    if lora:
        config = peft.LoraConfig(lora_dropout=0.5, init_lora_weights=False, fan_in_fan_out=True)
        model = peft.get_peft_model(model, config)
    metrics = train(model=model.train(), algorithm="grpo", lr=0, steps=1, update_epochs=2).metrics
    assert (
        metrics["kl"] < 1e-10 and metrics["clip/fraction"] == 0 and metrics["mismatch/max"] < 1e-5
    )


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_the_sampler_has_the_updated_weights(train, lora_rank):
    metrics = train(lora_rank=lora_rank, lr=0.05, kl_coef=0.01).metrics
    assert metrics["kl"] > 0.05 and metrics["mismatch/max"] < 1e-4


def test_lora_shares_its_frozen_weights_with_the_reference():
    policy = Policy(peft.get_peft_model(tiny.model(), peft.LoraConfig()), tiny.tokenizer())
    for ours, its in zip(policy.parameters(), policy.frozen_copy().parameters(), strict=True):
        assert (ours is its) != ours.requires_grad


def test_an_unscored_row_is_left_out_and_counted(train):
    run = train(reward=lambda completions: [1, 1, None, 1], prompts_per_step=1, steps=1)
    assert run.metrics["reward/unscored"] == 1 and run.metrics["reward/mean"] == 1
    assert run.metrics["grad_norm"] == 0 and run.metrics["groups/tied"] == 1


def test_zero_updates_is_never_success(train):
    with pytest.raises(afterword.RunError, match="No update was made"):
        train(reward=lambda completions: [None] * len(completions))


@pytest.mark.parametrize("count", [3, 5])
def test_no_prompt_is_lost_to_a_partial_batch(train, count):
    run = train(data=tiny.PROMPTS[:count], prompts_per_step=4)
    seen = [row.prompt for batch in run.watch.batches for row in batch[::4]]
    assert sorted(seen[:count]) == sorted(tiny.PROMPTS[:count]) and len(seen) == 8
    assert len({row.group for row in run.watch.batches[0]}) == 4


def test_a_non_finite_gradient_never_reaches_the_weights(train):
    class Spoil(afterword.Callback):
        def on_gradient(self, run):
            next(run.model.parameters()).grad[0, 0] = math.nan

    model = tiny.model()
    with pytest.raises(afterword.RunError, match="not finite in 3 updates"):
        train(model=model, callbacks=[Spoil()], steps=5)
    assert torch.equal(model(TOKENS).logits, tiny.model()(TOKENS).logits)


def test_small_updates_survive_a_bfloat16_model(train):
    class Constant(afterword.Callback):
        def on_gradient(self, run):
            run.model.model.norm.weight.grad.fill_(1.0)

    model = tiny.model(num_hidden_layers=1).bfloat16()
    settings = {"lr": 1e-6, "update_epochs": 100, "steps": 1, "max_grad_norm": 0}
    train(model=model, precision="bf16", callbacks=[Constant()], **settings)
    assert model.model.norm.weight[0].item() == pytest.approx(0.9999, abs=5e-6)


def test_clipping_scales_what_adam_sees():
    layer = torch.nn.Linear(2, 1, bias=False)
    settings = OptimizerSettings(max_grad_norm=2)
    optimizer = Optimizer({"policy": (layer, 0.1)}, settings, ProcessGroup(), 1)
    layer.weight.grad = torch.tensor([[30.0, 40.0]])
    assert optimizer.step(1) == 50
    first_moment = optimizer.tensors()["adam.exp_avg.policy.weight"]
    torch.testing.assert_close(first_moment, 0.1 * torch.tensor([[1.2, 1.6]]))


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        ("constant", [0.5, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 2 / 3, 1 / 3]),
        ("cosine", [0.5, 1, 1, 0.75, 0.25]),
    ],
)
def test_schedules(train, schedule, factors):
    run = train(lr_schedule=schedule, warmup_steps=2, steps=5)
    lrs = [line["lr"] for line in tiny.lines(run.folder / "metrics.jsonl")]
    assert lrs == pytest.approx([1e-3 * factor for factor in factors])


def test_saved_models_load_in_a_fresh_process(train, model_folder, tmp_path):
    variants = [{}, {"lora_rank": 4}, {"lora_rank": 4, "lora_targets": ["lm_head", "q_proj"]}]
    folders = []

    class Remember(afterword.Callback):
        def on_step(self, run, metrics):
            torch.save(run.model(TOKENS).logits, run.folder / "logits.pt")

    for settings in variants:
        folders.append(
            train(model=model_folder, lr=0.02, callbacks=[Remember()], **settings).folder
        )
    script = f"""
import sys, torch, transformers
for folder in sys.argv[1:]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder + "/model")
    transformers.AutoTokenizer.from_pretrained(folder + "/model")
    logits = model(torch.tensor({TOKENS.tolist()})).logits
    torch.testing.assert_close(logits, torch.load(folder + "/logits.pt"), atol=1e-4, rtol=0)
"""
    subprocess.run([sys.executable, "-c", script, *map(str, folders)], check=True)
    base = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    trained = torch.load(folders[1] / "logits.pt")
    assert not torch.allclose(base(TOKENS).logits, trained, atol=0.01)
    adapted = peft.PeftModel.from_pretrained(base, folders[1] / "adapter")
    torch.testing.assert_close(adapted(TOKENS).logits, trained)


def test_a_starting_adapter_is_part_of_the_reference(train, model_folder):
    first = train(model=model_folder, lora_rank=4, lr=0.05)

    live = peft.get_peft_model(tiny.model(), peft.LoraConfig(init_lora_weights=False))
    for start in ({"model": first.folder / "adapter", "lora_rank": 2}, {"model": live}):
        run = train(algorithm="grpo", lr=0.02, **start)
        kls = [line["kl"] for line in tiny.lines(run.folder / "metrics.jsonl")]
        assert kls[0] < 1e-10 < 1e-4 < kls[1]


def test_the_run_folder(train):
    data = datasets.Dataset.from_dict({"prompt": tiny.PROMPTS})
    run = train(data=data, eval_data=["ba", "dc"], eval_every=2, steps=3, trackers="tensorboard")
    metrics, samples = (tiny.lines(run.folder / f"{name}.jsonl") for name in ("metrics", "samples"))
    assert [line["step"] for line in metrics] == [1, 2, 3]
    assert [line["step"] for line in run.evaluations] == [0, 2, 3]
    assert metrics[1]["eval/reward/mean"] == run.evaluations[1]["reward/mean"]
    for line, rows in zip(metrics, run.watch.batches, strict=True):
        own = [sample for sample in samples if sample["step"] == line["step"]]
        assert [s["completion"] for s in own] == [row.completion for row in rows]
        assert line["reward/mean"] == pytest.approx(sum(s["reward"] for s in own) / 12)
        assert line["tokens/sampled"] == sum(len(row.response_ids) for row in rows)
        assert line["kl"] is None and line["time/step"] > line["time/update"] > 0
    exact = Policy(tiny.model(), tiny.tokenizer(), fast=False)(run.watch.batches[0], True).entropies
    assert metrics[0]["entropy"] == pytest.approx(exact.mean().item(), abs=1e-5)

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    assert [e.value for e in events.Scalars("reward/mean")] == pytest.approx(
        [m["reward/mean"] for m in metrics]
    )


def test_a_callback_can_stop_the_run(train):
    class Stop(afterword.Callback):
        def on_step(self, run, metrics):
            run.stop()

    run = train(callbacks=[Stop()], steps=9)
    assert run.step == 1 and (run.folder / "model").is_dir()


CHANGES = {
    "seed": 1,
    "shuffle": False,
    "temperature": 0.5,
    "stop": "a",
    "chat": True,
    "weight_decay": 1.0,
    "max_grad_norm": 0.01,
    "warmup_steps": 5,
    "precision": "bf16",
    "overlong_buffer": 5,
    "mask_truncated": True,
    "reward_weights": -1,
    "normalize_advantages": False,
    "advantage": "reinforce_pp_group",
    "ratio": "sequence",
    "surrogate": "plain",
    "clip_low": "none",
    "clip_high": 0.01,
    "dual_clip": 1.01,
    "importance_cap": 0.5,
    "aggregation": "row_mean",
    "kl_coef": 1.0,
    "kl_estimator": "k3",
    "kl_placement": "reward",
    "kl_target": 1e-6,
    "entropy_coef": 0.5,
    "minibatches": 2,
}


@pytest.fixture(scope="module")
def final_weights(tmp_path_factory):
    def run(**change):
        base = {"update_epochs": 2, "lr": 0.01, "kl_coef": 0.1, "max_new_tokens": 12}
        model = tiny.train(tmp_path_factory.mktemp("run"), **base | change).model
        return torch.nn.utils.parameters_to_vector(model.parameters()).detach()

    return run, run()


@pytest.mark.parametrize("name", CHANGES)
def test_each_option_changes_the_result(final_weights, name):
    run, unchanged = final_weights
    assert (run(**{name: CHANGES[name]}) - unchanged).abs().max() > 1e-5


def test_the_same_settings_give_the_same_weights(final_weights):
    run, unchanged = final_weights
    assert torch.equal(run(), unchanged)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lerning_rate": 1}, "Unknown setting 'lerning_rate'"),
        ({"group_sise": 2}, "Did you mean 'group_size'"),
        ({"algorithm": "grop"}, "Did you mean 'grpo'"),
        ({"top_p": 0.9}, "top_p .*eval and generate"),
        ({"temperature": 0}, "temperature cannot be 0"),
        ({"lr": math.nan}, "lr cannot be nan"),
        ({"lora_alpha": 8}, "lora_alpha would be ignored"),
        ({"eval_every": 1}, "eval_every would be ignored"),
        ({"answer_column": "a"}, "answer_column would be ignored"),
        ({"chat_template_kwargs": {"think": True}}, "chat_template_kwargs would be ignored"),
        ({"gamma": 0.9}, "gamma would be ignored"),
        ({"value_lr": 0.1}, "value_lr would be ignored"),
        ({"kl_estimator": "k3"}, "kl_estimator would be ignored"),
        ({"think_kl_weight": 0}, "think_kl_weight would be ignored"),
        ({"algorithm": "rloo", "clip_high": 0.3}, "clip_high would be ignored"),
        ({"group_size": 1}, "group_size 1"),
        ({"minibatches": 13}, "minibatches"),
        ({"lora_rank": 2, "lora_targets": "nowhere"}, "lora_targets"),
    ],
)
def test_a_setting_that_is_wrong_or_would_be_ignored_is_refused(train, settings, message):
    with pytest.raises(afterword.UsageError, match=message):
        train(**settings)
