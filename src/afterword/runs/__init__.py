"""A run's folder, checkpoints, export, callbacks, trackers and display. Internal."""
