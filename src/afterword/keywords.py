"""The keywords of the public functions, for editors and type checkers.

Made by docs/make_keywords.py from the settings' classes, which say what each one means.
"""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Literal, TypedDict


class ModelKeywords(TypedDict, total=False):
    """The keywords of `load`."""

    tokenizer: object
    processor_kwargs: Mapping[str, object] | str | None
    device: Literal["auto", "cpu", "cuda", "mps"] | None
    precision: Literal["auto", "fp32", "bf16"] | None
    frozen_precision: Literal["auto", "fp32", "bf16", "nf4"] | None
    max_batch_tokens: int | None
    kv_cache_gb: float | None
    fast_path: bool | None
    triton: bool | None
    cuda_graphs: bool | None
    seed: int | None


class EngineKeywords(ModelKeywords, total=False):
    """The keywords of `Engine`."""

    lr: float | Literal["auto"] | None
    step_kl: float | None
    lr_schedule: Literal["constant", "linear", "cosine"] | None
    warmup_steps: int | None
    weight_decay: float | None
    max_grad_norm: float | None
    lora_rank: int | None
    lora_alpha: float | None
    lora_targets: str | Sequence[str] | None
    train_tower: bool | None
    activation_checkpointing: bool | None
    shard: bool | None
    gather_for_sampling: bool | None
    chat: bool | None
    system_prompt: str | None
    chat_template_kwargs: Mapping[str, object] | str | None
    stop: str | Sequence[str] | None
    steps: int | None
    reference: bool | None
    save_precision: Literal["fp32", "bf16"] | None


class GenerateKeywords(ModelKeywords, total=False):
    """The keywords of `generate`."""

    model: object
    data: object
    header: bool | None
    prompt_column: int | str | None
    chat: bool | None
    system_prompt: str | None
    chat_template_kwargs: Mapping[str, object] | str | None
    max_new_tokens: int | None
    stop: str | Sequence[str] | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    max_prompt_tokens: int | None
    long_prompts: Literal["refuse", "drop", "cut"] | None
    guidance: float | Sequence[float] | None
    forbidden_pairs: Sequence[int] | Sequence[Sequence[int]] | str | None
    prompt: object
    samples: int | None


class EvalKeywords(ModelKeywords, total=False):
    """The keywords of `evaluate`."""

    tasks: Mapping[str, object] | Sequence[Mapping[str, object]] | None
    model: object
    data: object
    header: bool | None
    prompt_column: int | str | None
    chat: bool | None
    system_prompt: str | None
    chat_template_kwargs: Mapping[str, object] | str | None
    max_new_tokens: int | None
    stop: str | Sequence[str] | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    max_prompt_tokens: int | None
    long_prompts: Literal["refuse", "drop", "cut"] | None
    guidance: float | Sequence[float] | None
    forbidden_pairs: Sequence[int] | Sequence[Sequence[int]] | str | None
    think_tags: Sequence[str] | Sequence[Sequence[str]] | None
    reward: object
    reward_weights: float | Sequence[float] | None
    eval_reward: object
    reward_timeout: float | None
    reward_workers: int | None
    answer_column: int | str | None
    code_timeout: float | None
    judge_url: str | None
    judge_model: str | None
    judge_concurrency: int | None
    judge_kwargs: Mapping[str, object] | str | None
    env: object
    environment_factory: object
    tools: object
    agent: object
    agent_command: str | None
    max_turns: int | None
    max_episode_tokens: int | None
    env_timeout: float | None
    lock_step: bool | None
    agent_timeout: float | None
    max_agents: int | None
    url: str | None
    concurrency: int | None
    samples: int | None
    against: object
    save_samples: str | PathLike[str] | None
    pass_reward: float | None
    memory_control: Literal["intact", "wiped", "shuffled"] | None


class CollectKeywords(ModelKeywords, total=False):
    """The keywords of `collect`."""

    tasks: Mapping[str, object] | Sequence[Mapping[str, object]] | None
    model: object
    data: object
    header: bool | None
    prompt_column: int | str | None
    chat: bool | None
    system_prompt: str | None
    chat_template_kwargs: Mapping[str, object] | str | None
    out: object
    algorithm: str | None
    steps: int | None
    prompts_per_step: int | None
    shuffle: bool | None
    quiet: bool | None
    max_new_tokens: int | None
    stop: str | Sequence[str] | None
    temperature: float | None
    max_prompt_tokens: int | None
    long_prompts: Literal["refuse", "drop", "cut"] | None
    think_tags: Sequence[str] | Sequence[Sequence[str]] | None
    think_unclosed: Literal["auto", "inside", "outside"] | None
    reward: object
    reward_weights: float | Sequence[float] | None
    reward_timeout: float | None
    reward_workers: int | None
    answer_column: int | str | None
    code_timeout: float | None
    judge_url: str | None
    judge_model: str | None
    judge_concurrency: int | None
    judge_kwargs: Mapping[str, object] | str | None
    env: object
    environment_factory: object
    tools: object
    agent: object
    agent_command: str | None
    max_turns: int | None
    max_episode_tokens: int | None
    env_timeout: float | None
    lock_step: bool | None
    agent_timeout: float | None
    max_agents: int | None
    group_size: int | None
    overlong_buffer: int | None
    klpo_route: Literal["token", "sequence"] | None
    correction: Literal["full", "moment", "stratified_safe", "mc", "topk", "binary"] | None
    budget: int | None
    head_size: int | None
    record: Literal["moment", "sparse", "hidden", "dense"] | None
    lora_rank: int | None


