"""Training from preference pairs: DPO, and reward models."""
