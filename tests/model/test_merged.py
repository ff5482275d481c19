"""What sampling runs on an accelerator: merged matmuls, the check of them, and gathered weights."""

import peft
import pytest
import tiny
import torch
import torch.distributed as dist
from comparing import assert_same, assert_sampler_matches
from on_device import sampler_gap
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

from afterword.distributed.group import ProcessGroup
from afterword.model.backends import choose
from afterword.model.backends.reference.backend import Backend
from afterword.model.forward.fast import FastPath
from afterword.model.layers.merged import MergedLinear
from afterword.model.policy import Policy
from afterword.model.precision.frozen import hold, twin_of

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def off_the_cpu_path(monkeypatch):
    monkeypatch.setitem(choose._BACKENDS, "cpu", Backend)


def adapted(model, is_new=False, **options):
    options = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear"} | options
    return peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=is_new, **options))


def matrix_bytes(*models):
    matrices = (x for model in models for x in model.parameters() if x.ndim == 2)
    storages = (x.untyped_storage() for x in matrices)
    return sum({x.data_ptr(): x.nbytes() for x in storages}.values())


@pytest.mark.parametrize(
    "options",
    [
        {"rank_pattern": {"k_proj": 20}, "alpha_pattern": {"up_proj": 1}},
        {"target_modules": ["q_proj", "v_proj", "down_proj"]},
        {"use_dora": True},
    ],
)
def test_merged_adapters_sample_and_then_train_as_the_plain_path(options, caplog):
    fast, plain = (
        Policy(adapted(tiny.perturbed("qwen2"), **options), tiny.tokenizer(), fast=fast)
        for fast in (True, False)
    )
    for _ in range(2):
        assert_sampler_matches(fast, plain, tokens=4)
        for ours, theirs in zip(fast.parameters(), plain.parameters(), strict=True):
            if ours.requires_grad:
                theirs.data.copy_(ours.data.mul_(1.1))
    assert_same(fast, plain, tiny.ragged_rows()[:3])
    assert not caplog.text


def test_merged_adapters_round_as_the_trainer_does_beside_large_biases():
    model = adapted(tiny.with_large_biases())
    hold(model, "bf16", CPU)
    assert sampler_gap(Policy(model, tiny.tokenizer(), torch.bfloat16)) < 0.02


def test_frozen_weights_move_once_and_a_live_models_stay():
    live = adapted(tiny.model(hidden_size=256, intermediate_size=256, head_dim=64))
    before, twin = matrix_bytes(live), twin_of(live, trains=True)
    sampler_gap(Policy(twin, tiny.tokenizer()), tokens=2)
    assert matrix_bytes(live, twin) == before
    policy = Policy(live, tiny.tokenizer())
    places = [x.data_ptr() for x in live.parameters()]
    sampler_gap(policy, tokens=2)
    assert places == [x.data_ptr() for x in live.parameters()]
    assert before < matrix_bytes(live) < 1.05 * before


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("part", ["matmul", "new adapter"])
def test_the_check_at_load_finds_a_fault_that_only_sampling_has(monkeypatch, caplog, part, dtype):
    if part == "matmul":
        outputs = MergedLinear._outputs
        monkeypatch.setattr(MergedLinear, "_outputs", lambda *x: outputs(*x).roll(1, -1))
    else:
        monkeypatch.setattr(Backend, "add_adapters", lambda _, x, up, __: x[..., : up.shape[1]])
    model = tiny.model(initializer_range=0.1)
    model = model if part == "matmul" else adapted(model, is_new=True)
    policy = Policy(model, tiny.tokenizer(), dtype)
    assert "samples without merged matmuls" in caplog.text and isinstance(policy.path, FastPath)
    assert not any(x.any() for name, x in model.named_parameters() if "lora_B" in name)
    assert sampler_gap(policy, tokens=4) < 0.02


@pytest.mark.parametrize(("room", "passes"), [(1.2, 1), (0.9, 6)])
def test_a_sharded_model_is_gathered_once_a_step(monkeypatch, request, room, passes):
    """`room` is what is free, in float32 models. In bfloat16, sampling's copy is half of one."""
    policy = Policy(tiny.model(), tiny.tokenizer(), torch.bfloat16)
    size = sum(x.nbytes for x in policy.parameters())
    monkeypatch.setattr(Backend, "free_bytes", lambda _: room * size)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    request.addfinalizer(dist.destroy_process_group)
    policy.shard(CPU, ProcessGroup(), gather=None)
    policy.codec.eos_ids = frozenset()
    block, unshard, gathers = policy.shards.blocks[0], FSDPParamGroup.unshard, []

    def counted(group, *arguments, **options):
        gathers.append(block in group.modules and not group.is_unsharded)
        unshard(group, *arguments, **options)

    monkeypatch.setattr(FSDPParamGroup, "unshard", counted)
    for _ in range(3):
        gathers.clear()
        assert sampler_gap(policy, tokens=6) < 0.02
        assert sum(gathers) == passes + 1  # the last is the trainer's
        with policy.fixed_weights():
            policy(tiny.ragged_rows()[:2]).logprobs.sum().backward()
