"""The parts of `make gpu-check` that measure a model of a real size: its memory and speed."""

import gc
import importlib.metadata
import importlib.util
import platform
import resource
import tempfile
import time
from functools import partial

import torch

from afterword.model.policy import Policy
from afterword.sampling.interface import SampleRequest, SamplingParams
from afterword.sampling.sampler import PolicySampler
from benchmarks.common import train
from benchmarks.speed.gpu import DEVICE, task
from benchmarks.speed.gpu_parts import DTYPE, HAS_GPU, judged, part, skipped

JOBS = {
    "LoRA": {"lora_rank": 16},
    "full, with a KL penalty": {"kl_coef": 0.01},
    "LoRA in nf4": {"lora_rank": 16, "frozen_precision": "nf4"},
}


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
