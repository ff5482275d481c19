"""`environment_factory`, against TRL's own handling of it."""

import json
import sqlite3
import time
import tomllib
from contextlib import nullcontext
from types import SimpleNamespace

import chats
import pytest
import torch
from chats import user

from afterword import UsageError
from afterword.chat.codec import Codec
from afterword.chat.thinking import Thinking
from afterword.data.prompts import with_prompts
from afterword.data.table import read_table
from afterword.inference.settings import EvalSettings
from afterword.rewards.scorer import Rewards
from afterword.rollouts.mixture import Mixture, Pick
from afterword.rollouts.prompts import encode_task
from afterword.rollouts.task import Task, way_of
from afterword.sampling.interface import SamplingParams
from afterword.trajectory import Trajectory

END = "<|im_end|>"


class Counter:
    made = 0

    def __init__(self):
        Counter.made += 1
        self.database = sqlite3.connect(":memory:")  # which only its own thread may use

    def reset(self, target, **columns):
        self.count, self.target, self.columns = 0, target, sorted(columns)
        return f" Reach {target}."

    def add(self, step: int) -> dict:
        """Add to the counter.

        Args:
            step: How much.
        """
        if step < 0:
            raise ValueError("it only goes up")
        time.sleep(30 * (step == 99))
        (self.count,) = self.database.execute("select ? + ?", (self.count, step)).fetchone()
        return {"count": self.count}

    async def read(self) -> int:
        """Read the counter."""
        return self.count

    def get_reward(self):
        return self.count / self.target

    def _hidden(self):
        pass


class Quiet:
    def reset(self, **_):
        self.count, self.columns = 7, []


def moon() -> str:
    """The moon."""
    return "full"


