"""The fast path: transformers' model code, with a back end's layers and our output head."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from afterword.chat.pictures.picture import has_pictures
from afterword.model.backends.reference.backend import Backend
from afterword.model.backends.transfers import upload
from afterword.model.blocks import towers_of
from afterword.model.border import Network
from afterword.model.decoding.paged import PagedDecoder
from afterword.model.decoding.recurrent import RecurrentDecoder
from afterword.model.forward.action_rows import ActionRows
from afterword.model.forward.head import Head, HeadShape
from afterword.model.forward.long_rope import LongRope
from afterword.model.layers.adapters import AdaptedLinear, has_plain_adapter
from afterword.model.layers.attention import (
    Attention,
    NoFastPath,
    Unbatched,
    is_recurrent,
    sliding_windows,
)
from afterword.model.layers.experts import expert_patches
from afterword.model.layers.linear import Cast, Linear, is_linear
from afterword.model.layers.merged import merged_forwards
from afterword.model.packing import PackedBatch
from afterword.model.patches.config import attention_patches
from afterword.model.patches.fsdp import is_sharded
from afterword.model.patches.llama import is_new_gelu
from afterword.model.patches.rebinding import rebound_forwards
from afterword.model.patches.scope import Patch, applied
from afterword.model.paths import Actions, CacheBytes, Decoder, LayerHook, Outputs, Scores, hooked
from afterword.model.vision.showing import Placed, showing
from afterword.model.vision.tower import Tower
from afterword.trajectory import Row


class FastPath:
    """A `ForwardPath` that alters the model only inside `patches_applied`."""

    cache_bytes = CacheBytes(0, 0)  # the probe measures it
    head: Head  # inside `working_weights`
    keeps_weights = False  # there too: whether the working copies last from pass to pass
    tokens_computed = 0
    tower: Tower | None = None  # once pictures are allowed
    may_keep_for_sampling = True  # unless the probe finds that it then decodes wrongly

    def __init__(
        self,
        model: Network,
        backend: Backend,
        shape: HeadShape,
        vocabulary: int,
        dtype: torch.dtype,
    ) -> None:
        self.model, self.backend = model, backend
        self.shape, self.vocabulary, self.dtype = shape, vocabulary, dtype
        self.windows = sliding_windows(model.config.get_text_config())
        # A recurrent layer would run on from one sequence of a packed batch into the next.
        self.shares_prompts = not is_recurrent(model.config.get_text_config())
        self.long_rope = LongRope(model)
        self._patches: list[Patch] = []
        self._captured: list[Tensor] = []

    @property
    def device(self) -> torch.device:
        return self.model.get_output_embeddings().weight.device

    @contextmanager
    def working_weights(self, sampling: bool, keep: bool = True) -> Iterator[None]:
        keep = keep and (self.may_keep_for_sampling or not sampling)
        self._patches, self.keeps_weights = self._list_patches(sampling, keep), keep
        self.head = Head(
            self.model.get_output_embeddings(), self.shape, self.vocabulary, self.dtype
        )
        is_kept = sampling and keep
        try:
            with self.backend.sampling_stretch(self._layout()) if is_kept else nullcontext():
                yield
        finally:
            self._patches = []
            del self.head

    def patches_applied(self) -> AbstractContextManager[None]:
        return applied(self._patches)

    def outputs(self, rows: Sequence[Row], hook: LayerHook | None = None) -> Outputs:
        rows, owners, is_long = self.long_rope.split(rows)
        # The last token of a response predicts nothing that is trained.
        pairs = [(row.prompt_ids, row.response_ids[:-1]) for row in rows]
        for index in np.flatnonzero(is_long):  # inverted ids share nothing with a short row
            prompt, rest = (tuple(~token for token in part) for part in pairs[index])
            pairs[index] = prompt, rest
        if not self.shares_prompts:  # each in a row of its own, padded where no token sees it
            longest = max(len(prompt + rest) for prompt, rest in pairs)
            pairs = [(x, rest + (0,) * (longest - len(x + rest))) for x, rest in pairs]
        batch = PackedBatch(pairs, self.shares_prompts and not hook)
        places = [
            path[len(row.prompt_ids) - 1 + offset]
            for row, path in zip(rows, batch.paths, strict=True)
            for offset in row.action_offsets
        ]
        with hooked(hook, owners, [len(path) for path in batch.paths]):
            states = self._read(batch, [prompt + rest for prompt, rest in pairs])
        self.tokens_computed += len(batch.ids) if torch.is_grad_enabled() else 0
        return self._at_actions(states.flatten(0, 1), places)

    def _read(self, batch: PackedBatch, sequences: list[tuple[int, ...]]) -> Tensor:
        """Run the model on the packed batch of these sequences."""
        attention = Unbatched(self.backend.packed_attention(batch))
        rows = 1 if self.shares_prompts else len(sequences)
        if self.tower and has_pictures(batch.ids):
            placed = [Placed(x, 0, path) for x, path in zip(sequences, batch.paths, strict=True)]
            with showing(self.tower, placed, (rows, len(batch.ids) // rows)) as shown:
                return self.forward(attention, shown.ids, shown.positions, shown.arguments)
        ids, positions = np.reshape([batch.ids, batch.positions], (2, rows, -1))
        inputs = upload([np.where(ids < 0, ~ids, ids), positions], self.device)
        with self.long_rope.rotating(ids < 0):
            return self.forward(attention, inputs[0], inputs[1])

    def _at_actions(self, states: Tensor, places: list[int]) -> Outputs:
        """Offer the head at these places, with one row of logits for each distinct one."""
        head, take = self.head, self.backend.take
        distinct, nodes = np.unique(np.array(places, np.int64), return_inverse=True)
        by_node, rows = take(states, upload(distinct, self.device)), ActionRows(nodes, self.device)
        hidden = take(by_node, rows.rows)

        def logits(actions: Actions) -> Tensor:
            own, repeats = np.unique(nodes[actions], return_inverse=True)
            if len(own) == len(repeats):
                return head.trainable_logits(take(by_node, upload(nodes[actions], self.device)))
            each = head.trainable_logits(take(by_node, upload(own, self.device)))
            return take(each, upload(repeats, self.device))

        def score(ids: Tensor, temperature: float, entropy: bool) -> Scores:
            return Scores(*head.score(by_node, ids, temperature, entropy, rows), hidden)

        return Outputs(hidden, logits, score, nodes)

    def decoder(self) -> Decoder:
        kind = PagedDecoder if self.shares_prompts else RecurrentDecoder
        return self.long_rope.decoder(partial(kind, self))

    def forward(
        self,
        attention: Attention,
        ids: Tensor,
        positions: Tensor,
        pictures: Mapping[str, object] | None = None,
        **cache: object,
    ) -> Tensor:
        """Run the whole model, so that whatever it does before its head is included."""
        casts = self.dtype == torch.bfloat16
        # Inside another autocast, its cache of cast weights would outlive an update.
        with torch.autocast(ids.device.type, torch.bfloat16, casts, cache_enabled=False):
            self.model(
                input_ids=ids,
                position_ids=positions,
                use_cache=bool(cache),
                afterword_attention=attention,
                afterword_windows=self.windows,
                afterword_dtype=self.backend.attention_dtype(self.dtype),
                **(pictures or {}),
                **cache,
            )
        if not self._captured:
            raise NoFastPath("it does not call its output head")
        return self._captured.pop().to(self.head.precise)

    def _list_patches(self, sampling: bool, keep: bool) -> list[Patch]:
        """List every patch before any is applied, as a back end looks at the unpatched model."""
        backend, cast = self.backend, Cast(self.dtype)
        found: dict[nn.Module, Callable[..., Tensor]] = {}
        for module in self.model.modules():
            if is_linear(module):
                found[module] = Linear(module, backend, cast, sampling, keep)
            elif is_new_gelu(module):  # the same formula, in one pass
                found[module] = partial(F.gelu, approximate="tanh")
            elif sampling and keep and has_plain_adapter(module):
                found[module] = AdaptedLinear(module, backend, cast)
        if sampling and keep and backend.merges_weights:
            found.update(merged_forwards(self.model, backend, cast))
        found[self.model.get_output_embeddings()] = self._capture
        patches = [
            *attention_patches(self.model),
            *rebound_forwards(self.model, backend.rebindings(self.dtype)),
            *(Patch(module, "forward", forward) for module, forward in found.items()),
            # GPT-2 looks for padding, which we never use, and would wait for a GPU to do so.
            Patch(self.model.base_model, "warn_if_padding_and_no_attention_mask", lambda *_: None),
            *expert_patches(self.model, self.dtype, sampling, keep),
            *backend.patches(self.model, self.dtype, sampling and keep),
        ]
        # A tower keeps its own code, so that a picture's features are the same in every pass.
        return [patch for patch in patches if patch.owner not in self._in_towers]

    @cached_property
    def _in_towers(self) -> set[nn.Module]:
        return {part for tower in towers_of(self.model).values() for part in tower.modules()}

    def _layout(self) -> Hashable | None:
        """Describe what a recorded step relies on: the patches, and where the weights lie.

        It is None for a sharded model, and for experts, whose copies are made anew each time.
        """
        if any(is_sharded(x) or "experts" in x._modules for x in self.model.modules()):
            return None
        tensors = *self.model.parameters(), *self.model.buffers()
        places = tuple((x.data_ptr(), x.shape, x.dtype) for x in tensors)
        patches = tuple((x.owner, x.name, type(x.replacement).__name__) for x in self._patches)
        return places, patches

    def _capture(self, hidden: Tensor) -> Tensor:
        self._captured.append(hidden)
        return hidden.detach()[..., :1].clone()
