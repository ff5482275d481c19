"""Reading preference pairs, and what a file of another kind is told."""

import json
import re
from pathlib import Path

import pytest
import tiny
from chats import reply, user
from hypothesis import given
from hypothesis import strategies as st

from afterword import UsageError
from afterword.data.pairs import LeftOut, read_pairs
from afterword.data.table import Table
from afterword.settings.data import DataSettings, PairColumns

PAIR = {"prompt": "a", "chosen": "b", "rejected": "c"}
SIDES = {"chosen": "b", "rejected": "c"}
WHOLE_SIDES = {"chosen": [user("a"), reply("b")], "rejected": [user("a"), reply("c")]}
CHAT = [[user("a")], [reply("b")], [reply("c")]]
TOOL = {"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}


@pytest.fixture
def preview(cli):
    def run(rows, *flags):
        Path("pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
        status, out, err = cli("data", "pairs.jsonl", *flags)
        return status, [json.loads(line) for line in out.splitlines()], " ".join(err.split())

    return run


@pytest.mark.parametrize(
    ("row", "flags", "expected"),
    [
        (PAIR | {"margin": "0.5"}, [], PAIR | {"margin": 0.5}),
        (PAIR, ["--chat"], [[user("a")], [reply("b")], [reply("c")]]),
        (PAIR | {"prompt": [user("a")]}, [], [[user("a")], [reply("b")], [reply("c")]]),
        ({"chosen": "It is great", "rejected": "It is grim"}, [], ["It is", " great", " grim"]),
        ({"chosen": "Q: a\nYes", "rejected": "Q: a\nYet"}, [], ["Q: a\n", "Yes", "Yet"]),
        ({"chosen": "这部电影很好", "rejected": "这部电影很差"}, [], ["这部电影很", "好", "差"]),
        ({"chosen": "Fine", "rejected": "Bad"}, [], ["", "Fine", "Bad"]),
        (
            {"chosen": [user("a"), reply("b")], "rejected": [user("a"), reply("c")]},
            [],
            [[user("a")], [reply("b")], [reply("c")]],
        ),
        (  # as UltraFeedback has it: the prompt, and then again on each side
            PAIR | {"chosen": [user("a"), reply("b")], "rejected": [user("a"), reply("c")]},
            [],
            [[user("a")], [reply("b")], [reply("c")]],
        ),
        (
            PAIR | {"prompt": [user("a"), reply("So")]},
            [],
            [[user("a"), reply("So", weight=0)], "b", "c"],
        ),
        (SIDES | {"question": "a"}, [], PAIR),
        (SIDES | {"question": "a", "context": "d", "input": ""}, [], PAIR | {"prompt": "a\n\nd"}),
        (
            SIDES | {"system": "s", "question": "a"},
            ["--chat"],
            [[{"role": "system", "content": "s"}, user("a")], *CHAT[1:]],
        ),
        (SIDES | {"conversations": [{"from": "human", "value": "a"}]}, [], CHAT),
        (SIDES | {"messages": [user("a")]}, [], CHAT),
        (SIDES | {"messages": [user("a"), reply("b")]}, [], CHAT),
        (WHOLE_SIDES | {"messages": [user("a"), reply("b")]}, [], CHAT),
        (WHOLE_SIDES | {"question": "a"}, [], CHAT),
        (
            WHOLE_SIDES | {"messages": [user("d"), reply("e")]},
            [],
            [[user("d"), reply("e", weight=0), user("a")], *CHAT[1:]],
        ),
        (
            {"question": "Why?", "chosen": "Q: Why? So", "rejected": "Q: Why? No"},
            [],
            ["Q: Why?", " So", " No"],
        ),
        (PAIR | {"chosen": {"from": "gpt", "value": "b"}, "rejected": reply("c")}, [], CHAT),
        (PAIR | {"chosen": json.dumps(reply("b")), "rejected": repr(reply("c"))}, [], CHAT),
        (
            PAIR
            | {"chosen": [reply([{"type": "text", "value": "b"}])]}
            | {"rejected": [reply([{"type": "text", "content": "c"}])]},
            [],
            CHAT,
        ),
        (
            {
                "input": {"messages": [user("a")], "tools": [TOOL], "parallel_tool_calls": True},
                "preferred_output": [reply("b")],
                "non_preferred_output": [reply("c")],
            },
            [],
            dict(zip(PAIR, CHAT, strict=True)) | {"tools": [TOOL]},
        ),
        (
            {"chosen": "Capital of Peru? Lima", "rejected": "Capital of Peru? Lima, or Quito"},
            [],
            ["Capital of Peru?", " Lima", " Lima, or Quito"],
        ),
        ({"chosen": "很好", "rejected": "很好吗"}, [], ["很好", "", "吗"]),
    ],
)
def test_the_forms_of_a_pair(preview, row, flags, expected):
    if isinstance(expected, list):
        expected = dict(zip(PAIR, expected, strict=True))
    assert preview([row], *flags) == (0, [expected], "")


@given(*[st.text("ab \n", max_size=8)] * 3)
def test_a_common_beginning_loses_no_text(start, first, second):
    row = {"chosen": start + first + "x", "rejected": start + second + "y"}
    table = Table("pairs", [row])
    (pair,) = read_pairs(table, DataSettings(), PairColumns(), LeftOut(table), with_margins=False)
    assert pair.chosen.content[0] == pair.rejected.content[0]
    assert ["".join(side.content) for side in (pair.chosen, pair.rejected)] == [*row.values()]
    assert len(pair.chosen.content[0]) >= start.rfind(" ")


def test_bad_pairs_are_counted_and_named(preview):
    empties = ["", " \n", None, [], [reply(" ")]]
    rows = [PAIR, PAIR | {"chosen": "c"}, *(PAIR | {"chosen": x} for x in empties)]
    rows[-1]["rejected"] = [reply("c")]
    status, shown, err = preview(rows)
    assert (status, shown) == (0, [PAIR]) and "Left out 6 of the 7 pairs" in err
    assert (
        "1 where the sides are equal (row 2); 5 where a side is empty (rows 3, 4, 5, 6, 7)" in err
    )
    status, _, err = preview([{"chosen": "Q: a A: ", "rejected": "Q: a A: b"}])
    assert status == 2 and "no pair to learn from. It has 1 where a side is empty (row 1)" in err


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (PAIR | {"chosen": [1, 2]}, "Row 1 of pairs.jsonl: 'chosen' must be text or messages"),
        (PAIR | {"chosen": [reply("b")]}, "text on one side and messages on the other"),
        (PAIR | {"margin": "wide"}, "Row 1 of pairs.jsonl: 'margin' is 'wide'"),
        (PAIR | {"prompt": ""}, "Row 1 of pairs.jsonl: 'prompt' is empty"),
    ],
)
def test_a_malformed_pair_is_refused(preview, row, message):
    status, _, err = preview([row])
    assert status == 2 and message in err


