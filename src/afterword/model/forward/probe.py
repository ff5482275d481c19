"""Choose the fastest path that reproduces the model's own forward on a few tokens."""

import logging
import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from afterword.distributed.group import ProcessGroup
from afterword.model.backends.choose import CudaParts, backend_for, backend_for_model
from afterword.model.border import Network
from afterword.model.forward.comparison import exact_fault, probe_rows, read, rounded_fault
from afterword.model.forward.fast import FastPath
from afterword.model.forward.head import HeadShape
from afterword.model.forward.plain import PlainPath
from afterword.model.layers.attention import Attention, NoFastPath
from afterword.model.layers.failures import reason_for
from afterword.model.patches.config import config_patches
from afterword.model.patches.scope import Patch, applied
from afterword.model.paths import ForwardPath, score_actions
from afterword.trajectory import Row, Trajectory

log = logging.getLogger(__name__)

_PROBE_WINDOW = 4


@torch.no_grad()
def choose_path(
    model: Network,
    vocabulary: int,
    dtype: torch.dtype,
    parts: CudaParts,
    sharers: ProcessGroup | None = None,
) -> ForwardPath:
    """Probe the fast path, and then the model's own cache. Running out of memory is raised.

    `sharers` are the processes among which the model is sharded. All must call this together.
    """
    exact = torch.promote_types(next(model.parameters()).dtype, torch.float32)
    oracle = PlainPath(model, vocabulary, exact, own_cache=False)
    rows = probe_rows(vocabulary)
    with oracle.backend.full_precision():
        # Third-party model code can fail in any way on a layout that it has never met.
        try:
            return _fast_path(oracle, rows, dtype, parts, sharers)
        except Exception as error:
            reason = reason_for(error)
            log.debug("The fast path's probe failed.", exc_info=True)
        try:
            cached = read(PlainPath(model, vocabulary, oracle.dtype, True), rows[:2], keep=False)
            _refuse(exact_fault(cached, score_actions(oracle, rows[:2]).logprobs), sharers)
            own_cache = True
        except Exception as error:
            log.debug("The model's own cache is not used, as %s.", reason_for(error), exc_info=True)
            own_cache = False
    log.warning(
        "%s takes a slower path with the same results, as %s. It trains by its own forward and "
        "samples %s.",
        type(model).__name__,
        reason,
        "with its own cache" if own_cache else "without a cache",
    )
    return PlainPath(model, vocabulary, dtype, own_cache)


def _fast_path(
    oracle: PlainPath,
    rows: list[Trajectory],
    dtype: torch.dtype,
    parts: CudaParts,
    sharers: ProcessGroup | None,
) -> FastPath:
    """Compare the fast path with the oracle in float32, and then in the precision to be used."""
    model, vocabulary = oracle.model, oracle.vocabulary
    if not isinstance(model, PreTrainedModel):
        raise NoFastPath("it is not one of transformers' models")
    shape, config = _head_shape(model, oracle), model.config.get_text_config()
    no_triton = FastPath(model, backend_for(oracle.device), shape, vocabulary, dtype)
    backend = backend_for_model(oracle.device, dtype, partial(_one_pass, no_triton), parts)
    keep = not (backend.merges_weights or sharers)  # otherwise `check_sampling` tries that
    # A bfloat16 run never uses Triton's float32 kernels, which are slow to compile.
    exact = no_triton.backend if dtype == torch.bfloat16 else backend
    # Shrink a sliding window to within the probe, to see that the model uses it as we think.
    has_window = getattr(config, "sliding_window", None)
    with applied(config_patches(model, sliding_window=_PROBE_WINDOW) if has_window else ()):
        reading = read(FastPath(model, exact, shape, vocabulary, oracle.dtype), rows, keep)
        _refuse(exact_fault(reading, score_actions(oracle, rows).logprobs), sharers)
    path = FastPath(model, backend, shape, vocabulary, dtype)
    if dtype == torch.bfloat16:
        if shape.cap is None:
            path.shape = replace(shape, level=_likely_logit(path, rows[0].prompt_ids[:4]))
        reading, own = read(path, rows, keep), PlainPath(model, vocabulary, dtype, own_cache=False)
        logprobs = (score_actions(each, rows).logprobs for each in (oracle, own))
        _refuse(rounded_fault(reading, *logprobs), sharers)
    path.cache_bytes = reading.cache_bytes
    return path


def _one_pass(path: FastPath, attention: Attention) -> None:
    positions = torch.arange(2, device=path.device)[None]
    with path.working_weights(sampling=False, keep=False), path.patches_applied():
        path.forward(attention, positions, positions)


def _refuse(fault: str | None, sharers: ProcessGroup | None) -> None:
    """Raise a fault that any process has found, since they must all go on to the same passes."""
    if faults := (sharers or ProcessGroup()).gather([fault] if fault else []):
        raise NoFastPath(faults[0])


def _likely_logit(path: FastPath, ids: tuple[int, ...]) -> float:
    """Estimate a likely token's raw logit: often near 20, where bfloat16 moves in steps of 1/8.

    Repeating a few tokens makes any trained model about as sure as it is in ordinary text.
    """
    with path.working_weights(sampling=False, keep=False), path.patches_applied():
        outputs = path.outputs([Row(ids * 2, ids * 2)])
        return round(float(outputs.logits(slice(None)).amax(-1).median()) / path.shape.scale)


def _head_shape(model: Network, oracle: PlainPath) -> HeadShape:
    """Feed known values out of the head, and see what the model makes of them."""
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear:
        raise NoFastPath("its output head is not a plain linear layer")

    def logits_of(raw: Tensor) -> Tensor:
        outputs = raw.to(oracle.device, oracle.dtype)[None, :, None].repeat(1, 1, head.out_features)
        with applied([Patch(head, "forward", lambda _: outputs)]):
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
