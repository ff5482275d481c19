"""What a command opens or ships is what was trained, or else it is refused."""

import shutil
import stat
from pathlib import Path

import as_trained
import peft
import pytest
import safetensors.torch
import small_runs
import tiny
import torch
import transformers
from as_trained import at_the_start, logprobs, opened_by, trained

import afterword
from afterword import UsageError

NARROW = {"lora_rank": 2, "frozen_precision": "bf16", "lr": 1e-4}


def loaded(name, **settings):
    given = {"precision": "fp32", "device": "cpu", "fast_path": False} | settings
    return opened_by(afterword.load, name, **given)


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=0)


def renamed(file, old, new):
    weights = safetensors.torch.load(file.read_bytes())
    safetensors.torch.save_file({k.replace(old, new): x for k, x in weights.items()}, file)


@pytest.fixture(scope="module")
def narrow(model_folder, tmp_path_factory):
    """A small LoRA update on a bfloat16 base, saved as earlier releases did, and its log-probs."""
    run = tmp_path_factory.mktemp("narrow")
    return run, trained("grpo", run, model=model_folder, save_precision="bf16", **NARROW)


@pytest.mark.parametrize(
    ("method", "holding"), [("grpo", "lora-bf16"), ("reward_model", "lora-nf4")]
)
def test_every_command_opens_the_model_that_was_trained(method, holding, model_folder, tmp_path):
    as_trained.assert_opens_as_trained(method, holding, model_folder, tmp_path)


def test_a_run_is_its_base_and_adapter_and_not_its_rounded_copy(narrow, tmp_path):
    run, expected = narrow
    assert (logprobs(loaded(run / "model").model) - expected).abs().max() > 1e-3
    assert_close(logprobs(loaded(run).model), expected)
    for adapter in (False, True):
        out = afterword.export(run, out=tmp_path / str(adapter), adapter=adapter)
        assert_close(logprobs(loaded(out).model), expected)
    modes = {stat.S_IMODE(x.stat().st_mode) for x in [*out.iterdir(), *run.glob("adapter/*")]}
    assert len(modes) == 1


def test_bfloat16_matmuls_do_not_round_an_adapter_into_its_base(train, model_folder):
    run = train(model=model_folder, lora_rank=2, lr=1e-4, checkpoint_every=2).folder
    for name in (run, run / "checkpoints/step-000002"):
        assert isinstance(loaded(name, precision="bf16").model, peft.PeftModel)


def test_lora_goes_on_from_an_adapter_that_merging_would_round(narrow, tmp_path):
    (run, expected), later = narrow, tmp_path / "later"
    given = {"model": run, "lora_rank": 3, "lora_alpha": 1}
    assert_close(at_the_start(tmp_path / "begun", **given), expected)
    trained("sft", later, 1, **given)
    resumed = trained("sft", later, 2, resume=True, **given)
    assert_close(trained("sft", tmp_path / "unbroken", 2, **given), resumed)
    for name in (later, later / "adapter", later / "checkpoints/step-000002"):
        assert_close(logprobs(loaded(name).model), resumed)
    with pytest.raises(UsageError, match=r"would round away.*--lora-rank"):
        at_the_start(tmp_path / "smaller", **given | {"lora_rank": 1})


def test_a_run_that_was_taught_by_a_merged_copy_resumes(narrow, model_folder, tmp_path):
    """Earlier releases took a teacher's checksum of its run's model/."""
    ignored = shutil.ignore_patterns("adapter")
    teacher = shutil.copytree(narrow[0], tmp_path / "teacher", ignore=ignored)
    given = {"model": model_folder, "teacher": teacher, "resume": True, "max_new_tokens": 2}
    trained("distill", tmp_path / "run", 1, **given)
    shutil.copytree(narrow[0] / "adapter", teacher / "adapter")
    trained("distill", tmp_path / "run", 2, **given)
    assert [line["step"] for line in tiny.lines(tmp_path / "run/metrics.jsonl")] == [1, 2]


def test_a_run_whose_base_has_changed_is_its_merged_model(model_folder, tmp_path):
    base, run = shutil.copytree(model_folder, tmp_path / "base"), tmp_path / "run"
    expected = trained("sft", run, model=base, **NARROW)
    tiny.model(seed=1, tie_word_embeddings=True).save_pretrained(base)
    assert_close(logprobs(loaded(run).model), expected)
    with pytest.raises(UsageError, match="no longer the base model"):
        loaded(run / "adapter")


