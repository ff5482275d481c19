"""One batch's gradients against TRL's own GRPOTrainer, on the same model and completions."""

import datasets
import pytest
import tiny
import transformers
import trl

# Our settings, and TRL's for the same loss.
LOSSES = {
    "dapo": ({}, {"loss_type": "dapo", "epsilon_high": 0.28}),
    "grpo": ({}, {"loss_type": "grpo", "beta": 0.04, "use_bias_correction_kl": False}),
    "dr_grpo": ({}, {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    "gspo": (
        {"lr": 2e-6},
        {
            "loss_type": "grpo",
            "importance_sampling_level": "sequence",
            "epsilon": 3e-4,
            "epsilon_high": 4e-4,
        },
    ),
    "cispo": ({}, {"loss_type": "cispo", "epsilon_high": 1.2}),
}


@pytest.mark.parametrize("name", LOSSES)
def test_gradients_equal_trls(train, tmp_path, monkeypatch, name):
    """The second pass over the batch has ratios away from 1, so the clip and the KL act."""
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    ours, theirs = LOSSES[name]
    settings = {"lr": 1e-3, "temperature": 0.9, "max_new_tokens": 14} | ours
    weights = []

    class Weights(tiny.Watch):
        def on_gradient(self, run):
            weights.append({key: value.clone() for key, value in run.model.state_dict().items()})

    run = train(algorithm=name, steps=1, update_epochs=2, callbacks=[Weights()], **settings)
    rows, gradients = run.watch.batches[0], []
    assert run.metrics["clip/fraction"] > 0 and len({len(row.response_ids) for row in rows}) > 2

    class Gradients(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            gradients.append(tiny.flat_gradient(model))

        def on_step_end(self, args, state, control, model, **_):
            model.load_state_dict(weights[1])

    tiny.model().save_pretrained(tmp_path / "start")
    config = trl.GRPOConfig(
        output_dir=str(tmp_path / "trl"),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=12,
        num_generations=4,
        num_iterations=2,
        max_steps=2,
        max_completion_length=14,
        temperature=0.9,
        max_grad_norm=0,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
        model_init_kwargs={"dtype": "float32"},
        **theirs,
    )
    trl.GRPOTrainer(
        model=str(tmp_path / "start"),
        processing_class=tiny.tokenizer(),
        args=config,
        train_dataset=datasets.Dataset.from_dict({"prompt": tiny.PROMPTS[:3]}),
        reward_funcs=lambda **_: [row.reward for row in rows],
        rollout_func=lambda *_: {
            "prompt_ids": [list(row.prompt_ids) for row in rows],
            "completion_ids": [list(row.response_ids) for row in rows],
            "logprobs": None,
        },
        callbacks=[Gradients()],
    ).train()
    for our_gradient, their_gradient in zip(run.watch.gradients, gradients, strict=True):
        assert tiny.relative_gap(our_gradient, their_gradient) < 1e-4
