"""A picture, known by its pixels, and the token that stands for it among ids."""

import base64
import binascii
import hashlib
import sys
import threading
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self
from weakref import WeakValueDictionary

from afterword._support import picture_files
from afterword.errors import UsageError

if TYPE_CHECKING:
    from PIL.Image import Image

    from afterword.trajectory import Row

FIRST_TOKEN = 1 << 128  # no tokenizer has such an id, and no tensor can hold one
FOLDER = "pictures"  # in a run's folder

_by_pixels: "WeakValueDictionary[str, Picture]" = WeakValueDictionary()
_by_file: "WeakValueDictionary[str, Picture]" = WeakValueDictionary()  # so each is decoded once
_lock = threading.Lock()


class Picture:
    """A picture that has been checked. Those with the same pixels are one object.

    It holds its file's bytes, or only its path, and is decoded again at each use.
    """

    def __init__(self, digest: str, size: tuple[int, int], suffix: str, file: bytes | Path) -> None:
        self.digest, self.size, self._suffix, self._file = digest, size, suffix, file

    @classmethod
    def known(cls, digest: str) -> "Picture":
        """Return the picture with this digest, which something must still hold."""
        return _by_pixels[digest]

    @cached_property
    def token(self) -> "PictureToken":
        return PictureToken(self)

    def content(self) -> bytes:
        """Return the bytes of its file."""
        if isinstance(self._file, bytes):
            return self._file
        path, where = self._file, f"The picture {self._file}"
        content = _read(path, where)
        if _of_file(content, where, path) is not self:
            raise UsageError(f"{where} has changed since it was read. Restore it.")
        return content

    def open(self) -> "Image":
        """Decode it as a PIL image in RGB."""
        return picture_files.decoded(self.content(), "A picture")[0]

    def data_url(self) -> str:
        return f"data:image/{self._suffix};base64,{base64.b64encode(self.content()).decode()}"

    def __str__(self) -> str:
        """Name its file in a run's folder, as the logs do."""
        return f"{FOLDER}/{self.digest}.{self._suffix}"

    def __repr__(self) -> str:
        return f"Picture({self.digest})"

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __reduce__(self) -> tuple[object, ...]:
        return _interned, (self.digest, self.size, self._suffix, self._file)


class PictureToken(int):
    """The id in each of a picture's slots, in place of the model's one placeholder.

    Its value comes from the pixels. So whatever shares work between equal ids, as the KV cache and
    a packed batch do, tells pictures apart without knowing of them.
    """

    picture: Picture

    def __new__(cls, picture: Picture) -> Self:
        token = super().__new__(cls, FIRST_TOKEN + int(picture.digest, 16))
        token.picture = picture
        return token

    def __reduce__(self) -> tuple[object, ...]:
        return getattr, (self.picture, "token")


def has_pictures(ids: Iterable[int]) -> bool:
    return max(ids, default=0) >= FIRST_TOKEN


def rows_have_pictures(rows: Iterable["Row"]) -> bool:
    return any(has_pictures(row.prompt_ids + row.response_ids) for row in rows)


def without_pictures(ids: Iterable[int]) -> list[int]:
    return [token for token in ids if token < FIRST_TOKEN]


def is_image(value: object) -> bool:
    """Check for a `Picture` or a PIL image."""
    module = sys.modules.get("PIL.Image")  # an image exists only once that is imported
    return isinstance(value, Picture) or bool(module and isinstance(value, module.Image))


def read_picture(value: object, where: str, folder: Path | None = None) -> Picture:
    """Read a PIL image, a file's bytes, a `data:` URL, a `Path`, or an object that holds one.

    Only with `folder` can text name a file, relative to that. No URL is ever fetched.
    """
    if isinstance(value, Mapping):
        value = _held(value)
    if isinstance(value, Picture):
        return value
    if is_image(value):
        value = picture_files.encoded(value, where)  # type: ignore[arg-type]
    elif isinstance(value, str):
        value = _from_text(value.strip(), where, folder)
    if isinstance(value, Path):
        path = ((folder or Path()) / value.expanduser()).absolute()
        where = f"{where} ({path})"
        return _of_file(_read(path, where), where, path)
    if not isinstance(value, bytes | bytearray):
        raise UsageError(
            f"{where} is {value!r:.40}. A picture is a PIL image, a data: URL or, in a table, "
            "a path."
        )
    return _of_file(bytes(value), where)


def _held(holder: Mapping[str, object]) -> object:
    """Take the file from the struct of `datasets`, or from an object of OpenAI's or Anthropic's."""
    if holder.get("type") == "base64":
        return f"data:;base64,{holder.get('data')}"
    return next(filter(None, map(holder.get, ("bytes", "image", "url", "path"))), holder)


def _from_text(text: str, where: str, folder: Path | None) -> bytes | Path:
    scheme = text[:8].lower()
    if scheme.startswith("data:"):
        try:
            return base64.b64decode(text.partition(",")[2])
        except (binascii.Error, ValueError):
            raise UsageError(f"{where} is a data: URL whose base64 is cut off.") from None
    if folder is None:
        raise UsageError(
            f"{where} names a file or a URL, which is never opened. Send the picture itself, as a "
            "data: URL or, from Python, as a PIL image."
        )
    if scheme.startswith(("http://", "https://")):
        raise UsageError(f"{where} is a URL, which is not fetched. Download it, and give its path.")
    return Path(text.removeprefix("file://"))


def _read(path: Path, where: str) -> bytes:
    try:
        if not path.is_file():
            raise UsageError(f"{where} does not exist. Paths start at the data's folder.")
        if path.stat().st_size > picture_files.MOST_BYTES:
            raise UsageError(f"{where} has over {picture_files.MOST_BYTES:,} bytes. Scale it down.")
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"{where} cannot be read: {error.strerror}.") from None


def _of_file(content: bytes, where: str, path: Path | None = None) -> Picture:
    name = hashlib.sha256(content).hexdigest() + str(path)
    picture = _by_file.get(name)
    if picture is None:
        image, suffix = picture_files.decoded(content, where)
        digest = hashlib.sha256(repr(image.size).encode())
        digest.update(image.tobytes())
        picture = _interned(digest.hexdigest()[:32], image.size, suffix, path or content)
        _by_file[name] = picture
    return picture


def _interned(digest: str, size: tuple[int, int], suffix: str, file: bytes | Path) -> Picture:
    with _lock:
        picture = _by_pixels.setdefault(digest, Picture(digest, size, suffix, file))
        if isinstance(picture._file, Path):  # an earlier file of the same pixels may be gone
            picture._suffix, picture._file = suffix, file
        return picture
