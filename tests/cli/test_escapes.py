"""No name or text reaches the terminal with its control characters."""

import json
from pathlib import Path

import pytest
from rich.table import Table

from afterword._support.terminal import console

NAME = "a\x1b]0;title\x07\x1b[2J\x9bb"


def is_plain(text):
    return "\\x1b]0;title" in text and not set(text) & set("\x1b\x07\x9b")


def test_the_doctor_escapes_the_names_of_runs_and_rewards(cli):
    Path(NAME).mkdir()
    lines = [{"step": i, "reward/mean": 0.5, f"reward/{NAME}/abstained": 0.5} for i in (1, 2, 3)]
    Path(NAME, "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    status, out, err = cli("doctor", NAME)
    assert status == 0 and all(map(is_plain, [*out.splitlines(), err]))


@pytest.mark.parametrize("command", ["algorithms", "verify", "data", "doctor", "check"])
def test_errors_escape_what_they_quote(cli, command):
    status, _, err = cli(command, NAME)
    assert status == 2 and is_plain(err)


def test_tables_escape_their_cells(capsys):
    table = Table("completion")
    table.add_row(NAME)
    console.print(table)
    assert is_plain(capsys.readouterr().err)
