"""Approximate posteriors from a fixed budget of runs, with estimates of their errors."""
