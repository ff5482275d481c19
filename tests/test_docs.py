"""The manual's snippets and commands run, and its links lead somewhere."""

import inspect
import io
import json
import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import chats
import pytest
import small_runs
import tiny

import afterword
from afterword.cli.main import build_parser

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS.rglob("*.md"))]


def blocks(language):
    """Each block of a language. A tutorial's build on each other, so they count as one."""
    found = []
    for page in PAGES:
        codes = re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)
        if codes and page.parent.name == "tutorial":
            codes = ["".join(codes)]
        found += [pytest.param(code, id=page.stem) for code in codes]
    return found


@pytest.mark.parametrize("code", blocks("python"))
def test_snippets_run(code, model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if "tools=" in code or "environment_factory=" in code:
        # the usual tiny model has neither the letters nor the room for a schema
        tokenizer = chats.tokenizer("smollm2", "<|im_end|>")
        for part in (tokenizer, chats.model(tokenizer)):
            part.save_pretrained("chat-model")
        code = code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "chat-model")
    exec(code.replace("distilbert/distilgpt2", model_folder), {})


FILES = {
    "questions.jsonl": [{"question": prompt, "answer": "1"} for prompt in tiny.PROMPTS],
    "scored.jsonl": small_runs.SCORED,
    "pairs.jsonl": small_runs.PAIRS,
    "held_out_pairs.jsonl": small_runs.PAIRS[:2],
    "episodes.jsonl": tiny.EPISODES,
    "test.jsonl": tiny.EPISODES,
}
SHORT = ["--steps", 3, "--max-new-tokens", 4]


def commands(code):
    lines = code.replace("\\\n", " ").splitlines()
    return [shlex.split(line.removeprefix("$ ")) for line in lines if line.strip()]


def with_flags(words, flags):
    """The command with these flags and values, in place of its own."""
    places = [place for place, word in enumerate(words) if word in flags[::2]]
    return [x for place, x in enumerate(words) if not {place, place - 1} & {*places}] + flags


def shortened(words, model):
    """The command on a tiny model, and briefly."""
    words = [model if re.match("distilbert/|HuggingFaceTB/", word) else word for word in words]
    if {"ilql", "sft", "dpo", "reward_model", "--rollouts", "--resume"} & {*words}:
        return with_flags(words, SHORT[:2])
    if words[0] in ("train", "collect"):
        return with_flags(words, [*SHORT, "--model", model])
    return with_flags(words, SHORT[2:] * (words[0] in ("eval", "generate", "chat")))


@pytest.mark.parametrize("code", [b for b in blocks("sh") if "\nafterword " in "\n" + b.values[0]])
def test_commands_run(code, cli, model_folder, monkeypatch, stand_in):
    if "--server " in code:
        code = re.sub(r"--server \S+", f"--server {stand_in(model=model_folder).url}", code)
    for name, rows in FILES.items():
        Path(name).write_text("\n".join(map(json.dumps, rows)))
    Path("reward.py").write_text("from tiny import noise as score")
    Path("examples").symlink_to(ROOT / "examples")
    monkeypatch.setattr("sys.stdin", io.StringIO("hello\n"))
    made, named = (set(re.findall(x + "(runs/(?:first|second))", code)) for x in ("--out ", ""))
    for run in named if "--model" not in code else named - made:
        options = {"data": "prompts.jsonl", "reward": "regex:a", "checkpoint_every": 2}
        tiny.train(run, model=model_folder, **options)
    for program, *words in commands(code):
        if program == "python":
            subprocess.run([sys.executable, *words], check=True)
            for held_out in Path("runs").glob("*/test.jsonl"):  # a few rows show that it works
                held_out.write_text("\n".join(held_out.read_text().splitlines()[:4]))
        elif words[0] == "demo":  # these take minutes
            build_parser().parse_args(words)
        else:
            status, _, err = cli(*shortened(words, model_folder))
            assert status == 0, err


def test_the_commands_that_cannot_run_here_parse():
    lines = [x for block in blocks("console") for x in commands(block.values[0])]
    own = [words for program, *words in lines if program == "afterword"]
    assert own
    parser = build_parser()
    for words in own:
        parser.parse_args(words)


@pytest.mark.parametrize("code", blocks("toml"))
def test_configs_run(code, train, tmp_path, monkeypatch):
    (tmp_path / "run.toml").write_text(code)
    if "[[tasks]]" in code:
        monkeypatch.chdir(tmp_path)
        for name in re.findall(r"\w+\.jsonl", code):
            Path(name).write_text(json.dumps({"prompt": "ab", "answer": "1"}))
        Path("reward.py").write_text("from tiny import noise as score")
        run = train(config="run.toml", data=None, reward=None, steps=1, prompts_per_step=4)
        assert run.metrics["tasks/sums/share"] == 0.75
        return
    data = dict.fromkeys(["data", "eval_data"], tiny.EPISODES)
    assert train(config=tmp_path / "run.toml", **data, steps=6).metrics["stage"] == 2


def test_the_settings_page_is_current():
    maker = runpy.run_path(str(DOCS / "make_settings.py"))
    assert maker["PAGE"].read_text() == maker["page"]()


def written(name, function):
    """A signature as the manual writes it: with no types, and no `self`."""
    parameters = inspect.signature(function).parameters.values()
    bare = [x.replace(annotation=x.empty) for x in parameters if x.name != "self"]
    return f"`{name}{inspect.Signature(bare)}`"


@pytest.mark.parametrize("module", ["", "objectives", "diagnostics", "conformance", "klpo"])
def test_the_reference_has_every_public_name_and_signature(module):
    page = (DOCS / "reference" / "python-api.md").read_text()
    home = getattr(afterword, module) if module else afterword
    for name in home.__all__:
        assert re.search(rf"`{name}[`(]", page), name
        value = getattr(home, name)
        if inspect.isfunction(value):
            tags = re.compile(r"tags=\(\(.*?\)\)")  # a default that is too long to show
            assert tags.sub("tags=...", written(name, value)) in page


def test_the_reference_has_the_signatures_of_methods():
    page = (DOCS / "reference" / "python-api.md").read_text()
    found = re.findall(r"(`([A-Z]\w+)\.(\w+)\(.*?\)`)", page)
    assert found
    for text, owner, name in found:
        home = afterword if owner in afterword.__all__ else afterword.objectives
        assert text == written(f"{owner}.{name}", getattr(getattr(home, owner), name))


def test_the_architecture_page_has_the_layers():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    layers = project["tool"]["importlinter"]["contracts"][0]["layers"]
    page = (DOCS / "explanation" / "architecture.md").read_text()
    table = page.partition("## Layers")[2].partition("|---|---|\n")[2].partition("\n\n")[0]
    shown = [re.findall(r"`(\w+)`", row.split("|")[1]) for row in table.splitlines()]
    assert shown == [layer.split(" | ") for layer in layers]


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    for page in DOCS.rglob("*.md"):
        assert f"({page.relative_to(ROOT).as_posix()})" in readme


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_benchmarks_that_a_page_names_exist(page):
    for module in re.findall(r"python -m (benchmarks[\w.]+)", page.read_text()):
        assert (ROOT / f"{module.replace('.', '/')}.py").exists(), module
