"""Loading from the Hub or a folder, with an error that a user can act on."""

from typing import Any

import transformers

from afterword.errors import UsageError


def from_pretrained(auto_class: Any, name: str, **options: Any) -> Any:
    transformers.logging.disable_progress_bar()
    try:
        return auto_class.from_pretrained(name, **options)
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(
            f"Cannot load the model {name!r}. Give a Hub name, a model folder or a run folder. "
            f"({reason})"
        ) from error
