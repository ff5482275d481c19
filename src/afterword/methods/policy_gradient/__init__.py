"""The policy-gradient family: PPO, GRPO and their kin."""
