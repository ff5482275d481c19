"""Convert between a language model with a score head and transformers' sequence classifier."""

import copy
import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from torch import nn

from afterword.errors import UsageError


class ScoreHead(nn.Module):
    """A reward model's head on the last hidden state. It starts by scoring everything 0."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.score = nn.Linear(width, 1, bias=False)
        nn.init.zeros_(self.score.weight)


def as_classifier(model: Any, head: ScoreHead, tokenizer: Any) -> Any:
    """Build a sequence classifier that shares a language model's body, and has this head."""
    config = copy.deepcopy(model.config)
    for part in (config, config.get_text_config()):
        part.num_labels, part.pad_token_id = 1, tokenizer.pad_token_id
    classifier = None
    if type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        classifier = _around(model, transformers.AutoModelForSequenceClassification, config)
    if not _has_score_head(classifier):
        raise UsageError(
            f"transformers has no sequence classifier for {config.model_type} that scores the last "
            "token, so this model cannot become a reward model. Choose another, such as a Llama."
        )
    assert classifier is not None
    classifier.score = copy.deepcopy(head.score).to(model.device, model.dtype)
    return classifier


def as_language_model(classifier: Any) -> tuple[Any, ScoreHead]:
    """Split a sequence classifier into a language model and a head, which share its weights.

    The language model's own head is its embeddings, and means nothing.
    """
    if not _has_score_head(classifier):
        raise UsageError(
            f"{type(classifier).__name__} is not a decoder with one score, so training cannot go "
            "on from it. Give --model a language model, or such a reward model."
        )
    # The config is shared too: the body reads its attention function from there.
    model = _around(classifier, transformers.AutoModelForCausalLM, classifier.config)
    layer = model.get_output_embeddings()
    layer.weight, layer.bias = model.get_input_embeddings().weight, None
    head = ScoreHead(classifier.score.in_features)
    head.score = classifier.score.float()
    return model, head


def add_score_to_adapter(folder: Path, head: ScoreHead) -> None:
    """Make a saved LoRA adapter one that peft loads as a sequence classifier's."""
    weights, settings = folder / "adapter_model.safetensors", folder / "adapter_config.json"
    tensors = safetensors.torch.load(weights.read_bytes())
    tensors["base_model.model.score.weight"] = head.score.weight.detach().cpu()
    safetensors.torch.save_file(tensors, weights, {"format": "pt"})
    config = json.loads(settings.read_text(encoding="utf-8"))
    config["task_type"] = "SEQ_CLS"
    config["modules_to_save"] = [*(config.get("modules_to_save") or []), "score"]
    settings.write_text(json.dumps(config, indent=2), encoding="utf-8")


def _around(model: Any, auto_class: Any, config: Any) -> Any:
    """Build a model of another kind around this one's body. Its head has no weights yet."""
    with torch.device("meta"):
        other = auto_class.from_config(config)
    setattr(other, other.base_model_prefix, model.base_model)
    return other.eval()


def _has_score_head(classifier: Any) -> bool:
    score = getattr(classifier, "score", None)
    return isinstance(score, nn.Linear) and score.out_features == 1 and score.bias is None
