"""The parts of `make gpu-check` that each run in one process."""

import contextlib
import gc
import importlib.metadata
import importlib.util
import platform
import resource
import tempfile
import time
import traceback
from functools import partial, wraps
from pathlib import Path
from unittest import mock

import on_device
import small_runs
import tiny
import torch

from afterword.model.backends import choose
from afterword.model.backends.reference.backend import Backend
from afterword.model.forward.fast import FastPath
from afterword.model.policy import Policy
from afterword.sampling.interface import SampleRequest, SamplingParams
from afterword.sampling.sampler import PolicySampler
from benchmarks.common import train
from benchmarks.speed.gpu import DEVICE, PRECISION, task

HAS_GPU = DEVICE == "cuda"
DTYPE = {"bf16": torch.bfloat16, "fp32": torch.float32}[PRECISION]
JOBS = {
    "LoRA": {"lora_rank": 16},
    "full, with a KL penalty": {"kl_coef": 0.01},
    "LoRA in nf4": {"lora_rank": 16, "frozen_precision": "nf4"},
}


def part(checks):
    """Report each (name, check) that a part yields. One that raises does not stop the others."""

    @wraps(checks)
    def run(report, **arguments):
        for name, check in checks(**arguments):
            try:
                result = check()
            except Exception:
                result = {"verdict": "failed", "reason": traceback.format_exc(limit=-6)}
            report(name=name, **result)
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
        yield "Triton's kernels and CUDA graphs", skipped("Triton is not installed")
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
    gap, graphs = on_device.sampler_gap(policy), policy.path.backend.graphs
    return judged(gap < 1e-4 and graphs.is_possible, gap=gap, recorded=graphs.is_possible)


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
def plan(model):
    with tempfile.TemporaryDirectory() as folder:
        job = task(model, torch.bfloat16)
        for name in ("model", "tokenizer"):
            job.pop(name).save_pretrained(folder)
        job |= {"model": folder, "device": DEVICE, "steps": 2}  # the second holds Adam's state
        for name in list(JOBS)[: None if HAS_GPU else 1]:  # a process's peak cannot be reset
            if "nf4" in name and not importlib.util.find_spec("bitsandbytes"):
                yield name, skipped("bitsandbytes is not installed")
            else:
                yield name, partial(_plan_against_peak, job | JOBS[name])


def _plan_against_peak(settings):
    planned = train(**settings, dry_run=True)
    if not planned["fits"]:
        return skipped("by the plan, it does not fit")()
    if not HAS_GPU:
        train(**settings)
        return {"verdict": "measured", "planned_gb": planned["peak_gb"], "peak_gb": _rss_gb()}
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    train(**settings)
    # The need lies between these two, as the allocator keeps what is freed while there is room.
    tensors, held = torch.cuda.max_memory_allocated() / 1e9, torch.cuda.max_memory_reserved() / 1e9
    free, total = torch.cuda.mem_get_info()
    runtime = planned["memory_gb"]["runtime"]  # which the allocator does not see
    expected = planned["peak_gb"] - runtime
    return judged(
        tensors <= expected <= 1.2 * held,
        planned_gb=expected,
        allocated_gb=tensors,
        reserved_gb=held,
        planned_runtime_gb=runtime,
        runtime_gb=(total - free - torch.cuda.memory_reserved()) / 1e9,  # with other processes'
    )


def _rss_gb():
    unit = 1 if platform.system() == "Darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


@part
def sampling(model):
    """Decode at a mean context of 512, with no shared prompts, beside what bandwidth allows."""
    job, context, few, many = task(model), 512, 8, 136
    policy = Policy(job["model"], job["tokenizer"], DTYPE)
    policy.codec.eos_ids = frozenset()
    policy.kv_cache_bytes = 0.5 * policy.path.backend.total_bytes()
    weights = sum(weight.numel() for weight in policy.parameters()) * DTYPE.itemsize
    per_token, bandwidth = policy.path.cache_bytes.per_token, _bandwidth()

    def check(batch):
        if batch * (context + many) * per_token > policy.kv_cache_bytes:
            return skipped("its cache would take over half of the memory")()
        size = batch, context - (few + many) // 2
        prompts = torch.randint(2, policy.codec.vocabulary, size).tolist()
        requests = [SampleRequest(tuple(ids), (index,)) for index, ids in enumerate(prompts)]
        sample = partial(PolicySampler(policy).sample, requests)
        _, short, long = (_seconds(partial(sample, SamplingParams(n))) for n in (few, few, many))
        speed = batch * (many - few) / (long - short)  # without prefill and the graph's recording
        ceiling = batch * bandwidth / (weights + batch * context * per_token)
        figures = {"tokens_per_second": round(speed), "ceiling": round(ceiling)}
        figures |= {"share": speed / ceiling, "aim": 0.5, "bandwidth_tb": bandwidth / 1e12}
        return {"verdict": "measured", **figures}

    for batch in (64, 256) if HAS_GPU else (8,):
        yield f"{batch} sequences", partial(check, batch)


def _bandwidth():
    """Measure the bytes a second that a large copy reads and writes."""
    source, target = torch.zeros(2, 2**30 if HAS_GPU else 2**26, dtype=torch.uint8, device=DEVICE)
    return 2 * source.nbytes / min(_seconds(partial(target.copy_, source)) for _ in range(5))


def _seconds(function):
    wait = torch.get_device_module(DEVICE).synchronize
    wait()
    began = time.perf_counter()
    function()
    wait()
    return time.perf_counter() - began
