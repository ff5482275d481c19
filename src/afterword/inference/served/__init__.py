"""What a served call may ask for and a rollout may not: masks, log-probs and a live stream."""
