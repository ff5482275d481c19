"""The text of `afterword algorithms`."""

import textwrap

from afterword.cli.flags import description, flag, own_fields
from afterword.methods.registry import ALGORITHMS
from afterword.objectives.presets import PRESETS, preset


def overview() -> str:
    """List the algorithms, one a line."""
    titles = {name: f"{item.title} (arXiv {item.arxiv})" for name, item in PRESETS.items()}
    lines = [f"{name:<14}{titles.get(name, x.settings.summary)}" for name, x in ALGORITHMS.items()]
    return "\n".join([*lines, "", "`afterword algorithms NAME` gives one's choices and flags."])


def describe(name: str) -> str:
    """Describe one algorithm: its paper and choices, or its own flags."""
    if name in ALGORITHMS and name not in PRESETS:
        settings = ALGORITHMS[name].settings
        flags = [f"  {flag(key):<24}{description(x)}" for key, x in own_fields(settings).items()]
        return "\n".join([f"{name}: {settings.summary}", "", *flags])
    item = preset(name)
    lines = [f"{name}: {item.title}", f"https://arxiv.org/abs/{item.arxiv}", ""]
    for choice, value in item.objective.choices().items():
        shown = "the token limit" if choice == "norm_len" else str(value).lower()
        lines.append(f"  {flag(choice):<24}{shown}")
    return "\n".join([*lines, "", textwrap.fill(item.note, 80)])
