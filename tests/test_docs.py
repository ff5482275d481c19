"""The manual's snippets run, its commands parse, and its links lead somewhere."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

from afterword.cli.main import build_parser
from afterword.settings.config_file import read_config
from afterword.settings.methods import train_settings

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    pattern = re.compile(rf"```{language}\n(.*?)```", re.DOTALL)
    return [
        pytest.param(code, id=page.stem)
        for page in PAGES
        for code in pattern.findall(page.read_text())
    ]


@pytest.mark.parametrize("code", blocks("python"))
def test_snippets_run(code, model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(code.replace("distilbert/distilgpt2", model_folder), {})


@pytest.mark.parametrize("code", [b for b in blocks("sh") if "\nafterword " in "\n" + b.values[0]])
def test_commands_have_valid_settings(code):
    for line in re.findall(r"^afterword (.*)", code.replace("\\\n", " "), re.MULTILINE):
        values = vars(build_parser().parse_args(shlex.split(line)))
        if values.pop("command").__name__ == "train" and not values.get("resume"):
            config = values.pop("config")
            train_settings((read_config(ROOT / config) if config else {}) | values)


def test_the_settings_page_is_current():
    maker = runpy.run_path(str(ROOT / "docs" / "make_settings.py"))
    assert maker["PAGE"].read_text() == maker["page"]()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
