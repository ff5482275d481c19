"""Answer one rollout's calls, so that each reply that its agent saw is trained once."""

import asyncio
import threading
import time
from dataclasses import replace

from afterword.chat.builder import TurnBuilder
from afterword.endpoint.calls import Call, Deliver, Refusal, Reply
from afterword.rollouts.agents.handler import OpenCall, RequestHandler
from afterword.rollouts.episodes.way import Rollout
from afterword.trajectory import Trajectory


class Session:
    """The calls under one key. The server's thread answers them, and the sampler's ends it."""

    def __init__(self, handler: RequestHandler, rollout: Rollout, max_turns: int) -> None:
        self._handler, self._rollout, self._max_turns = handler, rollout, max_turns
        self._builder = TurnBuilder(handler.renderer)
        self._exchanges: list[OpenCall] = []
        self._delivered: set[int] = set()  # places in `_exchanges`
        self._sampled_at = time.monotonic()
        self._lock = threading.Lock()
        self._has_ended = self._met_limit = False
        self._placing = threading.Lock()  # a rollout's calls take their places one at a time
        self.refusal = ""  # of its latest call, if that was refused

    @property
    def idle_seconds(self) -> float:
        """How long it has had nothing to wait for. Time in the sampler's queue is not its fault."""
        is_waiting = not all(exchange.future.done() for exchange in self._exchanges)
        return 0 if is_waiting else time.monotonic() - self._sampled_at

    async def answer(self, call: Call) -> Deliver:
        _check_trainable(call)
        place = await asyncio.to_thread(self._place, call)
        exchange = self._exchanges[place]
        # Sampling goes on after a disconnect, since a retry may come for it.
        await asyncio.shield(asyncio.wrap_future(exchange.future))

        def deliver() -> Reply:
            self._delivered.add(place)
            return exchange.reply

        return deliver

    def end(self) -> Trajectory:
        """Give up what is still being sampled, and join the replies that were delivered."""
        with self._lock:
            self._has_ended = True
        for exchange in self._exchanges:
            exchange.future.cancel()
        trajectory = self._builder.trajectory()
        return replace(trajectory, finish="length") if self._met_limit else trajectory

    def _place(self, call: Call) -> int:
        """Return the place of a call's exchange. It encodes the chat, so it runs in a thread."""
        with self._placing:
            place = self._retried(call)
            return self._submit(call) if place is None else place

    def _retried(self, call: Call) -> int | None:
        """Find the earlier call with the same body, if this one may be a retry of it."""
        same = [n for n, x in enumerate(self._exchanges) if x.call.digest == call.digest]
        if call.is_first_attempt or not same:
            return None
        return min(reversed(same), key=self._delivered.__contains__)

    def _submit(self, call: Call) -> int:
        place, rollout = len(self._exchanges), self._rollout
        limit = rollout.sampling.max_new_tokens
        sampling = replace(rollout.sampling, max_new_tokens=min(limit, call.max_tokens or limit))
        try:
            if place == self._max_turns:
                raise Refusal(f"This rollout has made its {place} calls (max_turns).", "max_turns")
            context = self._handler.context(call, self._builder)
        except Refusal as refusal:
            self._met_limit, self.refusal = True, str(refusal)
            raise
        self.refusal = ""
        sampling = self._handler.sampling(call, context, sampling)
        request = rollout.request.later(context.ids, place)
        exchange = OpenCall(call, self._builder, context, rollout.sampler.submit(request, sampling))
        exchange.future.add_done_callback(self._note_time)
        with self._lock:
            self._exchanges.append(exchange)
            if self._has_ended:
                exchange.future.cancel()
        return place

    def _note_time(self, _: object) -> None:
        self._sampled_at = time.monotonic()


def _check_trainable(call: Call) -> None:
    if call.prompts:
        raise Refusal("A rollout is a chat, so it has no /v1/completions. Send messages.")
    if call.samples > 1:
        count = call.samples
        raise Refusal(f"n is {count}, and a rollout supports only 1. Send {count} requests.")
    if call.top_logprobs is not None:
        raise Refusal("Log-probs are not supported in a rollout. Leave them out.")