def test_a_run_that_went_on_is_its_newest_checkpoint(model_folder, tmp_path):
    small_runs.train("sft", tmp_path, model=model_folder, steps=1)
    crash = small_runs.on("on_batch", 3, small_runs.crash)
    with pytest.raises(ZeroDivisionError):
        small_runs.train("sft", tmp_path, model=model_folder, resume=True, callbacks=[crash])
    newest = loaded(tmp_path / "checkpoints/step-000002")
    assert_close(logprobs(loaded(tmp_path).model), logprobs(newest.model))


def test_weights_that_the_files_lack_are_refused_by_name(cli, model_folder):
    model = shutil.copytree(model_folder, "model")
    renamed(Path(model) / "model.safetensors", "layers.1.mlp.", "layers.1.ffn.")
    status, _, err = cli("generate", "--model", model, "--prompt", "a", "--max-new-tokens", 1)
    assert status == 2 and "lack model.layers.1.mlp.down_proj.weight" in err
    assert "They have model.layers.1.ffn.down_proj.weight" in err


@pytest.mark.parametrize("old", ["layers.", "layers.1.mlp.up_proj."])
def test_an_adapter_whose_weights_find_no_place_is_refused_by_name(narrow, tmp_path, old):
    adapter = shutil.copytree(narrow[0] / "adapter", tmp_path / "adapter")
    renamed(adapter / "adapter_model.safetensors", old, f"old_{old}")
    with pytest.raises(UsageError, match=rf"lacks \S*\.{old}.* no place for \S*old_{old}"):
        afterword.export(adapter, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_saved_config_lists_the_tokenizers_own_end_of_turn(model_folder, tmp_path):
    base = shutil.copytree(model_folder, tmp_path / "base")
    tiny.model(eos_token_id=3).save_pretrained(base)
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    run = tmp_path / "run"
    small_runs.train("sft", run, model=base, data=[{"messages": chat}], steps=1)
    for folder in (run / "model", run / "checkpoints/step-000001/about"):
        assert transformers.GenerationConfig.from_pretrained(folder).eos_token_id == [2, 3]
    shutil.copy(base / "generation_config.json", run / "model")  # as earlier releases left it
    out = afterword.export(run, out=tmp_path / "out")
    assert transformers.GenerationConfig.from_pretrained(out).eos_token_id == [2, 3]


def test_a_loaded_model_draws_new_samples_unless_it_is_given_a_seed(model_folder):
    asked = {"prompt": "a", "temperature": 1.5, "max_new_tokens": 12, "samples": 2}
    model, twin = (afterword.load(model_folder, fast_path=False) for _ in range(2))
    first, second = (model.generate(**asked) for _ in range(2))
    assert first != second
    assert [twin.generate(**asked) for _ in range(2)] == [first, second]
    assert model.generate(**asked, seed=5) == model.generate(**asked, seed=5) != first


@pytest.mark.parametrize(("kind", "labels"), [("llama", 1), ("roberta", 3)])
def test_a_classifier_that_peft_adapted_is_a_reward(kind, labels, model_folder, tmp_path):
    base = model_folder
    if kind == "roberta":
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = transformers.RobertaConfig(vocab_size=tiny.VOCABULARY, pad_token_id=0, **sizes)
        base = tmp_path / "base"
        for part in (transformers.RobertaForMaskedLM(config), tiny.tokenizer()):
            part.save_pretrained(base)
    auto_class = transformers.AutoModelForSequenceClassification
    config = peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False)
    model = peft.get_peft_model(auto_class.from_pretrained(base, num_labels=labels), config).eval()
    model.save_pretrained(tmp_path / "adapter")
    reward = f"model:{tmp_path / 'adapter'}" + ":2" * (labels > 1)
    given = {"data": ["ab"], "max_new_tokens": 3, "save_samples": tmp_path / "samples.jsonl"}
    afterword.evaluate(model=model_folder, reward=reward, fast_path=False, **given)
    (line,) = tiny.lines(tmp_path / "samples.jsonl")
    (logits,) = model(**tiny.tokenizer()("ab" + line["completion"], return_tensors="pt")).logits
    expected = logits.softmax(-1)[2] if labels > 1 else logits[0]
    assert line["reward"] == pytest.approx(expected.item(), abs=1e-5)


def test_the_best_checkpoint_of_a_reward_model_is_a_reward(train, model_folder, tmp_path):
    given = {"model": model_folder, "steps": 2, "keep_best": True, "lora_rank": 2}
    run = small_runs.train("reward_model", tmp_path / "rm", **given)
    assert as_trained.margin(run.best) == pytest.approx(run.evaluations[-1]["margin"], abs=1e-5)
    planned = {"reward": f"model:{run.best}", "data": ["a"], "max_new_tokens": 2, "quiet": True}
    assert afterword.train(model=model_folder, dry_run=True, **planned)
    with pytest.raises(UsageError, match="no trained scoring head"):
        train(reward=f"model:{model_folder}")
