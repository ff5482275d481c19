"""DPO, the reward model and distillation against TRL's trainers, on the same model and batch."""

import datasets
import pytest
import tiny
import torch
import transformers
import trl

import afterword

PAIRS = [
    {"prompt": prompt, "chosen": prompt[::-1] + "a" * i, "rejected": "h" + prompt[i:]}
    for i, prompt in enumerate(tiny.PROMPTS)
]
OFFLINE = {"reward": None, "group_size": None, "max_new_tokens": None, "prompts_per_step": 6}


def config(kind, folder, **options):
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    return kind(str(folder / "trl"), per_device_train_batch_size=6, **quiet, **plain, **options)


def assert_same(run, gradient, loss, model):
    loss.backward()
    assert run.metrics["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert tiny.relative_gap(gradient, tiny.flat_gradient(model)) < 1e-5


def whole_batch(trainer):
    return trainer.data_collator(list(trainer.train_dataset))


@pytest.mark.parametrize(
    ("losses", "weights", "beta"),
    [
        (["sigmoid"], None, 0.1),
        (["sigmoid_norm"], None, 2.0),
        (["ipo"], None, 0.5),
        (["sft"], None, 0.1),
        (["sigmoid", "sft"], [1.0, 0.3], 0.1),
    ],
)
def test_dpo(train, tmp_path, losses, weights, beta):
    """The policy is given other weights at the start, so that it differs from its reference."""

    class Move(afterword.Callback):
        def on_start(self, run):
            run.model.load_state_dict(moved().state_dict())

    def moved():
        model, other = tiny.model(), tiny.model(seed=1)
        for weight, shift in zip(model.parameters(), other.parameters(), strict=True):
            weight.data += 0.1 * shift.data
        return model

    settings = {"dpo_loss": losses, "dpo_loss_weights": weights, "dpo_beta": beta}
    run = train(algorithm="dpo", data=PAIRS, steps=1, callbacks=[Move()], **settings, **OFFLINE)
    assert 0 < run.metrics["accuracy"] < 1
    trainer = trl.DPOTrainer(
        model=moved(),
        ref_model=tiny.model(),
        args=config(trl.DPOConfig, tmp_path, loss_type=losses, loss_weights=weights, beta=beta),
        train_dataset=datasets.Dataset.from_list(PAIRS),
        processing_class=tiny.tokenizer(),
    )
    loss = trainer.compute_loss(trainer.model, whole_batch(trainer))
    assert_same(run, run.watch.gradients[0], loss, trainer.model)


@pytest.mark.parametrize("is_plain", [True, False])
def test_reward_model(train, tmp_path, is_plain):
    def classifier():
        settings = tiny.model(num_labels=1).config
        return transformers.AutoModelForSequenceClassification.from_config(settings)

    class Gradient(afterword.Callback):
        def on_gradient(self, run):
            self.value = tiny.flat_gradient(ours)

    data = PAIRS if is_plain else [row | {"margin": i / 4} for i, row in enumerate(PAIRS)]
    ours, gradient, coef = classifier(), Gradient(), None if is_plain else 0.05
    settings = {"model": ours, "center_coef": coef, "callbacks": [gradient]}
    run = train(algorithm="reward_model", data=data, steps=1, **settings, **OFFLINE)
    trainer = trl.RewardTrainer(
        model=classifier(),
        args=config(trl.RewardConfig, tmp_path, center_rewards_coefficient=coef),
        train_dataset=datasets.Dataset.from_list(data),
        processing_class=tiny.tokenizer(),
    )
    loss = trainer.compute_loss(trainer.model, whole_batch(trainer))
    assert_same(run, gradient.value, loss, trainer.model)


@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_distillation(train, tmp_path, temperature):
    teacher = tiny.model(seed=1, hidden_size=48)
    settings = {"reward": None, "group_size": 1, "prompts_per_step": 6, "max_new_tokens": 14}
    run = train(algorithm="distill", teacher=teacher, temperature=temperature, steps=1, **settings)
    rows = run.watch.batches[0]
    assert len({len(row.response_ids) for row in rows}) > 1
    trainer = trl.DistillationTrainer(
        model=tiny.model(),
        teacher_model=teacher,
        args=config(trl.DistillationConfig, tmp_path, temperature=temperature),
        train_dataset=datasets.Dataset.from_dict({"prompt": tiny.PROMPTS}),
        processing_class=tiny.tokenizer(),
    )
    batch = {}
    for name, side, ids in (
        ("prompt", "left", [row.prompt_ids for row in rows]),
        ("completion", "right", [row.response_ids for row in rows]),
    ):
        padded = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, ids)), True, -1, side)
        batch |= {f"{name}_ids": padded.clamp(min=0), f"{name}_mask": (padded >= 0).long()}
    loss = trainer.compute_loss(trainer.model, batch)
    assert_same(run, run.watch.gradients[0], loss, trainer.model)
