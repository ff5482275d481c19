"""A causal language model that samples and scores, on whichever path suits it."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from afterword.errors import UsageError
from afterword.policy.backends import backend_for
from afterword.policy.guard import choose_path
from afterword.policy.patching import patched
from afterword.policy.paths import Outputs, Path, Scores, Tap, score_actions
from afterword.policy.plain import PlainPath
from afterword.policy.sampler import Request, Sampling, sample_wave, waves
from afterword.policy.stream import micro_batches
from afterword.policy.text import Codec
from afterword.processes import Processes
from afterword.trajectory import Trajectory, rows_of

# A token in the sampling cache takes about this many times less memory than one in training.
_CACHE_RATIO = 32


class Policy(nn.Module):
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        dtype: torch.dtype = torch.float32,
        *,
        fast: bool = True,
        max_batch_tokens: int | None = None,
    ) -> None:
        super().__init__()
        self.model = model.eval()  # dropout would make the trainer differ from the sampler
        self.codec = Codec(tokenizer, model)
        self.dtype = dtype  # of matrix products
        self.version = 0
        self.shards: Any = None
        self.max_batch_tokens = max_batch_tokens
        self.recomputed: list[nn.Module] = []  # blocks that the backward pass runs again
        self.replay: Callable[[Sequence[Trajectory]], Tap] | None = None  # of a memory
        network = self.network
        self.path: Path = (
            choose_path(network, self.codec.vocabulary, dtype)
            if fast
            else PlainPath(network, self.codec.vocabulary, dtype, own_cache=False)
        )
        self._weights_are_fixed = False

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def network(self) -> Any:
        """peft puts its adapters inside the base model, so its wrapper has nothing to add."""
        return self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model

    @property
    def width(self) -> int:
        """Of the hidden states that reach the output head."""
        head = getattr(self.model, "get_output_embeddings", lambda: None)()
        if head is None:
            raise UsageError("This method needs a model with get_output_embeddings().")
        return head.weight.shape[1]

    @contextmanager
    def fixed_weights(self, sampling: bool = False) -> Iterator[None]:
        """Promise not to change the weights, so that passes can share one working copy of them."""
        with ExitStack() as stack:
            if not self._weights_are_fixed:
                self._weights_are_fixed = True
                stack.callback(setattr, self, "_weights_are_fixed", False)
                # A working copy of sharded weights would be whole on every device.
                keep = stack.enter_context(self.shards.whole(sampling)) if self.shards else True
                stack.enter_context(self.path.fixed_weights(sampling, keep))
                for block in () if sampling else self.recomputed:
                    again = partial(checkpoint, block.forward, use_reentrant=False)
                    stack.enter_context(patched(block, "forward", again))
            yield

    def forward(self, rows: Sequence[Trajectory], entropy: bool = False) -> Scores:
        """Score the actions of one micro-batch."""
        with self.fixed_weights():
            return score_actions(
                self.path, rows, entropy, self.replay(rows) if self.replay else None
            )

    def outputs(self, rows: Sequence[Trajectory]) -> Outputs:
        with self.fixed_weights():
            return self.path.outputs(rows_of(rows))

    def shard(self, device: torch.device, processes: Processes, gather: bool | None) -> None:
        from afterword.policy.sharding import Shards  # slow to import

        self.path.backend = backend_for(device).for_model(self.network, self.dtype)
        self.shards = Shards(self.model, self.network, device, processes, gather)

    def micro_batches(self, rows: Sequence[Trajectory]) -> list[list[int]]:
        # By default leave room beside a long prompt, or every pass would compute it again.
        longest = max((len(row.prompt_ids) for row in rows), default=0)
        tokens = self.max_batch_tokens or max(self.path.backend.batch_tokens, 2 * longest)
        return micro_batches(rows, tokens, self.path.shares_prompts and not self.replay)

    @torch.no_grad()
    def sample(
        self, requests: Sequence[Request], sampling: Sampling, tap: Tap | None = None
    ) -> list[Trajectory]:
        batches = waves(
            requests,
            sampling.max_new_tokens,
            max_rows=self.path.backend.decode_sequences,
            max_tokens=_CACHE_RATIO * (self.max_batch_tokens or self.path.backend.batch_tokens),
            mix_prompts=self.path.shares_prompts,
        )
        rows: list[Trajectory] = []
        with self.fixed_weights(sampling=True):
            for wave in batches:
                own = partial(_shifted, tap, len(rows)) if tap else None
                rows += sample_wave(self.path, self.codec, wave, sampling, own)
        for row in rows:
            row.version = self.version
            row.completion = self.codec.completion(row.prompt_ids, row.response_ids, sampling.stop)
        return rows

    def frozen_copy(self) -> "Policy":
        """The policy as it is now. Weights that do not train, as under LoRA, are shared."""
        shared = [self.codec, *(p for p in self.parameters() if not p.requires_grad)]
        return copy.deepcopy(self, {id(item): item for item in shared}).requires_grad_(False)


def _shifted(tap: Tap, start: int, rows: Sequence[int], lengths: Sequence[int]) -> Any:
    return tap([start + row for row in rows], lengths)
