"""Sample from a policy in this process, a decode batch at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from afterword.errors import RunError
from afterword.model.backends.float64 import precise
from afterword.model.codec import Codec
from afterword.model.paths import ForwardPath, LayerHook, Prediction
from afterword.model.policy import Policy
from afterword.sampling.draw import draw, truncated
from afterword.sampling.interface import Request, Sampling
from afterword.trajectory import Finish, Trajectory

# A token in the sampling cache takes about this many times less memory than one in training.
_CACHE_RATIO = 32


@dataclass
class PolicySampler:
    policy: Policy

    @torch.no_grad()
    def sample(
        self, requests: Sequence[Request], sampling: Sampling, hook: LayerHook | None = None
    ) -> list[Trajectory]:
        policy = self.policy
        batches = _decode_batches(
            requests,
            sampling.max_new_tokens,
            max_sequences=policy.path.backend.decode_sequences,
            max_tokens=_CACHE_RATIO * (policy.max_batch_tokens or policy.path.backend.batch_tokens),
            mix_prompts=policy.path.shares_prompts,
        )
        rows: list[Trajectory] = []
        with policy.fixed_weights(sampling=True):
            for batch in batches:
                own = partial(_shifted, hook, len(rows)) if hook else None
                rows += _sample_batch(policy.path, policy.codec, batch, sampling, own)
        for row in rows:
            row.version = policy.version
            row.completion = policy.codec.completion(
                row.prompt_ids, row.response_ids, sampling.stop
            )
        return rows


def _shifted(hook: LayerHook, start: int, rows: Sequence[int], lengths: Sequence[int]) -> Any:
    return hook([start + row for row in rows], lengths)


@dataclass
class _Sequence:
    index: int
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    records: list[dict[str, Tensor]] = field(default_factory=list)
    finish: Finish = "length"


def _decode_batches(
    requests: Sequence[Request], limit: int, max_sequences: int, max_tokens: int, mix_prompts: bool
) -> Iterator[list[Request]]:
    """Split requests, in order, into the batches that are decoded together."""
    batch: list[Request] = []
    prompts = longest = 0
    for request in requests:
        is_new = not batch or request.prompt_ids != batch[-1].prompt_ids
        prompts, longest = prompts + is_new, max(longest, len(request.prompt_ids))
        cached = prompts * longest + (len(batch) + 1) * limit
        if batch and (
            len(batch) == max_sequences or cached > max_tokens or (is_new and not mix_prompts)
        ):
            yield batch
            batch, prompts, longest = [], 1, len(request.prompt_ids)
        batch.append(request)
    if batch:
        yield batch


def _sample_batch(
    path: ForwardPath,
    codec: Codec,
    requests: Sequence[Request],
    sampling: Sampling,
    hook: LayerHook | None,
) -> list[Trajectory]:
    limit = sampling.max_new_tokens
    groups = [(ids, len(list(same))) for ids, same in groupby(r.prompt_ids for r in requests)]
    decoder = path.decoder([ids for ids, _ in groups], [count for _, count in groups], limit, hook)
    prediction = decoder.start()
    recorder = sampling.recorder
    uniforms = _uniforms(
        requests, limit, recorder.draws if recorder else 0, prediction.logits.device
    )
    rows = live = [_Sequence(index) for index in range(len(requests))]
    for position in range(limit):
        previous = [(row.ids or requests[row.index].prompt_ids)[-1] for row in live]
        logits = _adjusted(prediction, previous, sampling)
        numbers = uniforms[:, position]
        drawn = draw(logits, numbers[:, :2])
        if recorder:
            tensors = recorder.at_token(logits, prediction.hidden, numbers[:, 2:])
            for place, row in enumerate(live):
                row.records.append({name: tensor[place] for name, tensor in tensors.items()})
        # One copy to the host, which is the only wait for the device in a step.
        results = torch.stack([part.to(uniforms.dtype) for part in drawn], 1).tolist()
        for row, (token, logprob, entropy) in zip(live, results, strict=True):
            if not math.isfinite(logprob):
                raise RunError("The model's logits are not finite. Lower lr, or check its weights.")
            row.ids.append(int(token))
            row.logprobs.append(logprob)
            row.entropies.append(entropy)
            if codec.has_ended(row.ids, sampling.stop):
                row.finish = "eos"
        survivors = _survivors([row.finish == "length" for row in live])
        live = [live[place] for place in survivors]
        if not live or position == limit - 1:
            break
        if len(live) < len(uniforms):
            uniforms = uniforms[torch.tensor(survivors).to(uniforms.device, non_blocking=True)]
        prediction = decoder.advance(survivors, [row.ids[-1] for row in live])
    return [
        Trajectory(
            prompt_ids=request.prompt_ids,
            response_ids=tuple(row.ids),
            finish=row.finish,
            sampler_logprobs=tuple(row.logprobs),
            sampler_entropies=tuple(row.entropies),
            temperature=sampling.temperature,
            record=recorder.record(row.records, codec.vocabulary) if recorder else None,
        )
        for request, row in zip(requests, rows, strict=True)
    ]


def _adjusted(prediction: Prediction, previous: list[int], sampling: Sampling) -> Tensor:
    logits = prediction.logits
    for row, token in enumerate(previous):
        if token in sampling.forbidden:
            logits[row, sampling.forbidden[token]] = -torch.inf
    if sampling.guide is not None and prediction.hidden is not None:
        logits = logits + sampling.guide(prediction.hidden)
    if sampling.temperature == 0:
        return truncated(logits, 1, None)
    if sampling.temperature != 1:
        logits = logits / sampling.temperature
    return truncated(logits, sampling.top_k, sampling.top_p)


def _uniforms(requests: Sequence[Request], limit: int, extra: int, device: torch.device) -> Tensor:
    """Two numbers for each token, and then a recorder's, which leave the samples as they were."""
    streams = [np.random.default_rng(request.seed) for request in requests]
    numbers = np.stack(
        [np.hstack([s.random((limit, 2)), s.random((limit, extra))]) for s in streams]
    )
    return precise(torch.from_numpy(1 - numbers), device)


def _survivors(alive: list[bool]) -> list[int]:
    """The live rows, ordered so that few move in the cache: the last ones fill the gaps."""
    count = sum(alive)
    spare = [place for place in range(count, len(alive)) if alive[place]]
    return [place if alive[place] else spare.pop() for place in range(count)]
