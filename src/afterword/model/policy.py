"""A causal language model that scores trajectories, on whichever path suits it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from afterword.chat.codec import Codec
from afterword.distributed.group import ProcessGroup
from afterword.errors import UsageError
from afterword.model.backends.choose import CudaParts, backend_for
from afterword.model.blocks import head_of, network_of
from afterword.model.border import Network, Tokenizer
from afterword.model.forward.fast import FastPath
from afterword.model.forward.plain import PlainPath
from afterword.model.forward.probe import choose_path
from afterword.model.forward.sampling_probe import check_sampling
from afterword.model.layers.linear import is_linear
from afterword.model.origin import Origin
from afterword.model.packing import micro_batches
from afterword.model.patches.scope import Patch, applied
from afterword.model.paths import ForwardPath, LayerHook, Outputs, Scores, score_actions
from afterword.model.precision.frozen import frozen_copy, rounded_anyway
from afterword.trajectory import Trajectory, rows_of

if TYPE_CHECKING:  # FSDP is slow to import
    from afterword.model.sharding import Shards


class Policy(nn.Module):
    """A model with its tokenizer and its forward path."""

    def __init__(
        self,
        model: Network,
        tokenizer: Tokenizer,
        dtype: torch.dtype = torch.float32,
        *,
        fast: bool = True,
        triton: bool = True,
        cuda_graphs: bool = True,
        max_batch_tokens: int | None = None,
        kv_cache_bytes: float | None = None,
    ) -> None:
        super().__init__()
        self.model = model.eval()  # dropout would make the trainer differ from the sampler
        self.codec = Codec(tokenizer, model)
        self.dtype = dtype  # of matmuls
        self.version = 0
        self.shards: Shards | None = None
        self.origin = Origin()  # how it was loaded
        self.max_batch_tokens, self.kv_cache_bytes = max_batch_tokens, kv_cache_bytes
        self.recomputed: list[nn.Module] = []  # blocks that the backward pass runs again
        self.layer_hook: Callable[[Sequence[Trajectory]], LayerHook] | None = None  # for a pass
        self.is_blind = False  # no picture may be allowed
        self._cuda_parts = CudaParts(triton, cuda_graphs)
        network = self.network
        self.path: ForwardPath = (
            choose_path(network, self.codec.vocabulary, dtype, self._cuda_parts)
            if fast
            else PlainPath(network, self.codec.vocabulary, dtype, own_cache=False)
        )
        check_sampling(self.path)
        self._has_working_weights = self._is_patched = False

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def network(self) -> Network:
        """The model without peft's wrapper. The adapters are inside it."""
        return network_of(self.model)

    @property
    def width(self) -> int:
        """The size of the hidden states that reach the output head."""
        head = head_of(self.model)
        if head is None:
            raise UsageError("This method needs a model with get_output_embeddings().")
        return head.weight.shape[1]

    @contextmanager
    def working_weights(self, sampling: bool = False) -> Iterator[None]:
        """Promise not to change the weights, so that passes can share one working copy of them."""
        with ExitStack() as stack:
            if not self._has_working_weights:
                self._has_working_weights = True
                stack.callback(setattr, self, "_has_working_weights", False)
                if self.path.tower:
                    stack.callback(self.path.tower.forget_if_trained)
                # A working copy of sharded weights would be whole on every device.
                keep = stack.enter_context(self.shards.whole(sampling)) if self.shards else True
                stack.enter_context(self.path.working_weights(sampling, keep))
            yield

    @contextmanager
    def fixed_weights(self, sampling: bool = False) -> Iterator[None]:
        """Make that promise, and patch the model, which only this policy may then run."""
        with self.working_weights(sampling), ExitStack() as stack:
            if not self._is_patched:
                self._is_patched = True
                stack.callback(setattr, self, "_is_patched", False)
                stack.enter_context(self.path.patches_applied())
                for block in () if sampling else self.recomputed:
                    again = partial(checkpoint, block.forward, use_reentrant=False)
                    stack.enter_context(applied([Patch(block, "forward", again)]))
            yield

    def forward(self, trajectories: Sequence[Trajectory], entropy: bool = False) -> Scores:
        """Score the actions of one micro-batch."""
        with self.fixed_weights():
            hook = self.layer_hook(trajectories) if self.layer_hook else None
            return score_actions(self.path, trajectories, entropy, hook)

    def outputs(self, trajectories: Sequence[Trajectory]) -> Outputs:
        """Run the model on one micro-batch, up to its head."""
        with self.fixed_weights():
            return self.path.outputs(rows_of(trajectories))

    def refuse_pictures(self, reason: str) -> None:
        """Have every picture refused. `reason` ends the sentence "... has a picture, and"."""
        self.is_blind, self.codec.why_no_pictures = True, reason

    def shard(self, device: torch.device, processes: ProcessGroup, gather: bool | None) -> None:
        from afterword.model.sharding import Shards

        is_rounded = self.dtype == torch.bfloat16 and isinstance(self.path, FastPath)
        rounded = set(filter(is_linear, rounded_anyway(self))) if is_rounded else set()
        self.shards = Shards(self.model, self.network, device, processes, gather, rounded)
        self.path.backend = backend_for(device)
        if isinstance(self.path, FastPath):  # which so far was probed only on the CPU
            with self.shards.whole(sampling=False):
                self.path = choose_path(
                    self.network, self.codec.vocabulary, self.dtype, self._cuda_parts, processes
                )
            if self.path.backend.merges_weights:
                with self.shards.whole(sampling=True) as is_gathered:
                    if is_gathered:
                        check_sampling(self.path)

    def micro_batches(self, trajectories: Sequence[Trajectory]) -> list[list[int]]:
        """Split trajectories, by index, into passes that fit `max_batch_tokens`."""
        # By default leave room beside a long prompt, or every pass would compute it again.
        longest = max((len(x.prompt_ids) for x in trajectories), default=0)
        tokens = self.max_batch_tokens or max(self.path.backend.batch_tokens, 2 * longest)
        return micro_batches(trajectories, tokens, self.path.shares_prompts and not self.layer_hook)

    def identity(self) -> dict[str, int | str]:
        """Return checksums of what a checkpoint does not hold: frozen weights and tokenizer."""
        tokenizer = self.codec.identity()["tokenizer"]
        return {"frozen weights": self.origin.checksum, "tokenizer": tokenizer}

    def frozen_copy(self) -> "Policy":
        """Copy the policy as it is. Weights that do not train, as under LoRA, are shared."""
        return frozen_copy(self, self.origin.precision)
