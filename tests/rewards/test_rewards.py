import asyncio
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
import transformers
from scoring import score, totals

from afterword import UsageError
from afterword.chat.codec import Codec
from afterword.rewards.math_score import math_score


def test_a_weighted_sum_logs_each_part_and_skips_abstentions():
    def some(completions):
        return [1, None, None, 3]

    def other(completions):
        return [None, 1, None, torch.tensor(1.0)]

    scores = score([some, other], reward_weights=[2, 0.5])
    assert [item.total for item in scores] == [2, 0.5, None, 6.5]
    assert scores[1].parts == {"some": None, "other": 1}


def test_two_rewards_of_one_name_are_both_counted():
    assert totals(["regex:a", "regex:[ab]", "exact"]) == [2, 2, 0, 0]


def test_a_trl_function_gets_its_arguments():
    seen = {}

    def reward(prompts, completions, level, log_metric, **others):
        seen.update(others, prompts=prompts, completions=completions, level=level)
        log_metric("extra", 0.5)
        return [1]

    prompt = [{"role": "user", "content": "q"}]
    (result,) = score(reward, ["x"], {"prompt": prompt, "Level": 3, "answer": "y"})
    assert seen["completions"] == [[{"role": "assistant", "content": "x"}]]
    assert (seen["prompts"], seen["level"], seen["answer"]) == ([prompt], [3], ["y"])
    assert seen["completion_ids"] == [[0]] and seen["trainer_state"].global_step == 0
    assert (result.parts, result.logged) == ({"reward": 1}, {"extra": 0.5})


def test_verl_functions_work_unchanged():
    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        assert (data_source, extra_info) == ("set", {"index": 4})
        return {"score": float(solution_str == ground_truth), "size": 7, "pred": solution_str}

    async def waiting(solution_str, ground_truth, **_):
        return solution_str == ground_truth

    def batched(data_sources, solution_strs, ground_truths, extra_infos):
        return [a == b for a, b in zip(solution_strs, ground_truths, strict=True)]

    row = {
        "prompt": "p",
        "data_source": "set",
        "reward_model": {"ground_truth": "c"},
        "extra_info": {"index": 4},
    }
    assert totals([compute_score, waiting, batched, "exact"], row=row) == [0, 0, 4, 0]
    first = score(compute_score, row=row)[0]
    assert first.logged["compute_score/size"] == 7 and first.notes == {"compute_score/pred": "a"}


def test_async_rewards_run_together():
    barrier = asyncio.Barrier(2)  # neither can finish unless both are running

    async def meeting(completions):
        await barrier.wait()
        return [1] * len(completions)

    assert totals([meeting, meeting], reward_timeout=20) == [2] * 4


def sleeper(completions):
    try:
        time.sleep(600)
    except Exception:
        return [0] * len(completions)


async def async_sleeper(completions):
    await asyncio.sleep(600)


@pytest.mark.parametrize("reward", [sleeper, async_sleeper])
def test_a_reward_that_hangs_is_named(reward):
    with pytest.raises(UsageError, match=f"{reward.__name__} timed out"):
        score(reward, reward_timeout=0.05)
    with ThreadPoolExecutor() as pool, pytest.raises(UsageError, match="timed out"):
        pool.submit(score, reward, reward_timeout=0.05).result()


def test_plain_rewards_stay_on_the_main_thread():
    def reward(completions):
        return [threading.current_thread() is threading.main_thread()] * 4

    assert totals(reward) == [1] * 4


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ([1, math.nan, 0, 1], "Row 2 of rows: the reward faulty returned nan"),
        ([1, 0, math.inf, 1], "Row 3 of rows: the reward faulty returned inf"),
        (["1", 0, 0, 1], "Row 1 of rows: the reward faulty returned '1'"),
        ([1.0], "faulty returned 1 scores, and 4 were expected"),
        (1.0, "faulty returned 1.0; it must return a list of 4"),
    ],
)
def test_bad_scores_name_the_function(result, message):
    def faulty(completions):
        return result

    with pytest.raises(UsageError, match=message):
        score(faulty)


def test_a_reward_that_raises_is_named_with_its_line():
    def faulty(completions):
        return {}["key"]

    with pytest.raises(UsageError, match=r"faulty raised KeyError.*test_rewards.py, line \d+"):
        score(faulty)


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        ("#### 42" + " and then 7 more" * 25, "Six times 7.\n#### 42", 1),
        ("#### 41\n" + "42 " * 9, "#### 42", 0),
        ("She has $1,200.", "#### 1,200", 1),
        (r"so \boxed{\frac{1}{2}} of 3", "0.5", 1),
        ("It is 0.25", r"\frac{1}{4}", 1),
        ("12 + 30 = 42", "42", 1),
        ("-42", "42", 0),
        ("12 + 30 is a fine question", "42", 0),
        (r"\boxed{6 \times 7}", "42", 0),
        ("84/2", "42", 0),
        ("$12 + 30 = 41$", "42", 0),
        ("$12 + 30 = 42$", "42", 1),
        (r"\boxed{3 \times 10^4}", "30000", 1),
        (r"\boxed{90^\circ}", "90", 1),
        (r"\boxed{1 + \sqrt{2}}", r"\sqrt{2} + 1", 1),
        ("no idea", "42", 0),
    ],
)
def test_math(completion, answer, expected):
    assert math_score(completion, answer) == expected


def test_tags_reach_the_reward_and_endings_do_not():
    codec = Codec(tokenizer := tiny.tokenizer(), tiny.model())
    ids = tokenizer("<think>a</think>b<eos><pad>")["input_ids"]
    assert codec.completion((8,), tuple(ids)) == "<think>a</think>b"


def test_a_classifier_gives_its_probability_whatever_the_padding(tmp_path):
    config = tiny.model(num_labels=3, id2label={0: "bad", 1: "Good", 2: "odd"}).config
    classifier = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    classifier.save_pretrained(tmp_path)
    (tokenizer := tiny.tokenizer()).save_pretrained(tmp_path)
    texts = ["a", "bcd efg"]
    alone = [
        classifier(**tokenizer("h" + t, return_tensors="pt")).logits.softmax(-1) for t in texts
    ]
    ours = totals(f"model:{tmp_path}:good", texts, {"prompt": "h"})
    assert ours == pytest.approx([p[0, 1].item() for p in alone], abs=1e-5)
    with pytest.raises(UsageError, match="no label 'fine'"):
        score(f"model:{tmp_path}:fine")


@pytest.mark.parametrize(("family", "usable"), [("roberta", 10), ("mpnet", 10), ("bert", 12)])
def test_long_text_is_cut_to_the_positions_that_a_classifier_can_use(tmp_path, family, usable):
    tokenizer = tiny.tokenizer()
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    sizes |= {"num_hidden_layers": 1, "max_position_embeddings": 12, "vocab_size": len(tokenizer)}
    config = transformers.AutoConfig.for_model(
        family, pad_token_id=1, num_labels=1, initializer_range=0.5, **sizes
    )
    classifier = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    classifier.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    text = "abcdefg" * 5
    expected = classifier(torch.tensor([tokenizer(text)["input_ids"][-usable:]])).logits.item()
    assert totals(f"model:{tmp_path}", [text], {"prompt": "h"}) == pytest.approx([expected], 1e-4)


def test_a_language_model_is_not_taken_for_a_classifier(model_folder):
    with pytest.raises(UsageError, match="no trained scoring head"):
        score(f"model:{model_folder}")
