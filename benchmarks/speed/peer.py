"""TRL's side, with float32 weights and no activation checkpointing, as ours has."""

import tempfile
import time

import datasets
import peft
import transformers
import trl

from benchmarks.common import DEMO
from benchmarks.speed import workloads
from benchmarks.speed.finish_line import MOST_STEPS, FinishLine, classifier, openings


def train(task, precision, micro_batch, continuous, callback, **options):
    is_named = isinstance(task["model"], str)
    with tempfile.TemporaryDirectory() as folder:
        config = trl.GRPOConfig(
            folder,
            num_generations=task["group_size"],
            max_completion_length=task["max_new_tokens"],
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=task["prompts_per_step"]
            * task["group_size"]
            // micro_batch,
            use_transformers_continuous_batching=continuous,
            # By default its cache takes half of the memory, and filling that is slow.
            transformers_continuous_batching_config={"max_memory_percent": 0.1},
            bf16=precision == "bf16",
            model_init_kwargs={"dtype": "float32"} if is_named else None,
            gradient_checkpointing=False,
            disable_dropout=True,
            use_cpu=is_named or task["model"].device.type == "cpu",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **options,
        )
        rows = datasets.Dataset.from_list(task["data"])
        extras = {"processing_class": task.get("tokenizer"), "callbacks": [callback]}
        if rank := task.get("lora_rank"):
            extras["peft_config"] = peft.LoraConfig(
                r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM"
            )
        trl.GRPOTrainer(task["model"], task["reward"], config, rows, **extras).train()


def steps(report, workload, folder, precision, micro_batch, continuous):
    timed(report, workloads.load(workload, folder), precision, micro_batch, continuous)


def pictures(report, prompts, precision, micro_batch):
    task = workloads.pictures(prompts)
    # Its fastest way: float32 weights under autocast take half as long again.
    dtype = "bfloat16" if precision == "bf16" else "float32"
    model = transformers.AutoModelForImageTextToText.from_pretrained(task["model"], dtype=dtype)
    for tower in (model.model.vision_model, model.model.connector):
        tower.requires_grad_(False)
    processor = transformers.AutoProcessor.from_pretrained(
        task["model"], **task["processor_kwargs"]
    )
    timed(report, task | {"model": model, "tokenizer": processor}, precision, micro_batch, False)


def timed(report, task, precision, micro_batch, continuous):
    marks = {}

    def reward(completions, completion_ids, **columns):
        marks.update(sampled=time.perf_counter(), tokens=sum(map(len, completion_ids)))
        return task["reward"](completions, **columns)

    class Timer(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.began = time.perf_counter()

        def on_step_end(self, *_, **__):
            seconds, sampling = time.perf_counter() - self.began, marks["sampled"] - self.began
            report(seconds=seconds, sampling=sampling, tokens=marks["tokens"])

    options = {"max_steps": 1000, "shuffle_dataset": False}
    train(task | {"reward": reward}, precision, micro_batch, continuous, Timer(), **options)


def pass_positions():
    """TRL trains left-padded rows without position ids, so at other positions than it sampled."""
    forward = transformers.GPT2Model.forward

    def with_positions(model, *inputs, attention_mask=None, position_ids=None, **options):
        if position_ids is None and attention_mask is not None:
            position_ids = (attention_mask.cumsum(1) - 1).clamp(min=0)
        given = {"attention_mask": attention_mask, "position_ids": position_ids}
        return forward(model, *inputs, **given, **options)

    transformers.GPT2Model.forward = with_positions


def race(report, seed, precision, micro_batch, continuous, positions=False):
    if positions:
        pass_positions()
    line, scores = FinishLine(report, DEMO), classifier(DEMO["reward"])

    def reward(prompts, completions, **_):
        return scores([start + rest for start, rest in zip(prompts, completions, strict=True)])

    class Judge(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            line.check(model, state.global_step)

    data = [{"prompt": opening} for opening in openings(DEMO["data"])]
    train(
        DEMO | {"data": data, "reward": reward},
        precision,
        micro_batch,
        continuous,
        Judge(),
        seed=seed,
        max_steps=MOST_STEPS,
        learning_rate=DEMO["lr"],
        lr_scheduler_type="constant",
        loss_type="dapo",
        epsilon_high=0.28,
        beta=DEMO["kl_coef"],
        use_bias_correction_kl=False,
    )
