"""Started by torchrun: runs each case of test_processes, in every process."""

import contextlib
import sys
from pathlib import Path
from unittest import mock

import small_runs
import tiny
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import afterword
from afterword.engine.optimizer import Optimizer

TASKS = [
    {"name": "letters", "weight": 2, "reward": tiny.noise},
    {"name": "game", "data": ["g", "gg"], "env": small_runs.Forgetful, "eval_data": ["h"]},
]
CASES = {
    **{name: (name, {}) for name in small_runs.METHODS},
    "one prompt": ("klpo", {"prompts_per_step": 1}),  # so the second process has no rows
    "one episode": ("klpo-env", {"prompts_per_step": 1}),
    "one dialogue": ("memory", {"prompts_per_step": 1}),
    "embedding heads": ("ilql", {"ilql_variant": "embedding", "value_lr": 1e-5}),
    "retention": ("memory", {"retain_coef": 1, "prompts_per_step": 3}),
    "one pair": ("dpo", {"prompts_per_step": 1}),
    "all tied": ("dapo-lora", {"reward": "regex:x"}),
    "lag": ("grpo", {"max_lag": 1}),
    "tasks": ("grpo", {"tasks": TASKS, "reward": None, "prompts_per_step": 2}),
    "plain path": ("grpo", {"fast_path": False}),
    "confident": ("grpo", {"temperature": 0.2}),  # so that samples begin alike
    "checkpointed": ("grpo", {"activation_checkpointing": True}),
    "auto lr": ("grpo", {"lr": "auto", "step_kl": 1e-6}),
}


def run_case(case, folder, **settings):
    """The gradient of each update, that of heads and memory included."""
    (name, own), gradients, step = CASES[case], [], Optimizer.step

    def watched(optimizer, number):
        policy = (p for key, p in optimizer.parameters.items() if key.startswith("policy."))
        assert all(isinstance(p, DTensor) == ("shard" in settings) for p in policy)
        whole = (g.full_tensor() if isinstance(g, DTensor) else g for g in optimizer._gradients())
        gradients.append(torch.cat([g.flatten() for g in whole]))
        return step(optimizer, number)

    with mock.patch.object(Optimizer, "step", watched):
        # Adam turns rounding in a near-zero gradient into a whole step, so keep the steps small.
        small_runs.train(name, folder, **{"steps": 2, "lr": 1e-5} | own | settings)
    return gradients


class FailAlone(afterword.Callback):
    """In the second process only, between the two updates of step 2."""

    gradients = 0

    def on_gradient(self, run):
        self.gradients += 1
        if self.gradients == 4 and dist.get_rank() == 1:
            raise afterword.RunError("on purpose")


if __name__ == "__main__":
    root = Path(sys.argv[1])
    tiny.Watch.on_gradient = lambda *_: None
    dist.init_process_group("gloo")
    modes = {"replicated": {}, "sharded": {"shard": True}}
    for mode, settings in (
        modes | {"stepwise": {"shard": True, "gather_for_sampling": False}}
    ).items():
        for case in CASES if mode in modes else ["grpo", "one prompt", "memory"]:
            gradients = run_case(case, root / mode / case, **settings)
            if dist.get_rank() == 1:
                torch.save(gradients, root / mode / case / "gradients.pt")
    for mode, settings in modes.items():
        run_case("ppo", root / f"begun alone, {mode}", resume=True, steps=3, **settings)
        with contextlib.suppress(afterword.RunError):
            broken = {"checkpoint_every": 0, "callbacks": [FailAlone()]}
            run_case("ppo", root / f"broken, {mode}", **broken, **settings)
    dist.destroy_process_group()
