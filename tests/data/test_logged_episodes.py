"""Offline training on the episodes in a run's own samples.jsonl, and on rows that are cut."""

import json

import chats
import pytest
import tiny
from chats import call, reply, result, user

import afterword

OFFLINE = {"reward": None, "group_size": None, "max_new_tokens": None, "steps": 1}
LINE = {"reward": 1, "finish": "eos"}


class Game:
    """Its second observation replaces the context."""

    def reset(self):
        self.turn = 0

    def step(self, action):
        self.turn += 1
        return "hh", 1, self.turn == 4, "gg" if self.turn == 2 else None


@pytest.mark.parametrize("chat", [False, True])
def test_only_the_actions_of_an_environments_log_are_trained(train, chat):
    sizes = {"steps": 1, "prompts_per_step": 1, "group_size": 2, "max_new_tokens": 2}
    played = train(env=Game, reward=None, chat=chat, **sizes)
    log = played.folder / "samples.jsonl"
    run = train(algorithm="sft", data=log, shuffle=False, **OFFLINE)
    line = tiny.lines(log)[0]
    trained = chats.trained(run.watch.batches[0][0].rows, run.tokenizer)
    actions = [x["content"] for x in line["messages"] if x["role"] == "assistant"]
    assert len(actions) == len(trained) == 4
    for action, (_, text) in zip(actions, trained, strict=True):
        assert text.replace("<eos>", "") == action
    assert "hh" in trained[1][0] and trained[2][0] == "gg" and "hh" in trained[3][0]


@pytest.mark.parametrize(("finish", "ending"), [("eos", "<|im_end|>"), ("length", "")])
def test_every_reply_of_a_tools_log_is_trained(tmp_path, finish, ending):
    turns = [call({"port": "Hull"}), result("High at noon"), reply("Noon")]
    notes = {"turns": 2, "forks": 0}
    line = LINE | {"prompt": [user("a"), reply("b"), user("When?")], "completion": "Noon"}
    line |= {"messages": turns, "notes": notes, "finish": finish}
    failed = LINE | {"prompt": "{}", "completion": "", "notes": {"turns": 0}}
    (first, last), *_ = chats.supervised(tmp_path, [failed, line], chats.tokenizer("qwen2_5"))
    assert first[0].endswith("When?<|im_end|>\n<|im_start|>assistant\n")
    assert json.dumps({"port": "Hull"}) in first[1] and "High at noon" not in first[1]
    assert "High at noon" in last[0] and last[1] == "Noon" + ending


def test_no_score_falls_on_a_reply_that_lost_its_end(train):
    samples = [("ab", "cccccd"), ("ab", "ccccce")]
    rows = [{"prompt": x, "completion": y, "reward": n} for n, (x, y) in enumerate(samples)]

    def endings(**settings):
        run = train(algorithm="ilql", data=rows, max_length=6, **OFFLINE, **settings)
        return {run.tokenizer.decode(x.action_ids[-2:]) for x in run.watch.batches[0]}

    assert endings() == {"d<eos>", "e<eos>"}
    assert endings(truncate="right") == {"cc"}
    made = afterword.make_experience(samples, [0, 1], tiny.tokenizer(), max_length=6)
    assert made[0].actions != made[1].actions
