"""Open any named model that scores text, as a sequence classifier."""

import copy

import torch
import transformers

from afterword._support.generators import kept_generators
from afterword.errors import UsageError
from afterword.model.border import Config, Network
from afterword.model.io import pretrained
from afterword.model.io.peft_files import adapter_weights, with_adapter
from afterword.model.io.saving import classifier_of
from afterword.model.io.sources import open_model, open_shape
from afterword.model.precision.frozen import hold
from afterword.runs.stored_models import StoredModel

_AUTO = transformers.AutoModelForSequenceClassification
# The last layer of a classifier's head, in decoders, in BERT and its like, and in RoBERTa.
_LAST_LAYERS = (".score.weight", ".classifier.weight", ".classifier.out_proj.weight")


@kept_generators()
def open_classifier(
    stored: StoredModel, dtype: torch.dtype | str, on_meta: bool = False
) -> Network:
    """Load a classifier on the CPU, or only its shapes. One with a random head is refused.

    A checkpoint or an adapter is float32, since merging into a narrower type would round it.
    """
    stored = stored.flat()
    if stored.checkpoint or (stored.adapter_config and stored.is_ours):
        return _trained_by_a_run(stored, on_meta)
    if stored.adapter_config:
        return _adapted(stored, on_meta)
    config = stored.files.load(transformers.AutoConfig)
    is_classifier = pretrained.auto_class(config) is _AUTO
    if on_meta and is_classifier:
        return _empty(config, config.dtype if dtype == "auto" else dtype)
    if not on_meta:
        model, loading = stored.files.load(_AUTO, dtype=dtype, output_loading_info=True)
        if is_classifier or not loading["missing_keys"]:
            pretrained.check_is_whole(stored.files, loading)
            return model
    raise _no_head(stored)


def _trained_by_a_run(stored: StoredModel, on_meta: bool) -> Network:
    if on_meta:
        config = copy.deepcopy(open_shape(stored).model.config)
        config.num_labels = 1
        return _empty(config, torch.float32)
    opened = open_model(stored, as_stored=False)
    if opened.head is None:
        raise _no_head(stored)
    model = opened.merged(torch.float32)
    hold(model, "fp32", torch.device("cpu"))
    tokenizer = stored.tokenizer_files().load_tokenizer()
    return classifier_of(model, opened.head, tokenizer)


def _adapted(stored: StoredModel, on_meta: bool) -> Network:
    """Merge an adapter that peft trained on a classifier, whose head may be in either's files."""
    import peft  # slow to import, and most runs do without

    base, weights = stored.base().flat().files, adapter_weights(stored.files)
    config = base.load(transformers.AutoConfig)
    heads = [weight for name, weight in weights.items() if name.endswith(_LAST_LAYERS)]
    if heads:
        config.num_labels = len(heads[0])
    elif pretrained.auto_class(config) is not _AUTO:
        raise _no_head(stored)
    if on_meta:
        return _empty(config, torch.float32)
    options = {"config": config, "dtype": torch.float32, "output_loading_info": True}
    model, loading = base.load(_AUTO, **options)
    supplied = {name.removeprefix("base_model.model.") for name in weights}
    pretrained.check_is_whole(
        base, loading | {"missing_keys": {*loading["missing_keys"]} - supplied}
    )
    adapted = with_adapter(model, stored.files, stored.files.load(peft.PeftConfig))
    return adapted.merge_and_unload().eval()


def _empty(config: Config, dtype: torch.dtype | str) -> Network:
    with torch.device("meta"):
        return _AUTO.from_config(config, dtype=dtype)


def _no_head(stored: StoredModel) -> UsageError:
    return UsageError(
        f"{stored.name} has no trained scoring head. Name a classifier instead, or train one with "
        "--algorithm reward_model."
    )
