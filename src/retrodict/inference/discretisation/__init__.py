"""Checks of the time steps and the mesh against finer ones."""
