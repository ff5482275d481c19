"""Write episodes again for an update, once, however many passes read their states."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from afterword.methods.memory.hooks import Reading
from afterword.methods.memory.policy import MemoryPolicy, Past


def writes_read(answers: Sequence[Any]) -> dict[Past, int]:
    """Count how many of each episode's writes these answers read."""
    counts: dict[Past, int] = {}
    for answer in answers:
        counts[answer.past] = max(counts.get(answer.past, 0), answer.written)
    return counts


class Replay:
    """The states that one update's answers read, and backpropagation through their writes.

    Each state is a leaf, which collects the gradient of every pass that reads it. `backward` then
    goes through each episode once, so time is linear in the turns, and only states are held.
    """

    def __init__(self, memory_policy: MemoryPolicy) -> None:
        self.memory_policy = memory_policy
        self._states: dict[Past, list[Tensor]] = {}  # before each of an episode's own writes

    def reading(self, answers: Sequence[Any]) -> Reading:
        """Return the hook through which each answer reads the state that it was given."""
        self._write_up_to(writes_read(answers))
        states = torch.stack([self._states[x.past][x.written - x.past.carried] for x in answers])
        return Reading(self.memory_policy.memory, self.memory_policy.layers, states)

    def backward(self) -> None:
        """Carry the states' gradients to the writers, from the last turn to the first."""
        for turn in reversed(range(max(map(len, self._states.values()), default=0))):
            gradients = {
                past: gradient
                for past, states in self._states.items()
                if turn < len(states) and (gradient := states[turn].grad) is not None
            }
            if gradients:
                again = self._computed(dict.fromkeys(gradients, turn))
                if again.requires_grad:  # an empty memory may be a constant
                    again.backward(torch.stack(list(gradients.values())))

    def forget(self) -> None:
        """Drop the states. They are stale once the weights change."""
        self._states.clear()

    @torch.no_grad()
    def _write_up_to(self, needed: dict[Past, int]) -> None:
        done = {past: max(len(self._states.get(past, ())) - 1, 0) for past in needed}
        self.memory_policy.encode(ids for x in needed for ids in x.writes[done[x] : needed[x]])
        if new := [past for past in needed if past not in self._states]:
            for past, state in zip(new, self.memory_policy.starts(new), strict=True):
                self._states[past] = [state.detach().requires_grad_()]
        while turns := {
            past: len(self._states[past])
            for past, written in needed.items()
            if len(self._states[past]) <= written - past.carried
        }:
            for past, state in zip(turns, self._computed(turns), strict=True):
                self._states[past].append(state.detach().requires_grad_())

    def _computed(self, turns: dict[Past, int]) -> Tensor:
        """Compute each episode's state after so many own writes, from its state before the last."""
        if not any(turns.values()):
            return self.memory_policy.starts(list(turns))
        before = torch.stack([self._states[past][turn - 1] for past, turn in turns.items()])
        written = [past.writes[past.carried + turn - 1] for past, turn in turns.items()]
        return self.memory_policy.write(before, range(len(turns)), written)
