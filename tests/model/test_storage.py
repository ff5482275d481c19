"""Frozen weights in bfloat16 and nf4, against a float32 model with the same rounded weights."""

import copy
import gc
import json
import sys
import tempfile
import types

import bitsandbytes.functional as bnb
import comparing
import families
import peft
import psutil
import pytest
import small_runs
import tiny
import torch
import torch.nn.functional as F
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import afterword
from afterword import UsageError
from afterword.distributed.group import ProcessGroup
from afterword.methods.klpo.method import build as build_klpo
from afterword.methods.registry import train_settings
from afterword.model.forward.fast import FastPath
from afterword.model.io.loading import choose_frozen_precision, load_policy, meta_model
from afterword.model.io.training_spec import TrainingSpec
from afterword.model.layers.linear import Cast, Linear
from afterword.model.lora import lora_options
from afterword.model.policy import Policy
from afterword.model.precision import frozen as holding
from afterword.model.precision import mapped, nf4, storage
from afterword.settings.model import ModelSettings
from afterword.settings.optimizer import LoraSettings
from afterword.training.method import Context

CPU, TOKENS = torch.device("cpu"), torch.tensor([[7, 8, 9, 10, 11]])
LORA = lora_options(LoraSettings(lora_rank=2))
TRAINING = TrainingSpec(LORA)


def adapted(kind):
    model = tiny.perturbed(kind, **families.TEXT.get(kind, {}))
    options = {"init_lora_weights": False, "fan_in_fan_out": kind == "gpt2"}
    return peft.get_peft_model(model, peft.LoraConfig(**LORA, **options))


def rounded_like(model, compact):
    """Round a float32 model's weights as they are in the compact one, by bitsandbytes itself."""
    stored = dict(compact.named_parameters())
    for name, weight in model.named_parameters():
        if stored[name].dtype == torch.bfloat16:
            weight.data = weight.data.bfloat16().float()
        elif stored[name].dtype == torch.uint8:
            blocks = weight.data.bfloat16().float().view(-1, 64)  # its CPU kernel needs whole ones
            packed, state = bnb.quantize_4bit(blocks, quant_type="nf4")
            weight.data = bnb.dequantize_4bit(packed, state).view_as(weight)
    return model


@pytest.mark.parametrize("precision", ["fp32", "bf16", "nf4"])
@pytest.mark.parametrize("kind", ["qwen2", "gpt2", "qwen3_moe"])
def test_a_compact_model_computes_as_float32_with_rounded_weights(kind, precision):
    holding.hold(model := adapted(kind), precision, CPU)
    fast, own = (Policy(model, tiny.tokenizer(), fast=x) for x in (True, False))
    oracle = Policy(rounded_like(adapted(kind), model), tiny.tokenizer(), fast=False)
    assert isinstance(fast.path, FastPath)
    assert (torch.uint8 in {x.dtype for x in model.parameters()}) == (precision == "nf4")
    for policy in (fast, own):
        comparing.assert_same(policy, oracle, tiny.ragged_rows()[:5])
    comparing.assert_sampler_matches(fast, oracle, tokens=3)


class Made(TorchDispatchMode):
    """Notes the tensors that are made, with at least so many elements."""

    def __init__(self, least):
        super().__init__()
        self.least, self.found = least, []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        is_new = isinstance(result, torch.Tensor) and not operation.is_view
        if is_new and result.numel() >= self.least:
            self.found.append(operation)
        return result


@pytest.mark.parametrize(("precision", "dtype"), [("fp32", torch.float32), ("nf4", torch.float32)])
def test_experts_are_not_rebuilt_for_each_token(precision, dtype):
    model = tiny.model("mixtral", num_local_experts=8, intermediate_size=256)
    holding.hold(model := peft.get_peft_model(model, peft.LoraConfig(**LORA)), precision, CPU)
    rows, counts = [afterword.Trajectory(prompt_ids=(7,), response_ids=(8,))], []
    for fast in (True, False):
        policy = Policy(model, tiny.tokenizer(), dtype, fast=fast)
        with policy.fixed_weights(sampling=True), torch.no_grad():
            policy(rows)
            with Made(least=8 * 256 * 32) as made:
                policy(rows)
        counts.append(len(made.found))
    assert counts[0] == 0 < counts[1]


