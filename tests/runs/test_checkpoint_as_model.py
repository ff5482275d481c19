"""Any checkpoint is a model, and checkpoints and exports are written a part at a time."""

import json
import shutil
import types
import weakref
from unittest import mock

import families
import pytest
import safetensors.torch
import small_runs
import tiny
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import afterword
from afterword import UsageError
from afterword.distributed.group import ProcessGroup
from afterword.model.io.converting import save_as_model
from afterword.model.io.loading import load_policy
from afterword.runs import checkpoint_files, export
from afterword.settings.model import ModelSettings

KINDS = {
    "full": {},
    "lora": {"lora_rank": 2},
    "head": {"lora_rank": 2, "lora_targets": ["lm_head", "q_proj"]},
    "nf4": {"lora_rank": 2, "frozen_precision": "nf4", "save_precision": "fp32"},
}


def logprobs(name):
    settings = ModelSettings(model=name, precision="fp32", device="cpu", fast_path=False)
    return load_policy(settings)(tiny.ragged_rows()[:3]).logprobs


def assert_same_model(ours, theirs):
    torch.testing.assert_close(logprobs(ours), logprobs(theirs), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_is_the_model_of_its_step(kind, train, model_folder, tmp_path):
    common = {"model": model_folder, "lr": 0.02, "checkpoint_every": 1} | KINDS[kind]
    one, two = (train(steps=steps, **common).folder for steps in (1, 2))
    checkpoint = two / "checkpoints/step-000001"
    assert (logprobs(checkpoint) - logprobs(two)).abs().max() > 0.01
    assert_same_model(shutil.copytree(checkpoint, tmp_path / "copied alone"), one)

    save_as_model(str(checkpoint), tmp_path / "model", precision="fp32")
    torch.testing.assert_close(small_runs.weights(tmp_path), small_runs.weights(one))
    if kind == "full":
        with pytest.raises(UsageError, match="has no adapter"):
            save_as_model(str(checkpoint), tmp_path / "exported", as_adapter=True)
    elif kind != "nf4":  # away from its run, an adapter lies on the base as that is stored
        save_as_model(str(checkpoint), tmp_path / "exported", as_adapter=True)
        assert_same_model(tmp_path / "exported", one)
    if kind != "full":
        assert_same_model(one / "adapter", one)

    # Training goes on from it, and the new adapter knows its base.
    later = train(model=checkpoint, lora_rank=2, lr=0, steps=1).folder
    assert_same_model(later, one)
    assert_same_model(later / "adapter", one)


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_checkpoint_without_its_description_is_read_by_its_run(train, model_folder, lora_rank):
    run = train(model=model_folder, lr=0.02, lora_rank=lora_rank, checkpoint_every=2).folder
    checkpoint, expected = run / "checkpoints/step-000002", logprobs(run)
    state = json.loads((checkpoint / "state.json").read_text())
    state["checksums"] = {k: x for k, x in state["checksums"].items() if "about" not in k}
    (checkpoint / "state.json").write_text(json.dumps(state))
    for folder in (checkpoint / "about", run / "model"):
        shutil.rmtree(folder)
    torch.testing.assert_close(logprobs(checkpoint), expected, atol=1e-4, rtol=0)


def test_checkpoints_of_earlier_formats(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(shutil.copytree(tiny.FIXTURES / "version-1", tmp_path / "stored"))
    assert_same_model("ilql/checkpoints/step-000002", "ilql/model")
    assert "without the run's Q heads" in caplog.text
    shutil.rmtree("ppo")
    shutil.copytree(tiny.FIXTURES / "version-2/ppo", "ppo")
    before = logprobs("ppo/checkpoints/step-000002")
    afterword.train(out="ppo", resume=True, steps=2)  # which only exports
    torch.testing.assert_close(before, logprobs("ppo"))


def test_a_checkpoint_has_the_runs_tokenizer_and_stops(train):
    tokenizer = tiny.tokenizer(template=tiny.TEMPLATE.replace("<eos>", "</think>"))
    run = train(tokenizer=tokenizer, chat=True, steps=1, checkpoint_every=1)  # a live model
    shutil.rmtree(run.folder / "model")
    (run.folder / "best").symlink_to("checkpoints/step-000001")
    settings = ModelSettings(model=run.folder / "best")
    codec = load_policy(settings).codec
    assert codec.tokenizer.chat_template == tokenizer.chat_template
    assert codec.eos_ids == set(tokenizer.convert_tokens_to_ids(["<eos>", "</think>"]))


def test_a_checkpoint_of_ilql_guides_its_decoding(tmp_path):
    small_runs.train("ilql", tmp_path, steps=2, checkpoint_every=1, keep_checkpoints=1)
    (checkpoint,) = tmp_path.glob("checkpoints/*")
    asked = {"prompt": "a", "guidance": 50, "samples": 4, "max_new_tokens": 4}
    assert afterword.generate(model=checkpoint, **asked) == afterword.generate(
        model=tmp_path, **asked
    )


def test_what_is_wrong_with_a_checkpoint_is_named(train, model_folder, tmp_path):
    base = shutil.copytree(model_folder, tmp_path / "base")
    checkpoint = (
        train(model=base, lora_rank=2, checkpoint_every=2).folder / "checkpoints/step-000002"
    )
    with pytest.raises(UsageError, match=r"no checkpoint .* has: step-000002"):
        logprobs(checkpoint.with_name("step-000009"))
    tiny.model(seed=1, tie_word_embeddings=True).save_pretrained(base)
    with pytest.raises(UsageError, match="no longer the base model"):
        logprobs(checkpoint)
    shutil.rmtree(base)
    with pytest.raises(UsageError, match=r"needs its base model\. Restore"):
        logprobs(checkpoint)
    (file,) = checkpoint.glob("shard-*")
    file.write_bytes(file.read_bytes()[:-1] + b"x")
    with pytest.raises(UsageError, match="does not match its checksum"):
        logprobs(checkpoint)


def test_a_run_that_began_without_the_towers_resumes_without_them(tmp_path, monkeypatch):
    given = {"model": families.saved("qwen3_5", tmp_path / "base"), "checkpoint_every": 1}
    with monkeypatch.context() as patch:
        causal = transformers.AutoModelForCausalLM
        patch.setattr("afterword.model.io.pretrained.auto_class", lambda *_: causal)
        tiny.train(tmp_path / "run", steps=1, **given)
    assert tiny.train(tmp_path / "run", steps=2, resume=True, **given).step == 2


def test_large_checkpoints_and_exports_are_written_in_parts(tmp_path, monkeypatch):
    base = families.saved("mixtral", tmp_path / "base")
    small_runs.train("grpo", tmp_path / "whole", model=base, steps=2)
    for module in (checkpoint_files, export):
        monkeypatch.setattr(module, "FILE_BYTES", 30_000)
    for steps in (1, 2):
        small_runs.train("grpo", tmp_path / "parts", model=base, steps=steps, resume=True)
    small_runs.assert_same_run(tmp_path / "parts", tmp_path / "whole")
    sizes = [x.stat().st_size for x in tmp_path.glob("parts/checkpoints/step-000002/shard-*")]
    assert len(sizes) > 10 and max(sizes) < 60_000
    assert len(list(tmp_path.glob("parts/model/model-*.safetensors"))) > 1
    families.reopened("mixtral", tmp_path / "parts/model")


TYPES = [torch.float32, torch.bfloat16, torch.int64, torch.bool]


@given(st.lists(st.tuples(st.sampled_from(TYPES), st.lists(st.integers(0, 3), max_size=3))))
def test_an_export_holds_one_file_at_a_time(tmp_path_factory, kinds):
    folder, held = tmp_path_factory.mktemp("export"), weakref.WeakValueDictionary()
    tensors = {f"é{i}": (9 * torch.rand(shape)).to(dtype) for i, (dtype, shape) in enumerate(kinds)}
    tensors["transposed"] = torch.rand(3, 5).t()

    def copies():
        for name, tensor in tensors.items():
            assert not held
            saved = {x for file in folder.iterdir() for x in safetensors.torch.load_file(file)}
            waiting = [tensors[x].nbytes for x in given_out if x not in saved]
            assert len(waiting) == 1 or sum(waiting) <= 64
            given_out.append(name)
            yield name, held.setdefault(name, tensor.clone())

    given_out = []
    with mock.patch.object(export, "FILE_BYTES", 64):
        export.write_weights(copies(), folder)
    files = {x.name: safetensors.torch.load_file(x) for x in folder.glob("*.safetensors")}
    found = {name: tensor for file in files.values() for name, tensor in file.items()}
    torch.testing.assert_close(found, tensors, atol=0, rtol=0)
    if sum(x.nbytes for x in tensors.values()) <= 64:
        assert [x.name for x in folder.iterdir()] == ["model.safetensors"]
    (folder / "plain").touch()
    assert len({x.stat().st_mode for x in folder.iterdir()}) == 1


class Sharded:
    """Stands for a tensor of which FSDP has given this process some rows."""

    def __init__(self, tensor, processes):
        self.shape, parts = tensor.shape, [*tensor.chunk(processes.size), *[tensor[:0]] * 4]
        self.detach = lambda: types.SimpleNamespace(to_local=lambda: parts[processes.rank])
        self.to_local = None

    def __len__(self):
        return self.shape[0]


@given(rows=st.integers(1, 9), writers=st.integers(1, 4), readers=st.integers(1, 4))
def test_shards_are_read_by_any_number_of_processes(tmp_path_factory, rows, writers, readers):
    folder, tensor = tmp_path_factory.mktemp("shards"), torch.arange(rows * 3.0).view(rows, 3)
    for processes in (ProcessGroup(rank, writers) for rank in range(writers)):
        checkpoint_files.write_tensors({"x": Sharded(tensor, processes)}, folder, processes)
    stored, filled = checkpoint_files.StoredTensors(folder), torch.full_like(tensor, -1)
    for processes in (ProcessGroup(rank, readers) for rank in range(readers)):
        stored.fill({"x": Sharded(filled, processes)}, processes)
    assert filled.equal(tensor) and stored.read("x").equal(tensor)
    min(folder.iterdir()).unlink()
    with pytest.raises(ValueError, match=r"lacks|missing|shape"):
        checkpoint_files.StoredTensors(folder).read("x", tensor.shape)
