"""What a stream has sent is never taken back, whatever tokens follow."""

import functools

import pytest
import transformers
from chats import call, user
from hypothesis import given, settings
from hypothesis import strategies as st
from test_grammars import FAMILIES, GOOD, TOOLS, Turn, family
from tokenizers import Tokenizer, decoders, models

from afterword.chat.builder import TurnBuilder
from afterword.chat.codec import Codec
from afterword.chat.messages import Chat
from afterword.chat.streaming import GrowingText
from afterword.inference.served.prompts import ChatPrompt
from afterword.trajectory import Trajectory

PARTS = ["a", "b c", " ", "\n", "é", "🙂", "END", "EN", "<", "{", "<think>", "</think>", "</thi"]
PARTS += ["<tool_call>", "<|channel>thought", "<channel|>", "<|channel|>analysis<|message|>"]
PARTS += ["<|end|>", "<|start|>assistant", "<|channel|>final<|message|>", "CALL", "CALL"]


@functools.cache
def written_call(name):
    text = Turn(name).written(call(GOOD, "add")).rpartition("</think>")[2]
    return text.removesuffix(family(name)[0].codec.last_token(text))


def settled_and_final(name, text, stop=(), tools=TOOLS):
    renderer, _ = family(name)
    codec, chat = renderer.codec, Chat([user("Hi")], {"tools": tools} if tools else {})
    prompt = ChatPrompt(TurnBuilder(renderer).context(chat), tuple(stop))
    growing, settled, ids = GrowingText(codec, prompt.ids), [], ()
    for token in next(codec.encode([text])):
        ids += (token,)
        growing.add(token)
        settled.append(prompt.settled(growing.text))
        if prompt.context.find_stop(growing.text, stop):
            break
    completion = codec.completion(prompt.ids, ids)
    sample = Trajectory(prompt_ids=prompt.ids, response_ids=ids, completion=completion)
    return settled, prompt.choice(sample)


@settings(max_examples=150)
@given(
    name=st.sampled_from(list(FAMILIES)),
    parts=st.lists(st.sampled_from(PARTS), min_size=1, max_size=8),
    stop=st.lists(st.sampled_from(["END", "\n", "é🙂", ">a", "c\n"]), max_size=2),
    tools=st.sampled_from([TOOLS, []]),
)
def test_what_is_settled_begins_the_reply(name, parts, stop, tools):
    text = "".join(parts).replace("CALL", written_call(name))
    settled, final = settled_and_final(name, text, stop, tools)
    for reasoning, content in settled:
        assert final.reasoning.startswith(reasoning) and final.content.startswith(content)


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gemma4"])
def test_text_is_settled_as_soon_as_it_is_whole_characters(name):
    settled, _ = settled_and_final(name, "<think>é</think>{a}🙂EN", ["END"])
    assert {("é", ""), ("é", "{a"), ("é", "{a}")} < set(settled)
    assert settled[-3:] == [("é", "{a}🙂")] * 3


def sentencepiece():
    names = ["</s>", "▁a", "b", "▁", *(f"<0x{byte:02X}>" for byte in "\né🙂".encode())]
    core = Tokenizer(models.BPE({x: n for n, x in enumerate(names)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return Codec(
        transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>"), None
    )


SENTENCEPIECE = sentencepiece()
BYTES = family("qwen3")[0].codec


@settings(max_examples=100)
@given(st.data(), st.sampled_from([SENTENCEPIECE, BYTES]))
def test_growing_text_agrees_with_decoding_all_at_once(data, codec):
    runs = [(1,), (2,), (3,), (4,), (5, 6), (7, 8, 9, 10), (7, 8), (6,)]
    if codec is BYTES:
        runs = list(codec.encode(["a", " ", "é", "🙂"]))
        runs += [runs[-1][:2], runs[-1][2:]]
    before, *ids = sum(data.draw(st.lists(st.sampled_from(runs), min_size=1)), ())
    growing = GrowingText(codec, (before,))
    for token in [*ids, runs[0][0]]:
        assert codec.completion((before,), tuple(ids)).startswith(growing.text)
        growing.add(token)
    assert growing.text == codec.completion((before,), (*ids, runs[0][0]))
