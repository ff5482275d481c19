"""Run the scheduler's steps on a policy, and answer each request as it ends."""

import torch

from afterword._support import activity
from afterword.model.paths import LayerHook
from afterword.model.policy import Policy
from afterword.sampling.blocks import BlockPool
from afterword.sampling.scheduler import Reuse, Scheduler
from afterword.sampling.sequence import SampledSequence, draw_next

BLOCK_TOKENS = 24  # the CPU's kernels read keys 3, 4, 6 or 8 at a time
_DEFAULT_SHARE = 0.25  # of the device's memory


class Runner:
    """A scheduler and a decoder, with the KV cache that they share."""

    scheduler_type: type[Scheduler[SampledSequence]] = Scheduler

    def __init__(self, policy: Policy) -> None:
        self.policy, path = policy, policy.path
        self.decoder = path.decoder()
        budget = policy.kv_cache_bytes or _DEFAULT_SHARE * path.backend.total_bytes()
        sequences, (per_token, per_sequence) = path.backend.decode_sequences, path.cache_bytes
        if per_sequence:  # half goes to states: those that run, their copies, and those kept
            budget /= 2
            sequences = max(1, min(sequences, int(budget / (3 * per_sequence))))
        pool = BlockPool(int(budget / (max(per_token, 1) * BLOCK_TOKENS)), BLOCK_TOKENS)
        tokens = policy.max_batch_tokens or path.backend.batch_tokens
        reuse: Reuse = (
            "anywhere" if path.shares_prompts else "at ends" if per_sequence else "nowhere"
        )
        self.scheduler = self.scheduler_type(pool, sequences, tokens, reuse)
        self._slots = 0

    @torch.no_grad()
    def step(self, hook: LayerHook | None, keeps_responses: bool) -> None:
        """Run one prefill or one decoding step, and draw the tokens that it makes possible."""
        chunks, sequences, twins = self.scheduler.schedule()
        self._reserve()
        decoder, codec = self.decoder, self.policy.codec
        read = [sequence for sequence in sequences if sequence not in twins]
        prediction = decoder.prefill(chunks, hook) if chunks else decoder.decode(read, hook)
        for twin, first in twins.items():
            twin.state = first.state
        if prediction is not None:
            rows = {sequence: row for row, sequence in enumerate(read)}
            rows |= {twin: rows[first] for twin, first in twins.items()}
            draw_next(rows, prediction, self.policy.version, self.policy.path.backend)
            activity.advance(len(sequences), "tokens")
        for sequence in sequences:
            if sequence.sampling.on_token:
                sequence.sampling.on_token(sequence.response[-1])
            if finish := sequence.finish(codec):
                trajectory = sequence.trajectory(codec, finish)
                kept = sequence.ids if keeps_responses else trajectory.prompt_ids
                self.scheduler.remove(sequence, keep=len(kept))
                if sequence.future.set_running_or_notify_cancel():
                    sequence.future.set_result(trajectory)

    def forget_weights(self) -> None:
        self.scheduler.forget()
        self.decoder.forget_weights()

    def _reserve(self) -> None:
        """Grow the cache as it is needed, but seldom, since its addresses then change."""
        pool = self.scheduler.pool
        needed = pool.made * BLOCK_TOKENS
        if needed > self._slots:
            coming = sum(x.tokens_left + BLOCK_TOKENS for x in self.scheduler.running)
            wanted = max(needed + coming, 2 * self._slots)
            room = pool.capacity * BLOCK_TOKENS
            self._slots = min(wanted, room) if needed <= room else needed + coming
            self.decoder.reserve(self._slots)
