"""The reward `memory`, against values worked by hand. Each word is its own axis."""

import math

import pytest
import torch

from afterword.methods.memory.reward import MemoryReward, bleu

WORDS = "abcdef"


def score(text, answer, earlier, mode):
    reward = MemoryReward()
    reward.attach(lambda texts: [[*map(WORDS.index, x.split())] for x in texts], torch.eye(6))
    history = [{"query": query, "answer": None} for query in earlier]
    return reward([text], [answer], [history], [mode])[0]


def test_bleu():
    assert bleu([1, 2, 3], [1, 2, 3]) == pytest.approx(1)
    assert bleu([1, 2], [3, 4]) == 0
    assert bleu([1, 2, 9], [1, 2, 3]) == pytest.approx(math.sqrt(2 / 3 * 1 / 2))
    assert bleu([1, 2], [1, 2, 3, 4]) == pytest.approx(math.exp(1 - 4 / 2))
    assert bleu([2, 1], [1, 2]) == pytest.approx(math.sqrt(math.log(2) / 10))


@pytest.mark.parametrize(
    ("earlier", "mode", "cosine"),
    [
        (["a c"], "standard", 0.5 * 0.5 + 0.5),
        (["a c"], "negative", 0.5 * (1 - 0.5) + 0.5),
        (["a b"], "negative", 0.5),
        (["a c", "d"], "standard", 0.3 + 0.2 * 0.5),
        (["a c", "d"], "long-range", 0.5 * 0.5 + 0.3 + 0.2),
        (["d", "a b"], "long-range", 0.3),
        (["c", "a", "d"], "standard", 0.3 + 0.2 * 0.8 / math.hypot(0.8, 0.2) / math.sqrt(2)),
    ],
)
def test_the_right_answer_in_each_mode(earlier, mode, cosine):
    assert score("a b", "a b", earlier, mode) == pytest.approx((1 + cosine) / 2)


def test_an_empty_answer_earns_nothing():
    assert score("", "a b", ["c"], "standard") == 0


def test_the_embeddings_are_a_frozen_copy():
    reward, embeddings = MemoryReward(), torch.eye(2)
    reward.attach(lambda texts: [[int(text)] for text in texts], embeddings)
    embeddings.fill_(1)
    assert reward(["0"], ["1"], [[{"query": "1", "answer": None}]], ["standard"]) == [0]
