"""Analysis and transformation of JAX traces. No other package reads a jaxpr."""
