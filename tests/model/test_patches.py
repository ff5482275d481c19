"""Patches reach no further than one model, and last no longer than its passes."""

import ast
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tiny
import torch
import transformers

import afterword
from afterword.model.forward.fast import FastPath
from afterword.model.patches.loading import watching_weights
from afterword.model.policy import Policy

IDS = torch.tensor([[1, 7, 8, 9, 10, 11, 12, 13, 14]])
FAMILIES = {
    "llama": {"head_dim": 32},
    "gemma2": {"sliding_window": 6, "attn_logit_softcapping": 1.0},
    "gpt_oss": tiny.HYBRIDS["gpt_oss"],
}
PUBLIC_MODULES = {"transformers", "transformers.utils", "peft"}


def shared_state(model):
    """All that the models of a family share: their file, its classes, registries and the config."""
    file = sys.modules[type(model).__module__]
    classes = {base for module in model.modules() for base in type(module).__mro__}
    return {
        "file": {name: x for name, x in vars(file).items() if not name.startswith("__")},
        "classes": {kind: dict(vars(kind)) for kind in classes},
        "attention": dict(file.ALL_ATTENTION_FUNCTIONS),
        "masks": dict(transformers.AttentionMaskInterface()),
        "config": dict(vars(model.config)),
    }


@torch.no_grad()
def logits(model):
    return model(IDS).logits


@pytest.mark.parametrize("family", FAMILIES)
def test_another_model_is_untouched_in_the_middle_of_every_pass(family):
    model = tiny.perturbed(family, **FAMILIES[family])
    other = type(model)(model.config).eval()
    assert other.config is model.config
    expected, before, seen = logits(other), shared_state(other), []

    def look(*_):
        with ThreadPoolExecutor(1) as pool:
            is_same = pool.submit(logits, other).result().equal(expected)
        seen.append(is_same and shared_state(other) == before)

    model.model.layers[0].register_forward_hook(look)
    engine = afterword.Engine(model=model, tokenizer=tiny.tokenizer(), device="cpu")
    assert isinstance(engine.policy.path, FastPath)
    probed = len(seen)
    trajectories = engine.sample(["ab"], max_new_tokens=2)
    engine.forward_backward(trajectories, lambda _, logprobs: logprobs.sum())
    assert 0 < probed < len(seen) and all(seen)


@pytest.mark.parametrize("fast_path", [True, False])
def test_a_run_leaves_the_model_and_transformers_as_they_were(tmp_path, fast_path):
    model = tiny.perturbed("gemma2", **FAMILIES["gemma2"])
    expected, before = logits(model), shared_state(model)
    attributes = [set(vars(module)) for module in model.modules()]
    afterword.train(
        model=model,
        tokenizer=tiny.tokenizer(),
        data=tiny.PROMPTS,
        reward=tiny.noise,
        out=tmp_path / "run",
        steps=1,
        max_new_tokens=2,
        lr=0,
        fast_path=fast_path,
        device="cpu",
    )
    assert logits(model).equal(expected) and shared_state(model) == before
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert model.model.layers[0].self_attn.config is model.config


@pytest.mark.parametrize("fast", [True, False])
def test_attention_scores_are_capped_though_the_model_is_left_with_sdpa(fast):
    model, eager = (tiny.perturbed("gemma2", **FAMILIES["gemma2"]) for _ in range(2))
    eager.set_attn_implementation("eager")
    row = afterword.Trajectory(prompt_ids=(1,), response_ids=tuple(IDS[0, 1:].tolist()))
    expected = logits(eager)[0, :-1].log_softmax(-1).gather(1, IDS[0, 1:, None])[:, 0]
    policy = Policy(model, tiny.tokenizer(), fast=fast)
    assert isinstance(policy.path, FastPath) == fast
    torch.testing.assert_close(policy([row]).logprobs, expected)


def test_a_users_subclass_of_an_attention_layer_runs_on_the_fast_path():
    model, calls = tiny.model(), []
    attention = model.model.layers[0].self_attn

    class Counted(type(attention)):
        def forward(self, *arguments, **options):
            calls.append(1)
            return super().forward(*arguments, **options)

    attention.__class__ = Counted
    policy = Policy(model, tiny.tokenizer())
    calls.clear()
    policy(tiny.ragged_rows())
    assert isinstance(policy.path, FastPath) and calls == [1]


def test_loading_watches_no_model_that_another_thread_builds():
    seen = []
    with watching_weights(lambda module, *_: seen.append(module)), ThreadPoolExecutor(1) as pool:
        pool.submit(torch.nn.Linear, 2, 2).result()
        own = torch.nn.Linear(2, 2, bias=False)
    torch.nn.Linear(2, 2)
    assert seen == [own]


def private_imports(source):
    for node in ast.walk(ast.parse(source)):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names = [node.module or ""]
        for name in names:
            if name.partition(".")[0] in PUBLIC_MODULES and name not in PUBLIC_MODULES:
                yield name


def test_private_modules_are_imported_only_by_patches_which_name_them():
    root, found = Path(afterword.__file__).parent, 0
    for file in root.rglob("*.py"):
        source = file.read_text(encoding="utf-8")
        for name in (
            private_imports(source) if "transformers." in source or "peft." in source else ()
        ):
            found += 1
            assert file.parent == root / "model" / "patches", f"{file} imports {name}"
            assert name.rpartition(".")[2] in ast.get_docstring(ast.parse(source)), (file, name)
    assert found
