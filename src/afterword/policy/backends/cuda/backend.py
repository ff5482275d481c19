"""What a CUDA device changes even where the Triton kernels cannot run."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from afterword.policy.backends.reference.backend import Backend

log = logging.getLogger(__name__)


class CudaBackend(Backend):
    matmul_logits = 2**28  # each matmul also reads and writes the head's whole gradient

    def for_model(self, model: Any, dtype: torch.dtype) -> Backend:
        # Triton may be missing, and can fail in any way on a GPU or a shape that it has not met.
        try:
            from afterword.policy.backends.cuda.probe import check_kernels
            from afterword.policy.backends.cuda.triton_backend import TritonBackend

            backend = TritonBackend(self.device)
            with self.full_precision():
                check_kernels(backend, model.config.get_text_config(), dtype)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            log.warning(
                "The Triton kernels cannot be used here (%s: %s). torch does their work, with the "
                "same results, but several times slower.",
                type(error).__name__,
                reason,
            )
            log.debug("The kernels' probe failed.", exc_info=True)
            return self
        return backend

    @contextmanager
    def full_precision(self) -> Iterator[None]:
        """Switch off TF32, which many GPU images switch on."""
        options = torch.backends.cuda.matmul
        earlier, options.fp32_precision = options.fp32_precision, "ieee"
        try:
            yield
        finally:
            options.fp32_precision = earlier

    def add_matmul(self, total: Tensor, inputs: Tensor, weight: Tensor) -> None:
        if total.dtype == weight.dtype:
            total.addmm_(inputs, weight.t())
        else:
            total += torch.mm(inputs, weight.t(), out_dtype=total.dtype)
