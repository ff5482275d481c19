"""The plain path: the model's own forward. It is the fallback, and the oracle for the fast path.

Without `own_cache` it needs nothing but `model(input_ids=..., use_cache=False).logits`.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from afterword.model.backends.choose import backend_for
from afterword.model.packing import Ids
from afterword.model.paths import LayerHook, Outputs, Prediction, Scores, hooked
from afterword.trajectory import Row

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class PlainPath:
    shares_prompts = False

    def __init__(self, model: Any, vocabulary: int, dtype: torch.dtype, own_cache: bool) -> None:
        self.model, self.vocabulary, self.dtype = model, vocabulary, dtype
        self.own_cache = own_cache
        self.backend = backend_for(self.device)  # only for its sizes

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @contextmanager
    def fixed_weights(self, sampling: bool, keep: bool = True) -> Iterator[None]:
        yield

    def outputs(self, rows: Sequence[Row], hook: LayerHook | None = None) -> Outputs:
        # A causal model cannot see padding on the right, so it needs no mask.
        sequences = [torch.tensor(row.prompt_ids + row.response_ids[:-1]) for row in rows]
        output, hidden = self.forward(
            pad_sequence(sequences, batch_first=True), hook, use_cache=False
        )
        places = (
            [index for index, row in enumerate(rows) for _ in row.action_offsets],
            [len(row.prompt_ids) - 1 + offset for row in rows for offset in row.action_offsets],
        )
        logits = self.restricted(output.logits[places])
        hidden = None if hidden is None else hidden[places]

        def score(ids: Tensor, temperature: float, entropy: bool) -> Scores:
            logprobs = (logits / temperature).log_softmax(-1)
            picked = logprobs.gather(1, ids[:, None])[:, 0]
            entropies = torch.zeros_like(picked)
            if entropy:
                entropies = -(logprobs.exp() * logprobs.clamp(min=-1e4)).sum(-1)
            return Scores(picked, entropies, hidden)

        return Outputs(hidden, lambda span: logits[span], score)

    def decoder(
        self,
        prompts: Sequence[Ids],
        counts: Sequence[int],
        limit: int,
        hook: LayerHook | None = None,
    ) -> "_Decoder":
        (prompt,), (count,) = prompts, counts
        return _Decoder(self, prompt, count, hook)

    def forward(
        self, ids: Tensor, hook: LayerHook | None = None, **arguments: Any
    ) -> tuple[Any, Tensor | None]:
        """The model's output, and its head's input if it has a head that we can find."""
        captured: list[Tensor] = []
        head = getattr(self.model, "get_output_embeddings", lambda: None)()
        with ExitStack() as stack:
            stack.enter_context(hooked(hook, range(len(ids)), [ids.shape[1]] * len(ids)))
            if head is not None:
                stack.enter_context(head.register_forward_pre_hook(lambda _, x: captured.extend(x)))
            if self.dtype == torch.bfloat16:
                stack.enter_context(torch.autocast(self.device.type, self.dtype))
            output = self.model(input_ids=ids.to(self.device), **arguments)
        return output, captured[0] if captured else None

    def restricted(self, logits: Tensor) -> Tensor:
        return logits[:, : self.vocabulary].to(torch.promote_types(self.dtype, torch.float32))


class _Decoder:
    """The rows of one prompt are equally long, so they need no padding.

    Finished rows are fed zeros and ignored: caches differ too much in how they drop a row.
    """

    def __init__(self, path: PlainPath, prompt: Ids, count: int, hook: LayerHook | None) -> None:
        self.path, self.hook = path, hook
        self.ids = torch.tensor([prompt] * count)
        self.live = list(range(count))
        self.cache: dict[str, Any] = {}

    def start(self) -> Prediction:
        ids = self.ids[:, -1:] if self.cache else self.ids
        output, hidden = self.path.forward(
            ids, self.hook, use_cache=self.path.own_cache, **self.cache
        )
        if self.path.own_cache:
            name = next(name for name in _CACHE_NAMES if name in output)
            self.cache = {name: output[name]}
        logits = self.path.restricted(output.logits[self.live, -1])
        return Prediction(logits, None if hidden is None else hidden[self.live, -1])

    def advance(self, survivors: Sequence[int], tokens: Sequence[int]) -> Prediction:
        self.live = [self.live[row] for row in survivors]
        column = torch.zeros_like(self.ids[:, :1])
        column[self.live, 0] = torch.tensor(tokens)
        self.ids = torch.cat([self.ids, column], dim=1)
        return self.start()