@pytest.mark.parametrize("kind", ["gpt_oss", "deepseek_v3"])
def test_experts_in_bfloat16_are_close_and_train_in_float32(kind):
    fast, plain = comparing.fast_and_plain(lambda: families.model(kind), False, torch.bfloat16)
    (ours, _), (theirs, _) = (comparing.scored(x, tiny.ragged_rows()[:5]) for x in (fast, plain))
    assert 0 < (ours.logprobs - theirs.logprobs).abs().median() < 0.03
    experts = [tiny.flat_gradient(x.model.model.layers[1].mlp.experts) for x in (fast, plain)]
    assert experts[0].dtype == torch.float32 and tiny.relative_gap(*experts) < 0.2


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("precision", ["bf16", "nf4"])
def test_a_pass_keeps_no_wide_copy_of_a_frozen_matrix(precision, fast):
    model = peft.get_peft_model(tiny.model(intermediate_size=74), peft.LoraConfig(**LORA))
    holding.hold(model, precision, CPU)
    policy = Policy(model, tiny.tokenizer(), fast=fast)
    with policy.fixed_weights():
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            policy(tiny.ragged_rows()[:2])
        live = saved + [x for x in gc.get_objects() if type(x) is torch.Tensor]
        assert not [x for x in live if sorted(x.shape) == [32, 74] and x.dtype == torch.float32]


@pytest.mark.parametrize("precision", ["fp32", "bf16", "nf4"])
def test_the_meta_model_is_held_as_the_real_one(precision, tmp_path):
    name = families.saved("gemma3", tmp_path, torch.bfloat16)
    given = ModelSettings(model=name, frozen_precision=precision, fast_path=False, device="cpu")
    given = given.replace(tokenizer=tiny.tokenizer(), precision="fp32")
    real = load_policy(given, TRAINING).model
    live = given.replace(model=families.model("gemma3"))
    for meta in (meta_model(given, TRAINING), meta_model(live, TRAINING)):
        ours, theirs = (
            {k: (x.shape, x.dtype, x.requires_grad) for k, x in model.named_parameters()}
            for model in (meta, real)
        )
        assert ours == theirs and all(x.is_meta for x in meta.parameters())


def test_a_model_may_change_a_linear_layers_output_in_place():
    """Gemma 3n does, and a back end's matmul may return a view."""
    backend = types.SimpleNamespace(matmul=lambda x, w, bias=None: F.linear(x, w, bias)[:])
    layer, inputs = torch.nn.Linear(4, 3), torch.randn(2, 4)
    gradients = [
        torch.autograd.grad(forward(inputs).mul_(2).sum(), layer.weight)
        for forward in (Linear(layer, backend, Cast(torch.float32), False, True), layer)
    ]
    torch.testing.assert_close(*gradients)


def test_auto_is_bfloat16_only_off_the_cpu_or_for_a_base_that_is():
    def chosen(device, model="name", **given):
        return choose_frozen_precision(ModelSettings(model=model, **given), torch.device(device))

    assert chosen("cpu", precision="bf16") == chosen("cuda", precision="fp32") == "fp32"
    assert chosen("cuda", precision="bf16") == chosen("cpu", tiny.model().bfloat16()) == "bf16"


@pytest.mark.parametrize(("times", "expected"), [(2.9, "bf16"), (3.1, "fp32")])
def test_a_gpu_without_bfloat16_stores_in_it_what_is_large(monkeypatch, tmp_path, times, expected):
    model = tiny.model()
    model.save_pretrained(tmp_path)
    size = sum(weight.nbytes for weight in model.parameters())
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (0, times * size))
    settings = ModelSettings(model=str(tmp_path))
    assert choose_frozen_precision(settings, torch.device("cuda")) == expected


