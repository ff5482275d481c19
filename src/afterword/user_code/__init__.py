"""Load and call users' functions, so that they cannot disturb a run."""
