"""Started by torchrun: runs each case of test_processes, in every process."""

import sys
from pathlib import Path

import methods
import tiny
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import afterword

CASES = {
    **{name: (name, {}) for name in methods.METHODS},
    "one prompt": ("klpo", {"prompts_per_step": 1}),  # so the second process has no rows
    "one episode": ("klpo-env", {"prompts_per_step": 1}),
    "all tied": ("dapo-lora", {"reward": "regex:x"}),
    "plain path": ("grpo", {"fast_path": False}),
}


class Gradients(afterword.Callback):
    def __init__(self):
        self.all, self.sharded = [], False

    def on_gradient(self, run):
        grads = [p.grad for p in run.model.parameters() if p.requires_grad]
        self.sharded = all(isinstance(p, DTensor) for p in run.model.parameters())
        self.all.append(
            torch.cat([(g.full_tensor() if self.sharded else g).flatten() for g in grads])
        )


def run_case(case, folder, **settings):
    name, own = CASES[case]
    gradients = Gradients()
    # Adam turns rounding in a near-zero gradient into a whole step, so keep the steps small.
    methods.train(name, folder, callbacks=[gradients], **own | {"steps": 2, "lr": 1e-5} | settings)
    return gradients


if __name__ == "__main__":
    root = Path(sys.argv[1])
    tiny.Watch.on_gradient = lambda *_: None
    dist.init_process_group("gloo")
    modes = {"replicated": {}, "sharded": {"shard": True}}
    for mode, settings in (
        modes | {"stepwise": {"shard": True, "gather_for_sampling": False}}
    ).items():
        for case in CASES if mode in modes else ["grpo", "one prompt"]:
            gradients = run_case(case, root / mode / case, **settings)
            assert gradients.sharded == ("shard" in settings)
            if dist.get_rank() == 1:
                torch.save(gradients.all, root / mode / case / "gradients.pt")
    for mode, settings in modes.items():
        run_case("ppo", root / f"begun alone, {mode}", resume=True, steps=3, **settings)
    dist.destroy_process_group()
