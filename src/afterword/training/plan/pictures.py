"""The memory that pictures take: their kept features, and the tower's activations."""

from typing import NamedTuple

from afterword.model.policy import Policy
from afterword.model.vision.tower import CACHE_SHARE
from afterword.training.method import Workload
from afterword.training.plan.activations import FLOAT

_LAYER_VECTORS = 16  # of the tower's width, that one of its layers makes for each patch
_USUAL_NUMBERS = 3 * 1024**2  # in a picture's pixels, where episodes may bring any


class PictureBytes(NamedTuple):
    """All are 0 for a policy that is given no pictures."""

    kept: int = 0  # features, for the whole run
    reading: int = 0  # one picture, with no gradient
    training: int = 0  # what a trained tower keeps for the backward pass, of one picture

    @classmethod
    def of(cls, policy: Policy, workloads: list[Workload], device_bytes: float) -> "PictureBytes":
        tower = policy.path.tower
        if tower is None:
            return cls()
        has_turns = any(work.has_turns for work in workloads)
        config = policy.network.config.vision_config
        levels = 1 + len(getattr(config, "deepstack_visual_indexes", ()))
        kept = int(CACHE_SHARE * device_bytes)
        if not has_turns:  # as if every token of the data were a picture's
            tokens = sum(sum(work.lengths) for work in workloads)
            kept = min(kept, tokens * levels * policy.width * FLOAT)
        numbers = max(tower.processor.most_numbers, has_turns * _USUAL_NUMBERS)
        patches = numbers // (3 * config.patch_size**2)
        layer = patches * config.hidden_size * _LAYER_VECTORS * FLOAT
        layers = getattr(config, "depth", None) or config.num_hidden_layers
        return cls(kept, layer + numbers * FLOAT, tower.trains * layers * layer)
