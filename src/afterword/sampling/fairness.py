"""Share a server's time, so that a short call does not wait for others' long prompts to be read."""

import math
import time
from collections import deque
from itertools import accumulate

import torch

from afterword.model.paths import LayerHook
from afterword.sampling.blocks import BlockPool
from afterword.sampling.runner import Runner
from afterword.sampling.scheduler import Reuse, S, ScheduledStep, Scheduler
from afterword.sampling.sequence import SampledSequence

# A prefill is sized to last as long as this many of the quickest steps. Each step reads all the
# weights, so about one part in this many of a long prompt's time goes on having been split.
_STEPS_PER_PREFILL = 8
_LEAST_TOKENS = 16


class FairScheduler(Scheduler[S]):
    """Reads prompts in short passes, by fair queueing, and gives decoding half of the time.

    Between two passes, a prompt that is half read waits with the others, and the cache holds its
    start. Prompts are read in the order in which they would end if all were read at once, so short
    ones go first and no long one starves.
    """

    def __init__(self, pool: BlockPool, max_sequences: int, max_tokens: int, reuse: Reuse) -> None:
        super().__init__(pool, max_sequences, max_tokens, reuse)
        self._most_tokens = max_tokens
        self._pass_tokens = min(max_tokens, 4 * _LEAST_TOKENS)
        self._quickest = math.inf  # of all steps, in seconds
        self._owed = 0.0  # seconds of decoding, before the next prefill
        self._tokens_read = 0  # in the latest step
        self._clock = 0.0  # the tokens that a prompt would have had, if all were read at once
        self._ends: dict[S, float] = {}  # of those that wait, by that clock
        self._unread: dict[S, int] = {}

    def schedule(self) -> ScheduledStep[S]:
        if self.reuse == "nowhere":  # a prompt that was set aside would have to start again
            return super().schedule()
        self._set_aside()
        if self.running and self._owed > 0:
            self._tokens_read = 0
            return self._decode()
        self._put_in_order()
        sharing = len(self.waiting)
        # Prompts that fit a pass whole do not wait in it for a part of the next one.
        totals = accumulate(self._unread[sequence] for sequence in self.waiting)
        fitting = (total for total in totals if total <= self._pass_tokens)
        self.max_tokens = max(fitting, default=self._pass_tokens)
        step = super().schedule()
        self._tokens_read = sum(chunk.stop - chunk.start for chunk in step.chunks)
        self._clock += self._tokens_read / max(sharing, 1)
        return step

    def note_step(self, seconds: float) -> None:
        """Take note of how long the latest step took."""
        self._quickest = min(self._quickest, seconds)
        if not self._tokens_read:
            self._owed -= seconds
            return
        is_anyone_decoding = any(x is not self._half_read for x in self.running)
        self._owed = seconds if is_anyone_decoding else 0
        ratio = _STEPS_PER_PREFILL * self._quickest / max(seconds, 1e-9)
        if self._tokens_read == self._pass_tokens or ratio < 1:
            wanted = max(int(self._tokens_read * min(ratio, 2)), _LEAST_TOKENS)
            self._pass_tokens = min(wanted, self._most_tokens)

    def _set_aside(self) -> None:
        sequence = self._half_read
        if sequence:
            self._unread[sequence] = len(sequence.ids) - len(sequence.slots)
            self.remove(sequence, keep=len(sequence.slots))
            self.waiting.appendleft(sequence)

    def _put_in_order(self) -> None:
        for sequence in self.waiting:
            if sequence not in self._ends:
                cached = max((x for _, x in self.pool.matches(sequence.ids[:-1])), default=0)
                self._unread[sequence] = len(sequence.ids) - cached
                self._ends[sequence] = self._clock + self._unread[sequence]
        self.waiting = deque(sorted(self.waiting, key=self._ends.__getitem__))
        self._ends = {sequence: self._ends[sequence] for sequence in self.waiting}
        self._unread = {sequence: self._unread[sequence] for sequence in self.waiting}


class FairRunner(Runner):
    """A runner that times its steps, for a `FairScheduler`."""

    scheduler_type = FairScheduler[SampledSequence]
    scheduler: FairScheduler[SampledSequence]

    def step(self, hook: LayerHook | None, keeps_responses: bool) -> None:
        began = time.perf_counter()
        super().step(hook, keeps_responses)
        # A pass that draws no token has not waited for the device.
        torch.zeros(1, device=self.policy.device).tolist()
        self.scheduler.note_step(time.perf_counter() - began)
