import math
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import tiny
from scoring import first_total

import afterword
from afterword import UsageError


def total(reward, text, answer, **fields):
    return first_total(reward, text, [{"prompt": "p", "answer": answer}], **fields)


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        (r"\boxed{35^{\circ}}", r"35^{\circ}", 1),
        (r"\boxed{35^{\circ}}", "35", 1),
        (r"\boxed{35°}", r"35^\circ", 1),
        (r"\boxed{14}", r"\$14", 1),
        (r"\boxed{14}", "$14", 1),
        (r"\boxed{\$14.50}", "14.5", 1),
        (r"\boxed{\tan y}", r"\tan y", 1),
        (r"\boxed{\tan x}", r"\tan y", 0),
        (r"\boxed{2 \sin x \cos x}", r"\sin 2x", 1),
        (r"\boxed{\text{no solution}}", r"\text{no solution}", 1),
        (r"\boxed{12 \text{ cm}^2}", "12", 1),
        (r"\boxed{\textbf{(B)}}", "B", 1),
        (r"\boxed{\{1, 2\}}", r"\{2, 1\}", 1),
        (r"\boxed{\left[0, \infty\right)}", r"[0,\infty)", 1),
        (r"\boxed{\frac{4}{2}}", r"\frac{4}{2}", 1),
        (r"\boxed{1 + \frac{1}{2}}", "1.5", 0),
        (r"\boxed{0}", r"0.\overline{3}", 0),
        (r"\boxed{25\%}", r"25\%", 1),
        (r"\boxed{1 200}", "1200", 1),
        (r"\boxed{18}", "18 dollars", 1),
        (r"\boxed{\frac12}", r"Half of it is $\frac{1}{2}$.", 1),
        (r"\boxed{7}", r"First $\boxed{3}$, and so we have $\boxed{7}$.", 1),
        (r"\boxed{-3}", "Six less 9.\n#### -3", 1),
    ],
)
def test_math_reads_latex_on_both_sides(completion, answer, expected):
    assert total("math", completion, answer) == expected


