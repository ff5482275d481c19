"""The text of `afterword algorithms`."""

import textwrap

from afterword.cli.flags import description, flag
from afterword.objectives.presets import PRESETS, preset
from afterword.settings.methods import METHODS

_OTHERS = {
    "klpo": "KL-Regularized Policy Optimization: one rollout a prompt, fresh or stored",
    "ilql": "Implicit Language Q-Learning, from scored text (arXiv 2206.11871)",
    "sft": "Supervised training on written samples, or on the best of them",
    "memory": "Memory RL: PPO over turns, through a fixed-size memory (arXiv 2510.03561)",
}


def overview() -> str:
    lines = [f"{name:<14}{item.title} (arXiv {item.arxiv})" for name, item in PRESETS.items()]
    lines += [f"{name:<14}{title}" for name, title in _OTHERS.items()]
    return "\n".join(
        [*lines, "", "`afterword algorithms NAME` gives one's choices and their flags."]
    )


def describe(name: str) -> str:
    if name in _OTHERS:
        fields = METHODS[name].model_fields
        own = [key for key in fields if key not in METHODS["dapo"].model_fields]
        rows = [f"  {flag(key):<24}{description(fields[key])}" for key in own]
        return "\n".join([f"{name}: {_OTHERS[name]}", "", *rows])
    item = preset(name)
    lines = [f"{name}: {item.title}", f"https://arxiv.org/abs/{item.arxiv}", ""]
    for choice, value in item.objective.choices().items():
        shown = "the token limit" if choice == "norm_len" else str(value).lower()
        lines.append(f"  {flag(choice):<24}{shown}")
    return "\n".join([*lines, "", textwrap.fill(item.note, 80)])
