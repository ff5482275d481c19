"""Keep pictures whole where ids are cut, and where they are stored in arrays."""

from collections.abc import Iterable, Sequence

from afterword.chat.pictures.picture import FIRST_TOKEN, has_pictures
from afterword.errors import UsageError


def check_cut(lost: Iterable[int], where: str, setting: str) -> None:
    """Refuse a cut that takes away any of a picture."""
    if has_pictures(lost):
        raise UsageError(
            f"{where} is too long, and cutting it would lose a picture or a part of one. Raise "
            f"{setting}, or have the processor make fewer tokens, with --processor-kwargs."
        )


class PictureNumbers:
    """Gives each picture a negative number, which an array of ids can hold."""

    def __init__(self) -> None:
        self._numbers: dict[int, int] = {}
        self._tokens: list[int] = []

    def packed(self, ids: Sequence[int]) -> Sequence[int]:
        if not has_pictures(ids):
            return ids
        for token in dict.fromkeys(ids):
            if token >= FIRST_TOKEN and token not in self._numbers:
                self._numbers[token] = ~len(self._tokens)
                self._tokens.append(token)
        return [self._numbers.get(token, token) for token in ids]

    def unpacked(self, ids: list[int]) -> list[int]:
        return [self._tokens[~x] if x < 0 else x for x in ids] if self._tokens else ids