def written(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


SCRIPT = [written("add", step=3), written("add", step=-1), written("read"), "Done."]


def played(script=SCRIPT, steps=1, **given):
    """Play and score two episodes of each row, with a sampler that says the script's lines."""
    settings = EvalSettings.parse({"model": "-"} | given)
    codec = Codec(chats.tokenizer("qwen3", END), None)

    def sample(requests, _):
        turns = [codec.decode(x.prompt_ids).count("<|im_start|>assistant") - 1 for x in requests]
        texts = [script[turn] for turn in turns]
        return [
            Trajectory(prompt_ids=x.prompt_ids, response_ids=ids, completion=text)
            for x, text, ids in zip(
                requests, texts, codec.encode([x + END for x in texts]), strict=True
            )
        ]

    sampler = SimpleNamespace(sample=sample, serving=nullcontext, busy_seconds=0)
    table = with_prompts(read_table(settings.inputs.data), settings.inputs, True)
    scorer = Rewards(settings.rewards, torch.device("cpu"), False, True).scorer(table)
    prompts, way = encode_task(table, codec, settings), way_of(settings, table, codec)
    thinking = Thinking(codec.tokenizer)
    task = Task(table, prompts, way, sampler, SamplingParams(8), 2, thinking, scorer)
    mixture, picks = Mixture([task]), [Pick(0, prompt) for prompt in prompts]
    return [x for step in range(steps) for x in mixture.score(mixture.sample(picks, (step,)))]


def played_by_trl(folder, rows, reward, **given):
    import datasets
    import trl

    tokenizer, size = chats.tokenizer("qwen3", END), 2 * len(rows)
    config = trl.GRPOConfig(
        folder,
        num_generations=2,
        per_device_train_batch_size=size,
        max_completion_length=999,
        use_cpu=True,
        bf16=False,
        report_to="none",
    )
    data = datasets.Dataset.from_list(rows)
    model = chats.model(tokenizer)
    trainer = trl.GRPOTrainer(model, reward, config, data, processing_class=tokenizer, **given)
    lines = iter(SCRIPT)

    def generate(prompt_ids, *_, **__):
        ids = tokenizer.encode(next(lines) + END)
        return [list(ids) for _ in prompt_ids], None, None

    trainer._generate_single_turn = generate
    trainer.model.train()
    batch = trainer._generate_and_score_completions([dict(x) for x in rows for _ in range(2)])
    ids = torch.cat([batch["prompt_ids"], batch["completion_ids"]], 1)
    mask = torch.cat([batch["prompt_mask"], batch["completion_mask"]], 1).bool()
    texts = [tokenizer.decode(row[kept]) for row, kept in zip(ids, mask, strict=True)]
    return texts, {name: list(values) for name, values in trainer._logs["rewards"].items()}


@pytest.mark.parametrize("has_prompts", [True, False])
def test_prompts_results_and_rewards_are_trls(has_prompts, tmp_path, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    rows = [{"environment": "count", "target": target, "tag": "x"} for target in (4, 6)]
    rows = [{"prompt": [user("Count.")]} | row for row in rows] if has_prompts else rows
    given = {"environment_factory": {"count": Counter}, "tools": [moon]}
    seen = []

    def doubled(prompts, completions, environments, **_):
        results = [[x["content"] for x in each if x["role"] == "tool"] for each in completions]
        seen.append((prompts, results, [x.columns for x in environments]))
        return [2.0 * x.target for x in environments]

    texts, rewards = played_by_trl(tmp_path, rows, doubled, **given)
    ours = played(data=rows, reward=doubled, **given)
    tokenizer = chats.tokenizer("qwen3", END)
    assert [tokenizer.decode(x.prompt_ids + x.response_ids) for x in ours] == texts
    assert seen[0] == seen[1]
    assert seen[0][1][0] == ["{'count': 3}", "{'error': 'it only goes up'}", "3"]
    assert {name: [x.reward_parts[name] for x in ours] for name in rewards} == rewards
    assert [x.reward for x in ours] == [8.75, 8.75, 12.5, 12.5]


def test_each_row_gets_its_own_environment_and_instances_are_used_again():
    rows = [{"prompt": "Go.", "environment": name, "target": 3} for name in ("count", "quiet")]
    factories, made = {"count": Counter, "quiet": Quiet}, Counter.made
    found = played(
        [written("add", step=3), "Done."],
        steps=3,
        data=rows,
        chat=True,
        environment_factory=factories,
        reward=lambda environments: [x.count for x in environments],
    )
    assert [x.reward for x in found] == [4, 4, 7, 7] * 3
    assert [len(x.tools) for x in found[:4]] == [2, 2, 0, 0]
    assert Counter.made == made + 2 and not any(x.environment for x in found)


def test_an_instance_whose_method_timed_out_is_not_used_again():
    made, script = Counter.made, [written("add", step=99), "Done."]
    found = played(script, 2, data=[{"target": 1}], environment_factory=Counter, env_timeout=0.1)
    assert found[0].messages[1]["content"] == "{'error': 'the tool timed out.'}"
    assert Counter.made == made + 4


def test_an_environment_may_make_its_own_tasks():
    class Own(Counter):
        def reset(self):
            return super().reset(6)

    found = played(data=[{}] * 2, environment_factory=Own, chat=True, system_prompt="Be brief.")
    assert [x["content"] for x in found[0].prompt] == ["Be brief.", " Reach 6."]
    assert [x.reward for x in found] == [0.5] * 4


def test_a_failed_reset_or_reward_costs_only_its_episode():
    class Picky(Counter):
        def reset(self, target):
            return super().reset(target) if target < 5 else 5

    found = played(data=[{"target": x} for x in (3, 0, 5)], environment_factory=Picky)[::2]
    assert [x.reward for x in found] == [1, None, None]
    assert "ZeroDivisionError" in found[1].notes["failure"]
    assert "reset must return text" in found[2].notes["failure"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"environment_factory": dict}, "needs a method `reset`"),
        ({"environment_factory": Quiet}, "reward is missing"),
        ({"environment_factory": {"a": Counter}}, "Row 1 .* must be one of: a"),
        ({"data": [{"goal": 1}]}, "needs the argument 'target'"),
        ({"env": Quiet}, "env would be ignored"),
        ({"reward": "math", "reward_workers": 1}, "reward_workers would be ignored"),
    ],
)
def test_mistakes_are_refused(given, message):
    with pytest.raises(UsageError, match=message):
        played(**{"data": [{"target": 1}], "environment_factory": Counter} | given)


@pytest.mark.parametrize("more", [{}, {"max_lag": 1}])
def test_a_run_trains_and_stores_its_factories(more, train, tmp_path):
    file = tmp_path / "game.py"
    file.write_text(
        "class Game:\n    def reset(self, **_): return 'ab'\n    def get_reward(self): return 1"
    )

    def length(environments, completion_ids):
        assert len({*map(id, environments)}) == 12
        return list(map(len, completion_ids))

    factories, rows = {"game": f"{file}:Game"}, [{"environment": "game"}] * 3
    run = train(environment_factory=factories, data=rows, eval_data=rows * 4, reward=length, **more)
    assert run.metrics["rewards/Game"] == 1 and run.metrics["grad_norm"] > 0
    stored = tomllib.loads((run.folder / "config.toml").read_text())
    assert stored["environment_factory"] == factories
