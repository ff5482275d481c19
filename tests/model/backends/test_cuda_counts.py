"""Count the CUDA back end's recordings and kernels, by the stand-in for its graphs."""

import peft
import pytest
import tiny
import torch
import torch.distributed as dist
from cuda_or_stand_in import cuda_back_end, needs_stand_in, needs_triton

from afterword.distributed.group import ProcessGroup
from afterword.model.backends.cuda.backend import CudaBackend
from afterword.model.backends.cuda.replays import Replays
from afterword.model.forward.comparison import probe_rows
from afterword.model.forward.fast import FastPath
from afterword.model.forward.head import HeadShape
from afterword.model.forward.sampling_probe import check_sampling
from afterword.model.io.loading import load_policy
from afterword.model.policy import Policy
from afterword.model.precision.frozen import hold
from afterword.sampling.interface import SampleRequest, SamplingParams
from afterword.sampling.sampler import PolicySampler
from afterword.settings.model import ModelSettings

pytestmark = [needs_triton, needs_stand_in]

CPU = torch.device("cpu")
SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.fixture
def recorder(monkeypatch):
    """The interpreter is slow, so leave the probes at load to the tests of them."""
    from afterword.model.backends.cuda.triton_backend import TritonBackend

    def unprobed(model, vocabulary, dtype, *_):
        return FastPath(model, TritonBackend(CPU), HeadShape(), vocabulary, dtype)

    monkeypatch.setattr("afterword.model.policy.choose_path", unprobed)
    monkeypatch.setattr("afterword.model.policy.check_sampling", lambda _: None)
    with cuda_back_end() as stand_in, pytest.MonkeyPatch.context() as patch:
        patch.setattr("afterword.model.backends.cuda.kv_cache._PROGRAMS", 1)
        yield stand_in


def new_policy(kind="llama", lora=False, dtype=torch.float32, **options):
    model = tiny.perturbed(kind, **SMALL | options)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))
        hold(model, "bf16" if dtype == torch.bfloat16 else "fp32", CPU)
    return Policy(model, tiny.tokenizer(), dtype)


def sample(policy, tokens):
    policy.codec.eos_ids = frozenset()
    return PolicySampler(policy).sample([SampleRequest((8, 9), (0,))], SamplingParams(tokens))


def sampler_gap(policy, tokens=3):
    rows = sample(policy, tokens)
    plain = Policy(policy.model, tiny.tokenizer(), fast=False)
    sampled = torch.tensor([x for row in rows for x in row.sampler_logprobs])
    scorer = policy if policy.shards else plain
    return float((scorer(rows).logprobs.detach() - sampled).abs().max())


@pytest.mark.parametrize("lora", [{}, {"lora_rank": 2, "frozen_precision": "bf16"}])
def test_a_run_records_its_graph_once(recorder, tmp_path, lora):
    shape = {"prompts_per_step": 1, "group_size": 2, "max_new_tokens": 3, "steps": 3}
    model = tiny.perturbed("qwen2", **SMALL)
    tiny.train(tmp_path, model=model, precision="bf16", lr=0.05, **shape, **lora)
    assert recorder.recordings == 1 and recorder.replays >= 5
    gaps = [line["mismatch/mean"] for line in tiny.lines(tmp_path / "metrics.jsonl")]
    assert len(gaps) == 3 and max(gaps) < 0.02  # so each replay read its own step's weights


def test_a_graph_is_recorded_again_only_when_what_it_reads_has_moved(recorder, monkeypatch):
    policy = new_policy(lora=True)

    def recordings():
        before = recorder.recordings
        assert sampler_gap(policy) < 1e-4
        return recorder.recordings - before

    assert recordings() == 1
    for weight in filter(lambda x: x.requires_grad, policy.parameters()):
        weight.data += 0.2 * torch.randn_like(weight)
    assert recordings() == 0  # though the KV cache is another
    policy.frozen_copy()
    assert recordings() == 0
    norm = policy.network.model.norm.weight
    norm.data = 2 * norm.data
    assert recordings() == 1
    with policy.model.disable_adapter():
        assert recordings() == 1
    monkeypatch.setattr(CudaBackend, "lasting_share", 0)
    assert [recordings(), recordings()] == [1, 1]


def test_a_graph_that_outlived_a_copy_of_the_weights_would_be_found(recorder, monkeypatch):
    monkeypatch.setattr(Replays, "lasting", lambda self, key, copy: copy)
    policy = new_policy()
    sampler_gap(policy)
    with pytest.raises(AssertionError, match="has changed"):
        sampler_gap(policy)


@pytest.mark.parametrize("kind", ["qwen3", "qwen2"])  # Llama launches what Qwen2 does
def test_lora_launches_at_most_a_third_more_kernels(recorder, kind):
    def kernels(lora, layers):
        # A narrower matrix would stay float32.
        policy = new_policy(kind, lora, torch.bfloat16, num_hidden_layers=layers, head_dim=16)
        sample(policy, 2)
        return recorder.kernels

    plain, adapted = (kernels(lora, 2) - kernels(lora, 1) for lora in (False, True))
    assert plain == {"qwen3": 15, "qwen2": 13}[kind]  # in a block; the rest is the same in both
    assert adapted == plain + 4 <= plain * 4 / 3


def test_a_sharded_model_decodes_by_graphs(recorder, request):
    policy = new_policy()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    request.addfinalizer(dist.destroy_process_group)
    policy.shard(CPU, ProcessGroup(), gather=None)
    assert sampler_gap(policy, tokens=5) < 1e-4
    assert (recorder.recordings, recorder.replays) == (1, 4)  # the first checks the recording


def test_the_check_at_load_records_and_replays_a_graph(recorder, monkeypatch, caplog):
    from afterword.model.backends.cuda.triton_backend import TritonBackend

    path = new_policy(lora=True).path
    check_sampling(path)
    assert (recorder.recordings, recorder.replays) == (1, 2) and not caplog.text
    monkeypatch.setattr(TritonBackend, "add_adapters", lambda _, x, up, __: x[..., : up.shape[1]])
    check_sampling(path)
    assert "samples without merged matmuls and CUDA graphs" in caplog.text


@pytest.mark.parametrize("switch", ["triton", "cuda_graphs"])
def test_triton_and_the_graphs_can_be_switched_off(monkeypatch, switch):
    monkeypatch.setattr("afterword.model.backends.cuda.probe.KERNELS", {})
    monkeypatch.setattr("afterword.model.policy.check_sampling", lambda _: None)
    monkeypatch.setattr("afterword.model.forward.probe.probe_rows", lambda n: probe_rows(n)[:2])
    settings = ModelSettings(
        model=tiny.model(**SMALL), tokenizer=tiny.tokenizer(), precision="fp32"
    )
    with cuda_back_end() as recorder:
        policy = load_policy(settings.replace(**{switch: False}))
        assert sampler_gap(policy) < 1e-4
    assert (type(policy.path.backend) is CudaBackend) == (switch == "triton")
    assert recorder.recordings == 0
