"""A fixed-size memory for any causal LM: the networks that read it and write it.

They hold no state. A state is a tensor, [banks, slots, width] for each conversation, which is
passed in and out. Each bank is attached to one of the model's layers.
"""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from afterword._support import weight_files
from afterword.runs.stored_models import resolve

FILE_NAME = "memory.safetensors"
_HEADS = 4
_NOISE = 1e-3  # a mean square below which a centred state is not scaled up further


@dataclass(frozen=True)
class MemoryShape:
    """A memory's sizes, and its kinds of gate and of reset."""

    model_width: int
    banks: int
    slots: int
    width: int
    gate: str
    reset: str


class TokenLayout(NamedTuple):
    """Where N tokens lie in [rows, longest]. Indexing by a mask would wait for a GPU."""

    places: tuple[Tensor, ...]  # their rows, and their columns
    longest: int


class Reader(nn.Module):
    """Cross-attention from tokens to slots. Its output starts at 0, so the model is unchanged."""

    centre: Tensor

    def __init__(self, shape: MemoryShape) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(shape.model_width))
        self.identity = nn.Parameter(torch.randn(shape.slots, shape.width))
        self.query = nn.Linear(shape.model_width, shape.width)
        self.key, self.value = (nn.Linear(shape.width, shape.width, bias=False) for _ in "kv")
        self.output = nn.Linear(shape.width, shape.model_width, bias=False)
        nn.init.zeros_(self.output.weight)

    def entries(self, bank: Tensor) -> tuple[Tensor, Tensor]:
        """Return the keys and values of a bank's slots."""
        return self.key(_norm(bank) + self.identity), self.value(_norm(bank))

    def forward(self, hidden: Tensor, layout: TokenLayout, keys: Tensor, values: Tensor) -> Tensor:
        """Return what to add to [N, model width]. Each row has its own keys and values."""
        queries = keys.new_zeros(len(keys), layout.longest, keys.shape[-1])
        queries[layout.places] = self.query(_norm(_norm(hidden) - self.centre, _NOISE))
        # Residual streams differ a hundredfold in size between models; so scaled, one lr fits.
        # The floor keeps the root's gradient finite for a state of 0, such as the padding row's.
        size = hidden.square().mean(-1, keepdim=True).clamp_min(1e-30).sqrt()
        return size * self.output(_attend(queries, keys, values)[layout.places])


class Writer(nn.Module):
    """A gated update of one bank: each slot attends to a finished turn and mixes in the result."""

    centre: Tensor

    def __init__(self, shape: MemoryShape) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(shape.model_width))
        self.kind, width = shape.gate, shape.width
        if shape.reset == "learned":
            self.start = nn.Parameter(torch.randn(shape.slots, width))
        # Slots that started alike would stay alike.
        self.identity = nn.Parameter(torch.randn(shape.slots, width))
        self.query, self.output = nn.Linear(width, width), nn.Linear(width, width)
        self.key_value = nn.Linear(shape.model_width, 2 * width, bias=False)
        if shape.gate in ("sigmoid", "slot"):
            self.gate = nn.Linear(3 * width, width if shape.gate == "sigmoid" else 1, bias=False)
        if shape.gate != "none":
            self.gate_bias = nn.Parameter(torch.full((shape.slots, 1), -1.0))

    def forward(self, bank: Tensor, features: Tensor, mask: Tensor) -> Tensor:
        """Return the [B, slots, width] bank after a turn, given as [B, T, model width]."""
        old = _norm(bank)
        keys, values = self.key_value(features - self.centre).chunk(2, -1)
        found = _attend(self.query(old + self.identity), keys, values, mask[:, None, None])
        update = _norm(self.output(found))
        if self.kind == "none":
            return _norm(bank + update)  # a bare sum would grow without bound
        opening: Tensor = self.gate_bias
        if self.kind != "static":  # the last input lets a slot open for what concerns it alone
            opening = opening + self.gate(torch.cat([old, update, self.identity * update], -1))
        return torch.lerp(bank, update, opening.sigmoid())


class Memory(nn.Module):
    """A reader and a writer for each bank."""

    def __init__(self, shape: MemoryShape) -> None:
        super().__init__()
        self.shape = shape
        self.reader = nn.ModuleList(Reader(shape) for _ in range(shape.banks))
        self.writer = nn.ModuleList(Writer(shape) for _ in range(shape.banks))

    def centre_on(self, query_ends: Tensor, features: Tensor) -> None:
        """Fix what readers and writers subtract from their inputs. Both are [N, banks, width].

        A pretrained model's states are mostly one shared vector. Beside it, what tells two queries
        apart is so faint that training settles for recalling the latest fact, whatever is asked.
        """
        for modules, inputs in ((self.reader, query_ends), (self.writer, features)):
            for module, mean in zip(modules, inputs.mean(0), strict=True):
                module.get_buffer("centre").copy_(mean)

    def reset(self, seed: tuple[int, ...]) -> Tensor:
        """Return an empty state. Any noise depends on `seed` alone, so a replay starts alike."""
        if self.shape.reset == "learned":
            return torch.stack([writer.get_parameter("start") for writer in self.writer])
        random, size = np.random.default_rng(seed), self.state_size
        values = {
            "normal": lambda: random.normal(0, 0.02, size),
            "standard": lambda: random.normal(0, 1, size),
            "uniform": lambda: random.uniform(0, 0.02, size),
            "ones": lambda: np.ones(size),
            "zeros": lambda: np.zeros(size),
        }[self.shape.reset]()
        return torch.from_numpy(values).to(next(self.parameters()))

    def write(self, states: Tensor, features: list[Tensor]) -> Tensor:
        """Write a turn, [tokens, banks, model width], to each of the B `states`."""
        lengths = torch.tensor([len(turn) for turn in features], device=states.device)
        padded = nn.utils.rnn.pad_sequence(features, batch_first=True).to(states)
        mask = torch.arange(padded.shape[1], device=states.device) < lengths[:, None]
        parts = zip(self.writer, states.unbind(1), padded.unbind(2), strict=True)
        return torch.stack([writer(bank, turn, mask) for writer, bank, turn in parts], 1)

    @property
    def state_size(self) -> tuple[int, int, int]:
        return self.shape.banks, self.shape.slots, self.shape.width

    def save(self, folder: Path) -> None:
        weight_files.save("memory", folder / FILE_NAME, self.state_dict(), asdict(self.shape))

    @classmethod
    def saved_with(cls, model: object) -> Path | None:
        """Return the memory's file, if `model` names a run, checkpoint or export that has one."""
        return resolve(model).side_files.find(FILE_NAME) if isinstance(model, str) else None

    @classmethod
    def load(cls, path: Path) -> "Memory":
        tensors, about = weight_files.load("memory", path, "Write it anew: train --resume.")
        sizes = [int(about[name]) for name in ("model_width", "banks", "slots", "width")]
        with torch.device("meta"):
            memory = cls(MemoryShape(*sizes, about["gate"], about["reset"]))  # type: ignore[arg-type, call-arg]
        memory.load_state_dict(tensors, assign=True)
        return memory


def _norm(values: Tensor, eps: float = 1e-6) -> Tensor:
    return F.rms_norm(values, values.shape[-1:], eps=eps)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None) -> Tensor:
    heads = (x.unflatten(-1, (_HEADS, -1)).transpose(1, 2) for x in (queries, keys, values))
    queries, keys, values = heads
    return F.scaled_dot_product_attention(queries, keys, values, mask).transpose(1, 2).flatten(2)
