"""The parts of `make gpu-check` that check results, each in one process."""

import contextlib
import importlib.metadata
import importlib.util
import platform
import statistics
import tempfile
import traceback
from functools import partial, wraps
from pathlib import Path
from unittest import mock

import on_device
import small_runs
import tiny
import torch

import afterword
from afterword.model.backends import choose
from afterword.model.backends.cuda import graphs
from afterword.model.backends.reference.backend import Backend
from afterword.model.forward.fast import FastPath
from afterword.model.policy import Policy
from benchmarks.speed.gpu import DEVICE, PRECISION
from benchmarks.speed.gpu_fallbacks import fallbacks, unless_fallen_back

HAS_GPU = DEVICE == "cuda"
DTYPE = {"bf16": torch.bfloat16, "fp32": torch.float32}[PRECISION]


def part(checks):
    """Report each (name, check) that a part yields. One that fails does not stop the others."""

    @wraps(checks)
    def run(report, **arguments):
        with fallbacks() as messages:
            for name, check in checks(**arguments):
                try:
                    result = check()
                except Exception:
                    result = {"verdict": "failed", "reason": traceback.format_exc(limit=-6)}
                report(name=name, **unless_fallen_back(result, messages))
                messages.clear()
        report()

    return run


def judged(is_right, **figures):
    return {"verdict": "ok" if is_right else "failed", **figures}


def skipped(reason):
    return lambda: {"verdict": "skipped", "reason": reason}


@part
def machine():
    found = {"verdict": "measured", "gpu": torch.cuda.get_device_name() if HAS_GPU else None}
    found |= {"memory_gb": choose.backend_for(torch.device(DEVICE)).total_bytes() / 1e9}
    found |= {"precision": PRECISION, "python": platform.python_version()}
    for name in ("torch", "transformers", "triton", "trl"):
        try:
            found[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            found[name] = None
    yield "machine", lambda: found


@part
def kernels():
    name = "the sampler against the trainer, with Qwen2.5's biases"
    yield name + ("" if HAS_GPU else ", on the reference back end"), _sampler_gap
    if not importlib.util.find_spec("triton"):
        lack = {"verdict": "failed" if HAS_GPU else "skipped", "reason": "Triton is not installed"}
        yield "Triton's kernels and CUDA graphs", lambda: lack
        return
    from afterword.model.backends.cuda import probe
    from afterword.model.backends.cuda.triton_backend import TritonBackend

    if HAS_GPU:
        emulation, dtypes = contextlib.nullcontext, [DTYPE, torch.float32]
    else:
        from interpreted_bfloat16 import with_bfloat16

        emulation, dtypes = with_bfloat16, [torch.bfloat16, torch.float32]

    def check(kernel, shapes, dtype):
        with emulation():
            gap = probe.largest_gap(kernel, TritonBackend(torch.device(DEVICE)), shapes, dtype)
        return judged(gap <= probe.TOLERANCES[dtype], gap=gap, limit=probe.TOLERANCES[dtype])

    heads = 16 if HAS_GPU else 2  # the interpreter is slow
    plain = probe.Shapes(heads, heads // 2, 128, 128)
    widest = probe.Shapes(heads // 2, 1, 256, 256, cap=50.0, window=21, has_sinks=True)
    for dtype in dict.fromkeys(dtypes):
        where = str(dtype).removeprefix("torch.") + ("" if HAS_GPU else ", interpreted")
        for kernel in probe.KERNELS:
            yield f"{kernel} in {where}", partial(check, kernel, plain, dtype)
            if "attention" in kernel and dtype == dtypes[0]:
                name = f"{kernel} with a cap, a window and sinks, in {where}"
                yield name, partial(check, kernel, widest, dtype)
    if torch.bfloat16 != DTYPE:
        yield "the compiled kernels in bfloat16", skipped("they need a GPU that computes in it")
    yield "CUDA graphs", _graphs if HAS_GPU else skipped("they need a GPU")


def _sampler_gap():
    with mock.patch.dict(choose._BACKENDS, cpu=Backend):  # which attends in bfloat16, as a GPU does
        policy = Policy(tiny.with_large_biases().to(DEVICE), tiny.tokenizer(), torch.bfloat16)
        gap = on_device.sampler_gap(policy)
    return judged(gap < 0.02 and isinstance(policy.path, FastPath), gap=gap, limit=0.02)


def _graphs():
    policy = Policy(tiny.model().to(DEVICE), tiny.tokenizer())
    gaps = []
    for _ in range(2):  # the second replays the first's graph, on new weights and another cache
        gaps.append(on_device.sampler_gap(policy))
        for weight in policy.parameters():
            weight.data.mul_(1.01)
    is_recorded = policy.path.backend.graphs.is_possible
    return judged(max(gaps) < 1e-4 and is_recorded, gap=max(gaps), recorded=is_recorded)


@part
def methods():
    def check(method):
        with tempfile.TemporaryDirectory() as name:
            gap = on_device.gradient_gap(method, Path(name), DEVICE)
            settings = {"precision": PRECISION, "deterministic": True}
            is_exact = on_device.resumes_exactly(method, Path(name), DEVICE, **settings)
        return judged(gap < 1e-3 and is_exact, gradient_gap=gap, resumes_exactly=is_exact)

    for method in small_runs.METHODS:
        yield method, partial(check, method)


@part
def learning():
    """Teach a tiny model to write "a", and count the graphs that are recorded meanwhile."""

    def check(settings):
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.object(graphs, "_record", wraps=graphs._record) as record,
        ):
            counts, counter = [], afterword.Callback()
            counter.on_step = lambda *_: counts.append(record.call_count)
            job = {"reward": tiny.share_of_a, "steps": 30, "prompts_per_step": 2, "group_size": 8}
            job |= {"device": DEVICE, "precision": PRECISION, "callbacks": [counter]}
            tiny.train(folder, **job | settings)
            rewards = [x["reward/mean"] for x in tiny.lines(Path(folder, "metrics.jsonl"))]
        first, last = statistics.mean(rewards[:3]), statistics.mean(rewards[-3:])
        later = counts[-1] - counts[0]  # 16 sequences need only the smallest graph
        is_recorded_once = counts[0] > 0 and not later if HAS_GPU else True
        figures = {"first_reward": first, "last_reward": last, "graphs_after_step_1": later}
        return judged(last > first + 0.3 and is_recorded_once, **figures)

    yield "in full", partial(check, {"lr": 1e-2})
    yield "under LoRA", partial(check, {"lr": 2e-2, "lora_rank": 8})
