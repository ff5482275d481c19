"""Check what only sampling runs on an accelerator: merged matmuls, adapters and CUDA graphs."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from afterword.errors import is_out_of_memory
from afterword.model.forward.comparison import exact_fault, probe_rows, read
from afterword.model.forward.fast import FastPath
from afterword.model.layers.adapters import factors_of, has_plain_adapter
from afterword.model.layers.failures import reason_for
from afterword.model.paths import ForwardPath

log = logging.getLogger(__name__)

_UPDATE_SIZE = 0.25  # makes an adapter's outputs about a seventh as large as its inputs


@torch.no_grad()
def check_sampling(path: ForwardPath) -> None:
    """Decode as the sampler will. If the trainer then differs, sample without kept weights."""
    if not (isinstance(path, FastPath) and path.backend.merges_weights):
        return
    # Third-party model code can fail in any way on a layout that it has never met.
    try:
        with path.backend.full_precision(), _active_adapters(path.model):
            fault = _fault(path)
    except Exception as error:
        if is_out_of_memory(error):  # sampling would not fit either, but this model may only score
            return
        fault = reason_for(error)
        log.debug("The probe of sampling failed.", exc_info=True)
    finally:
        path.backend.forget_sampling()
    if fault:
        path.may_keep_for_sampling = False
        log.warning(
            "%s samples without merged matmuls and CUDA graphs, with the same results but more "
            "slowly. With them, %s.",
            type(path.model).__name__,
            fault,
        )


def _fault(path: FastPath) -> str | None:
    rows = probe_rows(path.vocabulary)
    kept = read(path, rows, keep=True)
    scored = kept.logprobs[0]
    if path.dtype != torch.bfloat16:
        return exact_fault(kept, scored)
    # Take medians, since rounding now and then sends a token to another expert.
    usual, gap = (
        float((reading.logprobs[1] - scored).abs().median())
        for reading in (read(path, rows, keep=False), kept)
    )
    if not gap <= 2 * usual + 0.1 * kept.spread:
        return f"in bfloat16 the sampler's log-probs were {gap:.1g} away from the trainer's"
    return None


@contextmanager
def _active_adapters(model: nn.Module) -> Iterator[None]:
    """Fill new adapters with random numbers for a while, since their zeros would hide any fault."""
    generator = torch.Generator().manual_seed(0)
    with ExitStack() as stack:
        for layer in filter(has_plain_adapter, model.modules()):
            _, up, scale = factors_of(layer)
            if scale and not up.any():
                stack.callback(up.data.zero_)
                noise = torch.randn(up.shape, generator=generator)
                up.data.copy_(noise * (_UPDATE_SIZE / (scale * len(up) ** 0.5)))
        yield
