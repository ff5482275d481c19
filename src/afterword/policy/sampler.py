"""Sampling: prompts in; ids, log-probs and endings out."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from afterword.errors import RunError
from afterword.policy.draw import draw, truncated
from afterword.policy.paths import Path, Prediction, Tap
from afterword.policy.stream import Ids
from afterword.policy.text import Codec
from afterword.replay.recording import Recorder
from afterword.trajectory import Finish, Trajectory, precise


@dataclass(frozen=True)
class Request:
    prompt_ids: Ids
    seed: tuple[int, ...]  # alone decides this sample's random numbers


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float = 1.0  # 0 is greedy
    top_k: int | None = None
    top_p: float | None = None
    stop: tuple[str, ...] = ()
    guide: Callable[[Tensor], Tensor] | None = None  # from hidden states, a shift of the logits
    forbidden: Mapping[int, list[int]] = field(default_factory=dict)  # by the previous token
    recorder: Recorder | None = None

    @classmethod
    def of(cls, settings: Any) -> "Sampling":
        """Training's settings have no top_k and top_p."""
        top_k, top_p = (getattr(settings, name, None) for name in ("top_k", "top_p"))
        return cls(
            settings.max_new_tokens, settings.temperature, top_k, top_p, tuple(settings.stop)
        )


class Sampler(Protocol):
    """All that collection needs, so an inference server could stand behind it."""

    def sample(self, requests: Sequence[Request], sampling: Sampling) -> list[Trajectory]:
        """One trajectory per request, in order, with the sampler's log-probs and version."""


@dataclass
class _Row:
    index: int
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    records: list[dict[str, Tensor]] = field(default_factory=list)
    finish: Finish = "length"


def waves(
    requests: Sequence[Request], limit: int, max_rows: int, max_tokens: int, mix_prompts: bool
) -> Iterator[list[Request]]:
    """Split requests, in order, into the batches that are decoded together."""
    wave: list[Request] = []
    prompts = longest = 0
    for request in requests:
        is_new = not wave or request.prompt_ids != wave[-1].prompt_ids
        prompts, longest = prompts + is_new, max(longest, len(request.prompt_ids))
        cached = prompts * longest + (len(wave) + 1) * limit
        if wave and (len(wave) == max_rows or cached > max_tokens or (is_new and not mix_prompts)):
            yield wave
            wave, prompts, longest = [], 1, len(request.prompt_ids)
        wave.append(request)
    if wave:
        yield wave


def sample_wave(
    path: Path, codec: Codec, requests: Sequence[Request], sampling: Sampling, tap: Tap | None
) -> list[Trajectory]:
    limit = sampling.max_new_tokens
    groups = [(ids, len(list(same))) for ids, same in groupby(r.prompt_ids for r in requests)]
    decoder = path.decoder([ids for ids, _ in groups], [count for _, count in groups], limit, tap)
    prediction = decoder.start()
    recorder = sampling.recorder
    uniforms = _uniforms(
        requests, limit, recorder.draws if recorder else 0, prediction.logits.device
    )
    rows = live = [_Row(index) for index in range(len(requests))]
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
