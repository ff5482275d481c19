"""The reward `model:NAME[:LABEL]`: a classifier's probability, or a reward model's score."""

import logging
from pathlib import Path
from typing import Any

import torch

from afterword._support.cells import structured, without_nulls
from afterword.chat.messages import Chat, normalised
from afterword.data.chats import tool_schemas
from afterword.errors import UsageError, suggestion
from afterword.model.backends.choose import backend_for
from afterword.model.io.classifiers import open_classifier
from afterword.rewards.classifier_tokens import (
    ClassifierTokens,
    form_of,
    usable_positions,
    with_reply,
)
from afterword.rewards.reward import Completion, RewardBatch
from afterword.runs.stored_models import StoredModel, resolve

log = logging.getLogger(__name__)

_TOKENS_PER_PASS = 4096


class Classifier:
    """A sequence-classification model used as a reward.

    It reads the prompt and the completion together. `source` is NAME[:LABEL], or a live model.
    """

    def __init__(self, source: Any, device: torch.device) -> None:
        stored: StoredModel | None
        if isinstance(source, str):
            name, _, label = source.rpartition(":")
            if not name or Path(source).exists():
                name, label = source, ""
            stored, dtype = resolve(name), backend_for(device).reward_dtype
            stored.warn_if_unfinished()
            self.model = open_classifier(stored, dtype, device.type == "meta").to(device)
        else:  # the caller's own, which stays on its device
            self.model, label, name = source, "", source.config.name_or_path
            stored = resolve(name) if name else None
        self.name = Path(name).name or type(source).__name__
        config = self.model.config
        self.label = self._label(label, config.id2label)
        self.tokens = ClassifierTokens(_tokenizer(stored, self.name), usable_positions(self.model))
        self._warnings: set[str] = set()

    def __call__(self, batch: RewardBatch) -> list[float]:
        modes = [(module, module.training) for module in self.model.modules()]
        self.model.eval()  # dropout would make scores random
        try:
            return self._score(batch)
        finally:
            for module, was_training in modes:
                module.training = was_training

    @torch.no_grad()
    def _score(self, batch: RewardBatch) -> list[float]:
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
        prompt, record = completion.row["prompt"], self.tokens.record
        content = prompt + completion.text if isinstance(prompt, str) else self._chat(completion)
        ids, was_cut = self.tokens.encode(content)
        if was_cut:
            lost = "start" if self.tokens.side == "left" else "end"
            self._warn(f"reads {self.tokens.limit} tokens; longer texts lose their {lost}.")
        if record and form_of(content) not in record["forms"]:
            self._warn(
                f"was trained on {record['forms'][0]} alone, and is given {form_of(content)}, so "
                "its scores may mean little. Give --chat to both runs, or to neither."
            )
        return ids

    def _chat(self, completion: Completion) -> Chat:
        """Build a chat of the prompt's messages and tools, with the completion as its reply."""
        row, where = completion.row, completion.where
        tools = tool_schemas(row.get("tools"), where)
        arguments = {"tools": tools} if tools else {}
        if self.tokens.record:  # it was trained with its rows' own
            arguments |= without_nulls(structured(row.get("chat_template_kwargs"), where) or {})
        return with_reply(Chat(normalised(row["prompt"], where), arguments, where), completion.text)

    def _warn(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            log.warning("%s %s", self.name, message)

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


def _tokenizer(stored: StoredModel | None, name: str) -> Any:
    tokenizer = stored.tokenizer_files().load_tokenizer() if stored else None
    # For a folder with none, transformers makes up an empty one.
    if tokenizer is None or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UsageError(
            f"Cannot find the tokenizer of the reward model {name}. Save the model and its "
            "tokenizer in one folder, and give the reward as model:FOLDER."
        )
    return tokenizer
