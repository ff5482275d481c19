"""C++ for what a CPU step spends outside matrix products. Each has its twin in torch."""
