"""Written samples as ids: rows of alternating context and output."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice, pairwise
from typing import Any

from afterword.chat.codec import Codec
from afterword.chat.messages import Chat
from afterword.chat.renderer import Renderer, Segments
from afterword.data.samples import Sample
from afterword.errors import UsageError
from afterword.methods.common.logged_turns import logged_exchanges


def encode_samples(
    samples: Iterable[Sample],
    renderer: Renderer,
    split_token: str | None,
    where: Callable[[int], str],
) -> Iterator[list[Segments]]:
    """Yield each sample's rows. No token spans the boundary between a prompt and an output."""
    codec, remaining = renderer.codec, iter(samples)
    while chunk := list(islice(remaining, 4096)):
        texts = [_texts(sample, split_token, where(sample.row)) for sample in chunk]
        firsts = iter(renderer.encode([parts[0] for parts in texts if parts]))
        later = codec.encode_after([pair for parts in texts for pair in pairwise(parts)])
        for sample, parts in zip(chunk, texts, strict=True):
            if sample.turns:
                assert not isinstance(sample.content, list)
                logged = logged_exchanges(sample.content, sample.turns, sample.cut_off, renderer)
                yield renderer.rows(list(logged))
                continue
            if isinstance(sample.content, Chat):
                yield _chat_rows(sample, sample.content, renderer)
                continue
            if parts:
                row = [next(firsts), *islice(later, len(parts) - 1)]
            else:
                row = _id_row(sample.content, codec, where(sample.row))
            eos = codec.tokenizer.eos_token_id
            if not sample.cut_off and eos is not None and codec.eos_ids.isdisjoint(row[-1][-1:]):
                row[-1] = (*row[-1], eos)
            yield [row]


def _texts(sample: Sample, split_token: str | None, where: str) -> list[str]:
    """Split a sample into prompt, output, prompt, output...; nothing for a chat or for ids."""
    content = sample.content
    if isinstance(content, str) and not sample.turns:
        if split_token is None:
            return ["", content]
        prompt, marker, output = content.partition(split_token)
        if not marker:
            raise UsageError(f"{where} does not contain the split token {split_token!r}.")
        return [prompt + marker, output]
    if split_token is not None and not sample.is_ids:
        raise UsageError(f"split_token would be ignored: {where} is already divided.")
    if not isinstance(content, list) or sample.is_ids:
        return []
    if len(content) % 2:
        raise UsageError(
            f"{where} has {len(content)} turns. Prompts and outputs must alternate, and end "
            "with an output."
        )
    return content


def _chat_rows(sample: Sample, chat: Chat, renderer: Renderer) -> list[Segments]:
    if sample.completion is not None:
        last = renderer.completed(chat, sample.completion, sample.cut_off)
        return renderer.rows([*renderer.exchanges(chat), last])
    if not (exchanges := list(renderer.exchanges(chat))):
        raise UsageError(
            f"{chat.where} has nothing to train: it needs an assistant message, after a prompt, "
            "whose weight is not 0."
        )
    return renderer.rows(exchanges)


def _id_row(content: Any, codec: Codec, where: str) -> Segments:
    ids = tuple(map(int, content))
    if min(ids) < 0 or max(ids) >= codec.vocabulary:
        raise UsageError(f"{where} has an id outside the vocabulary.")
    return [ids[:1], ids[1:]]
