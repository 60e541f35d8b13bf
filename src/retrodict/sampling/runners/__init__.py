"""Implementations of `Chains`: checkpoints, solve counts, compilation and workers."""