def test_a_question_is_the_prompt_of_a_single_reply_too(preview):
    expected = (0, [{"prompt": "a", "completion": "b"}], "")
    assert preview([{"question": "a", "response": "b"}]) == expected
    assert preview([{"question": "a", "answer": "b"}], "--text-column", "answer") == expected


def test_a_question_that_only_one_pair_repeats_is_still_the_prompt(preview):
    rows = [{"question": "Hi", "chosen": "Hi you", "rejected": "Hi all"}, SIDES | {"question": "a"}]
    assert [pair["prompt"] for pair in preview(rows)[1]] == ["Hi", "a"]


OFFLINE = {"reward": None, "group_size": None, "max_new_tokens": None}
SCORED = {"prompt": "a", "completion": "b", "reward": 1}


@pytest.mark.parametrize(
    ("settings", "row", "suited"),
    [
        ({"algorithm": "dpo", **OFFLINE}, SCORED, "ilql"),
        ({"algorithm": "dpo", **OFFLINE}, {"messages": [user("a"), reply("b")]}, "sft"),
        ({"algorithm": "reward_model", **OFFLINE}, {"prompt": "a"}, "dapo with a --reward"),
        ({"algorithm": "ilql", **OFFLINE}, {"text": "a"}, "sft"),
        ({"algorithm": "sft", **OFFLINE}, {"prompt": "a"}, "dapo with a --reward"),
        ({"algorithm": "grpo"}, {"chosen": "ab", "rejected": "ac"}, "dpo"),
        ({"algorithm": "klpo"}, {"text": "ab", "label": 1}, "ilql"),
    ],
)
def test_a_file_of_another_kind_is_refused_with_its_method(train, settings, row, suited):
    with pytest.raises(UsageError, match=re.escape(f"the method for that is --algorithm {suited}")):
        train(data=[row], **settings)


def test_a_side_that_stops_early_is_trained_through_its_end(train):
    run = train(algorithm="dpo", data=[{"chosen": "ab", "rejected": "abc"}], steps=1, **OFFLINE)
    chosen, rejected = (run.tokenizer.decode(x.action_ids) for x in run.watch.batches[0][:2])
    assert (chosen, rejected) == ("<eos>", "c<eos>")


def test_sft_does_not_clone_the_rejected_side(train):
    run = train(algorithm="sft", data=[PAIR], steps=1, **OFFLINE)
    assert {run.tokenizer.decode(x.action_ids) for x in run.watch.batches[0]} == {"b<eos>"}


@pytest.mark.parametrize(
    "settings", [{"algorithm": "sft", **OFFLINE}, {"algorithm": "ilql", **OFFLINE}, {}]
)
def test_pairs_still_train_other_methods_with_a_warning(tmp_path, capsys, settings):
    tiny.train(tmp_path, data=[PAIR], steps=1, **settings)
    assert "--algorithm dpo or --algorithm reward_model" in " ".join(
        capsys.readouterr().err.split()
    )
