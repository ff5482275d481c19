"""Write an exported model's card: how it was trained, what it scored, and how to load it."""

import json
import re
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from afterword._support.json_types import JsonObject, JsonValue
from afterword._support.terminal import one_line
from afterword.errors import UsageError
from afterword.inference.card_usage import needs_afterword, usage
from afterword.runs.folder import RunFolder
from afterword.runs.stored_models import StoredModel, resolve

# These say nothing of what was learnt, or may be private.
_NOT_SHOWN = """out trackers report quiet checkpoint_every keep_checkpoints agent_command judge_url
judge_kwargs server"""
_HEADLINES = re.compile(
    r"reward/(mean|unscored|failed)|episodes/failed|rewards/.*|pass@\d+|accuracy|loss|margin"
    r"|teacher/kl|length/mean|prompts|samples|pairs|guidance|(tasks/[^/]+/)?(reward|check)/mean"
)
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_FOLDERS = re.compile(r"\A((?:model|judge):)?(?:~|[A-Z]:)?[/\\](?:.*[/\\])?")
_MARKUP = re.compile(r"[`|<]")  # what could end a code span or a table's cell, or open a tag


class CardRun(NamedTuple):
    """One run that made the model, up to the step whose weights were taken."""

    run: RunFolder
    step: int
    model: StoredModel


def model_card(
    stored: StoredModel, files: Path, title: str, scores: list[tuple[str, JsonObject]]
) -> str:
    """Write the card of a model that is exported to `files`. `scores` are by file name."""
    stages = _stages(stored)
    adapter = resolve(str(files)).adapter_config
    is_adapter, (base, revision) = bool(adapter), _base(stored, stages, adapter)
    is_reward_model = _is_reward_model(files, adapter)
    library = "peft" if is_adapter else "transformers"
    about: JsonObject = {
        "library_name": "afterword" if needs_afterword(stored, files) else library,
        "pipeline_tag": "text-classification" if is_reward_model else "text-generation",
        "tags": ["afterword"],
    }
    if _HUB_NAME.fullmatch(base) and not Path(base).exists():
        about["base_model"] = base
    kind = ("LoRA adapter of a " * is_adapter) + ("reward" if is_reward_model else "language")
    source = _code(base) + (f" at commit {_code(revision)}" if revision else "")
    parts = [
        "\n".join(["---", *(f"{key}: {json.dumps(x)}" for key, x in about.items()), "---"]),
        f"# {_code(title)}",
        f"A {kind} model made from {source}, exported by afterword {version('afterword')}.",
        "## Scores",
        *([*_evaluated(scores), *_held_out(stages)] or ["It has no recorded score."]),
        "## Training",
        *([x for stage in stages for x in _training(stage)] or ["No run of afterword is known."]),
        "## Use",
        usage(stored, files, is_reward_model),
    ]
    return "\n\n".join(parts) + "\n"


def _stages(stored: StoredModel) -> list[CardRun]:
    """Follow a model back through the runs that made it. The earliest comes first."""
    stages: list[CardRun] = []
    while stored.run and all(stored.run != stage.model.run for stage in stages):
        run, name = RunFolder(stored.run), stored.settings["model"]
        stages.insert(0, CardRun(run, stored.step or run.last_step(), stored))
        if not Path(name).exists():
            break
        try:
            stored = stored.starting_model(name)
        except UsageError:  # that run has lost its model
            break
    return stages


def _base(
    stored: StoredModel, stages: list[CardRun], adapter: JsonObject
) -> tuple[str, str | None]:
    """Name the model that an adapter lies on, or else the first run's, with its commit."""
    if adapter:
        return adapter["base_model_name_or_path"] or "a Python object", adapter.get("revision")
    if not stages:
        return stored.name, stored.files.revision
    name, record = stages[0].model.settings["model"], stages[0].model.record
    return name, record.get("revision") if record.get("base") == name else None


def _is_reward_model(files: Path, adapter: JsonObject) -> bool:
    if adapter:
        return adapter.get("task_type") == "SEQ_CLS"
    config = resolve(str(files)).files.read_json("config.json")
    return "".join(config.get("architectures", ())).endswith("ForSequenceClassification")


def _evaluated(scores: list[tuple[str, JsonObject]]) -> Iterator[str]:
    for file, line in scores:
        other = {k.removeprefix("against/"): x for k, x in line.items() if k.startswith("against/")}
        yield f"By `afterword eval`, from {_code(file)}:"
        yield _table({"This model": line} | ({"Compared with": other} if other else {}))
        if other:
            yield f"The difference, paired by prompt, is {_figure(line, 'difference')}."


def _held_out(stages: list[CardRun]) -> Iterator[str]:
    if not stages:
        return
    run, step, settings = stages[-1].run, stages[-1].step, stages[-1].model.settings
    lines = {line["step"]: line for line in run.read("evals", [0, step])}
    if step not in lines:
        return
    rewards = f", with the reward {_code(settings['reward'])}" if settings.get("reward") else ""
    yield f"In training, on {_code(settings.get('eval_data', 'held-out data'))}{rewards}:"
    yield _table({"This model": lines[step]} | ({"Before": lines[0]} if 0 in lines else {}))
    if (run.path / "best").resolve() == run.checkpoint(step).resolve():
        yield "This step was chosen as the best on that data, so its score there is optimistic."


def _table(columns: dict[str, JsonObject]) -> str:
    names = filter(_HEADLINES.fullmatch, columns["This model"])
    rows = [["Metric", *columns], ["---"] * (len(columns) + 1)]
    rows += [[_code(name), *(_figure(x, name) for x in columns.values())] for name in names]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _figure(scores: JsonObject, name: str) -> str:
    """Format a metric, with its interval if it has one."""
    match scores.get(f"{name.removesuffix('/mean')}/interval"):
        case [low, high]:
            return f"{_number(scores.get(name))} (95%: {_number(low)} to {_number(high)})"
    return "no figure" if name in scores and scores[name] is None else _number(scores.get(name))


def _number(value: JsonValue) -> str:
    return f"{value:.3f}" if isinstance(value, float) else str(value) if type(value) is int else ""


def _training(stage: CardRun) -> Iterator[str]:
    settings = stage.model.settings
    sources = {"on": "data", "with the reward": "reward", "with the teacher": "teacher"}
    named = "".join(f", {x} {_code(settings[k])}" for x, k in sources.items() if settings.get(k))
    yield f"{stage.step} step{'s' * (stage.step > 1)} of {_code(settings['algorithm'])}{named}."
    hidden = _NOT_SHOWN.split()
    shown = (f"- {_code(k)}: {_code(x)}" for k, x in sorted(settings.items()) if k not in hidden)
    yield "<details><summary>All settings</summary>\n\n" + "\n".join(shown) + "\n\n</details>"


def _code(value: object) -> str:
    """Show a user's value as code, in which nothing is markup, and a path without its folders."""
    value = _without_folders(value[0] if isinstance(value, list) and len(value) == 1 else value)
    text = value if value and isinstance(value, str) else json.dumps(value, default=str)
    escaped = _MARKUP.sub(lambda match: f"\\x{ord(match.group()):02x}", one_line(text, 1000))
    return f"`{escaped}`"


def _without_folders(value: JsonValue) -> JsonValue:
    if isinstance(value, list):
        return list(map(_without_folders, value))
    if isinstance(value, dict):
        return {
            key: _without_folders(item)
            for key, item in value.items()
            if key not in _NOT_SHOWN.split()
        }
    return _FOLDERS.sub(r"\1", value) if isinstance(value, str) else value