class TrainKeywords(CollectKeywords, total=False):
    """The keywords of `train`."""

    epochs: float | None
    eval_data: object
    eval_every: int | None
    checkpoint_every: int | None
    keep_checkpoints: int | None
    keep_best: bool | None
    save_precision: Literal["fp32", "bf16"] | None
    save_merged: bool | None
    resume: bool | None
    deterministic: bool | None
    trackers: (
        Literal["tensorboard", "wandb", "trackio", "none"]
        | Sequence[Literal["tensorboard", "wandb", "trackio", "none"]]
        | None
    )
    report: bool | None
    lr: float | Literal["auto"] | None
    step_kl: float | None
    lr_schedule: Literal["constant", "linear", "cosine"] | None
    warmup_steps: int | None
    weight_decay: float | None
    max_grad_norm: float | None
    lora_alpha: float | None
    lora_targets: str | Sequence[str] | None
    train_tower: bool | None
    device_memory: float | None
    activation_checkpointing: bool | None
    shard: bool | None
    gather_for_sampling: bool | None
    eval_reward: object
    max_lag: int | None
    eval_samples: int | None
    eval_temperature: float | None
    kl_coef: float | None
    think_kl_weight: float | None
    server: str | Sequence[str] | None
    server_timeout: float | None
    normalize_advantages: bool | None
    gamma: float | None
    lam: float | None
    ratio: Literal["token", "sequence", "sequence_token"] | None
    surrogate: Literal["clipped", "plain", "reinforce", "cispo"] | None
    clip_low: float | Literal["none"] | None
    clip_high: float | Literal["none"] | None
    dual_clip: float | Literal["none"] | None
    importance_cap: float | Literal["none"] | None
    importance_level: Literal["token", "sequence"] | None
    aggregation: Literal["token_mean", "row_mean", "row_sum", "fixed_length"] | None
    norm_len: int | None
    kl_estimator: Literal["k1", "k2", "k3", "abs", "reverse"] | None
    kl_placement: Literal["loss", "reward"] | None
    value_coef: float | None
    value_clip: float | Literal["none"] | None
    entropy_coef: float | None
    unlikelihood_coef: float | None
    minibatches: int | None
    update_epochs: int | None
    mask_truncated: bool | None
    kl_target: float | None
    loss: object
    advantage: Literal["group", "rloo", "reinforce_pp", "reinforce_pp_group", "gae"] | None
    resample_tied: int | None
    value_lr: float | None
    advantage_function: object
    off_policy: Literal["centring", "none"] | None
    teacher: object
    teacher_coef: float | None
    klpo_beta: float | Literal["auto"] | None
    klpo_beta_decay: bool | None
    baseline: Literal["none", "running", "leave_one_out"] | None
    updates_per_batch: int | None
    buffer_size: int | None
    max_age: int | None
    max_reuse: int | None
    max_sampler_kl: float | None
    rollouts: object
    text_column: int | str | None
    reward_column: int | str | None
    max_length: int | None
    truncate: Literal["right", "left"] | None
    split_token: str | None
    ilql_variant: Literal["embedding", "paper"] | None
    tau: float | None
    cql_scale: float | None
    awac_scale: float | None
    awac_beta: float | None
    q_heads: int | None
    head_width: int | None
    target_every: int | None
    target_alpha: float | None
    best_fraction: float | None
    chosen_column: int | str | None
    rejected_column: int | str | None
    dpo_beta: float | None
    dpo_loss: (
        Literal["sigmoid", "sigmoid_norm", "ipo", "sft"]
        | Sequence[Literal["sigmoid", "sigmoid_norm", "ipo", "sft"]]
        | None
    )
    dpo_loss_weights: float | Sequence[float] | None
    center_coef: float | None
    memory_banks: int | None
    memory_slots: int | None
    memory_width: int | None
    memory_gate: Literal["sigmoid", "slot", "static", "none"] | None
    memory_reset: Literal["learned", "normal", "standard", "uniform", "ones", "zeros"] | None
    memory: bool | None
    stages: Mapping[str, object] | Sequence[Mapping[str, object]] | None
    retain_coef: float | None


class ExportKeywords(TypedDict, total=False):
    """The keywords of `export`."""

    out: str | PathLike[str] | None
    adapter: bool | None
    save_precision: Literal["fp32", "bf16"] | None
    ollama: bool | None
    chat: bool | None
    scores: str | PathLike[str] | Sequence[str | PathLike[str]] | None
