"""Run users' agents against an endpoint, and make a trajectory of each one's calls."""
