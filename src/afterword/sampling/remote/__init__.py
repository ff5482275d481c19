"""Sampling from vLLM servers, which are given the policy's weights and checked against it."""
