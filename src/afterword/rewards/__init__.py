"""Score completions with built-in rewards, reward models and users' functions. Internal."""
