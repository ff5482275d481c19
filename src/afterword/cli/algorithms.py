"""The text of `afterword algorithms`."""

import textwrap

from afterword.cli.flags import flag
from afterword.objectives.presets import PRESETS, preset


def overview() -> str:
    lines = [f"{name:<14}{item.title} (arXiv {item.arxiv})" for name, item in PRESETS.items()]
    return "\n".join(
        [*lines, "", "`afterword algorithms NAME` gives one's choices and their flags."]
    )


def describe(name: str) -> str:
    item = preset(name)
    lines = [f"{name}: {item.title}", f"https://arxiv.org/abs/{item.arxiv}", ""]
    for choice, value in item.objective.choices().items():
        shown = "the token limit" if choice == "norm_len" else str(value).lower()
        lines.append(f"  {flag(choice):<24}{shown}")
    return "\n".join([*lines, "", textwrap.fill(item.note, 80)])
