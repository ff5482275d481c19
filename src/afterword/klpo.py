"""KLPO for a training loop of your own. Works on any module whose output has `.logits`.

Needs torch alone. The functions run the model's plain forward, with no cache.
"""

from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor, nn

from afterword._support.choices import Correction, RecordKind, Route
from afterword.errors import UsageError
from afterword.methods.klpo.integrity import sealed, verify
from afterword.methods.klpo.recorder import Estimator, KLPORecorder, OutputLayer, made_for, stored_q
from afterword.model.backends.transfers import precise
from afterword.objectives.klpo import moment_terms, row_losses
from afterword.trajectory import Trajectory

__all__ = ["collect", "loss", "verify"]


@torch.no_grad()
def collect(
    model: nn.Module,
    prompt_ids: Sequence[int],
    reward: Callable[[list[int]], float],
    *,
    max_new_tokens: int,
    eos_ids: Collection[int] = (),
    temperature: float = 1.0,
    version: int = 0,
    name: str = "rollout",
    correction: Correction = "full",
    route: Route = "token",
    budget: int = 32,
    head: nn.Linear | None = None,
    generator: torch.Generator | None = None,
) -> Trajectory:
    """Sample one response, score its ids with `reward`, and seal it with the sampler's record.

    The record is the smallest that serves `correction` on `route`. That of `full` serves all but
    `moment`, which needs the model's frozen output layer as `head`.
    """
    if not prompt_ids or max_new_tokens < 1 or not temperature > 0:
        raise UsageError("collect needs a prompt, and a positive max_new_tokens and temperature.")
    layer = _frozen(head) if correction == "moment" else None
    estimator = Estimator(correction, route, budget)
    kind: RecordKind = "moment" if layer else "dense" if correction == "full" else "sparse"
    recorder = KLPORecorder(kind, estimator, layer)
    response: list[int] = []
    logprobs, entropies, records = [], [], []
    while len(response) < max_new_tokens and not (response and response[-1] in eos_ids):
        logits, hidden = _forward(model, [*prompt_ids, *response], 1, head if layer else None)
        logits = logits / temperature
        log_q = logits[0].log_softmax(-1).cpu()
        response.append(int(torch.multinomial(log_q.exp(), 1, generator=generator)))
        logprobs.append(float(log_q[response[-1]]))
        entropies.append(float(torch.special.entr(log_q.exp()).sum()))
        tensors = recorder.at_token(logits, hidden, _uniforms(logits, recorder.draws, generator))
        records.append({key: value[0] for key, value in tensors.items()})
    rollout = Trajectory(
        name=name,
        prompt_ids=tuple(prompt_ids),
        response_ids=tuple(response),
        finish="eos" if response[-1] in eos_ids else "length",
        sampler_logprobs=tuple(logprobs),
        sampler_entropies=tuple(entropies),
        temperature=temperature,
        version=version,
        reward=float(reward(response)),
        record=recorder.record(records, len(log_q)),
    )
    verify(rollout := sealed(rollout))
    return rollout


def loss(
    model: nn.Module,
    rollout: Trajectory,
    *,
    correction: Correction | None = None,
    route: Route = "token",
    beta: float = 0.1,
    baseline: float = 0.0,
    budget: int = 32,
    head_size: int | None = None,
    head: nn.Linear | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Verify a rollout and return its loss, by default with the correction it was recorded for."""
    verify(rollout)
    record, name = rollout.record, f"The rollout {rollout.name!r}"
    assert record is not None and rollout.reward is not None
    if record.kind == "hidden":
        raise UsageError(f"{name} needs its store's head. Train with --rollouts.")
    own = made_for(record, "full")
    estimator = Estimator(correction or own, route, budget, head_size)
    estimator.check_can_read(record, name)
    layer = _frozen(head) if estimator.correction == "moment" else None
    if layer and layer.fingerprint != record.head:
        raise UsageError(f"{name} was recorded with another output head.")
    logits, hidden = _at_actions(model, rollout, head if layer else None)
    if logits.shape[1] != record.vocabulary:
        raise UsageError(
            f"{name} has {record.vocabulary} tokens to choose from; the model has not."
        )
    logits = logits / rollout.temperature
    actions = torch.tensor(rollout.action_ids, device=logits.device)
    log_q_a = logits.new_tensor(rollout.sampler_logprobs)
    tensors = {key: value.to(logits.device) for key, value in record.tensors.items()}
    if layer and hidden is not None:
        centred = layer.centred_logit(hidden, actions, tensors) / rollout.temperature
        log_p_a = logits.detach().log_softmax(-1)[range(len(actions)), actions]
        entropies = logits.new_tensor(rollout.sampler_entropies)
        terms = moment_terms(centred, log_q_a, entropies, log_p_a)
    else:
        uniforms = _uniforms(logits, estimator.draws, generator)
        terms = estimator.terms(logits, actions, log_q_a, stored_q(tensors), uniforms)
    rewards = logits.new_tensor([rollout.reward - baseline])
    return row_losses(terms, log_q_a, rewards, torch.zeros_like(actions), route, beta)[0]


def _at_actions(
    model: nn.Module, rollout: Trajectory, head: nn.Linear | None
) -> tuple[Tensor, Tensor | None]:
    logits, hidden = [], []
    for row in rollout.rows:
        ids, offsets = [*row.prompt_ids, *row.response_ids[:-1]], list(row.action_offsets)
        own_logits, own_hidden = _forward(model, ids, len(row.response_ids), head)
        logits.append(own_logits[offsets])
        hidden += [] if own_hidden is None else [own_hidden[offsets]]
    return torch.cat(logits), torch.cat(hidden) if hidden else None


def _forward(
    model: nn.Module, ids: list[int], last: int, head: nn.Linear | None
) -> tuple[Tensor, Tensor | None]:
    """Return the logits at the last positions and, given the head, its input there."""
    if any(module.training for module in model.modules()):
        raise UsageError(
            "The model is in training mode, where dropout changes q. Call model.eval()."
        )
    seen: list[Tensor] = []
    hook = head and head.register_forward_hook(lambda _, x, y: seen.extend((x[0], y.clone())))
    try:
        logits = model(torch.tensor([ids], device=next(model.parameters()).device)).logits
    finally:
        if hook:
            hook.remove()
    if head and not (seen and torch.equal(seen[1].to(logits), logits)):
        raise UsageError("moment needs logits that are head's own output, not scaled or capped.")
    logits = logits[0, -last:].to(torch.promote_types(logits.dtype, torch.float32))
    return logits, seen[0][0, -last:].to(logits) if seen else None


def _frozen(head: nn.Linear | None) -> OutputLayer:
    if not isinstance(head, nn.Linear) or any(p.requires_grad for p in head.parameters()):
        raise UsageError("moment needs head=, the model's output layer, with requires_grad off.")
    dtype = torch.promote_types(head.weight.dtype, torch.float32)
    return OutputLayer(head.weight.to(dtype), None if head.bias is None else head.bias.to(dtype))


def _uniforms(logits: Tensor, count: int, generator: torch.Generator | None) -> Tensor:
    numbers = 1 - torch.rand(len(logits), count, generator=generator, dtype=torch.float64)
    return precise(numbers, logits.device)
