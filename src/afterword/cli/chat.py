"""`afterword chat`: lines in, answers out."""

import sys
from pathlib import Path

from afterword._support.terminal import console, one_line, say
from afterword.methods.memory.conversation import MemoryModel


def converse(model: MemoryModel, file: Path | None) -> None:
    """Answer each line of standard input, and keep the memory state in `file`."""
    state = model.load(file) if file and file.exists() else model.reset()
    if file:
        model.save(state, file)  # a place that cannot be written is refused before the first turn
    is_typed = sys.stdin.isatty()
    if is_typed:
        say("/reset empties the memory, and Ctrl-D leaves.", "dim")
    while True:
        if is_typed:
            console.print("> ", end="")
        line = sys.stdin.readline()
        if not line:
            return
        if line.strip() == "/reset":
            state = model.reset()
        elif line.strip():
            answer, state = model.reply(line.strip(), state)
            print(one_line(answer, sys.maxsize), flush=True)
        if file:
            model.save(state, file)
