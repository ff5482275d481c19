"""afterword's side."""

import shutil
import time

import tokenizers
import transformers

import afterword
from benchmarks.common import DEMO, train
from benchmarks.speed import arithmetic, workloads
from benchmarks.speed.finish_line import MOST_STEPS, FinishLine

# The loss that TRL has too, at a fixed rate.
TIMED = {"algorithm": "dapo", "lr": 1e-6, "shuffle": False, "device": "cpu"}


class Timer(afterword.Callback):
    def __init__(self, report):
        self.report = report

    def on_batch(self, run, trajectories):
        self.rows, self.scored = trajectories, time.perf_counter()

    def on_gradient(self, run):
        self.backward_done = time.perf_counter()

    def on_update(self, run):
        self.updated = time.perf_counter()

    def on_step(self, run, metrics):
        trained = arithmetic.trained(self.rows)
        self.report(
            seconds=metrics["time/step"],
            sampling=metrics["time/sample"],
            gradient=self.backward_done - self.scored,
            optimiser=self.updated - self.backward_done,
            tokens=sum(len(row.response_ids) for row in self.rows),
            computed=metrics.get("tokens/computed"),  # which older versions do not log
            distinct=len(arithmetic.prefixes(x.prompt_ids + x.response_ids for x in trained)),
            flop=arithmetic.useful_flop(run.model, self.rows),
            gap=metrics["mismatch/mean"],
        )


def steps(report, workload, folder, precision):
    timed(report, workloads.load(workload, folder), precision)


def pictures(report, prompts, precision):
    timed(report, workloads.pictures(prompts), precision)


def timed(report, task, precision):
    train(**task, **TIMED, steps=1000, precision=precision, callbacks=[Timer(report)])


def warm_start(report, folder):
    """Teach the form of the answers in `words`, unless that has been done."""
    out = workloads.warm_run(folder)
    if not (out / "model").exists():
        settings = workloads.WARM_START | {"shuffle": False, "precision": "fp32", "device": "cpu"}
        shutil.rmtree(out, ignore_errors=True)
        data = workloads.demonstrations(folder)
        afterword.train(model=workloads.SMOLLM, data=data, out=out, checkpoint_every=0, **settings)
    report()


def large_vocabulary(report, length):
    """One step of a model that is nearly all head."""
    words = tokenizers.models.WordLevel({str(n): n for n in range(150_000)}, unk_token="0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), eos_token="2"
    )
    config = transformers.LlamaConfig(
        vocab_size=150_000,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    train(
        model=transformers.LlamaForCausalLM(config),
        tokenizer=tokenizer,
        data=["7"],
        reward=workloads.checksum,
        prompts_per_step=1,
        max_new_tokens=length,
        max_batch_tokens=2**20,  # all in one pass, or micro-batches would hide the logits
        device="cpu",
        callbacks=[Timer(report)],
    )


def demo(report, precision, seed):
    run = train(**DEMO, seed=seed, precision=precision, device="cpu")
    report(rewards=[line["reward/mean"] for line in run.evaluations])


def race(report, seed, precision):
    class Judge(afterword.Callback):
        def on_step(self, run, metrics):
            line.check(run.model, run.step)

    line = FinishLine(report, DEMO)
    settings = {name: value for name, value in DEMO.items() if not name.startswith("eval_")}
    settings |= {"steps": MOST_STEPS, "seed": seed, "precision": precision, "device": "cpu"}
    train(**settings, kl_estimator="k3", callbacks=[Judge()])  # TRL has no other
