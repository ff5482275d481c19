"""Check that every command opens a run as the model that was trained."""

from contextlib import suppress
from unittest import mock

import small_runs
import tiny
import torch
import transformers

import afterword
from afterword.model.io import loading

IDS = torch.tensor([[7, 8, 9, 10, 11, 12]])
STEPS = 2
HOLDINGS = {
    "full-fp32": {"frozen_precision": "fp32"},
    "full-bf16": {"frozen_precision": "bf16"},
    "lora-fp32": {"frozen_precision": "fp32", "lora_rank": 2},
    "lora-bf16": {"frozen_precision": "bf16", "lora_rank": 2},
    "lora-nf4": {"frozen_precision": "nf4", "lora_rank": 2},
}
_QUICK = {"precision": "fp32", "device": "cpu", "fast_path": False}


@torch.no_grad()
def logprobs(model):
    return model(IDS).logits.log_softmax(-1)


def opened_by(command, *arguments, **settings):
    """Run a command, and return the policy that it loaded last."""
    policies, policy_class = [], loading.Policy

    def noted(*arguments, **options):
        policies.append(policy_class(*arguments, **options))
        return policies[-1]

    with mock.patch.object(loading, "Policy", noted):
        command(*arguments, **settings)
    return policies[-1]


def trained(method, out, step=STEPS, **settings):
    """Train, and return the model's log-probs as the loop holds it after its last step."""
    found, callback = [], afterword.Callback()
    callback.on_step = lambda run, _: found.append(logprobs(run.model))
    given = _QUICK | {"eval_data": None, "eval_every": None, "prompts_per_step": 2} | settings
    small_runs.train(method, out, steps=step, callbacks=[callback], **given)
    return found[-1]


def at_the_start(out, **settings):
    """Return the log-probs with which a further run begins."""
    found, callback = [], afterword.Callback()
    callback.on_start = lambda run: (found.append(logprobs(run.model)), small_runs.crash())
    with suppress(ZeroDivisionError):
        small_runs.train("sft", out, callbacks=[callback], **_QUICK | settings)
    return found[0]


def _serve(model):
    with afterword.load(model, **_QUICK).serve():
        pass


def assert_opens_as_trained(method, holding, base, folder):
    run, held = folder / "run", HOLDINGS[holding]
    if method == "reward_model":
        return _assert_scores_as_trained(held, base, folder)
    short = {"max_new_tokens": 2} if "max_new_tokens" not in small_runs.METHODS[method] else {}
    if method == "memory":  # whose stages need held-out episodes
        short |= {"eval_data": tiny.EPISODES[:1]}
    expected = trained(method, run, 1, model=base, checkpoint_every=1, **held, **short)
    out = afterword.export(run, out=folder / "export")
    data = tiny.EPISODES[:1] if method == "memory" else ["a"]
    asked = {"max_new_tokens": 1, **_QUICK}
    scored = {"data": data, "reward": tiny.noise, **asked}
    policies = {"eval": opened_by(afterword.evaluate, model=run, **scored)}
    checkpoint = run / "checkpoints/step-000001"
    if method == "memory":
        policies["chat"] = opened_by(afterword.MemoryModel, checkpoint, **asked)
    else:
        policies["generate"] = opened_by(afterword.generate, model=checkpoint, prompt="a", **asked)
        policies["serve"] = opened_by(_serve, run)
    found = {name: logprobs(policy.model) for name, policy in policies.items()}
    found["export"] = logprobs(transformers.AutoModelForCausalLM.from_pretrained(out))
    found["train"] = at_the_start(folder / "later", model=run, **held)
    torch.testing.assert_close(found, dict.fromkeys(found, expected), atol=2e-5, rtol=0)
    untrained = logprobs(transformers.AutoModelForCausalLM.from_pretrained(base))
    assert (expected - untrained).abs().max() > 1e-3


def _assert_scores_as_trained(held, base, folder):
    """A reward model has no log-probs. Its held-out margin stands for them."""
    run = folder / "run"
    given = {"steps": STEPS, "checkpoint_every": STEPS, **_QUICK, **held}
    expected = small_runs.train("reward_model", run, model=base, **given).evaluations[-1]["margin"]
    assert abs(expected) > 1e-3
    names = [
        run,
        run / f"checkpoints/step-{STEPS:06d}",
        afterword.export(run, out=folder / "export"),
    ]
    if "lora_rank" in held:
        names.append(afterword.export(run, out=folder / "adapter", adapter=True))
    found = {str(name): margin(name) for name in names}
    later = small_runs.train("reward_model", folder / "later", model=run, **given | {"steps": 1})
    found["train"] = later.evaluations[0]["margin"]
    torch.testing.assert_close(found, dict.fromkeys(found, expected), atol=2e-5, rtol=0)


def margin(name):
    """Score the held-out pairs with the reward `model:NAME`, and return their mean margin."""
    from afterword.rewards.classifier import Classifier

    classifier, total = Classifier(str(name), torch.device("cpu")), 0.0
    for pair in small_runs.PAIRS[:3]:
        for side, sign in (("chosen", 1), ("rejected", -1)):
            ids, _ = classifier.tokens.encode(pair["prompt"] + pair[side])
            total += sign * classifier.model(torch.tensor([ids])).logits.item()
    return total / 3
