"""Whole small jobs, each ending with before and after. Internal."""

import importlib
from itertools import count
from pathlib import Path

from afterword.endpoint import check_installed


def run_demo(name: str, out: str | None, seed: int) -> None:
    if name == "agent":
        check_installed("openai")
    folders = (Path("runs") / (name if n == 1 else f"{name}-{n}") for n in count(1))
    folder = Path(out) if out else next(folder for folder in folders if not folder.exists())
    importlib.import_module(f"afterword.demos.{name}").run(folder, seed)
