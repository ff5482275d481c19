"""The fast path: transformers' model code, with our attention, matrix products and head."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import NewGELUActivation

from afterword.policy import products
from afterword.policy.attention import IMPLEMENTATION, Layout, StreamLayout, sliding_windows
from afterword.policy.cache import SamplingLayout
from afterword.policy.fused_block import FusedBlock, is_fusable
from afterword.policy.head import Head, HeadShape
from afterword.policy.kernels import layers, library
from afterword.policy.paths import Outputs, Prediction, Scores, Tap, tapped
from afterword.policy.stream import Ids, Stream
from afterword.trajectory import Row


class FastPath:
    """The model is altered only inside `fixed_weights`; outside, it is as transformers made it."""

    shares_prompts = True
    head: Head  # inside `fixed_weights`

    def __init__(self, model: Any, shape: HeadShape, vocabulary: int, dtype: torch.dtype) -> None:
        self.model, self.shape, self.vocabulary, self.dtype = model, shape, vocabulary, dtype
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
            for stand_in in self._stand_ins(sampling, keep):
                stack.enter_context(replaced(*stand_in))
            self.head = Head(head_layer, self.shape, self.vocabulary, self.dtype)
            stack.callback(delattr, self, "head")
            yield

    def outputs(self, rows: Sequence[Row], tap: Tap | None = None) -> Outputs:
        # The last token of a response predicts nothing that is trained.
        stream = self.stream([(row.prompt_ids, row.response_ids[:-1]) for row in rows], tap)
        places = [
            path[len(row.prompt_ids) - 1 + offset]
            for row, path in zip(rows, stream.paths, strict=True)
            for offset in row.action_offsets
        ]
        hidden = self.read(stream, StreamLayout(stream, self.device), places, tap)
        head = self.head

        def score(ids: Tensor, temperature: float, entropy: bool) -> Scores:
            return Scores(*head.score(hidden, ids, temperature, entropy), hidden)

        return Outputs(hidden, lambda span: head.trainable_logits(hidden[span]), score)

    def decoder(
        self, prompts: Sequence[Ids], counts: Sequence[int], limit: int, tap: Tap | None = None
    ) -> "_Decoder":
        if tap:
            prompts = [
                ids for ids, count in zip(prompts, counts, strict=True) for _ in range(count)
            ]
            counts = [1] * len(prompts)
        return _Decoder(self, prompts, counts, limit, tap)

    def stream(self, rows: Sequence[tuple[Ids, Ids]], tap: Tap | None) -> Stream:
        # A GPU prefers fewer, larger attention calls to a smaller masked share of each.
        return Stream(rows, 128 if self.device.type == "cpu" else 1024, share=tap is None)

    def read(self, stream: Stream, layout: Layout, places: list[int], tap: Tap | None) -> Tensor:
        """The head's input at some places of a stream."""
        ids, positions = self.tensor([stream.ids]), self.tensor([stream.positions])
        with tapped(tap, range(len(stream.paths)), [len(path) for path in stream.paths]):
            hidden = self.forward(ids, positions, layout)
        return hidden[0].index_select(0, self.tensor(places))

    def forward(self, ids: Tensor, positions: Tensor, layout: Layout) -> Tensor:
        """Run the whole model, so that whatever it does before its head is included."""
        with torch.autocast(ids.device.type, torch.bfloat16, self.dtype == torch.bfloat16):
            self.model(
                input_ids=ids,
                position_ids=positions,
                use_cache=False,
                afterword_layout=layout,
                afterword_windows=self.windows,
            )
        return self._captured.pop()

    def tensor(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, device=self.device)

    def _stand_ins(
        self, sampling: bool, keep: bool
    ) -> Iterator[tuple[Any, str, Callable[..., Any]]]:
        """Each with the layer or file, and the name there, whose place it takes."""
        head_layer, cast = self.model.get_output_embeddings(), products.Cast(self.dtype)
        found: dict[nn.Module, Callable[..., Any]] = {head_layer: self._capture}
        has_kernels = library.serve(head_layer.weight)
        for module in self.model.modules():
            if products.is_linear(module):
                found.setdefault(module, products.Linear(module, cast, sampling, keep))
            elif isinstance(module, NewGELUActivation):  # the same formula, in one pass
                found[module] = partial(F.gelu, approximate="tanh")
            elif has_kernels and (fused := layers.fused_forward(module)):
                found[module] = fused
            if not (sampling and keep):
                continue
            if self.dtype == torch.float32 and is_fusable(module):
                found[module] = FusedBlock(module)
            elif siblings := products.mergeable(module, self.dtype):
                merged = products.Merged(siblings, cast)
                found |= {layer: partial(merged, index) for index, layer in enumerate(siblings)}
        yield from ((module, "forward", stand_in) for module, stand_in in found.items())
        if has_kernels:
            yield from layers.fused_functions(self.model)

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
        tap: Tap | None,
    ) -> None:
        self.path, self.tap, self.live = path, tap, list(range(sum(counts)))
        self.stream = path.stream([(prompt, ()) for prompt in prompts], tap)
        self.layout = SamplingLayout(self.stream, counts, limit, path.device)

    def start(self) -> Prediction:
        ends = [path[-1] for path in self.stream.paths]
        hidden = self.path.read(self.stream, self.layout, ends, self.tap)
        rows = self.layout.prompt_of_row
        return Prediction(self.path.head.logits(hidden)[rows], hidden[rows])

    def advance(self, survivors: Sequence[int], tokens: Sequence[int]) -> Prediction:
        positions = self.layout.advance(survivors)
        ids, self.live = self.path.tensor(tokens), [self.live[row] for row in survivors]
        with tapped(self.tap, self.live, [1] * len(self.live)):
            hidden = self.path.forward(ids[:, None], positions[:, None], self.layout)[:, 0]
        return Prediction(self.path.head.logits(hidden), hidden)


@contextmanager
def replaced(owner: Any, name: str, function: Callable[..., Any]) -> Iterator[None]:
    earlier = vars(owner).get(name)
    vars(owner)[name] = function
    try:
        yield
    finally:
        if earlier is None:
            del vars(owner)[name]
        else:
            vars(owner)[name] = earlier


@contextmanager
def attention_implementation(model: Any, name: str) -> Iterator[None]:
    config = model.config.get_text_config()
    earlier, config._attn_implementation = config._attn_implementation, name
    try:
        yield
    finally:
        config._attn_implementation = earlier
