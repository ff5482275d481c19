"""A model's own processor, which says how many tokens a picture takes and makes its pixels."""

from collections.abc import Sequence
from typing import Any

from afterword.chat.pictures.parts import split_at_marks
from afterword.chat.pictures.picture import Picture
from afterword.errors import UsageError

_MOST_SIZES = 4096  # whose expansions are remembered


class PictureProcessor:
    """Turns marked text into text that the tokenizer takes, and its slots into `PictureToken`s."""

    def __init__(self, processor: Any, slot_id: int) -> None:
        self._processor, self.slot_id = processor, slot_id
        self.placeholder = str(processor.image_token)  # which a chat template writes for a picture
        self._slot: str = processor.tokenizer.convert_ids_to_tokens(slot_id)
        self._expansions: dict[tuple[int, int], str] = {}
        self.most_numbers = 0  # in the pixels of any picture so far

    def inputs(self, picture: Picture) -> dict[str, Any]:
        """Return the tensors that the processor makes of one picture, with no text beside it."""
        image = picture.open()
        try:
            made = self._processor(
                text=[self.placeholder],
                images=[[image]],
                add_special_tokens=False,
                return_tensors="pt",
            )
        except ValueError as error:
            size = " by ".join(map(str, picture.size))
            raise UsageError(f"the processor refuses a picture of {size} pixels: {error}") from None
        self.most_numbers = max(self.most_numbers, made["pixel_values"].numel())
        return dict(made)

    def expansion(self, picture: Picture) -> str:
        """Return the text that takes the place of a picture's placeholder. It goes by size."""
        text = self._expansions.get(picture.size)
        if text is None:
            if len(self._expansions) >= _MOST_SIZES:
                self._expansions.clear()
            text = self._expansions[picture.size] = self._processor.tokenizer.decode(
                self.inputs(picture)["input_ids"][0], clean_up_tokenization_spaces=False
            )
        return text

    def expanded(self, text: str) -> tuple[str, list[int]]:
        """Expand each mark. Also return what each slot's id in the result is to become.

        A placeholder that someone wrote as text stays an ordinary token.
        """
        texts, pictures = split_at_marks(text)
        whole, slots = texts[0], [self.slot_id] * texts[0].count(self._slot)
        for picture, after in zip(pictures, texts[1:], strict=True):
            expansion = self.expansion(picture)
            whole += expansion + after
            slots += [picture.token] * expansion.count(self._slot)
            slots += [self.slot_id] * after.count(self._slot)
        return whole, slots

    def filled(self, ids: Sequence[int], slots: list[int]) -> list[int]:
        """Put the slots that `expanded` listed into the ids of its text."""
        if ids.count(self.slot_id) != len(slots):
            raise UsageError(f"The tokenizer splits {self._slot}. Use the model's own.")
        remaining = iter(slots)
        return [next(remaining) if token == self.slot_id else token for token in ids]
