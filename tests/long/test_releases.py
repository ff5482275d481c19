"""The examples in each release's manual still run, on tiny models and for a few steps.

They are stored in tests/releases. None needs an upgrade step from CHANGELOG.md. One that comes to
need a step gets it here, as a replacement in its text, and the stored file stays as it is.
"""

import io
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import chats
import pytest
import small_runs
import tiny
import transformers
from test_processes import TORCHRUN

import afterword
from afterword.cli.main import build_parser

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests" / "releases"
TODAY = "".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")])
HUB_MODEL = re.compile(r"(?:distilbert|HuggingFaceTB|Qwen|meta-llama)/[\w.-]+")


class Block(NamedTuple):
    release: str
    page: str
    language: str
    code: str

    @property
    def kind(self):
        """The test that runs it, or None where it needs more than this package."""
        if self.page == "agents":
            return "agents"
        if "-m afterword" in self.code:
            return "torchrun"
        if self.language == "sh":
            return "commands" if re.search("^afterword ", self.code, re.MULTILINE) else None
        return "fixture" if "assert_conforms" in self.code else self.language

    @property
    def is_run_by_test_docs(self):
        return f"```{self.language}\n{self.code}```" in TODAY and "examples/" not in self.code


BLOCKS = [
    Block(file.stem, Path(section.partition("\n")[0]).stem, *found)
    for file in sorted(STORED.glob("*.md"))
    for section in file.read_text().split("\n## ")[1:]
    for found in re.findall(r"```(\w+)\n(.*?)```", section, re.DOTALL)
]


def codes(kind):
    return [block.code for block in BLOCKS if block.kind == kind]


def each(kind):
    """Give a test each block of this kind that today's manual no longer has."""
    blocks = [block for block in BLOCKS if block.kind == kind and not block.is_run_by_test_docs]
    names = [f"{block.release}-{block.page}" for block in blocks]
    return pytest.mark.parametrize("code", [block.code for block in blocks], ids=names)


def commands(code):
    return [shlex.split(line) for line in code.replace("\\\n", " ").splitlines()]


def with_flags(words, **flags):
    """The command with these flags, in place of its own."""
    words = list(words)
    for name, value in flags.items():
        flag = "--" + name.replace("_", "-")
        if flag in words:
            words[words.index(flag) + 1] = str(value)
        else:
            words += [flag, str(value)]
    return words


def shortened(words, model):
    words = [HUB_MODEL.sub(model, word) for word in words]
    if "--config" in words:
        words = with_flags(words, model=model)
    if {"ilql", "sft", "dpo", "reward_model", "--rollouts", "--resume"} & {*words}:
        return with_flags(words, steps=3)
    if words[0] in ("train", "collect"):
        return with_flags(words, steps=3, max_new_tokens=4)
    if words[0] in ("eval", "generate", "chat"):
        return with_flags(words, max_new_tokens=4)
    return words


