"""What each screen of the page is told about a run's samples."""

from collections import defaultdict
from statistics import fmean

import numpy as np

from afterword._support.json_types import JsonObject
from afterword.errors import UsageError
from afterword.view.episodes import conversation, number, prompt_text, summary
from afterword.view.index import SampleIndex
from afterword.view.pictures import named_in, thumbnails
from afterword.view.query import Query
from afterword.view.run import ViewedRun

PAGE_SIZE = 50
_INDEXING_SECONDS = 0.7  # in one request; the page asks again, so nothing runs while no one looks
_MOST_VISITS = 30


def samples(run: ViewedRun, query: Query, page: int = 0) -> JsonObject:
    """List one page of the samples that match a query."""
    if query.step is None:
        index = run.index(query.held_out)
        return _progress(index) | _listing(index, query, page)
    log = run.log(query.held_out)
    neighbours = {
        "previous": log.place(query.step).previous,
        "next": log.place(query.step + 1).step,
    }
    with run.step_index(query.held_out, query.step) as index:
        return neighbours | _listing(index, query, page)


def _progress(index: SampleIndex) -> JsonObject:
    if index.update(_INDEXING_SECONDS):
        return {}
    return {"indexed": index.log.position / max(index.log.size(), 1)}


def _listing(index: SampleIndex, query: Query, page: int) -> JsonObject:
    listing = {
        "size": index.size,
        "page_size": PAGE_SIZE,
        "tasks": sorted(index.tasks - {""}),
        "parts": list(index.parts),
        "has_check": index.has_check,
        "damaged": index.log.damaged,
    }
    try:
        lines = index.find(query, PAGE_SIZE, page * PAGE_SIZE)
        found = [summary(line, query.search) for line in lines]
        return listing | {"samples": found, "count": index.count(query)}
    except UsageError as error:  # the form stays, so that the filter can be mended
        return listing | {"samples": [], "count": 0, "mistake": str(error)}


def group(run: ViewedRun, held_out: bool, step: int, place: int) -> JsonObject:
    """Describe a group in full: each sample's conversation and notes, and the row's columns."""
    with run.step_index(held_out, step) as index:
        return described_group(run, _group_lines(index, step, place), index.groups)


def described_group(run: ViewedRun, lines: list[JsonObject], groups: int) -> JsonObject:
    tags = run.think_tags()
    described = [summary(line) | conversation(line, tags) for line in lines]
    return _pictures(run, described) | {
        "groups": groups,
        "columns": lines[0].get("columns") or {},
        "samples": described,
    }


def _pictures(run: ViewedRun, described: list[JsonObject]) -> JsonObject:
    """Give each picture of these conversations once, by its name."""
    turns = (turn for sample in described for turn in (*sample["opening"], *sample["turns"]))
    names = {name for turn in turns for name in turn.get("pictures", ())}
    return {"pictures": thumbnails(run.folder, names)} if names else {}


def _group_lines(index: SampleIndex, step: int, place: int) -> list[JsonObject]:
    lines = index.group(step, place)
    if not lines:
        raise UsageError(
            f"Step {step} has no group {place + 1}. The run may have been resumed from an earlier "
            "step, and not be back there yet."
        )
    return lines


def prompt(run: ViewedRun, held_out: bool, step: int, place: int) -> JsonObject:
    """Follow a group's prompt through training, with the best and worst answer of each visit."""
    with run.step_index(held_out, step) as index:
        line = _group_lines(index, step, place)[0]
    progress = _progress(run.index(held_out))
    visits = run.index(held_out).visits(line)
    chosen = np.linspace(0, len(visits) - 1, min(len(visits), _MOST_VISITS)).round().astype(int)
    shown = []
    for visit_step, visit_group, _, _ in (visits[i] for i in chosen):
        with run.step_index(held_out, visit_step) as index:
            lines = _group_lines(index, visit_step, visit_group)
        shown.append({"size": len(lines), "samples": best_and_worst(lines)})
    sample = summary(line) | conversation(line, run.think_tags())
    return (
        progress
        | _pictures(run, [sample])
        | {
            "sample": sample,
            "columns": line.get("columns") or {},
            "points": visits,
            "visits": shown,
        }
    )


def best_and_worst(lines: list[JsonObject]) -> list[JsonObject]:
    def rank(line: JsonObject) -> tuple[bool, float]:
        reward = number(line.get("reward"))
        return reward is not None, reward or 0

    ranked = sorted(lines, key=rank)
    return [summary(line) for line in ranked[-1:] + ranked[:-1][:1]]


def comparison(first: ViewedRun, second: ViewedRun, limit: int = 500) -> JsonObject:
    """List the held-out prompts on which two runs' last evaluations differ most, either way."""
    steps = [run.log(held_out=True).last_step() for run in (first, second)]
    ours, theirs = _by_prompt(first, steps[0]), _by_prompt(second, steps[1])
    has_check = all("check" in x[0] for side in (ours, theirs) for x in side.values())
    measure = "check" if has_check else "reward"
    pairs = []
    for key in filter(theirs.__contains__, ours):
        sides = [_side(lines, measure) for lines in (ours[key], theirs[key])]
        if all(sides):
            pairs.append((sides[0]["mean"] - sides[1]["mean"], sides))
    pairs.sort(key=lambda pair: -abs(pair[0]))
    wins = [[sides for gap, sides in pairs if sign * gap > 1e-9] for sign in (1, -1)]
    return {
        "steps": steps,
        "measure": measure,
        "shared": len(pairs),
        "wins": [{"count": len(x), "prompts": x[:limit]} for x in wins],
    }


def _by_prompt(run: ViewedRun, step: int | None) -> dict[str, list[JsonObject]]:
    """Group a step's held-out samples by what runs share: a prompt's last message and pictures."""
    prompts = defaultdict(list)
    if step is not None:
        with run.step_index(True, step) as index:
            for line in index.find(Query()):
                asked = line.get("prompt")
                shown = (
                    [x for each in asked for x in named_in(each)] if isinstance(asked, list) else []
                )
                key = prompt_text(asked) or f"row {line.get('row')}"
                prompts["\n".join([key, *shown])].append(line)
    return prompts


def _side(lines: list[JsonObject], measure: str) -> JsonObject:
    """Return a run's mean on one prompt, and the sample nearest to it, if any is scored."""
    scored = [line for line in lines if number(line.get(measure)) is not None]
    if not scored:
        return {}
    mean = fmean(line[measure] for line in scored)
    return {"mean": mean, "sample": summary(min(scored, key=lambda x: abs(x[measure] - mean)))}
