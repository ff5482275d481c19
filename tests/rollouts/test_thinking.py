import math

import pytest
import tiny
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from afterword import UsageError, thinking_weights


@pytest.fixture(
    scope="module", params=["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def tokenizer(request):
    try:
        return transformers.AutoTokenizer.from_pretrained(request.param)
    except OSError:
        pytest.skip(f"{request.param} cannot be downloaded")


def encode(tokenizer, *pieces):
    """Each piece alone, which is often not the canonical encoding of the whole."""
    return [i for piece in pieces for i in tokenizer(piece, add_special_tokens=False)["input_ids"]]


def inside(tokenizer, ids, prompt=None, **options):
    """The text of the tokens that get the inner weight."""
    padded = torch.tensor([[*ids, tokenizer.eos_token_id, 0]])
    mask = torch.arange(len(ids) + 2)[None] < len(ids)
    prompts = None if prompt is None else [encode(tokenizer, prompt)]
    weights = thinking_weights(padded, mask, tokenizer, 0.25, prompt_ids=prompts, **options)
    assert weights.dtype == torch.float32 and (weights[~mask] == 1).all()
    assert set(weights[0].tolist()) <= {0.25, 1}
    return tokenizer.decode(padded[weights == 0.25])


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        (["a ", "<think>", "one two", "</think>", " b"], "one two"),
        (["<think>", "</think>", "x"], ""),
        (["<think>", "a", "</think>", "b", "<think>", "c", "</think>"], "ac"),
        (["a", "</think>", "b"], ""),
        (["<redacted_thinking>", "a", "</think>", "</redacted_thinking>", "b"], "a</think>"),
        (["x", "<think>", "cut off"], "cut off"),
        ([*"<think>", *"spelled", *"</think>", *"out"], "spelled"),
        (["🦜", "<think>", "🦜語 é🦜", "</think>", "🦜"], "🦜語 é🦜"),
    ],
)
def test_spans(tokenizer, pieces, expected):
    assert inside(tokenizer, encode(tokenizer, *pieces)) == expected


def test_a_token_that_holds_tag_and_body_is_inside(tokenizer):
    vocabulary = tokenizer.get_vocab()
    first = min(token for token in vocabulary if token[0] == ">" and len(token) == 2)
    last = min(token for token in vocabulary if token.endswith("</") and len(token) > 2)
    body = [vocabulary[token] for token in (first, "a", last)]
    ids = [*encode(tokenizer, "<think"), *body, *encode(tokenizer, "think>")]
    assert inside(tokenizer, ids) == tokenizer.decode(body)
    assert len(encode(tokenizer, "></")) == 1
    assert inside(tokenizer, encode(tokenizer, "<think", "></", "think>")) == ""


def test_a_broken_character_shifts_nothing(tokenizer):
    half = encode(tokenizer, "🦜")[:1]
    ids = [*half, *encode(tokenizer, "<think>", "a"), *half, *encode(tokenizer, "</think>"), *half]
    assert inside(tokenizer, ids) == "a\ufffd"


def test_unclosed_spans(tokenizer):
    cut = encode(tokenizer, "<think>", "a")
    ended = [*cut, tokenizer.eos_token_id]
    assert inside(tokenizer, ended) == inside(tokenizer, cut, unclosed="outside") == ""
    assert inside(tokenizer, ended, unclosed="inside") == "a" + tokenizer.eos_token
    closed = [*encode(tokenizer, "<think>", "a", "</think>", "b"), tokenizer.eos_token_id]
    assert inside(tokenizer, closed) == "a"


