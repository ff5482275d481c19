"""With no rate given, each kind of method learns. `benchmarks.defaults` has the whole matrix."""

import random

import pytest
import small_runs
import tiny
import torch

import afterword
from afterword.model.backends import transfers
from afterword.model.backends.choose import choose_device

_generator = random.Random(0)
PROMPTS, HELD_OUT = (
    ["".join(_generator.choices("abcdefgh", k=length)) for _ in range(24)] for length in (3, 4)
)


def a_to_d(completions):
    return [sum(letter in "abcd" for letter in text) / 2 for text in completions]


def online(train, **settings):
    task = {"data": PROMPTS, "eval_data": HELD_OUT[:4], "eval_samples": 32, "reward": a_to_d}
    sizes = {"prompts_per_step": 1, "group_size": 16, "max_new_tokens": 2, "steps": 25}
    model = tiny.model(num_hidden_layers=1, initializer_range=settings.pop("spread", 0.02))
    return train(model=model, lr=None, **task | sizes | settings)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"algorithm": "klpo", "baseline": "leave_one_out"},
        {"lora_rank": 64, "spread": 0.2},
        {"fast_path": False, "precision": "bf16"},
    ],
    ids=str,
)
def test_online_methods_learn(train, settings):
    before, after = online(train, **settings).evaluations
    assert after["reward/mean"] > before["reward/mean"] + 0.15


def test_the_rate_stops_rising_where_the_policy_can_move_no_further(train):
    """Under LoRA the small output head is frozen, and bounds the logits."""
    run = online(train, lora_rank=4, steps=30, eval_data=None, eval_samples=None)
    lines = tiny.lines(run.folder / "metrics.jsonl")
    assert max(x["lr"] for x in lines) == pytest.approx(0.025)
    assert lines[-2]["update/kl"] < lines[-2]["update/target_kl"] / 10


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize(
    ("algorithm", "metric", "share"),
    [
        ("sft", "loss", 0.7),
        ("dpo", "loss", 0.9),
        ("reward_model", "loss", 0.7),
        ("distill", "teacher/kl", 0.85),
    ],
)
def test_the_other_methods_learn(train, algorithm, metric, share, lora_rank):
    def rows(prompts):
        replies = {"completion": "ab"} if algorithm == "sft" else {"chosen": "ab", "rejected": "gh"}
        return prompts if algorithm == "distill" else [{"prompt": x} | replies for x in prompts]

    settings = {"reward": None, "group_size": None, "max_new_tokens": None, "prompts_per_step": 8}
    if algorithm == "distill":
        teacher = tiny.fixed_logits_model([3.0 * (7 <= n < 11) for n in range(tiny.VOCABULARY)])
        settings |= {"teacher": teacher, "max_new_tokens": 2}
    settings |= {"data": rows(PROMPTS), "eval_data": rows(HELD_OUT), "lora_rank": lora_rank}
    model = tiny.model(num_hidden_layers=1)
    run = train(model=model, algorithm=algorithm, lr=None, steps=15, **settings)
    assert run.evaluations[-1][metric] < share * run.evaluations[0][metric]


def test_a_wider_model_gets_a_lower_rate_and_a_resume_keeps_it(tmp_path):
    def rate(name, width, **settings):
        model = tiny.model(hidden_size=width)
        run = small_runs.train("sft", tmp_path / name, model=model, **settings)
        return run.settings["lr"], run.metrics["lr"]

    assert rate("narrow", 32, lr=None, steps=1) == (0.0019, 0.0019)
    assert rate("wide", 128, lr="auto", steps=1) == (0.00047, 0.00047)
    assert rate("given", 32, lr=1e-5, steps=1) == (1e-5, 1e-5)
    assert rate("given", 32, lr=None, steps=2, resume=True) == (1e-5, 1e-5)


@pytest.mark.parametrize("fast_path", [False, True])
def test_bfloat16_passes_see_each_update(train, fast_path):
    """Autocast keeps cast weights for as long as any autocast is open, even one that is off."""
    gaps = []

    class Check(afterword.Callback):
        @torch.no_grad()
        def on_batch(self, run, trajectories):
            x = trajectories[0]
            ids = torch.tensor([x.prompt_ids + x.response_ids[:1]])
            logits = run.model(ids).logits[0, -2]
            gaps.append(abs(logits.log_softmax(-1)[ids[0, -1]] - x.sampler_logprobs[0]))

    with torch.autocast("cpu"):
        train(precision="bf16", fast_path=fast_path, lr=0.03, steps=3, callbacks=[Check()])
    assert max(gaps) < 0.1


def test_a_mac_uses_its_cpu_unless_asked_and_waits_for_its_copies(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert choose_device("auto").type == "cpu"
    copies = []
    monkeypatch.setattr(torch.Tensor, "to", lambda x, _, non_blocking: copies.append(non_blocking))
    transfers.upload([1], choose_device("mps"))
    transfers.precise(torch.zeros(1, dtype=torch.float64), choose_device("mps"))
    assert copies == [False, False]
