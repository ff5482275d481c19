"""Fit a run into its device's memory: estimate what it takes, and choose its sizes."""
