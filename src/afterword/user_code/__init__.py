"""Loading and calling users' functions, so that they cannot disturb a run."""
