"""Choose the fastest path on which a picture gives the log-probs of the model's own forward."""

import logging
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from afterword._support.picture_files import pillow
from afterword.chat.pictures.picture import Picture, read_picture
from afterword.chat.pictures.processor import PictureProcessor
from afterword.errors import UsageError
from afterword.model.backends.choose import backend_for
from afterword.model.forward.comparison import exact_fault, read
from afterword.model.forward.fast import FastPath
from afterword.model.forward.plain import PlainPath
from afterword.model.layers.failures import reason_for
from afterword.model.patches.scope import Patch, applied
from afterword.model.vision.showing import token_types_of
from afterword.model.vision.tower import Tower
from afterword.trajectory import Trajectory

log = logging.getLogger(__name__)

_BEFORE, _AFTER, _RESPONSE = 5, 2, 3  # tokens


@torch.no_grad()
def path_for_pictures(
    path: FastPath | PlainPath, processor: PictureProcessor
) -> FastPath | PlainPath:
    """Return `path` if it reads pictures rightly, or else a plain one. If none does, refuse."""
    model, vocabulary = path.model, path.vocabulary
    if path.long_rope.limit:
        raise UsageError("pictures cannot be read under LongRoPE")
    exact = torch.promote_types(next(model.parameters()).dtype, torch.float32)
    tower = Tower(model.base_model, processor, exact, trains=False)
    plain = PlainPath(model, vocabulary, exact, own_cache=False)
    picture = _picture()
    with plain.backend.full_precision():
        inputs = processor.inputs(picture)
        output = tower.output(inputs)
        # Every reading gets these features, so the tower runs once.
        with applied([Patch(tower.body, "get_image_features", lambda *_, **__: output)]):
            row, expected = _by_own_forward(plain, tower, picture, inputs)
            tower.features(picture)

        def fault(make: Callable[[], FastPath | PlainPath]) -> str | None:
            try:
                tried = make()
                tried.tower = tower
                return exact_fault(read(tried, [row, row], keep=False), expected.repeat(2))
            except Exception as error:  # third-party code, on a layout that it has never met
                log.debug("A probe of pictures failed.", exc_info=True)
                return reason_for(error)

        if isinstance(path, FastPath):
            shape, backend = path.shape, backend_for(path.device)
            if not fault(lambda: FastPath(model, backend, shape, vocabulary, exact)):
                return path
        may_cache = isinstance(path, FastPath) or path.own_cache
        if may_cache and not fault(lambda: PlainPath(model, vocabulary, exact, True)):
            return PlainPath(model, vocabulary, path.dtype, own_cache=True)
        if fault(lambda: plain):
            raise UsageError("its family reads pictures in a way that afterword does not reproduce")
    return PlainPath(model, vocabulary, path.dtype, own_cache=False)


def _picture() -> Picture:
    """Make a wide picture, of which a processor makes few tiles."""
    pixels = np.random.default_rng(0).integers(256, size=(56, 224, 3), dtype=np.uint8)
    return read_picture(pillow().fromarray(pixels), "The probe's picture")


def _by_own_forward(
    plain: PlainPath, tower: Tower, picture: Picture, inputs: dict[str, Tensor]
) -> tuple[Trajectory, Tensor]:
    """Put a few tokens around the picture, and score the last of them as transformers would."""
    slot_id, shown = tower.processor.slot_id, inputs["input_ids"][0].tolist()
    # The first ids are often special, and a multimodal family's own come last.
    draws = np.random.default_rng(0).integers(
        3, plain.vocabulary // 2, _BEFORE + _AFTER + _RESPONSE
    )
    text = [token + (token == slot_id) for token in draws.tolist()]
    ids = [*text[:_BEFORE], *shown, *text[_BEFORE:]]
    whole = torch.tensor([ids], device=plain.device)
    arguments = {
        name: x.to(plain.device)
        for name, x in inputs.items()
        if isinstance(x, Tensor) and x.shape != inputs["input_ids"].shape
    }
    arguments |= dict.fromkeys(token_types_of(tower.body), (whole == slot_id).long())
    deltas = vars(tower.body).get("rope_deltas")
    output, _ = plain.forward(whole, use_cache=False, **arguments)
    if "rope_deltas" in vars(tower.body):  # Qwen would shift the positions of later text by them
        tower.body.rope_deltas = deltas
    logprobs = plain.restricted(output.logits[0, -_RESPONSE - 1 : -1]).log_softmax(-1)
    ours = tuple(picture.token if token == slot_id else token for token in ids)
    row = Trajectory(prompt_ids=ours[:-_RESPONSE], response_ids=ours[-_RESPONSE:])
    return row, logprobs.gather(1, whole[0, -_RESPONSE:, None])[:, 0]
