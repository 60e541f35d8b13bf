"""Matplotlib figures of a result, drawn from its groups alone and without pyplot."""
