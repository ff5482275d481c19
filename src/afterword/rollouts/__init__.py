"""From prompts to scored trajectories. Internal."""
