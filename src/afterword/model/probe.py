"""Choose the fastest path that reproduces the model's own forward on a few tokens."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from afterword.model.attention import NoFastPath, sliding_windows
from afterword.model.backends.choose import backend_for_model
from afterword.model.backends.transfers import upload
from afterword.model.fast import FastPath
from afterword.model.head import HeadShape
from afterword.model.patching import patched
from afterword.model.paths import CacheBytes, Decoder, ForwardPath, score_actions
from afterword.model.plain import PlainPath
from afterword.model.sequences import CachedSequence, Chunk
from afterword.trajectory import Row, Trajectory

log = logging.getLogger(__name__)

_PROBE_WINDOW = 4


@torch.no_grad()
def choose_path(model: Any, vocabulary: int, dtype: torch.dtype) -> ForwardPath:
    """Probe the model in its weights' own precision, where a gap is a fault and not rounding."""
    oracle = PlainPath(model, vocabulary, next(model.parameters()).dtype, own_cache=False)
    with oracle.backend.full_precision():
        return _fastest_path(oracle, dtype)


def _fastest_path(oracle: PlainPath, dtype: torch.dtype) -> ForwardPath:
    model, vocabulary, exact = oracle.model, oracle.vocabulary, oracle.dtype
    rows = _probe_rows(vocabulary)
    # Third-party model code can fail in any way on a layout that it has never met.
    try:
        shape = _head_shape(model, oracle)
        sliding_windows(model.config.get_text_config())  # may refuse, before kernels compile
        backend = backend_for_model(oracle.device, model, dtype)
        with _short_window(model.config.get_text_config()):
            decoder = _compare(FastPath(model, backend, shape, vocabulary, exact), oracle, rows)
        path = FastPath(model, backend, shape, vocabulary, dtype)
        per_token, per_sequence = decoder.cache_bytes()
        used, probed = (backend.attention_dtype(each).itemsize for each in (dtype, exact))
        path.cache_bytes = CacheBytes(per_token * used // probed, per_sequence)
        if dtype == torch.bfloat16 and shape.cap is None:
            path.shape = replace(shape, level=_likely_logit(path, rows[0].prompt_ids[:4]))
        return path
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        reason = str(error) if isinstance(error, NoFastPath) else "its forward is not standard"
        log.debug("The fast path's probe failed.", exc_info=True)
    try:
        _compare(PlainPath(model, vocabulary, exact, own_cache=True), oracle, rows[:2])
        own_cache = True
    except Exception:
        own_cache = False
    log.warning(
        "%s takes a slower path with the same results, as %s. It trains by its own forward and "
        "samples %s.",
        type(model).__name__,
        reason,
        "with its own cache" if own_cache else "without a cache",
    )
    return PlainPath(model, vocabulary, dtype, own_cache)


def _probe_rows(vocabulary: int) -> list[Trajectory]:
    """Make two prompts with a common prefix, and two responses to each."""
    generator = torch.Generator().manual_seed(0)

    def draw(length: int) -> tuple[int, ...]:
        return tuple(torch.randint(vocabulary, (length,), generator=generator).tolist())

    prefix = draw(8)
    prompts = [prefix + draw(1), prefix + draw(2)]
    return [Trajectory(prompt_ids=ids, response_ids=draw(3)) for ids in prompts for _ in range(2)]


def _compare(path: ForwardPath, oracle: PlainPath, rows: list[Trajectory]) -> Any:
    """Score the rows and decode them, token by token; both must match the oracle.

    Returns the decoder, whose cache can then be measured.
    """
    expected = score_actions(oracle, rows).logprobs.view(len(rows), -1)
    with path.working_weights(sampling=False), path.patches_applied():
        scored = score_actions(path, rows).logprobs.view(len(rows), -1)
    # A merged copy of the weights, in float32, might not fit.
    with path.working_weights(True, keep=not path.backend.merges_weights), path.patches_applied():
        logits = _decoded(decoder := path.decoder(), rows)
    responses = upload([row.response_ids for row in rows], logits.device)
    decoded = logits.log_softmax(-1).gather(2, responses[..., None])[..., 0]
    # An untrained model's logits hardly vary, so its tolerance must be small too.
    tolerance = 5e-6 + 3e-4 * float(logits.std())
    for result in (scored, decoded):
        gap = float((result - expected).abs().max())
        if not gap <= tolerance:
            raise NoFastPath(f"the fast path's log-probs were {gap:.1g} away from its own")
    return decoder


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


def _likely_logit(path: FastPath, ids: tuple[int, ...]) -> float:
    """Estimate a likely token's raw logit: often near 20, where bfloat16 moves in steps of 1/8.

    Repeating a few tokens makes any trained model about as sure as it is in ordinary text.
    """
    with path.working_weights(sampling=False, keep=False), path.patches_applied():
        outputs = path.outputs([Row(ids * 2, ids * 2)])
        return round(float(outputs.logits(slice(None)).amax(-1).median()) / path.shape.scale)


def _head_shape(model: Any, oracle: PlainPath) -> HeadShape:
    """Feed known values out of the head, and see what the model makes of them."""
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear:
        raise NoFastPath("its output head is not a plain linear layer")

    def logits_of(raw: Tensor) -> Tensor:
        outputs = raw.to(head.weight)[None, :, None].repeat(1, 1, head.out_features)
        with patched(head, "forward", lambda _: outputs):
            output, _ = oracle.forward(torch.zeros(1, len(raw), dtype=torch.long), use_cache=False)
        return oracle.restricted(output.logits[0]).cpu().double()

    raw = torch.tensor([2.0**-10, 2.0**40, -100.0, -7.0, 3.0, 40.0], dtype=torch.float64)
    logits = logits_of(raw)
    scale, top = float(logits[0, 0] / raw[0]), float(logits[1, 0])
    cap = None if math.isclose(top, scale * 2.0**40, rel_tol=1e-3) else top
    expected = scale * raw if cap is None else cap * torch.tanh(scale * raw / cap)
    if not torch.allclose(logits, expected[:, None], rtol=1e-5):
        raise NoFastPath("it changes its logits by more than a scale and a soft cap")
    return HeadShape(1.0 if math.isclose(scale, 1, rel_tol=1e-6) else scale, cap)


@contextmanager
def _short_window(config: Any) -> Iterator[None]:
    """Shrink a sliding window to within the probe, to see that the model uses it as we think."""
    window = getattr(config, "sliding_window", None)
    if window:
        config.sliding_window = _PROBE_WINDOW
    try:
        yield
    finally:
        if window:
            config.sliding_window = window
