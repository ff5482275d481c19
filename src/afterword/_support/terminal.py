"""Print to the terminal. Text from users and models is shown, never interpreted."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from rich import progress
from rich.console import Console, RenderableType
from rich.text import Text


class _Console(Console):
    """A console that escapes every string that it is given, and survives a closed pipe."""

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)

    def on_broken_pipe(self) -> None:
        """Carry on, not exit: Ctrl-C also ends a `tee`, and the run must still save."""


console = _Console(stderr=True, markup=False, highlight=False, emoji=False)

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Escape control characters, so that they cannot move the cursor or retitle a window."""
    return _CONTROLS.sub(lambda match: match.group().encode("unicode_escape").decode(), text)


def one_line(text: str, limit: int) -> str:
    """Escape text into one printable line of at most `limit` characters."""
    text = printable(text).replace("\n", "\\n")
    return text if len(text) <= limit else text[: limit - 1] + "…"


def say(text: str, style: str = "") -> None:
    """Print a message to standard error."""
    with suppress(OSError):  # after SIGHUP the terminal is gone
        console.print(Text(printable(text), style=style), soft_wrap=True)


def show(result: object) -> None:
    """Print a result to standard output."""
    print(printable(str(result)), flush=True)


class _Bar(progress.Progress):
    """A progress bar, with a line below it for the task's field `doing`."""

    def get_renderables(self) -> Iterator[RenderableType]:
        yield from super().get_renderables()
        for task in self.tasks:
            if task.fields.get("doing"):
                yield Text(f"  {task.fields['doing']}", style="dim")


def progress_bar() -> progress.Progress:
    return _Bar(
        progress.TextColumn("{task.description}"),
        progress.BarColumn(bar_width=20),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.fields[status]}", markup=False),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        redirect_stdout=False,
        refresh_per_second=2,
        speed_estimate_period=3600,
    )


class _Handler(logging.Handler):
    """A log handler that prints with `say`."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            say(f"Warning: {record.getMessage()}", "yellow")
        else:
            say(record.getMessage())


@contextmanager
def messages(level: int = logging.INFO) -> Iterator[None]:
    """Show the package's log on the terminal."""
    logger = logging.getLogger("afterword")
    earlier = logger.level, logger.handlers
    logger.setLevel(level)
    logger.handlers = [h for h in logger.handlers if not isinstance(h, _Handler)] + [_Handler()]
    try:
        yield
    finally:
        logger.setLevel(earlier[0])
        logger.handlers = earlier[1]
