"""From completions to scores. Internal."""
