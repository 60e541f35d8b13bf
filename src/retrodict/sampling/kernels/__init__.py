"""Markov kernels: pure functions of a key, a target, a state and a tuning."""
