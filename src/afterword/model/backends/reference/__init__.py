"""Plain torch, for any device. It is the oracle for the other back ends, and their base."""
