"""Time-dependent models in residual form."""
