"""What a run leaves behind, and what it shows meanwhile. Internal."""
