"""`afterword train --help`: the flags that most runs need, and those of a named algorithm."""

import argparse
from functools import partial
from typing import Any

from afterword.cli.flags import Parser, add_sections, own_fields
from afterword.methods.registry import ALGORITHMS, algorithm_name

_USUAL = """model data prompt_column chat reward env agent algorithm out steps epochs
prompts_per_step group_size max_new_tokens lr lora_rank kl_coef eval_data keep_best resume"""
_MORE = "--algorithm NAME --help adds that algorithm's own flags, and --help-all shows every flag."


def short_help(full: argparse.ArgumentParser, given: dict[str, Any]) -> str:
    """Format the help for the usual flags, and for those of any algorithm in `given`."""
    name = algorithm_name(given)
    settings, usual = ALGORITHMS[name].settings, _USUAL.split()
    titled = {
        "Usual flags": {key: settings.fields()[key] for key in usual if key in settings.fields()}
    }
    if given.keys() & {"algorithm", "memory", "rollouts"}:
        titled[f"Flags of {name}"] = own_fields(settings)
    layout = partial(argparse.HelpFormatter, max_help_position=25)  # room for --eval-data's files
    parser = Parser(usage=full.usage, epilog=_MORE, add_help=False, formatter_class=layout)
    add_config_flag(add_sections(parser, titled)["Usual flags"])
    return parser.format_help()


def add_config_flag(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--config", metavar="FILE", help="A TOML file of settings. Flags win.")
