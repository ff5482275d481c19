"""The reward `model:NAME[:LABEL]`: a classifier's probability, or a reward model's score."""

import logging
from pathlib import Path
from typing import Any

import torch
import transformers

from afterword._support.pretrained import from_pretrained
from afterword.data.chats import Chat, tool_schemas
from afterword.data.messages import normalised
from afterword.data.template import ChatTemplate
from afterword.errors import UsageError, suggestion
from afterword.model.backends.choose import backend_for
from afterword.rewards.reward import Batch, Completion

log = logging.getLogger(__name__)

_TOKENS_PER_PASS = 4096


class Classifier:
    """A sequence-classification model used as a reward.

    It reads the prompt and the completion together. `source` is NAME[:LABEL], or a live model.
    """

    def __init__(self, source: Any, device: torch.device) -> None:
        if isinstance(source, str):
            name, _, label = source.rpartition(":")
            if not name or Path(source).exists():
                name, label = source, ""
            self.model = _load(name, device)
        else:  # the caller's own, which stays on its device
            self.model, name, label = source, source.config.name_or_path, ""
        self.name = Path(name).name or type(source).__name__
        self.tokenizer = _tokenizer(name, self.name)
        self.template = ChatTemplate(self.tokenizer)
        config = self.model.config
        self.label = self._label(label, config.id2label)
        positions = getattr(config, "max_position_embeddings", None) or 2**30
        self.limit = min(self.tokenizer.model_max_length, positions)
        self._has_cut = False

    def __call__(self, batch: Batch) -> list[float]:
        modes = [(module, module.training) for module in self.model.modules()]
        self.model.eval()  # dropout would make scores random
        try:
            return self._score(batch)
        finally:
            for module, was_training in modes:
                module.training = was_training

    @torch.no_grad()
    def _score(self, batch: Batch) -> list[float]:
        sequences = [self._ids(completion) for completion in batch.completions]
        pad = self.model.config.get_text_config().pad_token_id
        # With no padding id, a decoder cannot find the end of a padded sequence.
        size = 1 if pad is None else max(1, _TOKENS_PER_PASS // max(map(len, sequences)))
        scores = []
        for start in range(0, len(sequences), size):
            part = [torch.tensor(x) for x in sequences[start : start + size]]
            ids = torch.nn.utils.rnn.pad_sequence(part, batch_first=True, padding_value=pad or 0)
            mask = torch.arange(ids.shape[1]) < torch.tensor([len(x) for x in part])[:, None]
            device = self.model.device
            output = self.model(input_ids=ids.to(device), attention_mask=mask.long().to(device))
            scores += self._scores(output.logits.float()).tolist()
        return scores

    def _ids(self, completion: Completion) -> list[int]:
        prompt, special = completion.row["prompt"], True
        if isinstance(prompt, str):
            text = prompt + completion.text
        elif self.tokenizer.chat_template:
            text, special = self.template.render(_chat(completion), "finished"), False
        else:
            text = "\n".join(message.get("content", "") for message in _chat(completion).messages)
        self.tokenizer.truncation_side = "left"
        ids = self.tokenizer(
            text, add_special_tokens=special, truncation=True, max_length=self.limit
        )["input_ids"]
        if len(ids) == self.limit and not self._has_cut:
            self._has_cut = True
            log.warning("%s reads %d tokens; longer texts lose their start.", self.name, self.limit)
        return ids

    def _scores(self, logits: torch.Tensor) -> torch.Tensor:
        if self.label is None:
            return logits[:, 0]
        independent = self.model.config.problem_type == "multi_label_classification"
        is_sigmoid = independent or logits.shape[1] == 1
        return (logits.sigmoid() if is_sigmoid else logits.softmax(-1))[:, self.label]

    def _label(self, label: str, labels: dict[int, Any]) -> int | None:
        names = [str(labels[index]) for index in range(len(labels))]
        if not label and len(names) == 1:
            return None
        if not label and len(names) == 2:
            log.info("The reward is %s's probability of %r.", self.name, names[1])
            return 1
        for index, name in enumerate(names):
            if label.lower() in (name.lower(), str(index)):
                return index
        raise UsageError(
            f"{self.name} has no label {label!r}; write model:NAME:LABEL. "
            f"{suggestion(label, names)}"
        )


def _load(name: str, device: torch.device) -> Any:
    model, loading = from_pretrained(
        transformers.AutoModelForSequenceClassification,
        name,
        dtype=backend_for(device).reward_dtype,
        output_loading_info=True,
    )
    if loading["missing_keys"]:
        raise UsageError(f"{name} has no trained scoring head. Name a classifier instead.")
    return model.to(device)


def _tokenizer(source: str, name: str) -> Any:
    tokenizer = from_pretrained(transformers.AutoTokenizer, source) if source else None
    # For a folder with none, transformers makes up an empty one.
    if tokenizer is None or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UsageError(
            f"Cannot find the tokenizer of the reward model {name}. Save the model and its "
            "tokenizer in one folder, and give the reward as model:FOLDER."
        )
    return tokenizer


def _chat(completion: Completion) -> Chat:
    """Build a chat of the prompt's messages and tools, with the completion as the last reply."""
    messages = normalised(completion.row["prompt"], completion.where)
    prefill = messages.pop().get("content", "") if messages[-1]["role"] == "assistant" else ""
    messages.append({"role": "assistant", "content": prefill + completion.text})
    tools = tool_schemas(completion.row.get("tools"), completion.where)
    return Chat(messages, {"tools": tools} if tools else {}, completion.where)
