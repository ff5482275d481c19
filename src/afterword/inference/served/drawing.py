"""Follow a served call's samples while they are drawn, and make its pieces and its reply."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

from torch import Tensor

from afterword.chat.codec import Codec
from afterword.chat.streaming import GrowingText
from afterword.endpoint.calls import Choice, Piece, Reply, TokenLogprob, given_up
from afterword.inference.served.adjustments import Adjustment
from afterword.inference.served.constraints import Vocabulary
from afterword.inference.served.prompts import ChatPrompt, TextPrompt
from afterword.sampling.interface import Sampler, SampleRequest, SamplingParams
from afterword.trajectory import Trajectory

_LEAST_LOGPROB = -9999.0  # what OpenAI gives for a token that cannot be drawn; JSON has no infinity


class Logprobs:
    """Keeps the model's log-probs of one sequence's tokens, from before any adjustment."""

    def __init__(self, vocabulary: Vocabulary, top: int) -> None:
        self._vocabulary, self._top = vocabulary, top
        self._latest: Tensor
        self._places: list[list[tuple[int, float]]] = []  # the drawn token, then the likeliest

    def note_logits(self, logits: Tensor) -> None:
        self._latest = logits.float().log_softmax(-1).clamp_(min=_LEAST_LOGPROB)

    def note_token(self, token: int) -> None:
        tokens = [token, *self._latest.topk(min(self._top, len(self._latest))).indices.tolist()]
        self._places.append(list(zip(tokens, self._latest[tokens].tolist(), strict=True)))

    def between(self, start: int, stop: int) -> list[TokenLogprob]:
        listed = []
        for place in self._places[start:stop]:
            drawn, *top = (TokenLogprob(self._vocabulary.content(x), value) for x, value in place)
            listed.append(drawn._replace(top=top))
        return listed


class Drawing:
    """One choice of a call. The sampler's thread adds tokens, and the endpoint's reads them."""

    def __init__(
        self,
        codec: Codec,
        prompt: ChatPrompt | TextPrompt,
        sampling: SamplingParams,
        adjustment: Adjustment | None,
        logprobs: Logprobs | None,
    ) -> None:
        self._codec, self._prompt, self._sampling = codec, prompt, sampling
        self._adjustment, self._logprobs = adjustment, logprobs
        self._ids: list[int] = []  # without an EOS
        self._text = GrowingText(codec, prompt.ids)
        self._read = self._listed = 0  # how many tokens are in `_text`, and in pieces' log-probs
        self._reasoning = self._content = ""  # in the pieces so far

    def start(
        self, sampler: Sampler, seed: tuple[int, ...], wake: Callable[[], object] | None
    ) -> Future[Trajectory]:
        """Submit it. `wake` is called after each token."""
        adjust = self._adjusted if self._adjustment or self._logprobs else None
        sampling = replace(self._sampling, adjust=adjust, on_token=partial(self._note, wake))
        return sampler.submit(SampleRequest(self._prompt.ids, seed), sampling)

    def piece(self, place: int) -> Piece | None:
        """Return what has become settled since the last piece, if anything has."""
        for token in self._ids[self._read :]:
            self._text.add(token)
            self._read += 1
        if any(stop in self._text.text for stop in self._sampling.stop):
            return None  # it has ended, and what follows the run's stop string is dropped
        reasoning, content = self._prompt.settled(self._text.text)
        if len(reasoning) <= len(self._reasoning) and len(content) <= len(self._content):
            return None
        return self._grown(place, reasoning, content, self._read)

    def last_piece(self, place: int, choice: Choice) -> Piece:
        assert choice.reasoning.startswith(self._reasoning)
        assert choice.content.startswith(self._content)
        return self._grown(place, choice.reasoning, choice.content, len(self._ids))

    def choice(self, future: Future[Trajectory]) -> Choice:
        if future.cancelled():
            raise given_up()
        if self._adjustment and self._adjustment.constraint:
            self._adjustment.constraint.check()
        logprobs = self._logprobs.between(0, len(self._ids)) if self._logprobs else []
        return replace(self._prompt.choice(future.result()), logprobs=logprobs)

    def _grown(self, place: int, reasoning: str, content: str, tokens: int) -> Piece:
        logprobs = self._logprobs.between(self._listed, tokens) if self._logprobs else []
        more = reasoning[len(self._reasoning) :], content[len(self._content) :]
        piece = Piece(place, *more, logprobs)
        self._reasoning += piece.reasoning
        self._content += piece.content
        self._listed = tokens
        return piece

    def _adjusted(self, logits: Tensor, drawn: list[int]) -> Tensor:
        if self._logprobs:
            self._logprobs.note_logits(logits)
        return self._adjustment(logits, drawn) if self._adjustment else logits

    def _note(self, wake: Callable[[], object] | None, token: int) -> None:
        if token in self._codec.eos_ids:
            return
        if self._logprobs:
            self._logprobs.note_token(token)
        self._ids.append(token)
        if wake:
            wake()


class Answer:
    """All the choices of a call. They are sampled only while its reply or events are awaited."""

    def __init__(
        self, sampler: Sampler, drawings: list[Drawing], seed: tuple[int, ...], prompt_tokens: int
    ) -> None:
        self._sampler, self._drawings, self._seed = sampler, drawings, seed
        self.prompt_tokens = prompt_tokens

    async def reply(self) -> Reply:
        futures = self._started(None)
        await asyncio.gather(*map(asyncio.wrap_future, futures))  # which passes a cancellation on
        return await asyncio.to_thread(self._reply, futures)

    async def events(self) -> AsyncGenerator[Piece | Reply, None]:
        news = asyncio.Event()
        wake = partial(asyncio.get_running_loop().call_soon_threadsafe, news.set)
        futures = self._started(wake)
        try:
            for future in futures:
                future.add_done_callback(lambda _: wake())
            while not all(future.done() for future in futures):
                await news.wait()
                news.clear()
                for place, drawing in enumerate(self._drawings):
                    piece = drawing.piece(place)
                    if piece:
                        yield piece
        finally:
            for future in futures:
                future.cancel()
        reply = await asyncio.to_thread(self._reply, futures)
        for place, drawing in enumerate(self._drawings):
            yield drawing.last_piece(place, reply.choices[place])
        yield reply

    def _started(self, wake: Callable[[], object] | None) -> list[Future[Trajectory]]:
        return [
            drawing.start(self._sampler, (*self._seed, place), wake)
            for place, drawing in enumerate(self._drawings)
        ]

    def _reply(self, futures: list[Future[Trajectory]]) -> Reply:
        return Reply(list(map(Drawing.choice, self._drawings, futures)), self.prompt_tokens)