@pytest.mark.parametrize(
    ("prompt", "opens"),
    [
        ("What is 2+2?\n<think>\n", True),
        ("What is 2+2? <think>", True),
        ("Q\n<think> Let me see. ", True),
        ("<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n<think>\n", True),
        ("<|im_start|>system\nBegin with\n<think>\n<|im_end|>\n<|im_start|>assistant\n", False),
        ("System: begin with <think>\nUser: hi\nAssistant:", False),
        ("Reason inside <think> tags. What is 2+2?", False),
        ("<think>\n\n</think>\n\n", False),
    ],
)
def test_a_span_opened_by_the_prompt(tokenizer, prompt, opens):
    assert inside(tokenizer, encode(tokenizer, "x", "</think>", "4"), prompt) == "x" * opens


@given(st.lists(st.tuples(st.text("ab é語🦜\n>", max_size=5), st.booleans()), max_size=5))
def test_any_text_and_own_tags(tokenizer, parts):
    pieces = [p for text, thinks in parts for p in (["◁t▷", text, "◁/t▷"] if thinks else [text])]
    expected = "".join(text for text, thinks in parts if thinks)
    assert inside(tokenizer, encode(tokenizer, *pieces), tags=[("◁t▷", "◁/t▷")]) == expected


def test_sentencepiece_spaces_and_byte_tokens():
    names = [
        "</s>",
        "<think>",
        "</think>",
        "▁",
        "▁a",
        *(f"<0x{byte:02X}>" for byte in "語".encode()),
    ]
    core = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, [], byte_fallback=True))
    steps = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1),
    ]
    core.decoder = decoders.Sequence(steps)
    pieces = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    ids = torch.tensor([[5, 6, 7, 1, 3, 5, 6, 7, 4, 3, 2, 4]])
    weights = thinking_weights(ids, torch.ones_like(ids), pieces, 0)
    assert weights[0].tolist() == [1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 1, 1]


def test_a_weight_of_one_decodes_nothing_and_bad_ones_are_refused():
    ids = torch.ones(2, 3).long()
    assert thinking_weights(ids, ids, None, 1).tolist() == [[1] * 3] * 2
    for weight in (-1, math.nan, math.inf):
        with pytest.raises(UsageError, match="inner_weight"):
            thinking_weights(ids, ids, None, weight)


def test_a_template_that_opens_the_span(train):
    seen = []

    def answers(completions, completions_without_thinking):
        seen.extend(zip(completions, completions_without_thinking, strict=True))
        return tiny.noise(completions)

    model = tiny.fixed_logits_model([30.0 * (i in (6, 7, 8)) for i in range(tiny.VOCABULARY)])
    run = train(
        model=model,
        chat=True,
        chat_template_kwargs={"think": True},
        steps=1,
        max_new_tokens=3,
        group_size=40,
        reward=[answers, r"regex:^<think>\n.*</think>"],
        kl_coef=0.1,
        think_kl_weight=0,
    )
    rows = run.watch.batches[0]
    index = next(i for i, row in enumerate(rows) if row.completion == "a</think>b")
    assert [reply[0]["content"] for reply in seen[index]] == ["<think>\na</think>b", "b"]
    assert rows[index].reward_parts["regex"] == 1
    thought = [(*row.response_ids, 6).index(6) for row in rows]
    assert run.metrics["think/tokens"] == pytest.approx(sum(thought) / (3 * len(rows)))
    assert run.metrics["think/unclosed"] == pytest.approx(thought.count(3) / len(rows))


@pytest.mark.parametrize("algorithm", ["grpo", "rloo"])
def test_the_weight_scales_the_kl_term_and_nothing_else(train, algorithm):
    """Every token is inside here, so weight w at coefficient c is weight 1 at w c."""

    def gradient(**settings):
        tags = {"think_tags": ["<think>", "never"], "think_unclosed": "inside"}
        run = train(algorithm=algorithm, data=["a<think>"], lr=0.01, **tags, **settings)
        assert run.metrics["think/tokens"] == 1
        return run.watch.gradients[1]

    weighted = gradient(kl_coef=2, think_kl_weight=0.25)
    assert tiny.relative_gap(weighted, gradient(kl_coef=0.5)) < 1e-4
    assert tiny.relative_gap(weighted, gradient(kl_coef=2)) > 0.01
