"""Score and decode a few tokens on a path, and compare the log-probs with the model's own."""

from typing import NamedTuple

import torch
from torch import Tensor

from afterword.model.backends.transfers import upload
from afterword.model.paths import CacheBytes, Decoder, ForwardPath, score_actions
from afterword.model.sequences import CachedSequence, Chunk
from afterword.trajectory import Trajectory


class PathResult(NamedTuple):
    """What a path makes of some rows' responses."""

    logprobs: Tensor  # [2, tokens]: the trainer's, and the sampler's
    spread: float  # of the logits
    cache_bytes: CacheBytes


def probe_rows(vocabulary: int) -> list[Trajectory]:
    """Make two prompts with a common prefix, and two responses to each."""
    generator = torch.Generator().manual_seed(0)

    def draw(length: int) -> tuple[int, ...]:
        return tuple(torch.randint(vocabulary, (length,), generator=generator).tolist())

    prefix = draw(8)
    prompts = [prefix + draw(1), prefix + draw(2)]
    return [Trajectory(prompt_ids=ids, response_ids=draw(3)) for ids in prompts for _ in range(2)]


def read(path: ForwardPath, rows: list[Trajectory], keep: bool) -> PathResult:
    """Score the rows, and decode them token by token. `keep` allows copies of the weights."""
    with path.working_weights(sampling=False, keep=False), path.patches_applied():
        scored = score_actions(path, rows).logprobs
    with path.working_weights(sampling=True, keep=keep), path.patches_applied():
        decoder = path.decoder()
        logits = _decoded(decoder, rows)
    responses = upload([row.response_ids for row in rows], logits.device)
    decoded = logits.log_softmax(-1).gather(2, responses[..., None]).flatten()
    return PathResult(torch.stack([scored, decoded]), float(logits.std()), decoder.cache_bytes())


def exact_fault(reading: PathResult, expected: Tensor) -> str | None:
    """Say how a float32 reading differs, if it does. There a gap is a fault and not rounding."""
    gap = float((reading.logprobs - expected).abs().max())
    # An untrained model's logits hardly vary, so its tolerance must be small too.
    if not gap <= 5e-6 + 3e-4 * reading.spread:
        return f"the fast path's log-probs were {gap:.1g} away from its own"
    return None


def rounded_fault(reading: PathResult, expected: Tensor, own: Tensor) -> str | None:
    """Say if a bfloat16 reading loses far more than `own`, the model's forward, does.

    The trainer and the sampler round alike, so they must be closer still to each other.
    """
    (scored, decoded), usual = reading.logprobs, _typical_gap(own, expected)
    for gap, times, name in (
        (_typical_gap(scored, expected), 4, "the exact ones"),
        (_typical_gap(scored, decoded), 1, "its sampler's"),
    ):
        if not gap <= times * usual + 0.1 * reading.spread:
            return f"in bfloat16 the fast path's log-probs were {gap:.1g} away from {name}"
    return None


def _typical_gap(left: Tensor, right: Tensor) -> float:
    """Take the median, since rounding now and then sends a token to another expert."""
    return float((left - right).abs().median())


def _decoded(decoder: Decoder, rows: list[Trajectory]) -> Tensor:
    """Return the responses' logits, by prefill in two chunks and then by decoding."""
    length = max(len(row.prompt_ids + row.response_ids) for row in rows)
    decoder.reserve(len(rows) * length)
    sequences = [CachedSequence(list(row.prompt_ids)) for row in rows]
    pairs = list(zip(sequences[::2], sequences[1::2], strict=True))
    for index, (first, twin) in enumerate(pairs):
        first.slots = [2 * index * length + position for position in range(len(first.ids))]
        twin.slots = list(first.slots)
    decoder.prefill([Chunk(first, 0, 5, []) for first, _ in pairs], None)
    prediction = decoder.prefill([Chunk(x, 5, len(x.ids), [twin]) for x, twin in pairs], None)
    logits = []
    for tokens in zip(*(row.response_ids for row in rows), strict=True):
        prediction = prediction or decoder.decode(sequences, None)
        logits.append(prediction.logits)
        prediction = None
        for index, (sequence, token) in enumerate(zip(sequences, tokens, strict=True)):
            sequence.slots.append(index * length + len(sequence.ids))
            sequence.ids.append(token)
    return torch.stack(logits, dim=1)
