"""A flag or a setting that would have no effect is refused, unless a stored run has it."""

import argparse
from pathlib import Path

import pytest
import small_runs

from afterword import UsageError
from afterword.cli.main import build_parser

TOOLS = [{"name": "tide", "parameters": {"type": "object"}}]
KWARGS = {"chat_template_kwargs": {"enable_thinking": False}}
PLAIN = {"data": [{"text": "ab"}], "eval_data": None, "eval_every": None}


def test_no_flag_of_any_command_loses_a_value():
    parser = build_parser()
    (commands,) = (x for x in parser._actions if isinstance(x, argparse._SubParsersAction))
    required = {"doctor": ["run"], "check": ["a.py:f"], "verify": ["store"]}
    required |= {"view": ["run"], "samples": ["run"]}
    for name, command in commands.choices.items():
        for action in command._actions:
            flags = action.option_strings
            if isinstance(action, argparse.BooleanOptionalAction):
                words = flags
            elif flags and action.nargs != 0:
                first, second, *_ = action.choices or "12"
                words = [flags[0], first, flags[0], second]
            else:
                continue
            try:
                values = vars(command.parse_args([*required.get(name, []), *words]))
            except UsageError as error:
                assert flags[0] in str(error) and "Keep one" in str(error)
            else:
                assert values[action.dest] == words[1::2], (name, flags)


def test_a_header_needs_a_file_that_can_have_one(cli):
    status, _, err = cli("data", "prompts.jsonl", "--header")
    assert status == 2 and "header would be ignored" in err
    Path("more").mkdir()
    Path("more/a.csv").write_text("prompt\nab\n")
    assert cli("data", "prompts.jsonl", "more", "--header")[0] == 0


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        *((x, KWARGS, "chat_template_kwargs would be") for x in ("dpo", "reward_model", "sft")),
        *((x, {"kv_cache_gb": 1}, "kv_cache_gb would be") for x in ("dpo", "ilql")),
        ("grpo", {"header": False}, "header would be"),
        ("grpo", {"trackers": ["none", "tensorboard"]}, "'none' beside others"),
        ("grpo", {"data": [{"prompt": "a", "tools": TOOLS}]}, "never see its 'tools'"),
        ("dpo", {"data": [small_runs.PAIRS[0] | {"tools": TOOLS}]}, "never see its 'tools'"),
        ("sft", PLAIN | {"system_prompt": "a"}, "takes no system_prompt"),
        ("sft", PLAIN | {"data": [{"input_ids": [1, 8]}], "split_token": "a"}, "split_token would"),
    ],
)
def test_a_setting_with_no_effect_is_refused(tmp_path, name, settings, message):
    with pytest.raises(UsageError, match=message):
        small_runs.train(name, tmp_path, steps=1, **settings)


def test_a_run_that_stored_such_settings_resumes(tmp_path):
    small_runs.train("dpo", tmp_path, steps=1)
    text = (tmp_path / "config.toml").read_text().replace("[derived.chat_template_kwargs]", "")
    text = text.replace('"none",', '"none", "tensorboard",')
    idle = "header = true\nkv_cache_gb = 1.0\nchat_template_kwargs = {enable_thinking = false}\n"
    (tmp_path / "config.toml").write_text(idle + text)
    again = {"trackers": None, "kv_cache_gb": 1}
    assert small_runs.train("dpo", tmp_path, steps=2, resume=True, **again).step == 2
