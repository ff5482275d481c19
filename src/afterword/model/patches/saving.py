"""Do the parts of `save_pretrained` that saving a tensor at a time needs.

Private interfaces: transformers' `core_model_loading` and `dynamic_module_utils`; its models'
`_auto_class`, `_keep_in_fp32_modules_strict`, `_keys_to_ignore_on_save` and `_weight_conversions`;
peft's `tuners.lora.Linear.merge`.
"""

import copy
import re
from collections.abc import Collection, Iterator
from itertools import groupby
from pathlib import Path

import transformers
from torch import Tensor
from transformers.core_model_loading import WeightRenaming, revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from afterword.model.border import Config, Layer, Network

_Named = tuple[str, Tensor]


def save_own_code(network: Network, folder: Path, config: Config) -> None:
    """Copy the model's code, if that is not transformers' own."""
    if network._auto_class is not None:
        custom_object_save(network, folder, config=config)


def float32_parts(network: Network) -> Collection[str]:
    """Return the parts of names whose weights are float32 in any precision."""
    return getattr(network, "_keep_in_fp32_modules_strict", None) or ()


def merge_unquantised(layer: Layer) -> None:
    """Merge a quantised layer's adapter as a plain one's. Its own merge would quantise the sum."""
    from peft.tuners import lora

    lora.Linear.merge(layer)


def as_in_files(network: Network, tensors: Iterator[_Named]) -> Iterator[_Named]:
    """Give tensors the names and shapes that the model's files have."""
    ignored = getattr(network, "_keys_to_ignore_on_save", None) or ()
    for group in _groups(network, tensors):
        group = {name: group.pop(name) for name in list(group) if name not in ignored}
        if isinstance(network, transformers.PreTrainedModel):
            group = revert_weight_conversion(_unquantised(network), group)
        while group:  # emptied, or it would be held while the next is made
            name = next(iter(group))
            yield name, group.pop(name)


def _groups(network: Network, tensors: Iterator[_Named]) -> Iterator[dict[str, Tensor]]:
    """Group tensors by block if the model's files may join some of them, and else not at all."""
    conversions = getattr(_unquantised(network), "_weight_conversions", None)
    if conversions is not None and all(type(x) is WeightRenaming for x in conversions):
        return map(lambda item: dict([item]), tensors)  # noqa: C417 (a generator would keep it)
    blocks = groupby(tensors, lambda item: re.findall(r"^.*?\.\d+\.", item[0]))
    return (dict(items) for _, items in blocks)


def _unquantised(network: Network) -> Network:
    """Hide from transformers the conversions by which a quantised model's files were read."""
    if getattr(network, "hf_quantizer", None) is None:
        return network
    result = copy.copy(network)
    result._weight_conversions = None
    return result
