"""The CUDA back end: Triton kernels, a paged KV cache and CUDA graphs."""