def test_a_live_bfloat16_base_is_never_converted(train):
    model, dtypes = tiny.model().bfloat16(), set()
    before = copy.deepcopy(model.state_dict())
    afterword.generate(model=model, tokenizer=tiny.tokenizer(), prompt="a", max_new_tokens=2)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)

    def note():
        dtypes.update(x.dtype for x in model.parameters() if not x.requires_grad)

    run = train(model=model, lora_rank=2, lr=0.05, callbacks=[small_runs.on("on_step", 1, note)])
    assert run.model is model and dtypes == {x.dtype for x in model.parameters()} == {
        torch.bfloat16
    }
    assert model.state_dict().keys() == before.keys()
    name = "model.layers.0.mlp.up_proj.weight"
    trained, saved = model.state_dict()[name], small_runs.weights(run.folder)[name]
    assert (trained - saved).abs().max() < 0.1 * (trained - before[name]).abs().max()


@pytest.mark.parametrize("bits", [4, 8])
def test_a_base_that_comes_quantised(train, model_folder, tmp_path, bits):
    config = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
    live = transformers.AutoModelForCausalLM.from_pretrained(
        model_folder, quantization_config=config, device_map="cpu"
    )
    live.save_pretrained(tmp_path / "quantised")
    tiny.tokenizer().save_pretrained(tmp_path / "quantised")
    with pytest.raises(UsageError, match="Quantised weights cannot train"):
        train(model=live)
    for model in (str(tmp_path / "quantised"), live):
        logits = []
        keep = afterword.Callback()
        keep.on_step = lambda run, _, logits=logits: logits.append(run.model(TOKENS).logits)
        run = train(model=model, lora_rank=2, lr=0.02, save_precision="fp32", callbacks=[keep])
        assert run.metrics["mismatch/max"] < 1e-4 and not logits[0].allclose(logits[1])
        exported = transformers.AutoModelForCausalLM.from_pretrained(run.folder / "model")
        torch.testing.assert_close(exported(TOKENS).logits, logits[1], atol=1e-4, rtol=0)
    assert storage.is_foreign(live.model.layers[0].mlp.up_proj.base_layer.weight)


@pytest.mark.parametrize(
    ("dtype", "is_exact", "held"),
    [
        (torch.bfloat16, False, torch.bfloat16),
        (torch.float32, True, torch.bfloat16),
        (torch.float32, False, torch.float32),
    ],
)
def test_the_reference_is_bfloat16_only_where_that_changes_nothing(dtype, is_exact, held):
    model = tiny.model().bfloat16().float() if is_exact else tiny.model()
    policy, rows = Policy(model, tiny.tokenizer(), dtype), tiny.ragged_rows()[:3]
    reference = holding.frozen_copy(policy, "bf16")
    assert reference.model.model.layers[0].mlp.up_proj.weight.dtype == held
    before = policy(rows).logprobs
    for weight in policy.parameters():
        assert weight.dtype == torch.float32
        weight.data.zero_()
    torch.testing.assert_close(reference(rows).logprobs, before, atol=1e-6, rtol=0)


@pytest.mark.parametrize("method", ["ppo", "klpo", "ilql", "memory"])
def test_each_kind_of_method_resumes_exactly_in_nf4(method, model_folder, tmp_path):
    given = {"model": model_folder, "lora_rank": 2}
    small_runs.train(method, tmp_path / "whole", steps=2, frozen_precision="nf4", **given)
    small_runs.train(method, tmp_path / "parts", steps=1, frozen_precision="nf4", **given)
    with pytest.raises(UsageError, match="frozen_precision was 'nf4'"):
        small_runs.train(method, tmp_path / "parts", resume=True, frozen_precision="bf16", **given)
    small_runs.train(method, tmp_path / "parts", steps=2, resume=True, **given)
    ours, theirs = (small_runs.weights(tmp_path / name) for name in ("parts", "whole"))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("given", "saved"),
    [
        ({"lora_rank": 2}, "float32"),
        ({"lora_rank": 2, "frozen_precision": "bf16"}, "float32"),
        ({"lora_rank": 2, "save_precision": "bf16"}, "bfloat16"),
        ({"frozen_precision": "bf16", "kl_coef": 0.1}, "float32"),
        ({"save_precision": "bf16"}, "bfloat16"),
    ],
)
def test_the_saved_precision(train, model_folder, given, saved):
    folder = train(model=model_folder, steps=1, **given).folder
    assert {x.dtype for x in small_runs.weights(folder).values()} == {getattr(torch, saved)}
    assert json.loads((folder / "model/config.json").read_text())["dtype"] == saved


