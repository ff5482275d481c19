"""One judge of held-out reward for both trainers, which uses neither's code."""

import time

import torch
import transformers

GOAL, EVERY, MOST_STEPS = 0.85, 3, 60


class FinishLine:
    def __init__(self, report, task):
        self.report, self.task, self.seconds, self.curve = report, task, 0.0, []
        self.classifier = None

    def check(self, model, step):
        if step % EVERY:
            return
        began = time.perf_counter()
        with torch.random.fork_rng():
            torch.manual_seed(step)
            self.curve.append(self._reward(model))
        self.seconds += time.perf_counter() - began
        if self.curve[-1] >= GOAL or step == MOST_STEPS:
            reached = self.curve[-1] >= GOAL
            self.report(steps=step, reached=reached, curve=self.curve, judging=self.seconds)

    def _reward(self, model):
        self.classifier = self.classifier or classifier(self.task["reward"])
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.task["model"])
        tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
        batch = tokenizer(openings(self.task["eval_data"]), padding=True, return_tensors="pt")
        ids = model.generate(
            **batch,
            do_sample=True,
            top_k=0,
            use_cache=True,
            num_return_sequences=3,
            max_new_tokens=self.task["max_new_tokens"],
        )
        scores = self.classifier(tokenizer.batch_decode(ids, skip_special_tokens=True))
        return sum(scores) / len(scores)


def openings(path):
    return path.read_text().splitlines()


def classifier(spec):
    _, name, label = spec.split(":")
    pipeline = transformers.pipeline("text-classification", name, device="cpu")

    def scores(texts):
        ranked = pipeline(texts, top_k=None, batch_size=32)
        return [each["score"] for labels in ranked for each in labels if each["label"] == label]

    return scores
