"""The settings that cut written samples and pairs to a length."""

import math
from typing import Literal

from pydantic import Field

from afterword.errors import UsageError
from afterword.settings.base import Settings


class LengthSettings(Settings):
    """How long a written sample may be."""

    title = "Offline training (ilql, sft)"

    max_length: int | None = Field(None, ge=2)
    """The most tokens in a sample, or a prompt with one reply. By default the model's context."""
    truncate: Literal["right", "left"] = "right"
    """The side on which a longer sample is cut. For ilql and reward_model, by default `left`."""

    def limit(self, context: int | None) -> int | None:
        """Return the most tokens in a sample, for a model with this context."""
        if (self.max_length or 0) > (context or math.inf):
            raise UsageError(f"max_length cannot be over the context, {context}.")
        return self.max_length or context
