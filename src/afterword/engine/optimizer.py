"""AdamW, with an lr schedule, gradient clipping, and skipping of non-finite gradients."""

import math

import torch
from torch import Tensor, nn

from afterword.distributed.group import ProcessGroup
from afterword.errors import RunError, UsageError
from afterword.settings.optimizer import OptimizerSettings

_MOST_FAILURES = 3


class Optimizer:
    """AdamW over the policy and whatever trains beside it, each part with its own lr."""

    def __init__(
        self,
        modules: dict[str, tuple[nn.Module, float]],
        settings: OptimizerSettings,
        processes: ProcessGroup,
        steps: int,
    ) -> None:
        """Group the trainable parameters. `modules` gives each part a name and an lr.

        `steps` is the length of the schedule.
        """
        self.settings, self.processes, self.steps = settings, processes, steps
        self.parameters: dict[str, nn.Parameter] = {}
        self.lrs = {prefix: lr for prefix, (_, lr) in modules.items()}  # of what trains now
        groups = []
        for prefix, (module, _) in modules.items():
            named = {n: p for n, p in module.named_parameters(prefix) if p.requires_grad}
            self.parameters |= named
            for is_matrix, decay in ((True, settings.weight_decay), (False, 0.0)):
                if members := [p for p in named.values() if (p.ndim > 1) == is_matrix]:
                    groups.append({"params": members, "part": prefix, "weight_decay": decay})
        if not groups:
            raise UsageError("None of the model's parameters requires a gradient.")
        self.adam = torch.optim.AdamW(groups, fused=True)
        self.adam.zero_grad()
        self.failures = 0  # non-finite gradients in a row
        self.applied = 0  # updates that have reached the weights, or begun to

    def lr_factor(self, step: int) -> float:
        """Return the schedule's multiplier of the lr at a step."""
        warmup, steps = self.settings.warmup_steps, self.steps
        if step <= warmup:
            return step / warmup
        done = min((step - 1 - warmup) / max(steps - warmup, 1), 1)
        factors = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return factors[self.settings.lr_schedule]

    def lr_at(self, step: int) -> float:
        """Return the rate of the first part that trains, as the schedule has it at a step."""
        return next(iter(self.lrs.values())) * self.lr_factor(step)

    def complete_gradient(self) -> None:
        """Add up the processes' gradients. A skipped pass counts as the zero that it would give."""
        for group in self.adam.param_groups:
            for parameter in group["params"]:
                if group["part"] not in self.lrs:  # Adam then leaves its state alone too
                    parameter.grad = None
                elif parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
        self.processes.sum([grad for grad in self._gradients() if not _is_sharded(grad)])

    def step(self, step: int) -> float:
        """Clip and apply the gradient, unless it is not finite; return its unclipped norm."""
        norm = self._norm()
        if math.isfinite(norm):
            self.failures = 0
            if 0 < self.settings.max_grad_norm < norm:
                scale = self.settings.max_grad_norm / norm
                torch._foreach_mul_([local(grad) for grad in self._gradients()], scale)
            for group in self.adam.param_groups:
                group["lr"] = self.lrs.get(group["part"], 0.0) * self.lr_factor(step)
            self.applied += 1
            self.adam.step()
        else:
            self.failures += 1
        if self.failures >= _MOST_FAILURES:
            raise RunError(
                f"The gradient was not finite in {self.failures} updates in a row, up to step "
                f"{step}; none of them reached the weights. Look for a huge reward or a fault in "
                "your own loss, or try a lower lr or --precision fp32."
            )
        self.adam.zero_grad()
        return norm

    @torch.no_grad()
    def resize_last_step(self, part: str, lr: float, step: int) -> None:
        """Move a part's weights to where the last step would have put them with this lr.

        Adam's state gives that step's direction again, so no copy of the weights is kept.
        """
        self.lrs[part] = lr
        for group in (x for x in self.adam.param_groups if x["part"] == part):
            old, new = group["lr"], lr * self.lr_factor(step)
            group["lr"], (beta1, beta2) = new, group["betas"]
            decay = (1 - new * group["weight_decay"]) / (1 - old * group["weight_decay"])
            count = float(self.adam.state[group["params"][0]]["step"])
            size = (old * decay - new) / (1 - beta1**count)
            for parameter in group["params"]:
                state = self.adam.state[parameter]
                scale = local(state["exp_avg_sq"]).div(1 - beta2**count).sqrt_().add_(group["eps"])
                local(parameter).mul_(decay).addcdiv_(local(state["exp_avg"]), scale, value=size)

    def tensors(self) -> dict[str, Tensor]:
        """Return the trainable weights and Adam's state, to be saved or filled in place."""
        tensors: dict[str, Tensor] = {}
        for name, parameter in self.parameters.items():
            state = self.adam.state[parameter]
            if not state:
                state["step"] = torch.zeros((), device=parameter.device)
                state["exp_avg"], state["exp_avg_sq"] = (torch.zeros_like(parameter) for _ in "mv")
            tensors[name] = parameter.detach()
            tensors |= {f"adam.{key}.{name}": value for key, value in state.items()}
        return tensors

    def _gradients(self) -> list[Tensor]:
        return [p.grad for p in self.parameters.values() if p.grad is not None]

    def _norm(self) -> float:
        whole = [_squares(grad) for grad in self._gradients() if not _is_sharded(grad)]
        shards = [_squares(local(grad)) for grad in self._gradients() if _is_sharded(grad)]
        if shards:
            self.processes.sum(shards := [torch.stack(shards).sum()])
        return math.sqrt(torch.stack(whole + shards).sum())


def _squares(tensor: Tensor) -> Tensor:
    # By rows first: on a CPU, one float32 sum over millions of squares loses its small terms.
    return torch.linalg.vector_norm(tensor, dim=-1).square().sum()


def _is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")


def local(tensor: Tensor) -> Tensor:
    """Return this process's shard of a tensor, or all of one that is not sharded."""
    return getattr(tensor, "to_local", lambda: tensor)()
