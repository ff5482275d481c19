"""The CPU back end: C++ kernels and oneDNN, for what torch does slowly in a CPU step."""
