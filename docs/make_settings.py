"""Write reference/settings.md from the settings' classes."""

from pathlib import Path

from afterword.cli.flags import choices, description, flag, sections
from afterword.inference.settings import (
    EvalSettings,
    ExportSettings,
    GenerateSettings,
    ServeSettings,
)
from afterword.methods.memory.settings import StageSettings
from afterword.methods.registry import ALGORITHMS

PAGE = Path(__file__).parent / "reference" / "settings.md"
INTRODUCTION = """# Settings

<!-- Made by make_settings.py. -->

In a config and in Python, a setting has its flag's name with underscores. A setting is refused if
it is unknown, or if the other settings would leave it without effect. A flag that takes a list can
be repeated, and one that takes a single value cannot. `afterword COMMAND --help` lists the settings
of one command, and `afterword train --help-all` lists all those of training.
"""


def meaning(field):
    words = ", ".join(f"`{choice}`" for choice in choices(field))
    text = description(field).replace("<", "\\<").replace("|", "\\|")
    return text + (f" Takes {words}." if words else "")


def page():
    lines = [INTRODUCTION]
    training = [algorithm.settings for algorithm in ALGORITHMS.values()]
    others = [GenerateSettings, EvalSettings, ServeSettings, ExportSettings]
    for title, fields in sections([*training, *others]).items():
        lines += [f"## {title}", "", "| Flag | Meaning |", "|---|---|"]
        lines += [f"| `{flag(name)}` | {meaning(field)} |" for name, field in fields.items()]
        lines.append("")
    lines += [f"## {StageSettings.title}", "", "| Key | Meaning |", "|---|---|"]
    lines += [f"| `{name}` | {meaning(field)} |" for name, field in StageSettings.fields().items()]
    lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
