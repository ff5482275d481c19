"""One small run of each method, for the tests of resuming and of several processes."""

import safetensors.torch
import tiny
import torch

import afterword

SCORED = [
    {"prompt": p, "completion": p[::-1] + "a" * i, "reward": i % 3}
    for i, p in enumerate(tiny.PROMPTS)
]
PAIRS = [
    {"prompt": prompt, "chosen": " a" + "a" * (i % 3), "rejected": " h" + prompt[:i]}
    for i, prompt in enumerate(tiny.PROMPTS)
]
_OFFLINE = {"data": SCORED, "reward": None, "group_size": None, "max_new_tokens": None}
_PAIRS = _OFFLINE | {"data": PAIRS, "eval_data": PAIRS[:3], "eval_every": 2}


class Forgetful:
    """Its second observation replaces the context."""

    def reset(self):
        self.turn = 0

    def step(self, action):
        self.turn += 1
        return "?", action.count("a"), self.turn == 3, "h" if self.turn == 2 else None


METHODS = {
    "grpo": {"algorithm": "grpo", "minibatches": 2, "kl_target": 0.01, "resample_tied": 1},
    "dapo-lora": {
        "lora_rank": 2,
        "reward": "regex:a",
        "eval_data": ["ba", "dc", "h"],
        "eval_every": 2,
    },
    "ppo": {
        "algorithm": "ppo",
        "update_epochs": 2,
        "max_batch_tokens": 24,
        "kl_coef": 0.1,
        "kl_placement": "reward",
    },
    "klpo": {"algorithm": "klpo", "group_size": 1, "updates_per_batch": 3, "baseline": "running"},
    "klpo-env": {
        "algorithm": "klpo",
        "env": Forgetful,
        "updates_per_batch": 2,
        "budget": 32,
        "group_size": 2,
    },
    "klpo-lora": {"algorithm": "klpo", "lora_rank": 2, "updates_per_batch": 2},
    "ilql": {"algorithm": "ilql", "target_alpha": 1.0, "target_every": 2, **_OFFLINE},
    "sft": {"algorithm": "sft", "eval_data": SCORED[:2], "eval_every": 2, **_OFFLINE},
    "dpo": {"algorithm": "dpo", "dpo_loss": ["sigmoid", "sft"], **_PAIRS},
    "reward_model": {"algorithm": "reward_model", "center_coef": 0.01, **_PAIRS},
    "distill": {"algorithm": "distill", "reward": None, "eval_data": ["ba"], "eval_every": 2},
    "memory": {
        "memory": True,
        "data": tiny.EPISODES,
        "eval_data": tiny.EPISODES[:3],
        "group_size": None,
        "memory_reset": "normal",
    },
}


def train(name, out, **settings):
    model = tiny.model(tie_word_embeddings=True)
    defaults = {"model": model, "steps": 4, "checkpoint_every": 1, "lr": 2e-3}
    settings = defaults | METHODS[name] | settings
    if name == "distill":
        settings = {"teacher": tiny.model(seed=1)} | settings
    if name == "memory":
        rates = dict.fromkeys(["reader", "writer", "model"], settings["lr"])
        rl = {"lr": rates, "reset_ratio": 0.5, "patience": 99}
        settings["stages"] = [{"method": "supervised", "steps": 1, "lr": rates}, rl]
    return tiny.train(out, **settings)


def weights(folder):
    files = [*folder.glob("model/*.safetensors"), *folder.glob("*.safetensors")]
    return {name: x for file in files for name, x in safetensors.torch.load_file(file).items()}


def logs(folder):
    """Every log, without its timings."""
    return {
        path.name: [
            {k: x for k, x in line.items() if not k.startswith("time/")}
            for line in tiny.lines(path)
        ]
        for path in folder.glob("*.jsonl")
    }


def assert_same_run(ours, theirs):
    torch.testing.assert_close(weights(ours), weights(theirs), atol=0, rtol=0)
    assert logs(ours) == logs(theirs)


def on(event, step, action, call=1):
    """A callback that acts at the `call`th `event` of a step."""
    callback, calls = afterword.Callback(), []

    def hook(run, *_):
        if run.step == step:
            calls.append(1)
            if len(calls) == call:
                action()

    setattr(callback, event, hook)
    return callback


def crash():
    raise ZeroDivisionError("on purpose")
