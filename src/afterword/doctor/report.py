"""Write report.html: one file with no script and no outside request, verdict first."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from afterword._support import atomic
from afterword._support.secrets import masked_values
from afterword._support.spans import find_spans
from afterword._support.terminal import printable
from afterword.doctor.charts import COLOURS, chart
from afterword.doctor.findings import findings
from afterword.doctor.history import RunHistory
from afterword.doctor.learning import verdict
from afterword.errors import UsageError
from afterword.runs.folder import RunFolder
from afterword.settings.sampling import THINK_TAGS

_CURVES = {
    "reward/mean": "Reward",
    "eval/reward/mean": "Held-out reward",
    "accuracy": "Share of pairs ranked rightly",
    "eval/accuracy": "Held-out pairs ranked rightly",
    "margin": "Chosen score less rejected",
    "score/chosen": "Score of the chosen",
    "score/rejected": "Score of the rejected",
    "teacher/kl": "KL from the teacher, per token",
    "eval/teacher/kl": "Held-out KL from the teacher",
    "kl": "KL from the start, per token",
    "entropy": "Entropy",
    "length/mean": "Completion length",
    "length/truncated": "Share cut off",
    "groups/tied": "Share of groups tied",
    "clip/fraction": "Share of tokens clipped",
    "tools/calls": "Tool calls in an episode",
    "tools/failed": "Share of tool calls that failed",
    "grad_norm": "Gradient norm",
    "update/kl": "KL of an update, per token",
    "lr": "Learning rate",
    "loss": "Loss",
    "eval/loss": "Held-out loss",
    "mismatch/mean": "Sampler-trainer gap",
    "lag/mean": "Lag, in steps",
    "lag/untrusted": "Share of tokens too stale to trust",
    "value/explained_variance": "Variance the critic explains",
    "replay/kl": "KL of replayed rollouts",
    "think/kl_inside": "KL inside thinking",
    "think/kl_outside": "KL outside thinking",
}
# How every report has begun, since the first release.
_OPENING = re.compile(r"<!doctype html>\n(<(html|meta|link) .*\n)+<title>[^<]* · afterword</title>")
_PHASES = ("sample", "reward", "update", "eval")
_MOST_PARTS, _MOST_GROUPS, _MOST_MESSAGES, _MOST_CHARACTERS = 12, 6, 40, 4000


def write_report(histories: Sequence[RunHistory], path: Path) -> None:
    """Write the report of some runs. It replaces an earlier report, and nothing else."""
    _check_target(path)
    runs = [_run(history, COLOURS[i % len(COLOURS)]) for i, history in enumerate(histories)]
    parts = sorted({name for history in histories for name in history.names("rewards/")})
    shown = parts[:_MOST_PARTS] if len(parts) > 1 else []
    titles = _CURVES | {name: f"Reward: {name.removeprefix('rewards/')}" for name in shown}
    charts = {}
    for name, title in titles.items():
        curves = [(h.series(name), run["colour"]) for h, run in zip(histories, runs, strict=True)]
        curves = [curve for curve in curves if len(curve[0].steps)]
        if any(series.values.any() or name == "reward/mean" for series, _ in curves):
            charts[title] = Markup(chart(curves))
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("afterword.doctor", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    page = environment.get_template("report.html.j2").render(runs=runs, charts=charts)
    atomic.write_text(path, page)


def _check_target(path: Path) -> None:
    if path.is_dir():
        problem = "is a folder"
    elif path.exists() or path.is_symlink():
        problem = "" if _is_report(path) else "exists, and is not one of afterword's reports"
    else:  # a run may come to need the name, as it does evals.jsonl or model
        is_in_run = (path.parent / "metrics.jsonl").exists()
        is_page = path.suffix.lower() in (".html", ".htm")
        problem = "is in a run's folder, and is not .html" if is_in_run and not is_page else ""
    if problem:
        raise UsageError(f"{path} {problem}. Give --report the name of a new .html file.")


def _is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open(encoding="utf-8", errors="replace") as file:
        return bool(_OPENING.match(file.read(2**16)))


def _run(history: RunHistory, colour: str) -> dict[str, Any]:
    learning, message = verdict(history)
    seconds = {phase: history.series(f"time/{phase}").values.sum() for phase in _PHASES}
    return {
        "name": history.folder.resolve().name,
        "colour": colour,
        "steps": history.lines[-1]["step"] if history.lines else 0,
        "settings": {name: str(x) for name, x in masked_values(history.settings).items()},
        "learning": learning,
        "verdict": message,
        "findings": findings(history),
        "seconds": {phase: total for phase, total in seconds.items() if total},
        "samples": _samples(history),
    }


def _samples(history: RunHistory) -> dict[int, list[dict[str, Any]]]:
    """Pick the best and worst samples of some groups, at the first, middle and last steps."""
    steps = [line["step"] for line in history.lines]
    wanted = {*steps[:1], *steps[len(steps) // 2 :][:1], *steps[-1:]}
    groups: dict[int, dict[int, list[dict[str, Any]]]] = defaultdict(lambda: defaultdict(list))
    for line in RunFolder(history.folder).read("samples", wanted):
        groups[line["step"]][line.get("group", 0)].append(line)
    tags = history.settings.get("think_tags", THINK_TAGS)
    return {
        step: [_group(lines, tags) for lines in list(by_group.values())[:_MOST_GROUPS]]
        for step, by_group in sorted(groups.items())
    }


def _group(lines: list[dict[str, Any]], tags: Any) -> dict[str, Any]:
    ranked = sorted(lines, key=lambda line: (line["reward"] is not None, line["reward"] or 0))
    shown = {"best": ranked[-1], "worst": ranked[0]} if len(lines) > 1 else {"sample": lines[0]}
    text = _last_text(lines[0]["prompt"])
    return {
        "prompt": text if len(text) <= _MOST_CHARACTERS else "…" + text[-_MOST_CHARACTERS:],
        "samples": {label: line | {"turns": _turns(line, tags)} for label, line in shown.items()},
    }


def _turns(line: dict[str, Any], tags: Any) -> list[tuple[str, list[str]]]:
    """List a sample's messages and calls, each as its speaker and its plain and thinking parts."""
    if not (messages := line.get("messages")):
        return [("", _split_thinking(line["completion"], tags))]
    turns = []
    for message in messages[:_MOST_MESSAGES]:
        role, text = str(message.get("role")), _last_text([message])
        if thinking := message.get("thinking"):
            turns.append((role, ["", _cut(str(thinking)), " " + _cut(text)]))
        elif text or not message.get("tool_calls"):
            turns.append((role, _split_thinking(text, tags)))
        for call in message.get("tool_calls") or ():
            function = call.get("function", call)
            arguments = json.dumps(function.get("arguments"), ensure_ascii=False)
            turns.append(("call", [_cut(f"{function.get('name')} {arguments}")]))
    if len(messages) > _MOST_MESSAGES:
        turns.append(("", [f"… and {len(messages) - _MOST_MESSAGES} more, in samples.jsonl"]))
    return turns


def _cut(text: str) -> str:
    return text if len(text) <= _MOST_CHARACTERS else text[:_MOST_CHARACTERS] + "…"


def _last_text(prompt: Any) -> str:
    """Return a plain prompt, or the text of a chat's last message."""
    content = prompt[-1].get("content") if prompt and isinstance(prompt, list) else prompt
    if isinstance(content, list):
        return "".join(str(x.get("text") or "") if isinstance(x, dict) else str(x) for x in content)
    return str(content or "")


def _split_thinking(text: str, tags: Any) -> list[str]:
    """Split a text into alternating plain and thinking parts."""
    text = _cut(text)
    edges = [edge for span in find_spans(text, tags) for edge in (span.start, span.end)]
    if not edges and (closed := re.search("|".join(re.escape(close) for _, close in tags), text)):
        edges = [0, closed.start()]  # the prompt opened it
    return [text[start:end] for start, end in pairwise([0, *edges, len(text)])]
