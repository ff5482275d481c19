"""C++ for what libraries do slowly in a CPU step. Each has its twin in torch."""
