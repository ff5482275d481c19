"""Talking to a model that was trained with memory. The state is a value: keep one for each user."""

import hashlib
import os
import threading
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from afterword._support import weight_files
from afterword._support.cells import checked_text
from afterword.chat.codec import Ids
from afterword.errors import UsageError
from afterword.methods.memory.networks import Memory
from afterword.methods.memory.policy import MemoryPolicy
from afterword.methods.memory.settings import ChatSettings
from afterword.model.io.loading import load_policy
from afterword.runs.prompting import with_run_prompting
from afterword.sampling.interface import SampleRequest, SamplingParams
from afterword.settings.data import DataSettings
from afterword.settings.model import ModelSettings

# transformers changes its own classes while it loads a model, so two loads must not overlap.
_LOADING = threading.Lock()


class MemoryModel:
    """A model trained with memory, to talk to one turn at a time.

    `model` is a run folder of `train --memory`; `settings` are those of `afterword chat`.

    Threads may share it. Their calls run one at a time.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        given = with_run_prompting(ChatSettings.parse({"model": model, **settings}))
        self._settings = given
        self._one_pass = threading.Lock()  # a pass puts hooks and patches on the model
        with _LOADING:
            self._memory_policy = load_memory_policy(given.policy, given.inputs)
        self._sampling = SamplingParams.of(given.sampling)

    @torch.no_grad()
    def reset(self) -> Tensor:
        """Return an empty memory: [banks, slots, width]."""
        return self._memory_policy.memory.reset((self._settings.policy.seed,))

    def reply(self, query: str, state: Tensor) -> tuple[str, Tensor]:
        """Return the answer, and the state with this turn written to it."""
        # From the state too, so that turns differ, and a saved conversation goes on as it would.
        seed = (self._settings.policy.seed, int(_digest({"state": self._checked(state)})[:8], 16))
        with self._one_pass, self._memory_policy.policy.fixed_weights(sampling=True):
            ids = self._ids(query, None, self._settings.sampling.max_new_tokens)
            requests = [SampleRequest(ids, seed)]
            (answer,) = self._memory_policy.answer(requests, self._sampling, state[None])
            return answer.completion.strip(), self._write(ids + answer.response_ids, state)

    def write(self, query: str, answer: str | None, state: Tensor) -> Tensor:
        """Return the state with a given turn written to it.

        With no answer, the turn is a statement.
        """
        with self._one_pass:
            return self._write(self._ids(query, answer, 0), self._checked(state))

    def save(self, state: Tensor, path: str | os.PathLike[str]) -> None:
        """Write a state to a file, marked as this memory's."""
        tensors = {"state": self._checked(state).contiguous()}
        try:
            weight_files.save("memory_state", Path(path), tensors, {"memory": self._fingerprint})
        except (OSError, safetensors.SafetensorError) as error:
            raise UsageError(f"Cannot write {path}: {error}. Choose another place.") from None

    def load(self, path: str | os.PathLike[str]) -> Tensor:
        """Read a saved state, refusing one from another model's memory."""
        tensors, about = weight_files.load("memory_state", Path(path), "Start a new one.")
        if about.get("memory") != self._fingerprint:
            raise UsageError(f"{path} was written by another model's memory. Use that model.")
        return tensors["state"].to(self._memory_policy.policy.device)

    @cached_property
    def _fingerprint(self) -> str:
        return _digest(self._memory_policy.memory.state_dict())[:16]

    def _checked(self, state: Tensor) -> Tensor:
        size = self._memory_policy.memory.state_size
        if getattr(state, "shape", None) != size:
            raise UsageError(f"A state is a tensor of shape {size}, from reset() or load().")
        return state

    def _ids(self, query: str, answer: str | None, room: int) -> Ids:
        """Encode a turn, which must leave `room` tokens of the context for a sampled answer."""
        checked_text(f"{query}{answer}", "This turn")
        system = self._settings.inputs.system_prompt
        turn = self._memory_policy.exchange(query, answer, system, "This turn", {})
        ((ids, answer_ids),) = self._memory_policy.ids([turn])
        room += len(answer_ids)
        context = self._memory_policy.policy.codec.context_limit()
        if len(ids) + room > context:
            raise UsageError(
                f"This turn needs {len(ids)} tokens and {room} for its answer, and the model's "
                f"context is {context}. Shorten it, or lower max_new_tokens."
            )
        return ids + answer_ids

    @torch.no_grad()
    def _write(self, ids: Ids, state: Tensor) -> Tensor:
        self._memory_policy.forget()
        return self._memory_policy.write(state[None], [0], [ids])[0]


def load_memory_policy(settings: ModelSettings, inputs: DataSettings) -> MemoryPolicy:
    path = Memory.saved_with(settings.model)
    if path is None:
        raise UsageError(f"{settings.model} has no memory. Give the folder of a `train --memory`.")
    policy = load_policy(settings)
    return MemoryPolicy(policy, Memory.load(path), inputs.chat_template_kwargs)


def _digest(tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(tensors[name].cpu().numpy().tobytes())
    return digest.hexdigest()
