"""Gauss–Newton descents, searches for modes, Laplace approximations and informed subspaces."""