@pytest.mark.parametrize(
    ("completion", "final", "other"),
    [
        (r"Each bag holds \boxed{4} pears, so there are \boxed{20}", "20", "4"),
        (r"The final answer is $\boxed{4}$. I hope so. No, I slipped: $\boxed{20}$.", "20", "4"),
        (r"The final answer is $4$. I hope it is correct. No: \boxed{20}", "20", "4"),
        (r"\boxed{4}. No, the answer is 20.", "20", "4"),
        (r"\boxed{20}. This answer is 4 more than 16.", "20", "4"),
        (r"\boxed{4}. No, it is \boxed{", None, "4"),
        (r"\boxed{4}. No, it is \boxed{\frac{4}{", None, "4"),
        (r"\boxed{4}. No, it is \boxed", None, "4"),
        (r"\boxed{4 oops, I mean \boxed{20}", "20", "4"),
        (r"\boxed{4} or \boxed{20}", None, "20"),
        (r"$x = \boxed{1}$ and $x = \boxed{2}$", "2, 1", "2"),
        (r"$\boxed{1}$, $\boxed{2}$, and $\boxed{3}$", "1, 2, 3", "3"),
        (r"\boxed{20}, \boxed{20}", "20", "4"),
        ("\\boxed{4}\n#### 20", "20", "4"),
        (r"4 of them: \fbox{20}", "20", "4"),
        (r"$\boxed 20$, not 4", "20", "4"),
        ("<answer>31</answer>", "31", "3"),
        ("<answer>4</answer> no <answer>\n31 dollars\n</answer> 4", "31", "4"),
        ("<answer>4</answer> no <answer>", None, "4"),
        (r"<answer>It is $\frac{1}{2}$.</answer>", "0.5", "2"),
        (r"<answer>2\sqrt{3}</answer>", r"\sqrt{12}", "2"),
        (r"<answer>Of 4, \boxed{31}</answer>", "31", "4"),
        ("<answer>30 + 1</answer>", None, "31"),
        ("#### +31", "31", "-31"),
        ("#### **$1,200**", "1200", "1"),
        ("#### $5 for 2 at $10", "5", "10"),
        ("#### 31. That is all.", "31", "3"),
        ("#### 1/2 of it", "0.5", "1"),
        (r"#### 2\sqrt{3}", r"\sqrt{12}", "2"),
        ("#### 30 + 1", None, "30"),
        ("#### 2. Finish\nThe answer is 31.", "31", "2"),
        ("#### 2) **Finish**\n\nSo there are 31.", "31", "2"),
        ("#### 2.1 Finish\nSo there are 31.", "31", "2.1"),
        ("#### 31\n#### 2. Check\nIt holds.", "31", "2"),
    ],
)
def test_math_pays_for_the_last_answer_only(completion, final, other):
    assert total("math", completion, other) == 0
    assert final is None or total("math", completion, final) == 1


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        (r"\boxed{0.00003}", 0.00003, 1),
        (r"\boxed{0.00003}", "3e-05", 1),
        (r"\boxed{3e-5}", 0.00003, 1),
        (r"\boxed{3 \times 10^{-5}}", 0.00003, 1),
        (r"\boxed{10^{-5}}", 0.00001, 1),
        (r"\boxed{0.0000001}", "0.0000003", 0),
        (r"\boxed{0.0000001}", "0", 0),
        ("It is 0", "0.0000003", 0),
        (r"\boxed{0.0000304}", "0.00003", 0),
        (r"\boxed{(1, 0.0000001)}", "(1, 0.0000003)", 0),
        (r"\boxed{3.2 \times 10^{-19}}", r"1.6 \times 10^{-19}", 0),
        (r"\boxed{16 \times 10^{-20}}", r"1.6 \times 10^{-19}", 1),
        (r"\boxed{0.333333}", r"\frac{1}{3}", 1),
        (r"\boxed{0.3}", 0.1 + 0.2, 1),
        (r"\boxed{10000000000000000000000}", 1e22, 1),
        (r"\boxed{1e999999999}", 3, 0),
        (r"\boxed{8}", ["8"], 1),
        (r"\boxed{8}", np.array([8]), 1),
        (r"\boxed{8/2}", 4.0, 0),
        (r"\boxed{true}", True, 1),
        (r"\boxed{false}", True, 0),
    ],
)
def test_math_compares_small_and_typed_answers(completion, answer, expected):
    assert total("math", completion, answer) == expected


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (True, ["true", "True"], ["1", "false"]),
        (np.bool_(False), ["false"], ["0", ""]),
        (4, ["4", " 4\n"], ["4.0", "04"]),
        (4.0, ["4", "4.0"], ["4.1", "four", "sNaN", ""]),
        (0.00003, ["0.00003", "3e-05"], ["0"]),
        (np.float32(0.1), ["0.1"], ["0.10000000149011612"]),
        (Decimal("4.50"), ["4.5", "4.50"], ["4"]),
        (["8"], ["8"], ["['8']"]),
        ("007", ["007"], ["7"]),
        ("True", ["True"], ["true"]),
    ],
)
def test_exact_takes_the_usual_spellings_of_a_typed_answer(answer, right, wrong):
    scores = [total("exact", text, answer) for text in right + wrong]
    assert scores == [1] * len(right) + [0] * len(wrong)


@pytest.mark.parametrize("reward", ["exact", "math"])
@pytest.mark.parametrize("gap", [None, math.nan, math.inf, pd.NA, " ", [], ["2", "3"], {"a": 1}])
def test_a_row_without_one_answer_is_refused(reward, gap):
    rows = [{"prompt": "p", "answer": 4}, {"prompt": "q", "answer": gap}]
    with pytest.raises(UsageError, match="Row 2 of data has the answer"):
        first_total(reward, "4", rows)


def test_a_gap_in_a_data_frame_is_refused_and_spoils_no_other_row():
    frame = pd.DataFrame({"prompt": ["p", "q"], "answer": [4, None]})
    with pytest.raises(UsageError, match="Row 2 of data has the answer"):
        first_total("exact", "4", frame)
    assert first_total("exact", "4", frame.dropna()) == 1


