"""Models in residual form: assembly, solves and adjoints."""
