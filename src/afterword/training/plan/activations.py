"""The bytes that one token takes in a model, worked out from its config and its layers."""

from dataclasses import dataclass

from torch import nn

from afterword.errors import UsageError
from afterword.model.backends.reference.backend import Backend
from afterword.model.blocks import blocks_of
from afterword.model.border import Config
from afterword.model.forward.fast import FastPath
from afterword.model.layers.attention import is_recurrent
from afterword.model.patches.llama import is_rms_norm, is_swiglu
from afterword.model.policy import Policy

FLOAT = 4  # bytes of a float32
_SCAN_COPIES = 40  # of its input, that a recurrent layer keeps where torch does its scan
_STATE_COPIES = 256  # the same for its state: heads of 128 by 128, over twice the width


@dataclass(frozen=True)
class TokenBytes:
    """What each token costs. All are 0 for a model that does not describe itself."""

    layers: int = 0
    residual: int = 0  # a layer's input
    saved: int = 0  # by one layer, for the backward pass
    cache: int = 0  # keys and values, in all layers
    state: int = 0  # of recurrent layers, for a whole sequence

    @classmethod
    def of(cls, policy: Policy, backend: Backend) -> "TokenBytes":
        try:
            config = policy.network.config.get_text_config()
            blocks, width = blocks_of(policy.network, "A plan"), int(config.hidden_size)
        except (AttributeError, UsageError):
            return cls()
        heads = _size(config, "num_attention_heads") or 1
        head = _size(config, "qk_head_dim", "head_dim") or width // heads
        queries, keys = heads * head, (_size(config, "num_key_value_heads") or heads) * head
        is_fast, matmul = isinstance(policy.path, FastPath), policy.dtype.itemsize
        attention = backend.attention_dtype(policy.dtype).itemsize if is_fast else matmul
        block = blocks[-1]  # the first ones of a mixture of experts can be dense
        has_kernels = is_fast and backend.device.type in ("cpu", "cuda")
        saved = attention * (queries + 2 * keys) + matmul * queries  # and its output
        saved += _norm_bytes(block, width, queries + keys, matmul, has_kernels)
        saved += _mlp_bytes(block, config, matmul, has_kernels)
        if not is_fast:  # each key head is repeated, and each linear layer casts its own input
            saved += matmul * (2 * queries + 3 * width)
        layers, state = len(blocks), 0
        if is_recurrent(config) or not _size(config, "num_attention_heads"):
            saved += _SCAN_COPIES * FLOAT * width
            state = layers * _STATE_COPIES * FLOAT * width
        return cls(layers, FLOAT * width, saved, 2 * layers * keys * attention, state)

    @property
    def forward(self) -> int:
        """In a pass with no gradient, where one layer's tensors are all that exist."""
        return self.saved + 2 * self.residual

    def kept(self, checkpointing: bool) -> int:
        """From the forward pass to the backward one, with the last norm and the head's input."""
        layers = self.layers * (self.residual if checkpointing else self.saved)
        return layers + 3 * self.residual

    def backward(self, checkpointing: bool) -> int:
        """Besides that: one layer's gradients and, if it is computed again, its tensors."""
        return self.forward + (self.saved if checkpointing else 0)


def _norm_bytes(block: nn.Module, width: int, heads: int, matmul: int, has_kernels: bool) -> int:
    """Count the norms' inputs and, where no kernel can make them again, their outputs."""
    total, head_norms = 0, 0
    for name, module in block.named_modules():
        if "norm" not in type(module).__name__.lower():
            continue
        is_fused = has_kernels and is_rms_norm(module)
        copies = 1 if isinstance(module, nn.LayerNorm) else 2  # in torch, also before its weight
        if name.rpartition(".")[2].startswith(("q_", "k_")):
            head_norms = heads * (matmul if is_fused else copies * FLOAT)
        else:
            total += width * (FLOAT if is_fused else copies * FLOAT + matmul)
    return total + head_norms


def _mlp_bytes(block: nn.Module, config: Config, matmul: int, has_kernels: bool) -> int:
    """Count the inner vectors of the MLP, or of the experts that a token goes to."""
    width, names = config.hidden_size, [name for name, _ in block.named_parameters()]
    inner = _size(config, "intermediate_size", "n_inner", "ffn_dim") or 4 * width
    if any("experts" in name for name in names):
        experts = _size(config, "num_experts_per_tok", "top_k_experts") or 1
        experts += any("shared_expert" in name for name in names)
        inner = _size(config, "moe_intermediate_size") or inner
        return experts * (4 * inner * matmul + 3 * width * FLOAT)
    if has_kernels and any(map(is_swiglu, block.modules())):
        # The gate and its partner. Their product is made again, unless peft has cast it.
        is_cast = matmul != FLOAT and any("down_proj.lora_" in name for name in names)
        return (2 + is_cast) * inner * matmul
    is_gated = any("gate" in name or ".w3." in name for name in names)
    return (4 if is_gated else 2) * inner * matmul


def _size(config: Config, *names: str) -> int:
    """Read the first of these sizes that the config has; the largest, if layers differ."""
    for name in names:
        if value := getattr(config, name, None):
            return int(max(value) if isinstance(value, list | tuple) else value)
    return 0
