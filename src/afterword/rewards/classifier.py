"""The reward `model:NAME[:LABEL]`: a classifier's probability, or a reward model's score."""

import logging
from pathlib import Path
from typing import Any

import torch
import transformers

from afterword.errors import UsageError, suggestion
from afterword.pretrained import from_pretrained
from afterword.rewards.reward import Batch, Completion

log = logging.getLogger(__name__)

_TOKENS_PER_PASS = 4096


class Classifier:
    """Reads the prompt and the completion together."""

    def __init__(self, spec: str, device: torch.device) -> None:
        name, _, label = spec.rpartition(":")
        if not name or Path(spec).exists():
            name, label = spec, ""
        self.name = Path(name).name
        self.tokenizer = from_pretrained(transformers.AutoTokenizer, name)
        self.model, loading = from_pretrained(
            transformers.AutoModelForSequenceClassification,
            name,
            dtype=torch.float32 if device.type == "cpu" else "auto",
            output_loading_info=True,
        )
        if loading["missing_keys"]:
            raise UsageError(f"{name} has no trained scoring head. Name a classifier instead.")
        self.model.to(device).eval()
        config = self.model.config
        self.label = self._label(label, config.id2label)
        positions = getattr(config, "max_position_embeddings", None) or 2**30
        self.limit = min(self.tokenizer.model_max_length, positions)
        self._has_cut = False

    @torch.no_grad()
    def __call__(self, batch: Batch) -> list[float]:
        rows = [self._ids(completion) for completion in batch.completions]
        pad = self.model.config.get_text_config().pad_token_id
        # With no padding id, a decoder cannot find the end of a padded row.
        size = 1 if pad is None else max(1, _TOKENS_PER_PASS // max(map(len, rows)))
        scores = []
        for start in range(0, len(rows), size):
            part = [torch.tensor(row) for row in rows[start : start + size]]
            ids = torch.nn.utils.rnn.pad_sequence(part, batch_first=True, padding_value=pad or 0)
            mask = torch.arange(ids.shape[1]) < torch.tensor([len(row) for row in part])[:, None]
            device = self.model.device
            output = self.model(input_ids=ids.to(device), attention_mask=mask.long().to(device))
            scores += self._scores(output.logits.float()).tolist()
        return scores

    def _ids(self, completion: Completion) -> list[int]:
        prompt, special = completion.row["prompt"], True
        if isinstance(prompt, str):
            text = prompt + completion.text
        elif self.tokenizer.chat_template:
            reply = {"role": "assistant", "content": completion.text}
            text = self.tokenizer.apply_chat_template([*prompt, reply], tokenize=False)
            special = False
        else:
            text = "\n".join([*(str(message["content"]) for message in prompt), completion.text])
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
