"""The settings that choose a model and how it runs."""

from typing import Annotated, Any, Literal

from pydantic import Json, NonNegativeInt, PositiveFloat, PositiveInt

from afterword.settings.base import Settings, needs
from afterword.settings.types import MAY_CHANGE, PATH, NameOrObject

Precision = Literal["auto", "fp32", "bf16"]
FrozenPrecision = Literal["auto", "fp32", "bf16", "nf4"]
SavePrecision = Literal["fp32", "bf16"]


class ModelSettings(Settings):
    """A model, and how it is held and run."""

    title = "Model"

    model: Annotated[NameOrObject, PATH]
    """A Hub name, or the folder of a model, an adapter, a run or a checkpoint."""
    tokenizer: Annotated[NameOrObject, PATH] = None
    """The tokenizer, if not the model's own."""
    processor_kwargs: dict[str, Any] | Json[dict[str, Any]] = {}
    """Options for the processor of pictures, as JSON: {"do_image_splitting": false}. They are
    saved with the model."""
    device: Annotated[Literal["auto", "cpu", "cuda", "mps"], MAY_CHANGE] = "auto"
    """Where the model runs. `auto` is a CUDA GPU if there is one, and otherwise the CPU."""
    precision: Precision = "auto"
    """The precision of matmuls. `auto` is bf16 where the hardware has it."""
    frozen_precision: FrozenPrecision = "auto"
    """How weights that do not train are stored; nf4 is 4 bits. `auto` is bf16 on a GPU that
    computes in it or that the model would fill a third of, and otherwise fp32; a LoRA run's base
    stays as that run held it. Weights that train are always float32."""
    max_batch_tokens: Annotated[PositiveInt | None, MAY_CHANGE] = None
    """The most tokens in one forward pass. It limits memory and, rounding aside, never changes the
    result. By default 1536 on a CPU and 8192 on a GPU, or twice the longest prompt; in training,
    fewer where the run would not fit."""
    kv_cache_gb: Annotated[PositiveFloat | None, MAY_CHANGE] = None
    """The most memory for sampling's KV cache. With too little, sequences wait or are read again.
    By default a quarter of the device's; in training, as the plan for memory chooses."""
    fast_path: Annotated[bool, MAY_CHANGE] = True
    """Use the fast paths. Switch off to run only the model's own forward, with no KV cache."""
    triton: Annotated[bool, MAY_CHANGE] = True
    """On a GPU, use afterword's Triton kernels. Switch off to leave their work to torch, which
    also switches off CUDA graphs."""
    cuda_graphs: Annotated[bool, MAY_CHANGE] = True
    """On a GPU, replay decoding steps as CUDA graphs."""
    seed: NonNegativeInt = 0
    """The random seed of the data's order, the samples and new weights."""

    @property
    def name(self) -> str:
        """The model's name, or the class of a live one."""
        return self.model if isinstance(self.model, str) else type(self.model).__name__

    def unused(self) -> dict[str, str]:
        may_be_gpu = self.device in ("auto", "cuda")
        return (
            needs(self.triton, "Triton's kernels", "cuda_graphs")
            | needs(
                self.fast_path and may_be_gpu, "the fast path on a GPU", "triton", "cuda_graphs"
            )
            | needs(self.fast_path, "the fast path, which has the KV cache", "kv_cache_gb")
        )


def narrowest(*precisions: FrozenPrecision) -> FrozenPrecision:
    return min(precisions, key=["nf4", "bf16", "fp32"].index)
