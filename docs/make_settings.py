"""Write settings.md from the settings' classes."""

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

PAGE = Path(__file__).with_name("settings.md")
INTRODUCTION = """# Settings

<!-- Made by make_settings.py. -->

In a config and in Python, a setting has its flag's name with underscores. One that is unknown, or
that the other settings would leave without effect, is refused. `afterword COMMAND --help` lists
those that a command takes, and for `train`, `--help-all`. Prompts and Decoding
are for `generate` and `eval`, and Decoding and Serving for `serve`.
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
