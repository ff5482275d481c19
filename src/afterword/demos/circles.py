"""Pictures of red and blue circles, and how many are red."""

import random
import re
from typing import Any

from afterword._support.picture_files import pillow

QUESTION = "How many red circles are there? Answer with a number."
COUNTS = (1, 2, 3, 4)  # of red circles, each as likely
_GRID, _CELL, _RADIUS = 3, 128, 44
_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven")


def rows(generator: random.Random, count: int) -> list[dict[str, Any]]:
    """Draw pictures of three to seven circles. Their total says little of how many are red."""
    pillow()
    from PIL import Image, ImageDraw

    made = []
    for place in range(count):
        red = COUNTS[place % len(COUNTS)]
        total = generator.randint(max(3, red + 1), 7)
        image = Image.new("RGB", (_GRID * _CELL, _GRID * _CELL), "white")
        for number, cell in enumerate(generator.sample(range(_GRID**2), total)):
            x, y = ((at + 0.5) * _CELL + generator.randint(-12, 12) for at in divmod(cell, _GRID))
            box = x - _RADIUS, y - _RADIUS, x + _RADIUS, y + _RADIUS
            ImageDraw.Draw(image).ellipse(box, "red" if number < red else "blue")
        made.append({"prompt": QUESTION, "image": image, "answer": red})
    return made


def right_count(completions: list[Any], answer: list[int]) -> list[float]:
    """Pay a reply whose first number, in digits or as a word, is the answer."""
    pattern = re.compile(rf"\d+|\b(?:{'|'.join(_WORDS)})\b")
    found = (pattern.search(reply[-1]["content"].lower()) for reply in completions)
    pairs = zip(found, answer, strict=True)
    return [float(bool(x and x[0] in (str(right), _WORDS[right]))) for x, right in pairs]
