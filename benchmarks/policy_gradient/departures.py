"""Run TRL's, verl's and OpenRLHF's own loss code on small cases, beside each paper's formula.

    pip download --no-deps --dest WHEELS verl==0.9.1 openrlhf==0.11.2
    python -m benchmarks.policy_gradient.departures WHEELS

Their functions are compiled straight from the wheels, which spares installing Ray and vLLM.
"""

import ast
import collections
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import trl

import afterword
from afterword import objectives


def definitions(wheel, files, names):
    scope = {
        "torch": torch,
        "nn": torch.nn,
        "defaultdict": collections.defaultdict,
        "AlgoConfig": int,
    }
    with zipfile.ZipFile(wheel) as archive:
        for path in archive.namelist():
            for node in ast.parse(archive.read(path)).body if path.endswith(files) else []:
                if getattr(node, "name", None) in names:
                    node.decorator_list = []
                    exec("from __future__ import annotations\n" + ast.unparse(node), scope)
    scope["verl_F"] = SimpleNamespace(**scope)
    return scope["verl_F"]


def trl_loss(logprobs, old, advantages, ref=None, **settings):
    config = trl.GRPOConfig(use_cpu=True, bf16=False, **settings)
    trainer = MagicMock(
        args=config,
        beta=config.beta,
        loss_type=config.loss_type,
        epsilon_low=config.epsilon,
        epsilon_high=config.epsilon_high or config.epsilon,
        importance_sampling_level="token",
        top_entropy_quantile=1.0,
        use_vllm=False,
        off_policy_mask_threshold=None,
        aux_loss_enabled=False,
        _entropy_bonus_enabled=False,
        current_gradient_accumulation_steps=config.steps_per_generation,
        accelerator=MagicMock(num_processes=1, gather=lambda x: x, reduce=lambda x, reduction: x),
    )
    trainer._get_per_token_logps_and_entropies.return_value = logprobs, torch.zeros_like(old), None
    inputs = dict.fromkeys(
        ["prompt_ids", "prompt_mask", "completion_ids", "completion_mask"], MASK.long()
    )
    inputs |= {"advantages": advantages, "old_per_token_logps": old, "ref_per_token_logps": ref}
    return trl.GRPOTrainer._compute_loss(trainer, None, inputs | {"num_items_in_batch": MASK.sum()})


def paper(name, logprobs, advantage, ref=None, **overrides):
    inputs = {"old_logprobs": OLD, "advantages": advantage * ONE, "response_mask": MASK}
    return afterword.loss_function(name, **overrides)(logprobs=logprobs, ref_logprobs=ref, **inputs)


def slope(loss, ratio=1.0):
    logprobs = (OLD + torch.tensor(ratio).log()).requires_grad_()
    return torch.autograd.grad(loss(logprobs).sum(), logprobs)[0].item()


OLD, ONE, MASK = torch.full((1, 1), -5.0), torch.ones(1, 1), torch.ones(1, 1).bool()


def main(wheels):
    verl = definitions(
        next(wheels.glob("verl-*")),
        ("ppo/core_algos.py", "verl/utils/torch_functional.py"),
        [
            "agg_loss",
            "compute_policy_loss_vanilla",
            "kl_penalty_forward",
            "compute_grpo_outcome_advantage",
            "masked_sum",
            "masked_mean",
        ],
    )
    openrlhf = definitions(
        next(wheels.glob("openrlhf-*")), ("models/utils.py",), ["compute_approx_kl"]
    )
    actor = MagicMock(
        clip_ratio_low=0.2, clip_ratio_high=0.2, global_batch_info={}, get=lambda _, x: x
    )
    close = torch.tensor([[0.0], [1e-4]])
    rows = {
        "TRL grpo, KL gradient at reference - policy = 1": (
            slope(lambda x: trl_loss(x, OLD, 0 * ONE, OLD + 1, loss_type="grpo", beta=0.04)),
            slope(lambda x: paper("grpo", x, 0, OLD + 1)),
        ),
        "TRL cispo, epsilon_high 0.2, gradient at ratio 1": (
            slope(lambda x: trl_loss(x, OLD, ONE, loss_type="cispo", epsilon_high=0.2)),
            slope(lambda x: paper("cispo", x, 1)),
        ),
        "TRL dapo, gradient at ratio 1.25": (
            slope(lambda x: trl_loss(x, OLD, ONE, loss_type="dapo"), 1.25),
            slope(lambda x: paper("dapo", x, 1), 1.25),
        ),
        "verl PPO, gradient at ratio 4, advantage -1": (
            slope(
                lambda x: verl.compute_policy_loss_vanilla(OLD, x, -ONE, MASK, config=actor)[0], 4.0
            ),
            slope(lambda x: paper("ppo", x, -1), 4.0),
        ),
        "verl Dr. GRPO, one token's weight at width 1, limit 8": (
            slope(lambda x: verl.agg_loss(x, MASK, "seq-mean-token-sum-norm")),
            slope(lambda x: objectives.aggregate(x, MASK, "fixed_length", norm_len=8)),
        ),
        "verl GRPO advantage, a group of one with reward 1": (
            verl.compute_grpo_outcome_advantage(ONE, MASK, [0])[0].item(),
            objectives.group_advantages(ONE[0], torch.zeros(1)).item(),
        ),
        "verl GRPO advantage, rewards 0 and 1e-4": (
            verl.compute_grpo_outcome_advantage(close, MASK, [0, 0])[0][1].item(),
            objectives.group_advantages(close[:, 0], torch.zeros(2))[1].item(),
        ),
        "verl k3, gradient at reference - policy = 3": (
            slope(lambda x: verl.kl_penalty_forward(x, OLD + 3, "k3")),
            slope(lambda x: objectives.kl_estimate(x, OLD + 3, MASK, "k3")),
        ),
        "OpenRLHF k3, gradient at reference - policy = 3": (
            slope(lambda x: openrlhf.compute_approx_kl(x, OLD + 3, kl_estimator="k3")),
            slope(lambda x: objectives.kl_estimate(x, OLD + 3, MASK, "k3")),
        ),
    }
    for case, (theirs, ours) in rows.items():
        print(f"{case}: theirs {theirs:.4g}, ours {ours:.4g}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