def write_rows(name, rows):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("\n".join(map(json.dumps, rows)))


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    """The usual tiny model has neither the letters nor the room for a tool's schema."""
    folder, tokenizer = tmp_path_factory.mktemp("model"), chats.tokenizer("smollm2", "<|im_end|>")
    for part in (tokenizer, chats.model(tokenizer)):
        part.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def earlier_run(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("earlier")
    write_rows(folder / "prompts.jsonl", [{"prompt": prompt} for prompt in tiny.PROMPTS])
    settings = {"data": folder / "prompts.jsonl", "reward": "regex:a", "checkpoint_every": 2}
    return tiny.train(folder / "run", model=model_folder, **settings).folder


@pytest.fixture(autouse=True)
def readers_files(cli, monkeypatch):
    """The files that the manuals suppose a reader to have."""
    write_rows("questions.jsonl", [{"question": prompt, "answer": "1"} for prompt in tiny.PROMPTS])
    write_rows("scored.jsonl", small_runs.SCORED)
    write_rows("pairs.jsonl", small_runs.PAIRS)
    write_rows("held_out_pairs.jsonl", small_runs.PAIRS[:2])
    write_rows("episodes.jsonl", tiny.EPISODES)
    write_rows("test.jsonl", tiny.EPISODES)
    Path("reward.py").write_text("from tiny import noise as score")
    shutil.copytree(STORED / "examples", "examples")
    monkeypatch.setattr("sys.stdin", io.StringIO("hello\n"))


def test_only_blocks_that_need_make_or_vllm_are_left_out():
    kinds = {"python", "commands", "toml", "fixture", "console", "torchrun", "agents", None}
    assert {block.kind for block in BLOCKS} == kinds
    assert all(re.search("make demo|vllm serve", code) for code in codes(None))


@each("python")
def test_snippets(code, model_folder, chat_model):
    exec(HUB_MODEL.sub(chat_model if "tools=" in code else model_folder, code), {})


@each("commands")
def test_commands(code, cli, model_folder, earlier_run, stand_in):
    if "--server " in code:
        code = re.sub(r"--server \S+", f"--server {stand_in(model=model_folder).url}", code)
    for run in ("runs/first", "runs/second"):
        if run in code and not re.search(f"--out {run}(?! --resume)", code):
            shutil.copytree(earlier_run, run)
    for program, *words in commands(code):
        if program == "source":  # installing is not a test's to do
            continue
        if program == "python":
            subprocess.run([sys.executable, *words], check=True)
        elif words[0] == "demo":  # these download models, and take minutes
            build_parser().parse_args(words)
        else:
            status, _, err = cli(*shortened(words, model_folder))
            assert status == 0, err


@each("toml")
def test_configs(code, train):
    Path("run.toml").write_text(code)
    data = dict.fromkeys(["data", "eval_data"], tiny.EPISODES)
    assert train(config="run.toml", **data, steps=6).metrics["stage"] == 2


def test_the_conformance_fixture(assert_conforms):
    (code,) = codes("fixture")
    names = {"my_loss": afterword.loss_function("grpo", kl_coef=0.01)}
    exec(code, names)
    names["test_my_loss"](assert_conforms)


def test_check_prints_what_was_shown(cli):
    (code,) = codes("console")
    command, _, shown = code.partition("\n")
    Path("mine.py").write_text(
        "def loss(logprobs, old_logprobs, advantages, response_mask):\n"
        "    ratio = (logprobs - old_logprobs).exp()\n"
        "    terms = (ratio * advantages).minimum(ratio.clamp(0.8, 1.28) * advantages)\n"
        "    return -((terms * response_mask).sum(1) / response_mask.sum(1)).mean()\n"
    )
    assert cli(*command.removeprefix("$ afterword").split())[:2] == (1, shown)


def test_commands_under_torchrun(model_folder, stand_in):
    """Two processes on this machine stand for many. They are started once, for all commands."""
    Path("run.toml").write_text('data = "prompts.jsonl"\nreward = "regex:a"\nprompts_per_step = 2')
    text = "".join(codes("torchrun")).replace("\\\n", " ")
    text = re.sub(r"--server \S+", f"--server {stand_in(model=model_folder).url}", text)
    short = {"model": model_folder, "steps": 2, "max_new_tokens": 3, "device": "cpu"}
    runs = [
        with_flags(shlex.split(line), out=f"runs/{number}", **short)
        for number, line in enumerate(re.findall("-m afterword (.*)", text))
    ]
    Path("all.py").write_text(
        "import torch.distributed as dist\n"
        "from afterword.cli.main import main\n"
        "dist.init_process_group('gloo')\n"
        f"for words in {runs}:\n"
        "    assert main(words) == 0, words\n"
        "dist.destroy_process_group()\n"
    )
    subprocess.run([*TORCHRUN, "all.py"], check=True, timeout=300)
    assert [len(tiny.lines(file)) for file in Path("runs").glob("*/metrics.jsonl")] == [2] * 5


def test_an_agents_program_is_evaluated_trained_and_served(cli, tool_model_folder, monkeypatch):
    """The SDK fails on a reply that is cut off, so the model is one that has learnt to stop."""
    sampling = {"max_new_tokens": 60, "temperature": 0.2}
    program, evaluating, training, serving = codes("agents")[:4]
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    Path("my_agent.py").write_text(program)
    for name in ("train.jsonl", "test.jsonl"):
        write_rows(name, [{"question": "What is 37 times 41?", "answer": ""}])  # in any reply

    ((_, *words),) = commands(evaluating)
    status, out, err = cli(*with_flags(words, model=tool_model_folder, **sampling))
    assert status == 0 and json.loads(out)["reward/mean"] == 1, err
    ((_, *words),) = commands(training)
    brief = {"steps": 1, "prompts_per_step": 1, "group_size": 2, "lr": 1e-6}
    status, _, err = cli(*with_flags(words, model=tool_model_folder, **sampling, **brief))
    assert status == 0 and tiny.lines("runs/clerk/metrics.jsonl")[0]["reward/mean"] == 1, err

    command, _, client = serving.partition("\n")
    build_parser().parse_args(command.split()[1:])  # test_serve_command.py starts the command
    with afterword.load("runs/clerk").serve(**sampling) as url:
        client = client.replace("http://127.0.0.1:8000/v1", url)
        assert subprocess.check_output(client, shell=True, text=True, timeout=120) == "1.0\n"


def test_an_agents_function_is_trained_and_served(model_folder):
    exec(HUB_MODEL.sub(model_folder, "".join(codes("agents")[4:])), {})
    assert [step["reward/unscored"] for step in tiny.lines("runs/colours/metrics.jsonl")] == [0, 0]


def test_the_reasoning_gym_config(cli, model_folder):
    """Its task.py calls only reasoning-gym, which is no dependency, so a like reward stands in."""
    Path("examples/reasoning_gym/task.py").write_text(
        "def score(completions, index):\n"
        "    return [len(reply[-1]['content']) + i for reply, i in zip(completions, index)]\n"
    )
    for name in ("train", "test"):
        rows = [{"prompt": prompt, "index": index} for index, prompt in enumerate(tiny.PROMPTS)]
        write_rows(f"runs/gym-data/{name}.jsonl", rows)
    words = ["train", "--config", "examples/reasoning_gym/run.toml", "--out", "runs/gym"]
    status, _, err = cli(*shortened(words, model_folder))
    assert status == 0, err


def test_the_reviews_recipe(model_folder, capsys):
    reviews = [(r, f"{n % 3} {text} {n} c") for n in range(20) for r, text in enumerate("bea", -1)]
    lines = [f"{n}\t{2 * rating}\t{text}\n" for n, (rating, text) in enumerate(reviews)]
    Path("ratings.txt").write_text("".join(lines))
    rater = transformers.AutoModelForSequenceClassification.from_pretrained(model_folder)
    for part in (rater, tiny.tokenizer()):
        part.save_pretrained("rater")
    flags = {"model": model_folder, "classifier": "rater", "steps": 2, "held_out": 3}
    runpy.run_path("examples/reviews/recipe.py")["main"](with_flags(["ratings.txt"], **flags))
    assert "On 6 new prompts" in capsys.readouterr().out
