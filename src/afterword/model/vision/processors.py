"""Load a model's processor from the files that came with it, and save it again."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers

from afterword._support.picture_files import pillow
from afterword.errors import UsageError, suggestion
from afterword.model.border import Network, Tokenizer

FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    "chat_template.json",
)
_PICTURE = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "a"}]}]


def load_processor(
    files: Mapping[str, bytes], network: Network, tokenizer: Tokenizer, options: Mapping[str, Any]
) -> Any:
    """Build the processor around this tokenizer's vocabulary, with the user's `options`."""
    pillow()
    if not files:
        raise UsageError("it has no processor. From Python, give one as the tokenizer")
    with tempfile.TemporaryDirectory() as folder:
        network.config.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        if "chat_template.json" in files:  # it is the processor's own
            Path(folder, "chat_template.jinja").unlink(missing_ok=True)
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        processor = transformers.AutoProcessor.from_pretrained(folder, **options)
    images = processor.image_processor
    known = {*vars(processor), *dir(images), *images.valid_kwargs.__annotations__}
    for name in options.keys() - known:
        hint = suggestion(name, sorted(images.valid_kwargs.__annotations__))
        raise UsageError(f"its processor has no option {name!r}, from processor_kwargs. {hint}")
    return processor


def files_of(processor: Any) -> dict[str, bytes]:
    """Return the files from which `load_processor` would build this one again."""
    with tempfile.TemporaryDirectory() as folder:
        processor.save_pretrained(folder)
        return {x.name: x.read_bytes() for x in Path(folder).iterdir() if x.name in FILES}


def shows_pictures(tokenizer: Tokenizer, placeholder: str) -> bool:
    """Check whether a tokenizer's chat template writes a picture's placeholder."""
    try:
        return placeholder in tokenizer.apply_chat_template(_PICTURE, tokenize=False)
    except Exception:  # a template is a program, and can raise anything
        return False
