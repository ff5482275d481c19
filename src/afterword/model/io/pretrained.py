"""Open a model's own files with transformers: as the class that holds all of its weights."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import transformers
from torch import nn

from afterword.distributed.group import ProcessGroup
from afterword.errors import UsageError
from afterword.model.border import AutoClass, Config, Network
from afterword.model.patches.loading import is_loaded, uninitialised, watching_weights
from afterword.model.precision import mapped, storage
from afterword.model.vision import processors
from afterword.runs.classifier import ScoreHead, as_language_model
from afterword.runs.model_files import ModelFiles

_NAMED = 10  # weights, in an error


def read_model(
    files: ModelFiles, as_stored: bool, text_only: bool = False, on_meta: bool = False
) -> tuple[Network, ScoreHead | None]:
    """Load a language model, with its score head if the files are a reward model's.

    It is float32. With `as_stored` its matrices are left as the files have them, and so are only
    mapped, not read. With `on_meta` it has no values, and only the config is read.
    """
    config = files.load(transformers.AutoConfig)
    kind = auto_class(config, text_only)
    if on_meta:
        with torch.device("meta"):
            model = empty_model(config, kind, files.name)
    else:
        stored = getattr(config, "dtype", None) or getattr(config.get_text_config(), "dtype", None)
        with _matrices_in(stored) if as_stored else nullcontext():
            model, loading = files.load(kind, dtype=torch.float32, output_loading_info=True)
        check_is_whole(files, loading)
        check_quantisation(model)
        mapped.mark(model.parameters())
    is_classifier = kind is transformers.AutoModelForSequenceClassification
    return as_language_model(model) if is_classifier else (model, None)


def check_is_whole(files: ModelFiles, loading: dict[str, Any]) -> None:
    """Refuse a model whose files lack some of its weights, which transformers fills at random."""
    missing, unused = loading["missing_keys"], loading["unexpected_keys"]
    if missing:
        instead = f" They have {some_of(unused)}, which the model does not use." if unused else ""
        raise UsageError(
            f"The files of {files.name} lack {some_of(missing)}, which would be random.{instead} "
            "Give a whole model, as save_pretrained writes it."
        )


def some_of(keys: Iterable[str]) -> str:
    """List the first few names of weights."""
    names = sorted(keys)
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" * (len(names) > _NAMED))


def auto_class(config: Config, text_only: bool = False) -> AutoClass:
    """Choose the class to load. AutoModelForCausalLM lacks some families, and drops some towers."""
    saved_as = "".join(config.architectures or ())
    if saved_as.endswith("ForSequenceClassification"):
        return transformers.AutoModelForSequenceClassification
    if not hasattr(config, "text_config") or config.is_encoder_decoder:
        return transformers.AutoModelForCausalLM
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    has_towers = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if has_towers and not (is_causal and (text_only or saved_as.endswith("ForCausalLM"))):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def is_text_only(names: Iterable[str]) -> bool:
    """Tell by the names of trained weights that their model had been loaded without towers."""
    return not any("language_model." in name or "text_model." in name for name in names)


def empty_model(config: Config, kind: AutoClass, name: str) -> Network:
    """Build a model whose weights are not yet set."""
    try:
        model = uninitialised(kind, config)
    except ValueError as error:
        reason = str(error).partition("\n")[0]
        raise UsageError(f"Cannot load the model {name!r} as a language model: {reason}") from None
    model.tie_weights()
    return model.eval()


def check_quantisation(model: Network) -> None:
    """Refuse a model that is still quantised in a way that cannot be read."""
    config = getattr(getattr(model, "hf_quantizer", None), "quantization_config", None)
    is_packed = any(weight.element_size() < 2 for weight in model.parameters())
    is_packed |= any("qweight" in name for name in model.state_dict())
    if config and is_packed and not storage.has_foreign(model):
        method = getattr(config.quant_method, "value", config.quant_method)
        raise UsageError(
            f"The model is quantised with {method}, and only bitsandbytes and torchao can be read. "
            "Give its unquantised form, with --frozen-precision nf4 to hold it in 4 bits."
        )


def processor_files(files: ModelFiles) -> dict[str, bytes]:
    """Read the files with which a model that has towers is given images or sound."""
    paths = {name: files.find(name) for name in processors.FILES}
    return {name: path.read_bytes() for name, path in paths.items() if path}


def experts_on_disk(processes: ProcessGroup) -> AbstractContextManager[object]:
    """Keep the experts of models that this thread loads mapped, as their other weights are.

    Most files hold each expert apart, and transformers stacks them in memory as it loads.
    """

    def moved(module: nn.Module, name: str, weight: nn.Parameter) -> None:
        if is_loaded(weight) and weight.ndim == 3 and storage.is_matrix(module, name, weight):
            mapped.move_to_disk(weight, processes)

    return watching_weights(moved)


def _matrices_in(dtype: torch.dtype | None) -> AbstractContextManager[object]:
    """Make the models that this thread builds expect their matrices in this 2-byte type.

    transformers casts each loaded tensor to the type that is expected. Asked for bfloat16 outright,
    it would round buffers and the files' few float32 tensors too.
    """

    def narrowed(module: nn.Module, name: str, weight: nn.Parameter) -> nn.Parameter | None:
        is_new = type(weight) is nn.Parameter and weight.is_meta and weight.dtype == torch.float32
        if not is_new or not storage.is_matrix(module, name, weight):
            return None
        return nn.Parameter(weight.detach().to(dtype), weight.requires_grad)

    if dtype not in (torch.bfloat16, torch.float16):
        return nullcontext()
    return watching_weights(narrowed)