def test_nf4_needs_an_adapter_and_its_extra(train, monkeypatch):
    with pytest.raises(UsageError, match="Give --lora-rank"):
        train(frozen_precision="nf4")
    nf4.library.cache_clear()
    monkeypatch.setitem(sys.modules, "bitsandbytes.functional", None)
    with pytest.raises(UsageError, match=r"afterword\[nf4\]"):
        train(frozen_precision="nf4", lora_rank=2)


@pytest.mark.skipif(sys.platform != "linux", reason="pages are released only there")
def test_mapped_pages_are_released_unless_they_were_changed(tmp_path):
    torch.ones(2**23).numpy().tofile(tmp_path / "file")
    read, changed = (
        torch.nn.Parameter(torch.from_file(str(tmp_path / "file"), size=2**23), False) for _ in "12"
    )
    private = torch.nn.Parameter(torch.ones(2**20), False)
    mapped.mark([read, changed, private])
    changed += 1
    assert read.sum() == 2**23
    before = psutil.Process().memory_info().rss
    for weight in (read, changed, private):
        mapped.release(weight)
    assert before - psutil.Process().memory_info().rss > 0.9 * read.nbytes
    assert read.min() == private.min() == 1 and changed.min() == 2


@pytest.mark.skipif(sys.platform != "linux", reason="weights are mapped only there")
def test_stacked_experts_wait_on_disk_until_they_are_packed(tmp_path, monkeypatch):
    name, packed = families.saved("qwen3_moe", tmp_path / "model", torch.bfloat16), []
    given, pack = ModelSettings(model=name, frozen_precision="nf4", fast_path=False), nf4.pack
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    with pytest.raises(UsageError, match=r"^Cannot keep weights in .*scratch.* Set TMPDIR"):
        load_policy(given.replace(tokenizer=tiny.tokenizer()))

    def noted(weight, device):
        packed.append((weight.ndim, mapped._is_mapped(weight)))
        return pack(weight, device)

    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(nf4, "pack", noted)
    ours = load_policy(given.replace(tokenizer=tiny.tokenizer())).model
    assert set(packed) == {(2, True), (3, True)} and not list(tmp_path.glob("scratch/afterword*"))
    holding.hold(theirs := families.model("qwen3_moe").bfloat16().requires_grad_(False), "nf4", CPU)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=0, rtol=0)


def test_a_stores_moment_head_goes_to_the_runs_device(model_folder, tmp_path, monkeypatch):
    """Under shard the model is still on the CPU while the method is built."""
    common = {"model": model_folder, "lora_rank": 2, "precision": "fp32", "device": "cpu"}
    sampling = {"data": ["a"], "reward": tiny.noise, "max_new_tokens": 2, "steps": 1}
    afterword.collect(out=tmp_path / "store", **common, **sampling)
    given = train_settings(common | {"out": "run", "rollouts": tmp_path / "store", "steps": 1})
    policy = load_policy(given.policy, TRAINING)
    monkeypatch.setattr(Context, "is_dry_run", False)
    method = build_klpo(given, Context(torch.device("meta"), ProcessGroup(), lambda: policy))
    assert [layer.weight.device.type for layer in method.learner.layers.values()] == ["meta"]
