"""The fast path: transformers' model code, with a back end's layers and our output head."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import NewGELUActivation

from afterword.model.attention import IMPLEMENTATION, Attention, sliding_windows
from afterword.model.backends.reference.backend import Backend
from afterword.model.head import Head, HeadShape
from afterword.model.linear import Cast, Linear, MergedLinear, is_linear, mergeable
from afterword.model.packing import Ids, PackedBatch
from afterword.model.patching import Patch, has_hooks, patched
from afterword.model.paths import LayerHook, Outputs, Prediction, Scores, hooked
from afterword.trajectory import Row


class FastPath:
    """The model is altered only inside `fixed_weights`; outside, it is as transformers made it."""

    shares_prompts = True
    head: Head  # inside `fixed_weights`

    def __init__(
        self, model: Any, backend: Backend, shape: HeadShape, vocabulary: int, dtype: torch.dtype
    ) -> None:
        self.model, self.backend = model, backend
        self.shape, self.vocabulary, self.dtype = shape, vocabulary, dtype
        self.windows = sliding_windows(model.config.get_text_config())
        self._captured: list[Tensor] = []

    @property
    def device(self) -> torch.device:
        return self.model.get_output_embeddings().weight.device

    @contextmanager
    def fixed_weights(self, sampling: bool, keep: bool = True) -> Iterator[None]:
        head_layer = self.model.get_output_embeddings()
        with ExitStack() as stack:
            stack.enter_context(attention_implementation(self.model, IMPLEMENTATION))
            for patch in self._patches(sampling, keep):
                stack.enter_context(patched(*patch))
            self.head = Head(head_layer, self.shape, self.vocabulary, self.dtype)
            stack.callback(delattr, self, "head")
            yield

    def outputs(self, rows: Sequence[Row], hook: LayerHook | None = None) -> Outputs:
        # The last token of a response predicts nothing that is trained.
        batch = self.pack([(row.prompt_ids, row.response_ids[:-1]) for row in rows], hook)
        places = [
            path[len(row.prompt_ids) - 1 + offset]
            for row, path in zip(rows, batch.paths, strict=True)
            for offset in row.action_offsets
        ]
        hidden = self.read(batch, self.backend.packed_attention(batch), places, hook)
        head = self.head

        def score(ids: Tensor, temperature: float, entropy: bool) -> Scores:
            return Scores(*head.score(hidden, ids, temperature, entropy), hidden)

        return Outputs(hidden, lambda span: head.trainable_logits(hidden[span]), score)

    def decoder(
        self,
        prompts: Sequence[Ids],
        counts: Sequence[int],
        limit: int,
        hook: LayerHook | None = None,
    ) -> "_Decoder":
        if hook:
            prompts = [
                ids for ids, count in zip(prompts, counts, strict=True) for _ in range(count)
            ]
            counts = [1] * len(prompts)
        return _Decoder(self, prompts, counts, limit, hook)

    def pack(self, rows: Sequence[tuple[Ids, Ids]], hook: LayerHook | None) -> PackedBatch:
        return PackedBatch(rows, self.backend.block_tokens, share=hook is None)

    def read(
        self, batch: PackedBatch, attention: Attention, places: list[int], hook: LayerHook | None
    ) -> Tensor:
        """Run the model on a packed batch, and return the head's input at some places of it."""
        ids, positions = self.tensor([batch.ids]), self.tensor([batch.positions])
        with hooked(hook, range(len(batch.paths)), [len(path) for path in batch.paths]):
            hidden = self.forward(attention, ids, positions)
        return self.backend.take(hidden[0], self.tensor(places))

    def forward(self, attention: Attention, ids: Tensor, positions: Tensor) -> Tensor:
        """Run the whole model, so that whatever it does before its head is included."""
        with torch.autocast(ids.device.type, torch.bfloat16, self.dtype == torch.bfloat16):
            self.model(
                input_ids=ids,
                position_ids=positions,
                use_cache=False,
                afterword_attention=attention,
                afterword_windows=self.windows,
                afterword_dtype=self.backend.attention_dtype(self.dtype),
            )
        return self._captured.pop().to(self.head.precise)

    def tensor(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, device=self.device)

    def _patches(self, sampling: bool, keep: bool) -> list[Patch]:
        """List every patch before any is applied, as a back end looks at the unpatched model."""
        backend, cast = self.backend, Cast(self.dtype)
        found: dict[nn.Module, Callable[..., Any]] = {}
        for module in self.model.modules():
            if is_linear(module):
                found.setdefault(module, Linear(module, backend, cast, sampling, keep))
            elif isinstance(module, NewGELUActivation):  # the same formula, in one pass
                found[module] = partial(F.gelu, approximate="tanh")
            layers = mergeable(module) if sampling and keep else []
            if layers and not backend.samples_in_place(layers[0].weight, self.dtype):
                merged = MergedLinear(layers, backend, cast)
                found |= {layer: partial(merged, index) for index, layer in enumerate(layers)}
        found[self.model.get_output_embeddings()] = self._capture
        return [
            *(Patch(module, "forward", forward) for module, forward in found.items()),
            *backend.patches(self.model, self.dtype, sampling and keep),
        ]

    def _capture(self, hidden: Tensor) -> Tensor:
        self._captured.append(hidden)
        return hidden.detach()[..., :1].clone()


class _Decoder:
    def __init__(
        self,
        path: FastPath,
        prompts: Sequence[Ids],
        counts: Sequence[int],
        limit: int,
        hook: LayerHook | None,
    ) -> None:
        self.path, self.counts, self.hook, self.live = path, counts, hook, list(range(sum(counts)))
        self.prompts = path.pack([(prompt, ()) for prompt in prompts], hook)
        is_static = hook is None and not any(map(has_hooks, path.model.modules()))
        self.cache = path.backend.kv_cache(self.prompts, counts, limit, is_static)

    def start(self) -> Prediction:
        ends = [path[-1] for path in self.prompts.paths]
        hidden = self.path.read(self.prompts, self.cache, ends, self.hook)
        prompt_of = [prompt for prompt, count in enumerate(self.counts) for _ in range(count)]
        return Prediction(self.path.head.logits(hidden)[prompt_of], hidden[prompt_of])

    def advance(self, survivors: Sequence[int], tokens: Sequence[int]) -> Prediction:
        self.live = [self.live[place] for place in survivors]
        with hooked(self.hook, self.live, [1] * len(self.live)):
            hidden = self.cache.decode(partial(self.path.forward, self.cache), survivors, tokens)
        return Prediction(self.path.head.logits(hidden), hidden)


@contextmanager
def attention_implementation(model: Any, name: str) -> Iterator[None]:
    config = model.config.get_text_config()
    earlier, config._attn_implementation = config._attn_implementation, name
    try:
        yield
    finally:
        config._attn_implementation = earlier
