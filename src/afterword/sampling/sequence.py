"""A request while it is being sampled, and the drawing of its next token."""

import math
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import Future
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from afterword.chat.codec import Codec
from afterword.errors import RunError
from afterword.model.backends.reference.backend import Backend
from afterword.model.backends.transfers import precise, upload
from afterword.model.paths import Prediction
from afterword.sampling.draw import draw, truncated
from afterword.sampling.interface import SampleRequest, SamplingParams
from afterword.sampling.scheduler import ScheduledSequence
from afterword.trajectory import Finish, Trajectory

# Dividing logits by a temperature outside this range could overflow. Below it, a draw is greedy.
_LEAST_TEMPERATURE, _MOST_TEMPERATURE = 1e-4, 1e6


class SampledSequence(ScheduledSequence):
    def __init__(self, request: SampleRequest, sampling: SamplingParams) -> None:
        super().__init__(list(request.prompt_ids))
        self.request, self.sampling = request, sampling
        self.future: Future[Trajectory] = Future()
        self.response: list[int] = []
        self.logprobs: list[float] = []
        self.entropies: list[float] = []
        self.versions: list[int] = []
        self.records: list[dict[str, Tensor]] = []
        self._uniforms: np.ndarray | None = None

    @property
    def tokens_left(self) -> int:
        return self.sampling.max_new_tokens - len(self.response)

    def uniforms(self) -> np.ndarray:
        """Return the next token's two numbers, and a recorder's, which do not change those."""
        if self._uniforms is None:
            stream, limit = np.random.default_rng(self.request.seed), self.sampling.max_new_tokens
            extra = self.sampling.recorder.draws if self.sampling.recorder else 0
            self._uniforms = 1 - np.hstack([stream.random((limit, n)) for n in (2, extra)])
        return self._uniforms[len(self.response)]

    def finish(self, codec: Codec) -> Finish | None:
        """Say why it has ended, if it has."""
        if self.sampling.has_ended(codec, self.request.prompt_ids, self.response):
            return "eos"
        return None if self.tokens_left else "length"

    def trajectory(self, codec: Codec, finish: Finish) -> Trajectory:
        prompt, response, sampling = self.request.prompt_ids, tuple(self.response), self.sampling
        recorder = sampling.recorder
        return Trajectory(
            prompt_ids=prompt,
            response_ids=response,
            finish=finish,
            sampler_logprobs=tuple(self.logprobs),
            sampler_entropies=tuple(self.entropies),
            sampler_versions=tuple(self.versions),
            temperature=sampling.temperature,
            version=self.versions[0],
            prefilled=self.prefilled,
            record=recorder.record(self.records, codec.vocabulary) if recorder else None,
            completion=codec.completion(prompt, response, sampling.stop),
        )


def draw_next(
    rows: Mapping[SampledSequence, int], prediction: Prediction, version: int, backend: Backend
) -> None:
    """Draw and append a token for each sequence, from its row and by its own settings."""
    alike: dict[tuple[object, ...], list[SampledSequence]] = defaultdict(list)
    for sequence in rows:
        own = sequence.sampling
        extras = (id(extra or None) for extra in (own.guide, own.forbidden, own.recorder))
        alike[own.temperature, own.top_k, own.top_p, *extras].append(sequence)
    groups = list(alike.values())
    parts = (_drawn(group, rows, prediction, backend) for group in groups)
    results, records = zip(*parts, strict=True)
    draws = torch.cat(results).tolist()  # the only wait for the device in a step
    for group, tensors in zip(groups, records, strict=True):
        tensors = {name: x.clone() for name, x in tensors.items()}  # out of page-locked memory
        for place, sequence in enumerate(group) if tensors else ():
            sequence.records.append({name: x[place] for name, x in tensors.items()})
    for sequence, drawn in zip(chain(*groups), draws, strict=True):
        token, logprob, entropy = drawn
        if not math.isfinite(logprob):
            raise RunError("The model's logits are not finite. Lower lr, or check its weights.")
        sequence.ids.append(int(token))
        sequence.response.append(int(token))
        sequence.logprobs.append(logprob)
        sequence.entropies.append(entropy)
        sequence.versions.append(version)


def _drawn(
    sequences: list[SampledSequence],
    rows: Mapping[SampledSequence, int],
    prediction: Prediction,
    backend: Backend,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return [sequences, 3]: tokens, log-probs and entropies, for sequences that draw alike.

    Also return what their recorder keeps, which has reached the host after the next wait.
    """
    sampling = sequences[0].sampling
    readers, places = _readers(sequences, rows)
    wanted = [rows[reader] for reader in readers]
    if len(sequences) < len(rows) or wanted != list(range(len(prediction.logits))):
        prediction = prediction.take(wanted)  # a copy, as it is changed in place
    logits, hidden = _adjusted(prediction, readers), prediction.hidden
    own = upload(places, logits.device) if len(readers) < len(sequences) else None
    numbers = torch.from_numpy(np.stack([sequence.uniforms() for sequence in sequences]))
    uniforms = precise(numbers, logits.device)
    drawn, kept = draw(logits, uniforms[:, :2], own, backend), {}
    if sampling.recorder:
        if own is not None:
            logits, hidden = Prediction(logits, hidden).take(places)
        tensors = sampling.recorder.at_token(logits, hidden, uniforms[:, 2:])
        # MPS does not promise that the next wait for the device also ends an earlier copy.
        kept = {name: x.to("cpu", non_blocking=not x.is_mps) for name, x in tensors.items()}
    return torch.stack([part.to(uniforms.dtype) for part in drawn], 1), kept


def _readers(
    sequences: list[SampledSequence], rows: Mapping[SampledSequence, int]
) -> tuple[list[SampledSequence], list[int]]:
    """Return one sequence for each distribution that is drawn from, and each one's place there."""
    readers: list[SampledSequence] = []
    found: dict[object, int] = {}
    places = []
    for sequence in sequences:
        key = sequence if sequence.sampling.adjust else rows[sequence]
        if key not in found:
            found[key] = len(readers)
            readers.append(sequence)
        places.append(found[key])
    return readers, places


def _adjusted(prediction: Prediction, sequences: list[SampledSequence]) -> Tensor:
    sampling, previous = sequences[0].sampling, [sequence.ids[-1] for sequence in sequences]
    logits, forbidden = prediction.logits, sampling.forbidden
    if pairs := [(row, x) for row, token in enumerate(previous) for x in forbidden.get(token, ())]:
        rows, tokens = upload(pairs, logits.device).T
        logits[rows, tokens] = logits.new_full((), -torch.inf)
    if sampling.guide is not None and prediction.hidden is not None:
        logits = sampling.guide(logits, prediction.hidden)
    for row, sequence in enumerate(sequences):
        if sequence.sampling.adjust:
            logits[row] = sequence.sampling.adjust(logits[row], sequence.response)
    if sampling.temperature < _LEAST_TEMPERATURE:
        return truncated(logits, 1, None)
    if sampling.temperature != 1:
        logits = logits / min(sampling.temperature, _MOST_TEMPERATURE)
    return truncated(logits, sampling.top_k, sampling.top_p)
