"""Decode a picture's file as a person sees it: upright, in RGB, and on white where it is clear."""

import io
import warnings
from types import ModuleType
from typing import TYPE_CHECKING

from afterword.errors import UsageError

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_BYTES = 2**28
MOST_PIXELS = 80_000_000
MOST_ASPECT = 200  # a processor that enlarges the short side would make a thinner one huge
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow runs other programs for some


def pillow() -> ModuleType:
    """Import Pillow's `Image` module."""
    try:
        from PIL import Image
    except ImportError:
        raise UsageError("Pictures need Pillow: pip install 'afterword[images]'.") from None
    return Image


def decoded(content: bytes, where: str) -> tuple["Image", str]:
    """Return a file's picture, and the suffix of its format. A faulty file is refused."""
    module = pillow()
    try:
        with warnings.catch_warnings(action="ignore", category=module.DecompressionBombWarning):
            image = module.open(io.BytesIO(content), formats=_FORMATS)
        _check_size(image, where)
        if image.format == "MPO":  # a camera's JPEG, with a preview or a depth map after it
            return as_seen(image), "jpeg"
        if getattr(image, "is_animated", False):
            raise UsageError(f"{where} has several pages or frames. Save each as a picture.")
        return as_seen(image), image.format.lower()
    except UsageError:
        raise
    except module.DecompressionBombError:
        raise UsageError(f"{where} has over {MOST_PIXELS:,} pixels. Scale it down.") from None
    except module.UnidentifiedImageError:
        raise UsageError(f"{where} is not a picture in one of {', '.join(_FORMATS)}.") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise UsageError(f"{where} is cut off or damaged ({error}). Replace it.") from None


def encoded(image: "Image", where: str) -> bytes:
    """Write a picture from Python as a PNG file."""
    _check_size(image, where)
    file = io.BytesIO()
    try:
        as_seen(image).save(file, "PNG", compress_level=1)
    except (OSError, ValueError) as error:
        raise UsageError(f"{where} is cut off or damaged ({error}). Replace it.") from None
    return file.getvalue()


def as_seen(image: "Image") -> "Image":
    """Apply a picture's rotation, depth and transparency, and give it three channels."""
    from PIL import ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # `convert` would clip it at 255
        image = image.convert("I").point(lambda value: value / 257 + 0.5)
    if image.has_transparency_data:
        white = pillow().new("RGBA", image.size, "white")
        image = pillow().alpha_composite(white, image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {}  # or a PNG of it would carry the profile and transparency of its old mode
    return image


def _check_size(image: "Image", where: str) -> None:
    width, height = image.size
    if width * height > MOST_PIXELS:
        raise UsageError(f"{where} has over {MOST_PIXELS:,} pixels. Scale it down.")
    if not 0 < max(width, height) <= MOST_ASPECT * min(width, height):
        raise UsageError(
            f"{where} is {width} by {height} pixels, and one side may be at most {MOST_ASPECT} "
            "times the other. Crop it."
        )
