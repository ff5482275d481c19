"""Run a model's vision tower on one picture at a time, and keep the features within a budget."""

import copy
import inspect
from collections import OrderedDict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from afterword.chat.pictures.picture import Picture
from afterword.chat.pictures.processor import PictureProcessor
from afterword.model.backends.choose import backend_for
from afterword.model.border import Network

CACHE_SHARE = 0.05  # of the device's memory
_DEEP = "deepstack_features"  # which Qwen3-VL adds after its first layers


class Features(NamedTuple):
    """What the language model is given of one picture."""

    levels: Tensor  # [levels, slots, width]: the embeddings, and then any for later layers
    grid: Tensor | None  # where positions have three axes
    kind: type  # of the tower's output
    axes: int | None  # of the features there; None if they are a list

    def as_output(self) -> Any:
        """Write them as `get_image_features` would."""
        axes = self.axes
        first, *later = ([x] if axes is None else x[(None,) * (axes - 2)] for x in self.levels)
        return self.kind(pooler_output=first, **{_DEEP: later} if later else {})


class _Cache(OrderedDict[str, Features]):
    """Features by their picture's digest, with the least recently used first."""

    bytes = 0


class Tower:
    """A model's way from pictures to features. `body` is the model without its head.

    A picture is read alone, by the model's own code, so its features never depend on its batch.
    """

    def __init__(
        self, body: Network, processor: PictureProcessor, dtype: torch.dtype, trains: bool
    ) -> None:
        self.body, self.processor, self.dtype, self.trains = body, processor, dtype, trains
        self.pictures_read = 0
        self._cache = _Cache()

    def __deepcopy__(self, copies: dict[int, object]) -> "Tower":
        return self.for_copy(copy.deepcopy(self.body, copies))

    def for_copy(self, body: Network) -> "Tower":
        """Return the tower of a copy of the model. If it is frozen, the two share its features."""
        twin = Tower(body, self.processor, self.dtype, self.trains)
        if not self.trains:
            twin._cache = self._cache
        return twin

    @property
    def device(self) -> torch.device:
        return self.body.get_input_embeddings().weight.device

    def features(self, picture: Picture) -> Features:
        if self.trains and torch.is_grad_enabled():
            return self._computed(picture)
        cache = self._cache
        if picture.digest not in cache:
            with torch.inference_mode(False), torch.no_grad():
                cache[picture.digest] = features = self._computed(picture)
            cache.bytes += features.levels.nbytes
            budget = CACHE_SHARE * backend_for(self.device).total_bytes()
            while cache.bytes > budget and len(cache) > 1:
                cache.bytes -= cache.popitem(last=False)[1].levels.nbytes
        cache.move_to_end(picture.digest)
        return cache[picture.digest]

    def forget_if_trained(self) -> None:
        """Drop the features of weights that may now change."""
        if self.trains:
            self._cache = _Cache()

    def output(self, inputs: dict[str, Any]) -> Any:
        """Call the model's `get_image_features` on what its processor made."""
        wanted, device = inspect.signature(self.body.get_image_features).parameters, self.device
        own = {name: x.to(device) for name, x in inputs.items() if name in wanted}
        casts = self.dtype == torch.bfloat16
        self.pictures_read += 1
        with torch.autocast(device.type, torch.bfloat16, casts, cache_enabled=False):
            return self.body.get_image_features(**own, return_dict=True)

    def _computed(self, picture: Picture) -> Features:
        inputs = self.processor.inputs(picture)
        output = self.output(inputs)
        levels = [output.pooler_output, *(getattr(output, _DEEP, None) or ())]
        form = type(output), getattr(output.pooler_output, "ndim", None)
        return Features(torch.stack(list(map(_flat, levels))), inputs.get("image_grid_thw"), *form)


def _flat(features: Any) -> Tensor:
    if isinstance(features, Tensor):
        return features.flatten(0, -2)
    return torch.cat(list(map(_flat, features)))
