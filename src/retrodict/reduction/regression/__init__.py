"""Gaussian process regression of a black box on its runs, for any number of unknowns."""