@pytest.mark.parametrize(
    ("reward", "replies", "expected"),
    [
        ("math", ("Help?", "I give up."), 0),
        ("regex:42", ("Help?", "I give up."), 0),
        ("math", (r"\boxed{41}", "Then 42."), 1),
        ("exact", ("Help?", "42"), 1),
        ("regex:^Help.$", ("Help?", "42"), 1),
    ],
)
def test_what_an_environment_wrote_is_not_paid_for(reward, replies, expected):
    text = "\nIt is \\boxed{42}.\n".join(replies)
    assert total(reward, text, "42", replies=replies, answers=replies) == expected


@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        ("We have 3 bags, so 9", 0),
        ("The answer is 9.\nNext, we", 0),
        ("#### 9", 0),
        ("#### 9.", 0),
        ("#### 9,", 0),
        ("#### 9 ", 0),
        ("<answer>9", 0),
        (r"\boxed{9", 0),
        (r"\boxed 9", 0),
        (r"\boxed{4}. No, the answer is 9", 0),
        ("\\boxed{4}. No:\n#### 9", 0),
        (r"\boxed{9}. No, it is \boxed{", 0),
        (r"\boxed{9}. No, the answer is 1", 0),
        (r"\boxed{9}", 1),
        (r"\boxed{9}. We check: 3 times 4", 1),
        ("\\boxed{9}\n#### 9", 1),
        (r"\boxed{4}. No, the answer is 9. And", 1),
        ("<answer>9</answer> and 4", 1),
        ("#### 9\n", 1),
        ("#### 9 apples and then 7", 1),
    ],
)
def test_a_reply_that_was_cut_off_needs_a_finished_mark(completion, expected):
    assert total("math", completion, "9", is_cut_off=True) == expected


def test_a_cut_reply_is_exact_only_where_the_answer_fills_the_limit():
    thought = {"replies": ("<think>a</think>9",)}
    assert total("exact", "9", "9", **thought) == 1
    assert total("exact", "9", "9", **thought, is_cut_off=True) == 0
    assert total("exact", "9", "9", is_cut_off=True) == 1
    assert [total("math", x, True, is_cut_off=True) for x in ("true", r"\boxed{true}")] == [0, 1]


@pytest.mark.parametrize(("stop", "expected"), [(None, 0), ("99", 1)])
def test_math_knows_whether_the_token_limit_ended_a_sample(stop, expected):
    tokenizer = tiny.tokenizer()
    logits = [30.0 * (token == tokenizer.convert_tokens_to_ids("9")) for token in range(29)]
    models = {"model": tiny.fixed_logits_model(logits), "tokenizer": tokenizer}
    rows = [{"prompt": "a", "answer": 99}]
    result = afterword.evaluate(**models, data=rows, reward="math", max_new_tokens=2, stop=stop)
    assert result["reward/mean"] == expected


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("9 (apples)", "9", "8"),
        ("9 (apples)", r"\boxed{9 (apples)}", r"\boxed{8 (apples)}"),
        ("9", "It is 9 (apples).", r"\boxed{9 (x)}"),
        ("1,200 (square feet)", "#### 1200", "#### 200"),
        ("2.5 (km/h)", "2.5", "25"),
        ("12 (cm^2)", "12", "2"),
        ("12 (cm2)", "12", "2"),
        ("7 (m)", "7", "1"),
        ("14 ($)", "$14", "4"),
        ("3/4 (cup)", "0.75", "3"),
        ("6 (t-shirts)", "6", "5"),
        ("5(dollars)", "5", "4"),
        ("3 (x+1)", r"\boxed{3x + 3}", "3"),
        ("3 (x)", r"\boxed{3x}", "3"),
        ("3 (xy)", r"\boxed{3xy}", "3"),
        ("3 (a - b)", r"\boxed{3a - 3b}", "3"),
        ("3 (m - g)", r"\boxed{3 (m - g)}", "3"),
        (r"2 (\sin x)", r"\boxed{2 \sin x}", "2"),
    ],
)
def test_a_unit_in_brackets_is_not_a_factor(answer, right, wrong):
    assert [total("math", text, answer) for text in (right, wrong)] == [1, 0]
