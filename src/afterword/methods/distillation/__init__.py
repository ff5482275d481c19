"""On-policy distillation: the policy samples, and learns a teacher's distribution there."""
