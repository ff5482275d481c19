"""What other trainers call their settings, so that a refusal can name ours."""

# What TRL and trlX call our settings. Spelling alone would suggest the wrong one.
OTHER_NAMES = {
    "batch_size": "prompts_per_step",
    "beta": "kl_coef",
    "center_rewards_coefficient": "center_coef",
    "epsilon": "clip_low",
    "epsilon_high": "clip_high",
    "eval_dataset": "eval_data",
    "eval_steps": "eval_every",
    "gradient_checkpointing": "activation_checkpointing",
    "learning_rate": "lr",
    "load_best_model_at_end": "keep_best",
    "lora_r": "lora_rank",
    "loss_type": "algorithm",
    "loss_weights": "dpo_loss_weights",
    "max_completion_length": "max_new_tokens",
    "max_steps": "steps",
    "num_epochs": "epochs",
    "num_generations": "group_size",
    "num_iterations": "update_epochs",
    "num_train_epochs": "epochs",
    "output_dir": "out",
    "report_to": "trackers",
    "reward_funcs": "reward",
    "save_steps": "checkpoint_every",
    "save_total_limit": "keep_checkpoints",
    "teacher_model": "teacher",
    "teacher_model_name_or_path": "teacher",
    "train_dataset": "data",
    "truncation_mode": "truncate",
}
# Their settings that have no counterpart here, though one of ours is spelled much like them.
ADVICE = {
    **dict.fromkeys(
        ["gradient_accumulation_steps", "per_device_train_batch_size"],
        "A batch is prompts_per_step x group_size, and max_batch_tokens limits memory.",
    ),
    "logging_steps": "Every step is logged.",
    "warmup_ratio": "Give warmup_steps, as a number of steps.",
}
