"""Make a policy ready for pictures. Until then it refuses them, and text pays nothing for them."""

import logging
from dataclasses import replace

from afterword.chat.pictures.processor import PictureProcessor
from afterword.errors import UsageError, is_out_of_memory
from afterword.model.blocks import towers_of
from afterword.model.forward.fast import FastPath
from afterword.model.forward.picture_probe import path_for_pictures
from afterword.model.forward.plain import PlainPath
from afterword.model.policy import Policy
from afterword.model.vision.processors import files_of, load_processor, shows_pictures
from afterword.model.vision.tower import Tower

log = logging.getLogger(__name__)


def allow_pictures(policy: Policy, are_certain: bool = True) -> None:
    """Load the processor and probe the path, or note why a picture must be refused.

    Unless pictures `are_certain` to come, neither the path nor the chat template is given up for
    them. Nothing else may be using the model meanwhile.
    """
    if policy.path.tower or policy.is_blind:
        return
    name = policy.origin.name or "the model"
    if not towers_of(policy.network):
        policy.refuse_pictures(f"{name} has no vision tower. Use a model that has, or remove it")
        return
    try:
        _prepare(policy, are_certain)
    except Exception as error:  # a processor is third-party code, and text may do without it
        if is_out_of_memory(error):
            raise
        log.debug("The model cannot be given pictures.", exc_info=True)
        reason = " ".join(str(error).split())[:400].rstrip(".")
        policy.codec.why_no_pictures = f"{name} cannot be given one: {reason}"


def allow_like(twin: Policy, policy: Policy) -> None:
    """Give a frozen copy, which was made before pictures were allowed, the policy's way."""
    path, network = policy.path, twin.network
    if path.tower:
        if isinstance(path, PlainPath):
            twin.path = PlainPath(network, path.vocabulary, path.dtype, path.own_cache)
        twin.path.tower = path.tower.for_copy(network.base_model)


def _prepare(policy: Policy, are_certain: bool) -> None:
    network, origin, tokenizer = policy.network, policy.origin, policy.codec.tokenizer
    own = load_processor(origin.processor_files, network, tokenizer, origin.processor_options)
    processor = PictureProcessor(own, network.config.image_token_id)
    path = policy.path
    assert isinstance(path, FastPath | PlainPath)
    if policy.device.type != "meta":
        path = path_for_pictures(path, processor)
    if isinstance(path, PlainPath) and isinstance(policy.path, FastPath):
        if not are_certain:
            raise UsageError("it reads pictures only on the plain path. Give --no-fast-path")
        log.warning(
            "%s takes a slower path with the same results, as the fast one does not reproduce how "
            "it reads pictures. It trains by its own forward.",
            type(network).__name__,
        )
    may_change = are_certain or not tokenizer.chat_template
    if may_change and own.chat_template and not shows_pictures(tokenizer, processor.placeholder):
        tokenizer.chat_template = own.chat_template
    if origin.processor_options:  # so that what is saved reads pictures as it was trained to
        policy.origin = replace(origin, processor_files=files_of(own))
    path.tower = Tower(network.base_model, processor, policy.dtype, origin.trains_tower)
    policy.path, policy.codec.pictures = path, processor
