"""`afterword demo agent`, and its task."""

import random
from collections import Counter

import chats

from afterword.demos import agent as demo
from afterword.demos.word_problems import demonstrations, problems


def test_the_demo_ends_with_before_and_after(cli, monkeypatch):
    tokenizer = chats.tokenizer("smollm2", "<|im_end|>")
    for part in (tokenizer, chats.model(tokenizer)):
        part.save_pretrained("model")
    monkeypatch.setattr(demo, "MODEL", "model")
    monkeypatch.setattr(demo, "HELD_OUT", 2)
    monkeypatch.setitem(demo.ROLLOUTS, "max_new_tokens", 2)
    monkeypatch.setitem(demo.WARM_START, "steps", 1)
    monkeypatch.setattr(demo, "RL", {"steps": 1, "prompts_per_step": 1, "group_size": 2})
    status, out, err = cli("demo", "agent")
    assert status == 0 and "Solved" in out and "(wrong)" in out and "Lost" not in err


def test_held_out_problems_are_new_and_the_warm_start_gives_no_hint():
    seen, new = (problems(random.Random(0), 400, held_out) for held_out in (False, True))
    assert not {row["prompt"] for row in seen} & {row["prompt"] for row in new}
    for row in seen[:4]:
        calls = [chat["messages"][1]["tool_calls"][0] for chat in demonstrations([row])]
        signs = Counter(call["arguments"]["expression"].split()[1] for call in calls)
        assert signs == Counter("+-*/")
