"""Pictures through the model: its processor, its tower, and the features in a pass."""
