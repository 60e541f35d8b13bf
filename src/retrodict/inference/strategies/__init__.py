"""The implementations of `Strategy`, among which the planner chooses."""
