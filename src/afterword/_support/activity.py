"""Note what a step is doing, so that a display can show it. Nothing is printed from here."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


@dataclass
class Phase:
    """A part of a step, such as sampling, and how far it has come."""

    name: str
    done: int = 0
    total: int | None = None
    unit: str = ""

    def __str__(self) -> str:
        if not self.unit:
            return self.name
        total = "" if self.total is None else f" of {self.total:,}"
        return f"{self.name} ({self.done:,}{total} {self.unit})"


# A new thread starts with none, so work that is done ahead in the background is not shown.
_phases: ContextVar[list[Phase] | None] = ContextVar("phases", default=None)


@contextmanager
def watched() -> Iterator[list[Phase]]:
    """Yield a list that always holds this thread's open phases, outermost first."""
    phases: list[Phase] = []
    token = _phases.set(phases)
    try:
        yield phases
    finally:
        _phases.reset(token)


@contextmanager
def phase(name: str | None) -> Iterator[None]:
    """Open a phase. One without a name is not shown."""
    phases = _phases.get()
    if phases is None or name is None:
        yield
        return
    phases.append(Phase(name))
    try:
        yield
    finally:
        phases.pop()


def advance(count: int, unit: str, total: int | None = None) -> None:
    """Add to the work that the innermost phase has done."""
    phases = _phases.get()
    if phases:
        phases[-1].done += count
        phases[-1].unit, phases[-1].total = unit, total


def counted(items: Sequence[T], unit: str) -> Iterator[T]:
    """Yield the items, and count them as the innermost phase's work."""
    phases = _phases.get()
    current = phases[-1] if phases else Phase("")
    for done, item in enumerate(items):
        current.done, current.total, current.unit = done, len(items), unit
        yield item
