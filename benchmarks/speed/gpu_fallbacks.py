"""Notice when afterword takes a slower path. Its results are then right, so nothing else would."""

import logging
from contextlib import contextmanager

_FALLING_BACK = "afterword.model.backends", "afterword.model.forward"  # each warns of nothing else


class _Notes(logging.Handler):
    def __init__(self):
        super().__init__(logging.WARNING)
        self.messages = []

    def emit(self, record):
        self.messages.append(record.getMessage())


@contextmanager
def fallbacks():
    """Yield a list, which gains the warning of each kernel, graph or path that is given up."""
    notes, loggers = _Notes(), list(map(logging.getLogger, _FALLING_BACK))
    for logger in loggers:
        logger.addHandler(notes)
    try:
        yield notes.messages
    finally:
        for logger in loggers:
            logger.removeHandler(notes)


def unless_fallen_back(result, messages):
    """Return a check's result, as a failure if anything fell back."""
    if not messages:
        return result
    reasons = filter(None, [*dict.fromkeys(messages), result.get("reason")])
    return result | {"verdict": "failed", "reason": " ".join(reasons)}
