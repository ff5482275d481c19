"""The two sides of `methods.py`. Each imports its own libraries alone, for its peak memory."""

import os
import random
import tempfile
import time

_STEPS = 20  # more than are ever timed


def examples(method, model, rows, reply_tokens):
    """Rows of random words that are one token each. A reply's last token is its EOS."""
    import transformers

    tokenizer, generator = transformers.AutoTokenizer.from_pretrained(model), random.Random(0)
    texts = (tokenizer.decode([token]) for token in range(min(len(tokenizer), 4000)))
    words = [text for text in texts if text[:1] == " " and text[1:].isalpha() and text.isascii()]
    lengths = {"prompt": 4 * reply_tokens}
    if method != "distill":
        lengths |= dict.fromkeys(["chosen", "rejected"], reply_tokens - 1)
    return [
        {name: "".join(generator.choices(words, k=length)) for name, length in lengths.items()}
        for _ in range(_STEPS * rows)
    ]


def ours(report, method, model, rows, reply_tokens, precision):
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # before torch, as the command does
    import afterword
    from benchmarks.common import train

    class Timer(afterword.Callback):
        def on_step(self, run, metrics):
            phases = {x: metrics.get(f"time/{x}") for x in ("sample", "teacher")}
            report(seconds=metrics["time/step"], tokens=metrics["tokens/sampled"], **phases)

    own = {"teacher": model, "max_new_tokens": reply_tokens} if method == "distill" else {}
    train(
        algorithm=method,
        model=model,
        data=examples(method, model, rows, reply_tokens),
        prompts_per_step=rows,
        steps=_STEPS,
        lr=1e-6,
        shuffle=False,
        precision=precision,
        device="cpu",
        callbacks=[Timer()],
        **own,
    )


def _trainer(folder, method, model, rows, reply_tokens, precision, micro_batch, steps):
    import datasets
    import trl

    options = {
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": rows // micro_batch,
        "max_steps": steps,
        "learning_rate": 1e-6,
        "bf16": precision == "bf16",
        "model_init_kwargs": {"dtype": "float32"},
        "gradient_checkpointing": False,
        "disable_dropout": True,
        "use_cpu": True,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    data = datasets.Dataset.from_list(examples(method, model, rows, reply_tokens))
    if method == "dpo":
        return trl.DPOTrainer(model, args=trl.DPOConfig(folder, **options), train_dataset=data)
    if method == "reward_model":
        config = trl.RewardConfig(folder, **options)
        return trl.RewardTrainer(model, args=config, train_dataset=data)
    options |= {"teacher_model_init_kwargs": {"dtype": "float32"}}
    config = trl.DistillationConfig(folder, max_completion_length=reply_tokens, **options)
    return trl.DistillationTrainer(model, teacher_model=model, args=config, train_dataset=data)


def peer(report, micro_batch, **task):
    import transformers

    class Timer(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.began = time.perf_counter()

        def on_step_end(self, *_, **__):
            report(seconds=time.perf_counter() - self.began)

    with tempfile.TemporaryDirectory() as folder:
        trainer = _trainer(folder, **task, micro_batch=micro_batch, steps=_STEPS)
        trainer.add_callback(Timer())
        trainer.train()


def tune(report, methods, **shape):
    """Time one forward and backward pass at each size of micro-batch, in seconds a row."""
    sizes = [size for size in (1, 2, 4, 8, 16, 32) if shape["rows"] % size == 0]
    trials = {}
    for method in methods:
        with tempfile.TemporaryDirectory() as folder:
            trainer = _trainer(folder, method, **shape, micro_batch=1, steps=1)
        trainer.model.train()
        trials[method] = {}
        for size in (1, *sizes):  # the first is warm-up, and leaves gradients to add to
            batch, began = _batch(trainer, method, size, shape["reply_tokens"]), time.perf_counter()
            trainer.compute_loss(trainer.model, batch).backward()
            trials[method][size] = (time.perf_counter() - began) / size
    report(**trials)


def _batch(trainer, method, size, reply_tokens):
    """A micro-batch. Distillation samples a whole step at once, so any completions will do."""
    import torch

    rows = [trainer.train_dataset[index] for index in range(size)]
    if method != "distill":
        return trainer.data_collator(rows)
    prompts = torch.tensor(trainer.processing_class([row["prompt"] for row in rows])["input_ids"])
    ids = {"prompt_ids": prompts, "completion_ids": prompts[:, :reply_tokens]}
    return ids | {name.replace("ids", "mask"): torch.ones_like(x) for name, x in ids.items()}
