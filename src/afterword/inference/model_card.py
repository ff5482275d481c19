"""Write an exported model's card: how it was trained, what it scored, and how to load it."""

import json
import re
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from afterword._support.terminal import one_line
from afterword.runs.folder import RunFolder
from afterword.runs.stored_models import run_config, run_of

Scores = dict[str, Any]

# These say nothing of what was learnt, or may be private.
_NOT_SHOWN = """out trackers report quiet checkpoint_every keep_checkpoints agent_command judge_url
judge_kwargs server"""
_HEADLINES = re.compile(
    r"reward/(mean|unscored)|rewards/.*|pass@\d+|accuracy|loss|margin|teacher/kl|length/mean"
    r"|prompts|samples|pairs|guidance"
)
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_FOLDERS = re.compile(r"\A((?:model|judge):)?(?:~|[A-Z]:)?[/\\](?:.*[/\\])?")
_MARKUP = re.compile(r"[`|<]")  # what could end a code span or a table's cell, or open a tag


class Stage(NamedTuple):
    """One run that made the model, up to the step whose weights were taken."""

    run: RunFolder
    step: int
    settings: dict[str, Any]


def model_card(name: str, files: Path, title: str, scores: list[tuple[str, Scores]]) -> str:
    """Write the card of the model `name`, exported to `files`. `scores` are by file name."""
    stages = _stages(name)
    base = stages[0].settings["model"] if stages else name
    is_adapter = (files / "adapter_config.json").exists()
    is_reward_model = bool(stages) and stages[-1].settings.get("algorithm") == "reward_model"
    about: dict[str, Any] = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-classification" if is_reward_model else "text-generation",
        "tags": ["afterword"],
    }
    if _HUB_NAME.fullmatch(base) and not Path(base).exists():
        about["base_model"] = base
    kind = ("LoRA adapter of a " * is_adapter) + ("reward" if is_reward_model else "language")
    parts = [
        "\n".join(["---", *(f"{key}: {json.dumps(x)}" for key, x in about.items()), "---"]),
        f"# {_code(title)}",
        f"A {kind} model made from {_code(base)}, exported by afterword {version('afterword')}.",
        "## Scores",
        *([*_evaluated(scores), *_held_out(stages)] or ["It has no recorded score."]),
        "## Training",
        *([x for stage in stages for x in _training(stage)] or ["No run of afterword is known."]),
        "## Use",
        _usage(is_adapter, is_reward_model, stages[-1].settings if stages else {}),
    ]
    return "\n\n".join(parts) + "\n"


def _stages(name: str) -> list[Stage]:
    """Follow a model back through the runs that made it. The earliest comes first."""
    stages: list[Stage] = []
    while (found := run_of(name)) and all(found[0] != stage.run.path for stage in stages):
        run = RunFolder(found[0])
        stages.insert(0, Stage(run, found[1] or run.last_step(), run_config(run.path)))
        name = stages[0].settings["model"]
    return stages


def _evaluated(scores: list[tuple[str, Scores]]) -> Iterator[str]:
    for file, line in scores:
        other = {k.removeprefix("against/"): x for k, x in line.items() if k.startswith("against/")}
        yield f"By `afterword eval`, from {_code(file)}:"
        yield _table({"This model": line} | ({"Compared with": other} if other else {}))
        if other:
            yield f"The difference, paired by prompt, is {_figure(line, 'difference')}."


def _held_out(stages: list[Stage]) -> Iterator[str]:
    if not stages:
        return
    run, step, settings = stages[-1]
    lines = {line["step"]: line for line in run.read("evals", [0, step])}
    if step not in lines:
        return
    rewards = f", with the reward {_code(x)}" if (x := settings.get("reward")) else ""
    yield f"In training, on {_code(settings.get('eval_data', 'held-out data'))}{rewards}:"
    yield _table({"This model": lines[step]} | ({"Before": lines[0]} if 0 in lines else {}))
    if (run.path / "best").resolve() == run.checkpoint(step).resolve():
        yield "This step was chosen as the best on that data, so its score there is optimistic."


def _table(columns: dict[str, Scores]) -> str:
    names = filter(_HEADLINES.fullmatch, columns["This model"])
    rows = [["Metric", *columns], ["---"] * (len(columns) + 1)]
    rows += [[_code(name), *(_figure(x, name) for x in columns.values())] for name in names]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _figure(scores: Scores, name: str) -> str:
    """Format a metric, with its interval if it has one."""
    match scores.get(f"{name.removesuffix('/mean')}/interval"):
        case [low, high]:
            return f"{_number(scores.get(name))} (95%: {_number(low)} to {_number(high)})"
    return _number(scores.get(name))


def _number(value: Any) -> str:
    return f"{value:.3f}" if isinstance(value, float) else str(value) if type(value) is int else ""


def _training(stage: Stage) -> Iterator[str]:
    settings = stage.settings
    sources = {"on": "data", "with the reward": "reward", "with the teacher": "teacher"}
    named = "".join(f", {x} {_code(settings[k])}" for x, k in sources.items() if settings.get(k))
    yield f"{stage.step} step{'s' * (stage.step > 1)} of {_code(settings['algorithm'])}{named}."
    hidden = _NOT_SHOWN.split()
    shown = (f"- {_code(k)}: {_code(x)}" for k, x in sorted(settings.items()) if k not in hidden)
    yield "<details><summary>All settings</summary>\n\n" + "\n".join(shown) + "\n\n</details>"


def _usage(is_adapter: bool, is_reward_model: bool, settings: dict[str, Any]) -> str:
    lines = [
        "from transformers import pipeline" + "  # with peft installed" * is_adapter,
        "",
        f'run = pipeline("text-{"classification" if is_reward_model else "generation"}", FOLDER)',
    ]
    prompt = '[{"role": "user", "content": "..."}]' if settings.get("chat") else '"..."'
    if is_reward_model:
        lines.append('run("a prompt and its reply", function_to_apply="none")')
    elif "temperature" in settings:
        temperature, limit = float(settings["temperature"]), int(settings["max_new_tokens"])
        options = f"{temperature=}, top_k=0, top_p=1.0, max_new_tokens={limit}"
        lines += ["# As it was sampled in training.", f"run({prompt}, do_sample=True, {options})"]
    else:
        lines.append(f"run({prompt})")
    return "\n".join(["```python", *lines, "```"])


def _code(value: Any) -> str:
    """Show a user's value as code, in which nothing is markup, and a path without its folders."""
    value = _without_folders(value[0] if isinstance(value, list) and len(value) == 1 else value)
    text = value if value and isinstance(value, str) else json.dumps(value, default=str)
    escaped = _MARKUP.sub(lambda match: f"\\x{ord(match.group()):02x}", one_line(text, 1000))
    return f"`{escaped}`"


def _without_folders(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_without_folders, value))
    if isinstance(value, dict):
        return {key: _without_folders(item) for key, item in value.items()}
    return _FOLDERS.sub(r"\1", value) if isinstance(value, str) else value
