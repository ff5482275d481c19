"""Write settings.md from the settings' classes."""

from pathlib import Path

from afterword.cli.flags import choices, description, flag, sections
from afterword.settings.memory import Stage
from afterword.settings.methods import METHODS
from afterword.settings.shared import EvalSettings, GenerateSettings

PAGE = Path(__file__).with_name("settings.md")
INTRODUCTION = """# Settings

<!-- Made by make_settings.py. -->

In a config and in Python, a setting has its flag's name with underscores. One that is unknown, or
that the other settings would leave without effect, is refused. `afterword COMMAND --help` lists
those that a command takes; Prompts and Decoding are for `generate` and `eval`.
"""


def meaning(field):
    words = ", ".join(f"`{choice}`" for choice in choices(field))
    text = description(field).replace("<", "\\<").replace("|", "\\|")
    return text + (f" Takes {words}." if words else "")


def page():
    lines = [INTRODUCTION]
    for title, fields in sections([*METHODS.values(), GenerateSettings, EvalSettings]).items():
        lines += [f"## {title}", "", "| Flag | Meaning |", "|---|---|"]
        lines += [f"| `{flag(name)}` | {meaning(field)} |" for name, field in fields.items()]
        lines.append("")
    lines += [f"## {Stage.__doc__}", "", "| Key | Meaning |", "|---|---|"]
    lines += [f"| `{name}` | {meaning(field)} |" for name, field in Stage.model_fields.items()]
    lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
