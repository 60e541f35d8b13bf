"""Reduction of transient models: POD of trajectories, masks, and compiled time integration."""
