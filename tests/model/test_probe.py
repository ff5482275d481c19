"""What the probe at load accepts, what it refuses, and whom it blames."""

from functools import partial

import peft
import pytest
import tiny
import torch
import torch.distributed as dist
from on_device import sampler_gap
from torch.utils._python_dispatch import TorchDispatchMode

from afterword.distributed.group import ProcessGroup
from afterword.model.backends import choose
from afterword.model.backends.reference import kv_cache
from afterword.model.backends.reference.backend import Backend
from afterword.model.decoding import paged as decoder
from afterword.model.forward.fast import FastPath
from afterword.model.policy import Policy

aten = torch.ops.aten


@pytest.fixture
def off_the_cpu_path(monkeypatch):
    """Attend in the matmuls' precision, as every device but the CPU does."""
    monkeypatch.setitem(choose._BACKENDS, "cpu", Backend)


@pytest.mark.parametrize("has_cpu_kernels", [False, True])
@pytest.mark.parametrize("has_adapter", [False, True])
def test_large_biases_leave_the_sampler_close_to_the_trainer_in_bfloat16(
    request, has_cpu_kernels, has_adapter
):
    if not has_cpu_kernels:
        request.getfixturevalue("off_the_cpu_path")
    model = tiny.with_large_biases()
    if has_adapter:
        config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(model, config)
    policy = Policy(model, tiny.tokenizer(), torch.bfloat16)
    assert isinstance(policy.path, FastPath)
    assert sampler_gap(policy) < 0.02


def rounding_scores(layer, query, key, value, mask):
    key, value = (x.repeat_interleave(query.shape[1] // key.shape[1], 1) for x in (key, value))
    return (query @ key.mT * layer.scale + mask).softmax(-1) @ value


def test_a_fault_that_shows_only_in_bfloat16_is_found(off_the_cpu_path, monkeypatch, caplog):
    monkeypatch.setattr(kv_cache, "eager_attention", rounding_scores)
    assert isinstance(Policy(tiny.with_large_biases(), tiny.tokenizer()).path, FastPath)
    policy = Policy(tiny.with_large_biases(), tiny.tokenizer(), torch.bfloat16)
    assert not isinstance(policy.path, FastPath) and "in bfloat16 the fast path's" in caplog.text


@pytest.mark.parametrize("is_faulty", [False, True])
def test_a_sharded_model_is_probed_on_its_device(monkeypatch, request, is_faulty):
    policy = Policy(tiny.with_large_biases(), tiny.tokenizer(), torch.bfloat16)
    monkeypatch.setitem(choose._BACKENDS, "cpu", Backend)
    if is_faulty:
        monkeypatch.setattr(kv_cache, "eager_attention", rounding_scores)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    request.addfinalizer(dist.destroy_process_group)
    policy.shard(torch.device("cpu"), ProcessGroup(), gather=True)
    assert isinstance(policy.path, FastPath) != is_faulty


class TF32(TorchDispatchMode):
    """Cuts factors to 10 bits, where a GPU's switch would."""

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        is_matmul = function in (aten.mm.default, aten.addmm.default, aten.bmm.default)
        switch = torch.backends.cuda.matmul if is_matmul else torch.backends.cudnn.conv
        if (is_matmul or function is aten.convolution.default) and switch.fp32_precision == "tf32":
            first = function is aten.addmm.default
            cut = [(x.view(torch.int32) & -8192).view(x.dtype) for x in arguments[first:][:2]]
            arguments = *arguments[:first], *cut, *arguments[first + 2 :]
        return function(*arguments, **options or {})


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_tf32_does_not_fail_the_probe_and_stays_on(off_the_cpu_path, monkeypatch, request, kind):
    model = tiny.model(kind, **tiny.HYBRIDS.get(kind, {}))
    switch = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, switch, "fp32_precision", switch.fp32_precision))
    switch.fp32_precision = "tf32"
    with TF32():
        assert isinstance(Policy(model, tiny.tokenizer()).path, FastPath)
        assert switch.fp32_precision == "tf32"
        monkeypatch.setattr(Backend, "full_precision", Backend.training_allocator)  # does nothing
        assert not isinstance(Policy(model, tiny.tokenizer()).path, FastPath)


@pytest.mark.parametrize("kind", ["llama", "bloom"])  # the second fails when its cache is probed
@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("can't allocate memory"),
    ],
)
def test_a_lack_of_memory_is_not_blamed_on_the_model(kind, error, caplog):
    def fail_in_decoding(_, inputs):
        if inputs[0].shape[1] == 1:
            raise error

    model = tiny.model(kind)
    model.get_input_embeddings().register_forward_pre_hook(fail_in_decoding)
    with pytest.raises(type(error)):
        Policy(model, tiny.tokenizer())
    assert not caplog.text


def test_our_own_bug_is_not_blamed_on_the_model(monkeypatch, caplog):
    monkeypatch.setattr(decoder, "accumulate", None)
    assert not isinstance(Policy(tiny.model(), tiny.tokenizer()).path, FastPath)
    assert "afterword has a bug at model/decoding/paged.py" in caplog.text


def test_an_error_in_the_models_code_is_quoted(caplog):
    def needs_a_mask(_, arguments, options):
        if "position_ids" in options:
            torch.ones(2) + torch.ones(3)

    model = tiny.model()
    model.register_forward_pre_hook(needs_a_mask, with_kwargs=True)
    assert not isinstance(Policy(model, tiny.tokenizer()).path, FastPath)
    assert "its forward is not standard (RuntimeError: The size of tensor" in caplog.text
