"""Vectors that are divided among processes, or held on a device of JAX."""
