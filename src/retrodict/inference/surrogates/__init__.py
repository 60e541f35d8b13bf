"""The surrogate loop, and the implementations of `SurrogateBuilder` and `Surrogate`."""
