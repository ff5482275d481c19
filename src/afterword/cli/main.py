"""The `afterword` command. Each command imports what it needs, so that `--help` is quick."""

import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from afterword import __version__
from afterword.cli import commands, view
from afterword.cli.flags import Parser, add_flags
from afterword.cli.train_help import add_config_flag, short_help
from afterword.errors import RunError, UsageError, explained_failures
from afterword.inference.settings import (
    EvalSettings,
    ExportSettings,
    GenerateSettings,
    ServeSettings,
)
from afterword.methods.klpo.settings import CollectSettings
from afterword.methods.memory.settings import ChatSettings
from afterword.methods.registry import ALGORITHMS
from afterword.settings.data import PreviewSettings


def build_parser() -> Parser:
    parser = Parser(prog="afterword", description="Reinforcement learning for language models.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(name: str, function: Callable[..., int | None], usage: str, **options: Any) -> Parser:
        about = function.__doc__
        command = subparsers.add_parser(
            name,
            help=about,
            description=about,
            usage=f"afterword {name} {usage}",
            prog=f"afterword {name}",
            **options,
        )
        command.set_defaults(command=function)
        return command

    demo = add("demo", commands.demo, "[NAME] [--out DIR]")
    demo.add_argument(
        "name",
        nargs="?",
        default="reviews",
        choices=["reviews", "offline", "memory", "agent", "images"],
    )
    demo.add_argument("--out", metavar="DIR", help="By default a new folder under runs/.")
    demo.add_argument("--seed", type=int, default=0, metavar="N")

    usage = "--model M --data F --reward R --out DIR [--dry-run] [settings]"
    train = add("train", commands.train, usage, add_help=False)
    # Not argparse's own action, which would print before it had read a later --algorithm.
    train.add_argument("-h", "--help", action="store_const", const=train, help="The usual flags.")
    train.add_argument("--help-all", action="help", help="Every flag.")
    add_config_flag(train)
    add_flags(train, *(algorithm.settings for algorithm in ALGORITHMS.values()))

    add_flags(add("eval", commands.evaluate, "--model M --data F --reward R"), EvalSettings)
    generate = add("generate", commands.generate, "--model M (--prompt TEXT | --data F)")
    add_flags(generate, GenerateSettings)
    add_flags(add("serve", commands.serve, "--model M [--port P]"), ServeSettings)
    export = add("export", commands.export, "M --out DIR [--adapter]")
    export.add_argument("name", nargs="?", metavar="M", help="The same as --model.")
    add_flags(export, ExportSettings)

    chat = add("chat", commands.chat, "--model RUN [--state FILE]")
    chat.add_argument("--state", metavar="FILE", help="Keeps this conversation's memory.")
    add_flags(chat, ChatSettings)

    collect = add("collect", commands.collect, "--model M --data F --reward R --out STORE")
    add_flags(collect, CollectSettings)
    add("verify", commands.verify, "STORE").add_argument("store", metavar="STORE")

    data = add("data", commands.data, "FILE [FILE ...] [settings]")
    data.add_argument("files", nargs="*", metavar="FILE", help="The same as --data.")
    add_flags(data, PreviewSettings)

    doctor = add("doctor", commands.doctor, "DIR [DIR ...] [--json]")
    doctor.add_argument("runs", nargs="+", metavar="DIR", help="A run's folder, ours or TRL's.")
    doctor.add_argument("--json", action="store_true", help="Print one JSON object for each run.")
    doctor.add_argument(
        "--report", metavar="FILE", help="By default DIR/report.html, or comparison.html."
    )

    view.add_view_flags(add("view", view.view, "RUN [RUN ...] [--port P]"))
    usage = "RUN [--worst N] [--step S] [--search TEXT]"
    view.add_samples_flags(add("samples", view.samples, usage))

    algorithms = add("algorithms", commands.algorithms, "[NAME]")
    algorithms.add_argument("name", nargs="?", metavar="NAME")

    check = add("check", commands.check, "FILE.py:FUNCTION [--algorithm NAME]")
    check.add_argument("function", metavar="FILE.py:FUNCTION")
    check.add_argument(
        "--algorithm", metavar="NAME", help="Compare with this one; exit with 1 if they differ."
    )
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    if "torch" not in sys.modules:  # it reads this once, at its first allocation
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages: far fewer page faults
    try:
        values = vars(build_parser().parse_args(arguments))
        full = values.pop("help", None)
        if full:
            print(short_help(full, values), end="")
            full.exit()
        from afterword._support.terminal import messages

        with messages(), explained_failures():
            return values.pop("command")(**values) or 0
    except (UsageError, RunError) as error:
        from afterword._support.terminal import say

        say(f"Error: {error}", "red")
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
